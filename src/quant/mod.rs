//! Weight formats, and their scalar decoders: the oracle for every fast kernel.

mod blocks;
mod codebooks;
mod encode;
mod random;

pub use blocks::{FP4_VALUES, IQ4_VALUES};
pub use codebooks::Codebook;

use half::{bf16, f16};

/// Weights in a [`Group`]. Every block format is a whole number of groups.
pub const GROUP: usize = 32;

/// What every block format unpacks to: weight `i` is `scales[i / 16] * codes[i] + mins[i / 16]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group {
    pub codes: [i8; GROUP],
    pub scales: [f32; 2],
    pub mins: [f32; 2],
}

macro_rules! types {
    ($($name:ident = $id:literal, $weights:literal in $bytes:literal;)*) => {
        /// A tensor's element format. The discriminant is its number in a GGUF file.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Type {
            $($name = $id,)*
        }

        impl Type {
            pub const ALL: &[Type] = &[$(Type::$name,)*];

            pub const fn name(self) -> &'static str {
                match self { $(Type::$name => stringify!($name),)* }
            }

            /// Weights in one block.
            #[inline(always)]
            pub const fn block_len(self) -> usize {
                match self { $(Type::$name => $weights,)* }
            }

            #[inline(always)]
            pub const fn block_bytes(self) -> usize {
                match self { $(Type::$name => $bytes,)* }
            }
        }
    };
}

types! {
    F32 = 0, 1 in 4;
    F16 = 1, 1 in 2;
    BF16 = 30, 1 in 2;
    Q4_0 = 2, 32 in 18;
    Q4_1 = 3, 32 in 20;
    Q5_0 = 6, 32 in 22;
    Q5_1 = 7, 32 in 24;
    Q8_0 = 8, 32 in 34;
    Q2_K = 10, 256 in 84;
    Q3_K = 11, 256 in 110;
    Q4_K = 12, 256 in 144;
    Q5_K = 13, 256 in 176;
    Q6_K = 14, 256 in 210;
    IQ4_NL = 20, 32 in 18;
    IQ4_XS = 23, 256 in 136;
    MXFP4 = 39, 32 in 17;
    Q1_0 = 41, 128 in 18;
    Q2_0 = 42, 64 in 18;
    IQ2_XXS = 16, 256 in 66;
    IQ2_XS = 17, 256 in 74;
    IQ2_S = 22, 256 in 82;
    IQ3_XXS = 18, 256 in 98;
    IQ3_S = 21, 256 in 110;
}

impl Type {
    pub fn from_id(id: u32) -> Option<Type> {
        Type::ALL.iter().copied().find(|&kind| kind as u32 == id)
    }

    #[inline(always)]
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// Bytes that `weights` values take; `None` if they are not whole blocks or the size overflows.
    pub fn bytes_for(self, weights: usize) -> Option<usize> {
        let whole = weights.is_multiple_of(self.block_len());
        whole.then(|| (weights / self.block_len()).checked_mul(self.block_bytes()))?
    }

    /// The integer codes, scales and minimums of whole blocks of a quantised type, in weight order.
    pub fn groups(self, bytes: &[u8]) -> impl Iterator<Item = Group> {
        assert!(!self.is_float(), "{self} has no integer codes");
        let per_block = self.block_len() / GROUP;
        let blocks = bytes.chunks_exact(self.block_bytes());
        blocks.flat_map(move |block| (0..per_block).map(move |index| blocks::group(self, block, index)))
    }

    /// Decodes whole blocks. `bytes` must hold exactly `out.len()` weights.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(self.bytes_for(out.len()), Some(bytes.len()), "{self} data of the wrong length");
        fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &raw)| *out = value(raw));
        }
        match self {
            Type::F32 => widen(bytes, out, f32::from_le_bytes),
            Type::F16 => widen(bytes, out, |raw| f16::from_le_bytes(raw).to_f32()),
            Type::BF16 => widen(bytes, out, |raw| bf16::from_le_bytes(raw).to_f32()),
            _ => {
                for (group, out) in self.groups(bytes).zip(out.chunks_exact_mut(GROUP)) {
                    for (i, out) in out.iter_mut().enumerate() {
                        *out = group.scales[i / 16] * f32::from(group.codes[i]) + group.mins[i / 16];
                    }
                }
            }
        }
    }
}

impl std::fmt::Display for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(self.name())
    }
}
