//! Q1_0 times one token on AVX2, by [tables](super::super::product::one_bit). A vector has a byte of each row.

use std::arch::x86_64::*;

use super::super::BAND;
use super::super::product::one_bit::Tables;
use super::super::product::{Job, Memory, Sums};
use super::super::simd::{Floats, Integers, array, in_memory, unroll};
use super::avx2::Avx2;
use crate::quant::Type;

const BLOCK_BYTES: usize = Type::Q1_0.block_bytes();
/// Blocks that are turned at a time. Their bytes are a multiple of the 16 that one step turns.
const STRETCH: usize = 8;
const STRETCH_BYTES: usize = BAND * STRETCH * BLOCK_BYTES;
/// Prefetches in a stretch, spread by each loop's time: three for a step that turns, and four and two for a block.
const FETCHES: usize = 3 * STRETCH * BLOCK_BYTES / 16 + (4 + 2) * STRETCH;

/// A vector for each byte of a block: two of its scale, and then its bits, until their sums take their place.
type Turned = [__m256i; BLOCK_BYTES];

/// Three short loops, since in a single one the core would wait for each block's long chain of floats.
#[inline(always)]
pub fn decode(s: Avx2, job: Job, memory: &mut Memory, out: &mut Sums) {
    const { assert!(BAND == 4 * Avx2::LANES) };
    // SAFETY: vectors are valid with any bits.
    let (_, turned, _) = unsafe { memory.panel.align_to_mut::<Turned>() };
    let mut totals = [s.splat(0.0); 4];
    for (stretch, tables) in memory.tables.of(s, job).chunks(STRETCH).enumerate() {
        let (start, turned) = (stretch * STRETCH * BLOCK_BYTES, &mut turned[..tables.len()]);
        let mut ahead = Thirds::new(s, job, start);
        // SAFETY: the rows have a block for each of the tables.
        unsafe { turn(s, job, start, &mut ahead, turned.as_flattened_mut()) };
        for (block, tables) in turned.iter_mut().zip(tables) {
            [block[2], block[3]] = look_up(s, tables, block, &mut ahead);
        }
        // Only this loop has registers for the totals.
        let mut sums = *in_memory(&mut totals);
        for (block, tables) in turned.iter().zip(tables) {
            ahead.fetch(s);
            ahead.fetch(s);
            let (agreeing, scales) = (exact_sums(s, block[2], block[3]), scales(s, block[0], block[1]));
            sums = array!(v in 4 => tables.add(s, agreeing[v], scales[v], sums[v]));
        }
        totals = sums;
    }
    for (out, totals) in out.chunks_exact_mut(Avx2::LANES).zip(totals) {
        // SAFETY: the chunk is one vector long.
        unsafe { s.store(out.as_mut_ptr(), totals) };
    }
}

/// Turns the rows from byte `start` on, scales and all, which saves gathering those.
///
/// # Safety
/// From there, the rows must have a byte for each of `out`.
#[inline(always)]
unsafe fn turn(s: Avx2, job: Job, start: usize, ahead: &mut Thirds, out: &mut [__m256i]) {
    let last = out.len() - 16;
    for at in (0..out.len()).step_by(16) {
        // The last step goes over some bytes again, rather than past the row.
        let at = at.min(last);
        // SAFETY: the caller's promise.
        let rows = array!(v in 4 => unsafe { job.bytes(s, v * Avx2::LANES, start + at) });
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
fn interleave(s: Avx2, [a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let (even, odd) = (s.zip(a, c), s.zip(b, d));
    let ([a, b], [c, d]) = (s.zip(even[0], odd[0]), s.zip(even[1], odd[1]));
    [a, b, c, d]
}

/// The low byte of the sum of each row's 32 picks, and their mean. Widening them would take half as much again.
#[inline(always)]
fn look_up(s: Avx2, tables: &Tables, block: &Turned, ahead: &mut Thirds) -> [__m256i; 2] {
    let (mut low, mut of_words) = (s.splat_word(0), [s.splat_word(0); 4]);
    unroll!(word in [0, 1, 2, 3] {
        ahead.fetch(s);
        let mut of_bytes = [s.splat_word(0); 4];
        unroll!(byte in [0, 1, 2, 3] {
            let at = 4 * word + byte;
            let [first, second] = array!(half in 2 => {
                s.shuffle(s.splat_bytes(tables.agreeing[2 * at + half]), s.field(block[2 + at], 4 * half, 4))
            });
            (low, of_bytes[byte]) = (s.add_bytes(low, s.add_bytes(first, second)), s.mean(first, second));
            s.settle_words(&mut low);
        });
        of_words[word] = mean_of_four(s, of_bytes);
        s.settle_words(&mut of_words[word]);
    });
    [low, mean_of_four(s, of_words)]
}

#[inline(always)]
fn mean_of_four(s: Avx2, [a, b, c, d]: [__m256i; 4]) -> __m256i {
    s.mean(s.mean(a, b), s.mean(c, d))
}

/// The sums as words. `mean` is a 32nd of one, and at most 2.5 more for its five roundings. So without the top three
/// bits of the `low` byte it is eight times the high byte, and less than four more.
#[inline(always)]
fn exact_sums(s: Avx2, low: __m256i, mean: __m256i) -> [__m256i; 4] {
    let high = s.field(s.subtract(mean, s.field(low, 5, 3)), 3, 5);
    let [first, last] = s.zip(low, high);
    let ([a, b], [c, d]) = (s.extend(first), s.extend(last));
    [a, b, c, d]
}

/// From their `low` and `high` bytes.
#[inline(always)]
fn scales(s: Avx2, low: __m256i, high: __m256i) -> [__m256; 4] {
    let halves = s.zip(low, high);
    let ([a, b], [c, d]) = (s.widen(halves[0]), s.widen(halves[1]));
    [a, b, c, d]
}

impl Avx2 {
    intrinsics! {
        // The bytes of `a` and `b` by turns, within each 16.
        fn zip(a: __m256i, b: __m256i) -> [__m256i; 2] = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
        // The first four u16 of each 16 bytes as words, and the last four.
        fn extend(a: __m256i) -> [__m256i; 2] =
            [_mm256_unpacklo_epi16(a, _mm256_setzero_si256()), _mm256_unpackhi_epi16(a, _mm256_setzero_si256())];
        fn subtract(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi8(a, b);
        // Rounded up.
        fn mean(a: __m256i, b: __m256i) -> __m256i = _mm256_avg_epu8(a, b);
    }
}

/// Fetches the next band in three streams, which is faster than in one or in four.
struct Thirds([*const u8; 3]);

impl Thirds {
    /// While the stretch at byte `start` of each row is read.
    #[inline(always)]
    fn new(s: Avx2, job: Job, start: usize) -> Thirds {
        // The streams are too short to hide the look-up of a page. So the band after the next has its pages touched.
        for half in 0..2 {
            s.prefetch(job.next, job.weights.len() + BAND * start + half * STRETCH_BYTES / 2);
        }
        let first = job.next.wrapping_add(BAND * start / 3);
        Thirds(array!(third in 3 => first.wrapping_add(third * (job.weights.len() / 3))))
    }

    #[inline(always)]
    fn fetch(&mut self, s: Avx2) {
        let [first, second, third] = self.0;
        s.prefetch(first, 0);
        self.0 = [second, third, first.wrapping_add(STRETCH_BYTES.div_ceil(FETCHES))];
    }
}
