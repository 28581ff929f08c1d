//! Attention of some queries over one head's f16 cache, with a running softmax.
//!
//! Blocks start at fixed positions and a hidden position adds exactly zero, so a query's result
//! does not depend on the queries beside it.

use std::ops::Range;

use half::f16;

use super::simd::{Floats, array};
use super::vector::{MAX_LANES, exp};

/// Positions between two softmax updates. A cache holds whole blocks.
pub const BLOCK: usize = 64;
/// Keys are stored `[position / KEY_TILE][index][position % KEY_TILE]`, so that lanes are positions.
pub const KEY_TILE: usize = MAX_LANES;
pub const MAX_QUERIES: usize = 48;
/// Queries that share each load of keys and values.
const TILE: usize = 6;

/// One head's ring of positions.
#[derive(Clone, Copy)]
pub struct HeadCache<'a> {
    pub keys: &'a [f16],
    /// `[position][index]`.
    pub values: &'a [f16],
    /// A head's length, padded with zeros to a multiple of `MAX_LANES`. Queries and results have it too.
    pub size: usize,
}

/// A query's softmax so far.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    total: f32,
}

/// Query `i`, already scaled, sees the positions `visible[i]`. These ranges never move backwards.
pub fn attend<S: Floats>(s: S, cache: HeadCache, queries: &[f32], visible: &[Range<usize>], out: &mut [f32]) {
    let (size, count) = (cache.size, visible.len());
    assert!(size.is_multiple_of(MAX_LANES) && queries.len() == count * size && out.len() == count * size);
    let capacity = cache.values.len() / size;
    let softmax = &mut [Softmax { largest: f32::MIN, total: 0.0 }; MAX_QUERIES][..count];
    out.fill(0.0);
    for start in (visible[0].start / BLOCK * BLOCK..visible[count - 1].end).step_by(BLOCK) {
        let slots = start % capacity * size..(start % capacity + BLOCK) * size;
        let cache = HeadCache { keys: &cache.keys[slots.clone()], values: &cache.values[slots], size };
        for first in (0..count).step_by(TILE) {
            let tile = first..count.min(first + TILE);
            let floats = tile.start * size..tile.end * size;
            let block = Block { cache, start, queries: &queries[floats.clone()], visible: &visible[tile.clone()] };
            let (softmax, out) = (&mut softmax[tile], &mut out[floats]);
            match softmax.len() {
                1 => block.run::<S, 1>(s, softmax, out),
                2 => block.run::<S, 2>(s, softmax, out),
                3 => block.run::<S, 3>(s, softmax, out),
                4 => block.run::<S, 4>(s, softmax, out),
                5 => block.run::<S, 5>(s, softmax, out),
                _ => block.run::<S, TILE>(s, softmax, out),
            }
        }
    }
    for (out, softmax) in out.chunks_exact_mut(size).zip(softmax) {
        super::vector::scale(out, 1.0 / softmax.total);
    }
}

/// One block of the cache and one tile of queries.
#[derive(Clone, Copy)]
struct Block<'a> {
    cache: HeadCache<'a>,
    start: usize,
    queries: &'a [f32],
    visible: &'a [Range<usize>],
}

