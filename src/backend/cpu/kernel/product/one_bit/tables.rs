//! What four weights of one bit can make of their activations.

use super::super::super::Quantised;
use super::super::super::simd::{array, unroll};
use super::{Bytes, GROUPS};
use crate::quant::GROUP;

/// For one block of activations.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Tables {
    /// For each four codes and each nibble, the sum of the magnitudes of those whose sign is the weight's.
    pub agreeing: [[u8; 16]; GROUPS * GROUP / 4],
    /// The product where none agrees.
    pub least: f32,
    pub scale: f32,
    unused: [u8; 8],
}

// SAFETY: only bytes and floats, with no padding.
unsafe impl bytemuck::Zeroable for Tables {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Tables {}

impl Tables {
    #[inline(always)]
    pub fn fill<S: Bytes>(&mut self, s: S, tokens: &[Quantised; GROUPS]) {
        let codes = array!(g in GROUPS => tokens[g].codes);
        let codes = codes.as_flattened();
        self.least = -f32::from(codes.iter().map(|code| u16::from(code.unsigned_abs())).sum::<u16>());
        self.scale = tokens[0].scale;
        for (codes, tables) in codes.as_chunks::<16>().0.iter().zip(self.agreeing.as_chunks_mut::<4>().0) {
            let positive = s.splat_bytes(array!(index in 16 => codes[index].max(0) as u8));
            let negative = s.subtract_bytes(positive, s.splat_bytes(bytemuck::cast(*codes)));
            // For each code, what a clear bit adds and what a set one does.
            let choices = s.zip_bytes(negative, positive);
            unroll!(four in [0, 1, 2, 3] {
                let mut sums = s.splat_word(0);
                unroll!(bit in [0, 1, 2, 3] {
                    let picks = array!(nibble in 16 => (four % 2 * 8 + 2 * bit + (nibble >> bit & 1)) as u8);
                    sums = s.add_bytes(sums, s.shuffle(choices[four / 2], s.splat_bytes(picks)));
                });
                tables[four] = s.first_bytes(sums);
            });
        }
    }
}
