//! The bit layout of each block format.

use half::f16;

use super::{Codebook, Group, Type};

/// The sixteen values that an IQ4 code stands for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of a four-bit float.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Group `g` of one block.
pub(super) fn group(kind: Type, block: &[u8], g: usize) -> Group {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let bits = |at: usize, shift: usize, width: usize| ((block[at] >> shift) & ((1 << width) - 1)) as i8;
    // Sixteen bytes hold weights 0..16 in their low nibbles and 16..32 in their high ones.
    let nibble = |at: usize, i: usize| bits(at + i % 16, i / 16 * 4, 4);
    let fifth_bit = |at: usize, i: usize| bits(at + i / 8, i % 8, 1) << 4;
    // Thirty-two bytes hold two bits of each of four groups.
    let two_bits = |at: usize, i: usize| bits(at + g / 4 * 32 + i, g % 4 * 2, 2);
    match kind {
        Type::Q4_0 => uniform(half(0), 0.0, |i| nibble(2, i) - 8),
        Type::Q4_1 => uniform(half(0), half(2), |i| nibble(4, i)),
        Type::Q5_0 => uniform(half(0), 0.0, |i| (nibble(6, i) | fifth_bit(2, i)) - 16),
        Type::Q5_1 => uniform(half(0), half(2), |i| nibble(8, i) | fifth_bit(4, i)),
        Type::Q8_0 => uniform(half(0), 0.0, |i| block[2 + i] as i8),
        Type::IQ4_NL => uniform(half(0), 0.0, |i| IQ4_VALUES[nibble(2, i) as usize]),
        Type::IQ4_XS => {
            let scale = (bits(4 + g / 2, g % 2 * 4, 4) | bits(2 + g / 4, g % 4 * 2, 2) << 4) - 32;
            uniform(half(0) * f32::from(scale), 0.0, |i| IQ4_VALUES[nibble(8 + 16 * g, i) as usize])
        }
        Type::Q2_K => Group {
            codes: std::array::from_fn(|i| two_bits(16, i)),
            scales: [0, 1].map(|h| half(80) * f32::from(bits(2 * g + h, 0, 4))),
            mins: [0, 1].map(|h| -half(82) * f32::from(bits(2 * g + h, 4, 4))),
        },
        Type::Q3_K => Group {
            codes: std::array::from_fn(|i| (two_bits(32, i) | bits(i, g, 1) << 2) - 4),
            scales: [2 * g, 2 * g + 1].map(|s| {
                let scale = bits(96 + s % 8, s / 8 * 4, 4) | bits(104 + s % 4, s / 4 * 2, 2) << 4;
                half(108) * f32::from(scale - 32)
            }),
            mins: [0.0; 2],
        },
        Type::Q4_K | Type::Q5_K => {
            let (scale, min) = match g {
                0..4 => (bits(4 + g, 0, 6), bits(8 + g, 0, 6)),
                _ => (bits(8 + g, 0, 4) | bits(g, 6, 2) << 4, bits(8 + g, 4, 4) | bits(4 + g, 6, 2) << 4),
            };
            let low = |at: usize, i: usize| bits(at + g / 2 * 32 + i, g % 2 * 4, 4);
            uniform(half(0) * f32::from(scale), -half(2) * f32::from(min), |i| match kind {
                Type::Q4_K => low(16, i),
                _ => low(48, i) | bits(16 + i, g, 1) << 4,
            })
        }
        Type::Q6_K => Group {
            codes: std::array::from_fn(|i| {
                (bits(g / 4 * 64 + g % 2 * 32 + i, g % 4 / 2 * 4, 4) | two_bits(128, i) << 4) - 32
            }),
            scales: [0, 1].map(|h| half(208) * f32::from(block[192 + 2 * g + h] as i8)),
            mins: [0.0; 2],
        },
        // The least exponent reads as zero, which spares the kernels subnormal numbers. The greatest stands for no number.
        Type::MXFP4 => {
            uniform(f32::from_bits(u32::from(block[0]) << 23) * 0.5, 0.0, |i| FP4_VALUES[nibble(1, i) as usize])
        }
        Type::Q1_0 => uniform(half(0), 0.0, |i| 2 * bits(2 + 4 * g + i / 8, i % 8, 1) - 1),
        Type::Q2_0 => uniform(half(0), 0.0, |i| bits(2 + 8 * g + i / 4, i % 4 * 2, 2) - 1),
        Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S | Type::IQ3_XXS | Type::IQ3_S => looked_up(kind, half(0), block, g),
        Type::F32 | Type::F16 | Type::BF16 => unreachable!("floats have no groups"),
    }
}