impl Block<'_> {
    #[rustfmt::skip]
    fn run<S: Floats, const Q: usize>(self, s: S, softmax: &mut [Softmax], out: &mut [f32]) {
        if const { S::REGISTERS == 32 || Q <= 2 } {
            s.enter(#[inline(always)] || self.add::<S, Q, 4>(s, softmax, out));
        } else {
            s.enter(#[inline(always)] || self.add::<S, Q, 2>(s, softmax, out));
        }
    }

    /// The part of `positions` in this block, counted from its start.
    #[inline(always)]
    fn within(&self, positions: Range<usize>) -> Range<usize> {
        let clamp = |position: usize| position.saturating_sub(self.start).min(BLOCK);
        clamp(positions.start)..clamp(positions.end)
    }

    #[inline(always)]
    fn add<S: Floats, const Q: usize, const R: usize>(self, s: S, softmax: &mut [Softmax], out: &mut [f32]) {
        let (size, step) = (self.cache.size, R * S::LANES);
        let seen = self.within(self.visible[0].start..self.visible[Q - 1].end);
        if seen.is_empty() {
            return;
        }
        let mut scores = [[0.0; BLOCK]; Q];
        for at in (seen.start / step * step..seen.end).step_by(step) {
            let offset = |position: usize| position / KEY_TILE * KEY_TILE * size + position % KEY_TILE;
            let keys = array!(r in R => self.cache.keys[offset(at + r * S::LANES)..].as_ptr());
            let queries = array!(q in Q => self.queries[q * size..][..size].as_ptr());
            // SAFETY: a key tile has `size` rows of `KEY_TILE`, and `step` divides a row of scores.
            unsafe {
                let sums = multiply(s, queries, keys, KEY_TILE, size, [[s.splat(0.0); R]; Q]);
                store(s, sums, scores.as_flattened_mut()[at..].as_mut_ptr(), BLOCK);
            }
        }
        for (q, out) in out.chunks_exact_mut(size).enumerate() {
            let shrink = softmax[q].weigh(s, &mut scores[q], self.within(self.visible[q].clone()));
            super::vector::scale(out, shrink);
        }
        let whole = size / step * step;
        for at in (0..whole).step_by(step) {
            self.mix::<S, Q, R>(s, &scores, seen.clone(), at, out);
        }
        for at in (whole..size).step_by(S::LANES) {
            self.mix::<S, Q, 1>(s, &scores, seen.clone(), at, out);
        }
    }

    /// Adds the weighted values to `R` vectors of each result, from index `at` on.
    #[inline(always)]
    fn mix<S: Floats, const Q: usize, const R: usize>(
        self,
        s: S,
        weights: &[[f32; BLOCK]; Q],
        seen: Range<usize>,
        at: usize,
        out: &mut [f32],
    ) {
        let size = self.cache.size;
        assert!(at + R * S::LANES <= size && out.len() == Q * size);
        let values = self.cache.values[seen.start * size..seen.end * size].as_ptr();
        let weights = array!(q in Q => weights[q][seen.clone()].as_ptr());
        // SAFETY: the vectors lie within a row, as asserted, and there is a row for each position seen.
        unsafe {
            let out = out.as_mut_ptr().add(at);
            let sums = array!(q in Q => array!(r in R => s.load(out.add(q * size + r * S::LANES))));
            let values = array!(r in R => values.add(at + r * S::LANES));
            store(s, multiply(s, weights, values, size, seen.len(), sums), out, size);
        }
    }
}

impl Softmax {
    /// Turns scores into weights, zero outside `visible`. Returns the factor for what was summed before.
    #[inline(always)]
    fn weigh<S: Floats>(&mut self, s: S, scores: &mut [f32; BLOCK], visible: Range<usize>) -> f32 {
        if visible.len() < BLOCK {
            scores[..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..].fill(f32::NEG_INFINITY);
        }
        let mut lanes = s.splat(self.largest);
        for scores in scores.chunks_exact(S::LANES) {
            // SAFETY: the chunk is one vector long.
            lanes = s.max(lanes, unsafe { s.load(scores.as_ptr()) });
        }
        let (largest, mut total) = (s.largest(lanes), s.splat(0.0));
        for scores in scores.chunks_exact_mut(S::LANES) {
            // SAFETY: the chunk is one vector long.
            unsafe {
                let weights = exp(s, s.add(s.load(scores.as_ptr()), s.splat(-largest)));
                s.store(scores.as_mut_ptr(), weights);
                total = s.add(total, weights);
            }
        }
        let shrink = if largest == self.largest { 1.0 } else { s.largest(exp(s, s.splat(self.largest - largest))) };
        *self = Softmax { largest, total: self.total * shrink + s.sum(total) };
        shrink
    }
}

/// `sums[q][r] += a[q][k] * b[r][k * stride..]` for each `k` below `depth`, all of which must be readable.
#[inline(always)]
unsafe fn multiply<S: Floats, const Q: usize, const R: usize>(
    s: S,
    a: [*const f32; Q],
    b: [*const f16; R],
    stride: usize,
    depth: usize,
    mut sums: [[S::F; R]; Q],
) -> [[S::F; R]; Q] {
    for k in 0..depth {
        // SAFETY: the caller's promise.
        let b = array!(r in R => unsafe { s.load_f16(b[r].add(k * stride).cast()) });
        for q in 0..Q {
            // SAFETY: the caller's promise.
            let a = s.splat(unsafe { *a[q].add(k) });
            for r in 0..R {
                sums[q][r] = s.fma(a, b[r], sums[q][r]);
            }
        }
    }
    sums
}

/// `to` must have `Q` rows, `stride` apart, of `R` vectors.
#[inline(always)]
unsafe fn store<S: Floats, const Q: usize, const R: usize>(s: S, sums: [[S::F; R]; Q], to: *mut f32, stride: usize) {
    for (q, sums) in sums.iter().enumerate() {
        for (r, &sum) in sums.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { s.store(to.add(q * stride + r * S::LANES), sum) };
        }
    }
}
