//! What the kernels see of a block format: codes, scales and minimums, for a vector of rows at a time.

mod layouts;
mod looked_up;

#[cfg(target_arch = "aarch64")]
pub use layouts::Q1_0;
pub use layouts::{Q4_0, Q8_0, visit};

use super::Scaling;
use super::simd::{Integers, array};
use crate::quant::{Codebook, GROUP, Type};

/// What the arithmetic needs to know of a format.
#[derive(Clone, Copy)]
pub struct Coding {
    /// Scales in a group of 32 weights: 1 or 2.
    pub spans: usize,
    /// Bits in a code.
    pub bits: usize,
    /// A weight is `scale * (code - offset) + minimum`.
    pub offset: u8,
    pub minimums: bool,
    /// A scale is an integer times one float of the block, and the activations are [scaled by block](super::Scaling).
    pub by_block: bool,
    /// The layout gives signed codes as cheaply as any, so they carry their offset only where the instructions need it.
    pub signed: bool,
}

impl Coding {
    const fn centred(bits: usize, spans: usize) -> Coding {
        Coding { spans, bits, offset: 1 << (bits - 1), minimums: false, by_block: false, signed: false }
    }

    const fn signed(bits: usize, spans: usize) -> Coding {
        Coding { signed: true, ..Coding::centred(bits, spans) }
    }

    const fn offset_by(self, offset: u8) -> Coding {
        Coding { offset, ..self }
    }

    const fn with_minimums(bits: usize, spans: usize) -> Coding {
        Coding { spans, bits, offset: 0, minimums: true, by_block: false, signed: false }
    }

    const fn of(self, kind: Type) -> Coding {
        Coding { by_block: Scaling::of(kind).groups() > 1, ..self }
    }
}

/// One group of `LANES` rows. Scales and minimums have a lane for each row and an entry for each span.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Unpacked<S: Integers> {
    pub codes: [S::I; 8],
    /// In a coding by block these have the bits of integers, from [`Integers::integer_scale`].
    pub scales: [S::F; 2],
    pub minimums: [S::F; 2],
}

impl<S: Integers> Unpacked<S> {
    /// A group as `W` unpacks it, with its codes moved to the offset of `coding`.
    #[inline(always)]
    pub fn recoded<W: Format>(self, s: S, coding: Coding) -> Self {
        let shift = s.splat_byte(coding.offset.wrapping_sub(W::coding::<S>().offset));
        Unpacked { codes: array!(j in 8 => s.add_bytes(self.codes[j], shift)), ..self }
    }
}

/// The same block of `LANES` consecutive rows. Positions are bytes from the block's start.
pub trait Blocks<S: Integers>: Copy {
    /// 16 bytes of codes, in the order that the kernel wants.
    fn bytes(self, at: usize) -> [S::I; 4];
    /// 16 bytes of packed scales, transposed.
    fn words(self, at: usize) -> [S::I; 4];
    fn half(self, at: usize) -> S::F;

    #[inline(always)]
    fn bytes32(self, at: usize) -> [S::I; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.bytes(at), self.bytes(at + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// What `bytes32` gave for `at`. Where registers are short, loading it again beats keeping it.
    #[inline(always)]
    fn again(self, loaded: [S::I; 8], _at: usize) -> [S::I; 8] {
        loaded
    }

    /// The 32 codes of 16 bytes: the low nibbles, then the high ones.
    #[inline(always)]
    fn nibbles(self, s: S, at: usize) -> [S::I; 8] {
        let bytes = self.bytes(at);
        array!(j in 8 => s.field(bytes[j % 4], j / 4 * 4, 4))
    }
}

/// Blocks where the file has them, read transposed.
#[derive(Clone, Copy)]
pub struct InPlace<S> {
    s: S,
    first: *const u8,
    stride: usize,
}

impl<S: Integers> InPlace<S> {
    /// # Safety
    /// `first` and each of the next `LANES - 1` multiples of `stride` must be followed by all that is read.
    #[inline(always)]
    pub unsafe fn new(s: S, first: *const u8, stride: usize) -> Self {
        InPlace { s, first, stride }
    }

    /// 16 bytes of each row, as [`Integers::load_rows`] gives them.
    #[inline(always)]
    pub fn rows(self, at: usize) -> [S::I; 4] {
        // SAFETY: `new` was promised these bytes.
        unsafe { self.s.load_rows(self.first.add(at), self.stride) }
    }
}

impl<S: Integers> Blocks<S> for InPlace<S> {
    #[inline(always)]
    fn bytes(self, at: usize) -> [S::I; 4] {
        self.s.transpose(self.rows(at))
    }

    #[inline(always)]
    fn words(self, at: usize) -> [S::I; 4] {
        self.bytes(at)
    }

    #[inline(always)]
    fn half(self, at: usize) -> S::F {
        // SAFETY: as in `rows`.
        unsafe { self.s.gather_f16(self.first.add(at), self.stride) }
    }
}

pub trait Format {
    const KIND: Type;
    const CODING: Coding;
    /// The format whose prefill loop this one shares, which saves compiling another. It differs at most in its offset,
    /// and in having room for more bits.
    type Tiled: Format;
    /// Groups in a block.
    const GROUPS: usize = Self::KIND.block_len() / GROUP;
    /// Whether `unpack` is a loop, in which a group's number is no constant.
    const ROLLED: bool = Codebook::of(Self::KIND).is_some();
    /// Whether `unpack` also works on blocks that are not transposed.
    #[cfg(target_arch = "aarch64")]
    const ANY_ORDER: bool = !Self::ROLLED && !matches!(Self::KIND, Type::Q5_0 | Type::Q5_1 | Type::Q1_0 | Type::Q2_0);

    /// Calls `emit` with each group of the block in turn.
    fn unpack<S: Integers>(s: S, blocks: impl Blocks<S>, emit: impl FnMut(usize, Unpacked<S>));

    /// In a coding by block, the float that the block's integer scales multiply.
    #[inline(always)]
    fn block_scale<S: Integers>(s: S, blocks: impl Blocks<S>) -> S::F {
        match Self::KIND {
            Type::Q1_0 => blocks.half(0),
            Type::Q6_K => blocks.half(208),
            _ => s.halves(blocks.words(0)[0])[0],
        }
    }

    /// That of the codes which `unpack` gives.
    #[inline(always)]
    fn coding<S: Integers>() -> Coding {
        if Self::CODING.signed && !S::UNSIGNED { Coding { offset: 0, ..Self::CODING } } else { Self::CODING }
    }

    /// For many tokens, signed instructions take the offset out of the codes once, rather than out of every sum.
    #[inline(always)]
    fn coding_for_many<S: Integers>() -> Coding {
        if S::UNSIGNED { Self::CODING } else { Coding { offset: 0, ..Self::CODING } }
    }
}

/// The codes of the `values` that `indices` pick.
#[inline(always)]
fn through<S: Integers, W: Format>(s: S, values: [i8; 16], indices: [S::I; 8]) -> [S::I; 8] {
    let table = s.add_bytes(s.splat_bytes(bytemuck::cast(values)), s.splat_byte(W::coding::<S>().offset));
    array!(j in 8 => s.shuffle(table, indices[j]))
}

pub trait Visitor {
    fn visit<W: Format>(self);
}
