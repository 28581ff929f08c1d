//! The tables for Q1_0 and one token, where unpacking would cost more than reading does.
//!
//! Four weights can agree with their activations' signs in only sixteen ways. So a nibble picks from a table the sum of
//! the magnitudes that agree, which [fits a byte](Scaling::Bits). A block's product is twice the sum of its 32 picks,
//! less all the magnitudes. A table serves a whole vector, so the kernels first turn the rows until each has a lane.

use anyhow::Result;

use super::super::super::buffer::Buffer;
use super::super::simd::{Integers, NO_BYTE, array, unroll};
use super::super::{Quantised, Scaling};
use super::Job;
use crate::quant::GROUP;

const GROUPS: usize = Scaling::Bits.groups();

/// For one block of activations.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Tables {
    /// For each nibble of a block, in the file's order.
    pub agreeing: [[u8; 16]; GROUPS * GROUP / 4],
    /// The product where no weight agrees.
    least: f32,
    scale: f32,
    unused: [u8; 8],
}

// SAFETY: only bytes and floats, with no padding.
unsafe impl bytemuck::Zeroable for Tables {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Tables {}

impl Tables {
    #[inline(always)]
    fn fill<S: Integers>(&mut self, s: S, tokens: &[Quantised; GROUPS]) {
        let codes = array!(g in GROUPS => tokens[g].codes);
        let codes = codes.as_flattened();
        self.least = -f32::from(codes.iter().map(|code| u16::from(code.unsigned_abs())).sum::<u16>());
        self.scale = tokens[0].scale;
        for (codes, tables) in codes.as_chunks::<16>().0.iter().zip(self.agreeing.as_chunks_mut::<4>().0) {
            // What a code adds for a clear bit, and how much more for a set one.
            let clear = s.splat_bytes(array!(index in 16 => codes[index].min(0).unsigned_abs()));
            let more = s.splat_bytes(bytemuck::cast(*codes));
            let of_two = s.add_bytes(clear, s.shift_right(clear, 16));
            let of_four = s.add_bytes(of_two, s.shift_right(of_two, 8));
            unroll!(four in [0, 1, 2, 3] {
                let mut sums = s.shuffle(of_four, s.splat_byte(4 * four as u8));
                unroll!(bit in [0, 1, 2, 3] {
                    let code = (4 * four + bit) as u8;
                    let picks = array!(nibble in 16 => if nibble >> bit & 1 == 1 { code } else { NO_BYTE });
                    sums = s.add_bytes(sums, s.shuffle(more, s.splat_bytes(picks)));
                });
                tables[four] = s.first_bytes(sums);
            });
        }
    }

    /// Adds a block, whose picks sum to `agreeing` and whose weights have `scales`, to `sum`.
    #[inline(always)]
    pub fn add<S: Integers>(&self, s: S, agreeing: S::I, scales: S::F, sum: S::F) -> S::F {
        // Exact, so the rest rounds as `add_exact` does.
        let exact = s.fma(s.to_float(agreeing), s.splat(2.0), s.splat(self.least));
        s.fma(s.mul(exact, s.splat(self.scale)), scales, sum)
    }
}

/// A thread keeps a row's tables from band to band.
pub struct KeptTables {
    tables: Buffer<Tables>,
    /// The filling, the address and the length of the activations that they were made from.
    source: Option<(u64, usize, usize)>,
}

impl KeptTables {
    pub fn new(columns: usize) -> Result<KeptTables> {
        Ok(KeptTables { tables: Buffer::new(columns / (GROUPS * GROUP))?, source: None })
    }

    pub fn bytes(columns: usize) -> usize {
        columns / (GROUPS * GROUP) * size_of::<Tables>()
    }

    /// Those of each block of the job's one token.
    #[inline(always)]
    pub fn of<S: Integers>(&mut self, s: S, job: Job) -> &[Tables] {
        let blocks = job.activations[..job.groups].as_chunks::<GROUPS>().0;
        let tables = &mut self.tables[..blocks.len()];
        let source = Some((job.filling, blocks.as_ptr().addr(), blocks.len()));
        if self.source != source {
            for (tables, tokens) in tables.iter_mut().zip(blocks) {
                tables.fill(s, tokens);
            }
            self.source = source;
        }
        tables
    }
}
