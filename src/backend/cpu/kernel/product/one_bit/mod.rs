//! The product of Q1_0 and one token, where unpacking would cost more than reading does.
//!
//! Four weights can agree with their activations' signs in only sixteen ways. So the rows are turned until each has a
//! byte of a vector, and a nibble picks from a table the sum of the magnitudes that agree, which
//! [fits a byte](Scaling::Bits). The product is twice the sum of those, less all the magnitudes.

mod tables;

pub use tables::Tables;

use super::super::simd::{Integers, array, in_memory, unroll};
use super::super::{BAND, Scaling};
use super::ahead::Thirds;
use super::{Job, Memory, Sums};
use crate::quant::Type;

const GROUPS: usize = Scaling::Bits.groups();
const BLOCK_BYTES: usize = Type::Q1_0.block_bytes();
/// Blocks that are turned at a time. Their bytes are a multiple of the 16 that one step turns.
const STRETCH: usize = 8;
/// In a stretch, by the time that each loop takes: three for each such step, and four and two for each block.
const FETCHES: usize = 3 * STRETCH * BLOCK_BYTES / 16 + (4 + 2) * STRETCH;

/// What the kernel needs beyond [`Integers`].
pub trait Bytes: Integers {
    /// The bytes of `a` and `b` by turns, within each 16.
    fn zip_bytes(self, a: Self::I, b: Self::I) -> [Self::I; 2];
    fn subtract_bytes(self, a: Self::I, b: Self::I) -> Self::I;
    /// Of unsigned bytes, rounded up.
    fn mean_bytes(self, a: Self::I, b: Self::I) -> Self::I;
    fn first_bytes(self, bytes: Self::I) -> [u8; 16];
    /// The first four f16 of each 16 bytes, and the last four.
    fn widen_f16(self, halves: Self::I) -> [Self::F; 2];
}

/// A vector for each byte of a block, with a byte for each of `4 * LANES` rows.
type Turned<S> = [<S as Integers>::I; BLOCK_BYTES];

/// Three short loops, since in a single one the core would wait for each block's long chain of floats.
#[inline(always)]
pub fn decode<S: Bytes>(s: S, job: Job, memory: &mut Memory, out: &mut Sums) {
    const { assert!(BAND.is_multiple_of(4 * S::LANES)) };
    let activations = job.activations[..job.groups].as_chunks::<GROUPS>().0;
    let tables = &mut memory.tables[..activations.len()];
    if memory.tables_of.replace(job.identity()) != Some(job.identity()) {
        for (tables, tokens) in tables.iter_mut().zip(activations) {
            tables.fill(s, tokens);
        }
    }
    // SAFETY: vectors are valid with any bits.
    let (_, turned, _) = unsafe { memory.panel.align_to_mut::<Turned<S>>() };
    for row in (0..BAND).step_by(4 * S::LANES) {
        let mut sums = [s.splat(0.0); 4];
        for (stretch, tables) in tables.chunks(STRETCH).enumerate() {
            let (first, turned) = (stretch * STRETCH, &mut turned[..tables.len()]);
            let done = row * job.stride() + first * BLOCK_BYTES * 4 * S::LANES;
            let mut ahead = Thirds::new(job, done..done + STRETCH * BLOCK_BYTES * 4 * S::LANES, FETCHES);
            // SAFETY: `BAND` is whole strips, and there is a block for each of the tables.
            unsafe { turn(s, job, (row, first), &mut ahead, turned.as_flattened_mut()) };
            for (block, tables) in turned.iter_mut().zip(tables) {
                [block[2], block[3]] = look_up(s, tables, block, &mut ahead);
            }
            let mut running = *in_memory(&mut sums);
            for (block, tables) in turned.iter().zip(tables) {
                ahead.fetch(s);
                ahead.fetch(s);
                running = add_block(s, tables, [block[0], block[1]], exact_sums(s, block[2], block[3]), running);
            }
            sums = running;
        }
        for v in 0..4 {
            // SAFETY: the slice has `LANES` values.
            unsafe { s.store(out[row + v * S::LANES..][..S::LANES].as_mut_ptr(), sums[v]) };
        }
    }
}

