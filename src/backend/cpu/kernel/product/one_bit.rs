//! The product of Q1_0 and one token, where unpacking would cost more than reading does.
//!
//! Four weights can only add or subtract their activations in sixteen ways. So the rows are turned until each has a
//! byte of a vector, and a nibble picks its sum from a table. A sum has ten bits, and comes as two digits.

use super::super::formats::{Blocks, Q1_0};
use super::super::simd::{Integers, array, in_memory, unroll};
use super::super::{BAND, Quantised};
use super::{Ahead, Job, Sums, add_exact};
use crate::quant::GROUP;

/// A digit's bits. Eight digits add up within a byte, since codes lie within ±127.
pub const DIGIT: i32 = 5;

/// What the kernel needs beyond [`Integers`]. Both work within each 16 bytes.
pub trait Digits: Integers {
    /// The bytes of `a` and `b` by turns.
    fn zip_bytes(self, a: Self::I, b: Self::I) -> [Self::I; 2];
    /// `low + (high << DIGIT)` of each two signed bytes, as words.
    fn join_digits(self, low: Self::I, high: Self::I) -> [Self::I; 4];
}

/// The tables of one group of activations. A thread keeps them from band to band, and those of zeros are zeros.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Tables {
    codes: [i8; GROUP],
    /// For each four codes, the low digits and the high ones.
    digits: [[[u8; 16]; 2]; GROUP / 4],
}

// SAFETY: only bytes, with no padding.
unsafe impl bytemuck::Zeroable for Tables {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Tables {}

impl Tables {
    #[inline(always)]
    fn fill(&mut self, codes: &[i8; GROUP]) {
        self.codes = *codes;
        let mut wide = array!(index in GROUP => i16::from(codes[index]));
        let mut signs = array!(bit in 4 => array!(nibble in 16 => (nibble >> bit & 1) as i16 * 2 - 1));
        // As constants they would be taken apart, and not multiplied as vectors.
        let (signs, codes) = (in_memory(&mut signs), in_memory(&mut wide));
        for (index, (digits, codes)) in self.digits.iter_mut().zip(codes.as_chunks::<4>().0).enumerate() {
            // Rounding down and up by turns keeps the sums of both digits within a signed byte.
            let rounding = index as i16 % 2 * ((1 << DIGIT) - 1);
            let mut sums = [0i16; 16];
            for bit in 0..4 {
                sums = array!(nibble in 16 => sums[nibble].wrapping_add(signs[bit][nibble].wrapping_mul(codes[bit])));
            }
            let high = array!(nibble in 16 => sums[nibble].wrapping_add(rounding) >> DIGIT);
            digits[0] = array!(nibble in 16 => sums[nibble].wrapping_sub(high[nibble] << DIGIT) as u8);
            digits[1] = array!(nibble in 16 => high[nibble] as u8);
        }
    }

    /// The group's exact sums for four vectors of rows. Each of `bytes` has eight weights of every row.
    #[inline(always)]
    fn look_up<S: Digits>(&self, s: S, bytes: [S::I; 4]) -> [S::I; 4] {
        let mut sums = [s.splat_word(0); 2];
        unroll!(four in [0, 1, 2, 3, 4, 5, 6, 7] {
            let nibbles = s.field(bytes[four / 2], four % 2 * 4, 4);
            for digit in 0..2 {
                sums[digit] = s.add_bytes(sums[digit], s.shuffle(s.splat_bytes(self.digits[four][digit]), nibbles));
            }
        });
        s.join_digits(sums[0], sums[1])
    }
}

/// Vector `j` of the result has bytes `4j` to `4j + 3` of the four, by turns. Twice over, that transposes sixteen.
#[inline(always)]
fn interleave<S: Digits>(s: S, [a, b, c, d]: [S::I; 4]) -> [S::I; 4] {
    let (even, odd) = (s.zip_bytes(a, c), s.zip_bytes(b, d));
    let ([a, b], [c, d]) = (s.zip_bytes(even[0], odd[0]), s.zip_bytes(even[1], odd[1]));
    [a, b, c, d]
}

#[inline(always)]
pub fn decode<S: Digits>(s: S, job: Job, tables: &mut [Tables], out: &mut Sums) {
    const { assert!(BAND.is_multiple_of(4 * S::LANES)) };
    let (tables, activations): (_, &[Quantised]) = (&mut tables[..job.groups], &job.activations[..job.groups]);
    for (tables, token) in tables.iter_mut().zip(activations) {
        if tables.codes != token.codes {
            tables.fill(&token.codes);
        }
    }
    for row in (0..BAND).step_by(4 * S::LANES) {
        let mut sums = [s.splat(0.0); 4];
        let mut ahead = Ahead::new(job, row + BAND, 4 * S::LANES, 0);
        for (block, (tables, tokens)) in
            tables.as_chunks::<4>().0.iter().zip(activations.as_chunks::<4>().0).enumerate()
        {
            // SAFETY: `BAND` is whole strips, and there is a block for each chunk of activations.
            let blocks = array!(v in 4 => unsafe { job.blocks::<S, Q1_0>(s, row + v * S::LANES, block) });
            let mut scales = array!(v in 4 => blocks[v].half(0));
            let scales = in_memory(&mut scales);
            let mut groups = [[s.splat_word(0); 4]; 4];
            unroll!(j in [0, 1, 2, 3] {
                groups[j] = interleave(s, array!(v in 4 => blocks[v].rows(2)[j]));
            });
            unroll!(g in [0, 1, 2, 3] {
                ahead.fetch::<S, Q1_0>(s, g);
                let exact = tables[g].look_up(s, interleave(s, array!(j in 4 => groups[j][g])));
                sums = array!(v in 4 => add_exact(s, exact[v], scales[v], &tokens[g], sums[v]));
            });
        }
        for v in 0..4 {
            // SAFETY: the slice has `LANES` values.
            unsafe { s.store(out[row + v * S::LANES..][..S::LANES].as_mut_ptr(), sums[v]) };
        }
    }
}
