//! The bit layout of each block format.

use half::f16;

use super::{Group, Type};

/// The sixteen values that an IQ4 code stands for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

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
        Type::F32 | Type::F16 | Type::BF16 => unreachable!("floats have no groups"),
    }
}

/// A group with one scale and one minimum.
fn uniform(scale: f32, min: f32, code: impl FnMut(usize) -> i8) -> Group {
    Group { codes: std::array::from_fn(code), scales: [scale; 2], mins: [min; 2] }
}