/// Turns the strip at `row` from `block` on, scales and all, which saves gathering those.
///
/// # Safety
/// The strip must lie in the band, and its rows must have a byte for each of `out`.
#[inline(always)]
unsafe fn turn<S: Bytes>(s: S, job: Job, (row, block): (usize, usize), ahead: &mut Thirds, out: &mut [S::I]) {
    let last = out.len() - 16;
    for at in (0..out.len()).step_by(16) {
        // The last step goes over some bytes again, rather than past the row.
        let at = at.min(last);
        // SAFETY: the caller's promise.
        let rows = array!(v in 4 => unsafe { job.bytes(s, row + v * S::LANES, block * BLOCK_BYTES + at) });
        let mut words = [[s.splat_word(0); 4]; 4];
        unroll!(j in [0, 1, 2, 3] {
            if j != 0 {
                ahead.fetch(s);
            }
            words[j] = interleave(s, array!(v in 4 => rows[v].rows(0)[j]));
            for word in &mut words[j] {
                s.settle_words(word);
            }
        });
        let out = out[at..][..16].as_chunks_mut().0;
        unroll!(word in [0, 1, 2, 3] {
            out[word] = interleave(s, array!(j in 4 => words[j][word]));
        });
    }
}

/// Vector `j` of the result has bytes `4j` to `4j + 3` of the four, by turns. Twice over, that transposes sixteen.
#[inline(always)]
fn interleave<S: Bytes>(s: S, [a, b, c, d]: [S::I; 4]) -> [S::I; 4] {
    let (even, odd) = (s.zip_bytes(a, c), s.zip_bytes(b, d));
    let ([a, b], [c, d]) = (s.zip_bytes(even[0], odd[0]), s.zip_bytes(even[1], odd[1]));
    [a, b, c, d]
}

/// The low byte of the sum of each row's 32 entries, and their mean. Widening them would take half as much again.
#[inline(always)]
fn look_up<S: Bytes>(s: S, tables: &Tables, block: &Turned<S>, ahead: &mut Thirds) -> [S::I; 2] {
    let (mut low, mut of_groups) = (s.splat_word(0), [s.splat_word(0); GROUPS]);
    unroll!(g in [0, 1, 2, 3] {
        ahead.fetch(s);
        let mut of_bytes = [s.splat_word(0); 4];
        unroll!(j in [0, 1, 2, 3] {
            let [first, second] = array!(half in 2 => {
                let nibbles = s.field(block[2 + 4 * g + j], 4 * half, 4);
                s.shuffle(s.splat_bytes(tables.agreeing[8 * g + 2 * j + half]), nibbles)
            });
            (low, of_bytes[j]) = (s.add_bytes(low, s.add_bytes(first, second)), s.mean_bytes(first, second));
            s.settle_words(&mut low);
        });
        of_groups[g] = mean(s, of_bytes);
        s.settle_words(&mut of_groups[g]);
    });
    [low, mean(s, of_groups)]
}

#[inline(always)]
fn mean<S: Bytes>(s: S, [a, b, c, d]: [S::I; 4]) -> S::I {
    s.mean_bytes(s.mean_bytes(a, b), s.mean_bytes(c, d))
}

/// The sums as words. `mean` is a 32nd of one, and at most 2.5 more for its five roundings. So without the top three
/// bits of the `low` byte it is eight times the high byte, and less than four more.
#[inline(always)]
fn exact_sums<S: Bytes>(s: S, low: S::I, mean: S::I) -> [S::I; 4] {
    let high = s.field(s.subtract_bytes(mean, s.field(low, 5, 3)), 3, 5);
    interleave(s, [low, high, s.splat_word(0), s.splat_word(0)])
}

/// `scales` has the low and the high bytes of the weights' scales.
#[inline(always)]
fn add_block<S: Bytes>(s: S, tables: &Tables, scales: [S::I; 2], agreeing: [S::I; 4], sums: [S::F; 4]) -> [S::F; 4] {
    let halves = s.zip_bytes(scales[0], scales[1]);
    let scales = array!(half in 2 => s.widen_f16(halves[half]));
    array!(v in 4 => {
        // Exact, so the rest rounds as `add_exact` does.
        let exact = s.fma(s.to_float(agreeing[v]), s.splat(2.0), s.splat(tables.least));
        s.fma(s.mul(exact, s.splat(tables.scale)), scales[v / 2][v % 2], sums[v])
    })
}