/// A group of a type with a codebook. Its scales are odd multiples of a part of `d`.
fn looked_up(kind: Type, d: f32, block: &[u8], g: usize) -> Group {
    let book = Codebook::of(kind).expect("a type with a codebook");
    let bits = |at: usize, from: usize, width: usize| {
        let bytes = &block[at + from / 8..at + (from + width).div_ceil(8)];
        bytes.iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte)) >> (from % 8) & ((1 << width) - 1)
    };
    let entry = |e: usize| match kind {
        Type::IQ2_XXS => bits(2 + 8 * g, 8 * e, 8),
        Type::IQ2_XS => bits(2 + 8 * g, 16 * e, 9),
        Type::IQ2_S => bits(2 + 4 * g, 8 * e, 8) | bits(66 + g, 2 * e, 2) << 8,
        Type::IQ3_XXS => bits(2 + 8 * g, 8 * e, 8),
        _ => bits(2 + 8 * g, 8 * e, 8) | bits(66 + g, e, 1) << 8,
    };
    // Where eight weights have seven signs, an even number of them are negative.
    let even = |seven: usize| seven | (seven.count_ones() as usize % 2) << 7;
    let signs = |eighth: usize| match kind {
        Type::IQ2_XXS => even(bits(6 + 8 * g, 7 * eighth, 7)),
        Type::IQ2_XS => even(bits(2 + 8 * g, 16 * eighth + 9, 7)),
        Type::IQ2_S => bits(34 + 4 * g, 8 * eighth, 8),
        Type::IQ3_XXS => even(bits(66 + 4 * g, 7 * eighth, 7)),
        _ => bits(74 + 4 * g, 8 * eighth, 8),
    };
    let (part, scales) = match kind {
        Type::IQ2_XXS => (0.125, [bits(6 + 8 * g, 28, 4); 2]),
        Type::IQ2_XS => (0.125, [0, 4].map(|from| bits(66 + g, from, 4))),
        Type::IQ2_S => (0.125, [0, 4].map(|from| bits(74 + g, from, 4))),
        Type::IQ3_XXS => (0.25, [bits(66 + 4 * g, 28, 4); 2]),
        _ => (1.0, [bits(106, 4 * g, 4); 2]),
    };
    let mut group = Group { scales: scales.map(|scale| d * part * (2 * scale + 1) as f32), ..Group::default() };
    for (e, codes) in group.codes.chunks_exact_mut(book.weights).enumerate() {
        let entry = entry(e);
        let signs = signs(e * book.weights / 8) >> (e * book.weights % 8);
        for (i, code) in codes.iter_mut().enumerate() {
            *code = book.magnitude(entry, i) as i8 * (1 - 2 * (signs >> i & 1) as i8);
        }
    }
    group
}

/// A group with one scale and one minimum.
fn uniform(scale: f32, min: f32, code: impl FnMut(usize) -> i8) -> Group {
    Group { codes: std::array::from_fn(code), scales: [scale; 2], mins: [min; 2] }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Logits would hide one wrong entry of a codebook. The checksums are from `scripts/peer.py checksum`.
    #[test]
    fn the_types_of_few_bits_decode_to_the_bits_that_ggml_gives() {
        for (kind, checksum) in [
            (Type::MXFP4, 0x16d380bf),
            (Type::Q1_0, 0x0ed596c3),
            (Type::Q2_0, 0x6b5a2954),
            (Type::IQ2_XXS, 0x14118bfe),
            (Type::IQ2_XS, 0x85f6c9c4),
            (Type::IQ2_S, 0x5201bf6e),
            (Type::IQ3_XXS, 0xa8a7550e),
            (Type::IQ3_S, 0x1c35b715),
        ] {
            let mut weights = vec![0.0; 1 << 18];
            let states = std::iter::successors(Some(1u32), |state| Some(state.wrapping_mul(69069).wrapping_add(1)));
            let mut bytes: Vec<_> =
                states.map(|state| (state >> 24) as u8).take(kind.bytes_for(1 << 18).unwrap()).collect();
            bytes.chunks_exact_mut(kind.block_bytes()).for_each(|block| kind.set_float(block, 0, 0.75));
            kind.decode(&bytes, &mut weights);
            assert_eq!(crc32fast::hash(bytemuck::cast_slice(&weights)), checksum, "{kind}");
        }
    }
}
