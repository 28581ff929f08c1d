//! Attention of some queries over one head's cache, with a running softmax.
//!
//! Blocks start at fixed positions and a hidden position adds exactly zero, so a query's result
//! does not depend on the queries beside it.

use std::ops::Range;

use half::f16;

use super::coded::{CodedGroup, Scoring};
use super::simd::{Floats, array};
use super::vector::{Curve, MAX_LANES, exp};
use super::{Kernels, Quantised, Scaling};
use crate::backend::{CacheType, KEYS, VALUES};
use crate::quant::GROUP;

/// Positions between two softmax updates. A cache holds whole blocks.
pub const BLOCK: usize = 64;
/// Keys in f16 are stored `[position / KEY_TILE][index][position % KEY_TILE]`, so that lanes are positions.
pub const KEY_TILE: usize = MAX_LANES;
pub const MAX_QUERIES: usize = 48;
/// Queries that share each load of keys and values.
const TILE: usize = 6;
/// Bytes by which f16 keys and values are fetched ahead. They are read in strides, which hardware follows badly.
const AHEAD: usize = 16 << 10;

/// One head's ring of positions. In Q8_0 each block of it is a [`CodedGroup`] for each 32 indices.
#[derive(Clone, Copy)]
pub struct HeadCache<'a> {
    pub keys: &'a [u8],
    /// In f16, `[position][index]`.
    pub values: &'a [u8],
    pub types: [CacheType; 2],
    /// A head's length, padded with zeros to whole vectors and groups. Queries and results have it too.
    pub size: usize,
}

/// Query `i`, already scaled, sees the positions `visible[i]`. These ranges never move backwards.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub floats: &'a [f32],
    pub visible: &'a [Range<usize>],
    /// For each query, one more score in its softmax.
    pub sinks: Option<&'a [f32]>,
    pub soft_cap: Option<f32>,
}

/// A query's softmax so far.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    total: f32,
}

pub fn attend<S: Floats>(s: S, cache: HeadCache, queries: Queries, spare: &mut [f32], out: &mut [f32]) {
    let Queries { floats: queries, visible, sinks, soft_cap } = queries;
    let (size, count) = (cache.size, visible.len());
    assert!(size.is_multiple_of(MAX_LANES) && queries.len() == count * size && out.len() == count * size);
    assert!(size.is_multiple_of(GROUP) || !cache.types.contains(&CacheType::Q8_0));
    let [key_bytes, value_bytes] = cache.types.map(|kind| kind.bytes(size));
    let capacity = cache.keys.len() / key_bytes;
    let groups = if cache.types[KEYS] == CacheType::Q8_0 { size / GROUP } else { 0 };
    let quantised = bytemuck::cast_slice_mut(&mut spare[..count * groups * size_of::<Quantised>() / size_of::<f32>()]);
    if groups > 0 {
        s.quantise(queries, 1, Scaling::Group, quantised);
    }
    let softmax = &mut [Softmax { largest: f32::MIN, total: 0.0 }; MAX_QUERIES][..count];
    for (softmax, &sink) in softmax.iter_mut().zip(sinks.unwrap_or_default()) {
        *softmax = Softmax { largest: sink, total: 1.0 };
    }
    out.fill(0.0);
    for start in (visible[0].start / BLOCK * BLOCK..visible[count - 1].end).step_by(BLOCK) {
        let keys = &cache.keys[start % capacity * key_bytes..][..BLOCK * key_bytes];
        let values = &cache.values[start % capacity * value_bytes..][..BLOCK * value_bytes];
        for first in (0..count).step_by(TILE) {
            let tile = first..count.min(first + TILE);
            let floats = tile.start * size..tile.end * size;
            let block = Block {
                cache: HeadCache { keys, values, ..cache },
                start,
                queries: &queries[floats.clone()],
                quantised: &quantised[tile.start * groups..tile.end * groups],
                visible: &visible[tile.clone()],
                soft_cap,
            };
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
    /// The queries again, if the keys are Q8_0.
    quantised: &'a [Quantised],
    visible: &'a [Range<usize>],
    soft_cap: Option<f32>,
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
        let seen = self.within(self.visible[0].start..self.visible[Q - 1].end);
        if seen.is_empty() {
            return;
        }
        let mut scores = [[0.0; BLOCK]; Q];
        match self.cache.types[KEYS] {
            CacheType::F16 => self.score::<S, Q, R>(s, seen.clone(), &mut scores),
            CacheType::Q8_0 => {
                let keys = bytemuck::cast_slice(self.cache.keys);
                s.score_codes(Scoring { keys, queries: self.quantised, seen: seen.clone() }, &mut scores);
            }
        }
        if let Some(cap) = self.soft_cap {
            s.activate(Curve::SoftCap(cap), scores.as_flattened_mut());
        }
        for (q, out) in out.chunks_exact_mut(self.cache.size).enumerate() {
            let shrink = softmax[q].weigh(s, &mut scores[q], self.within(self.visible[q].clone()));
            super::vector::scale(out, shrink);
        }
        match self.cache.types[VALUES] {
            CacheType::F16 => self.mix_halves::<S, Q, R>(s, &scores, seen, out),
            CacheType::Q8_0 => {
                if const { R * S::LANES > GROUP } {
                    self.mix_codes::<S, Q, 2>(s, &scores, seen, out);
                } else {
                    self.mix_codes::<S, Q, R>(s, &scores, seen, out);
                }
            }
        }
    }

    #[inline(always)]
    fn score<S: Floats, const Q: usize, const R: usize>(
        self,
        s: S,
        seen: Range<usize>,
        scores: &mut [[f32; BLOCK]; Q],
    ) {
        let (size, step) = (self.cache.size, R * S::LANES);
        let keys: &[f16] = bytemuck::cast_slice(self.cache.keys);
        for at in (seen.start / step * step..seen.end).step_by(step) {
            let offset = |position: usize| position / KEY_TILE * KEY_TILE * size + position % KEY_TILE;
            let keys = array!(r in R => keys[offset(at + r * S::LANES)..].as_ptr());
            let queries = array!(q in Q => self.queries[q * size..][..size].as_ptr());
            // SAFETY: a key tile has `size` rows of `KEY_TILE`, and `step` divides a row of scores.
            unsafe {
                let sums = multiply(s, queries, keys, KEY_TILE, size, [[s.splat(0.0); R]; Q]);
                store(s, sums, scores.as_flattened_mut()[at..].as_mut_ptr(), BLOCK);
            }
        }
    }

    #[inline(always)]
    fn mix_halves<S: Floats, const Q: usize, const R: usize>(
        self,
        s: S,
        weights: &[[f32; BLOCK]; Q],
        seen: Range<usize>,
        out: &mut [f32],
    ) {
        let size = self.cache.size;
        let values = Values::<f16> { rows: bytemuck::cast_slice(self.cache.values), width: size, first: 0, seen };
        let whole = size / (R * S::LANES) * (R * S::LANES);
        for at in (0..whole).step_by(R * S::LANES) {
            values.mix::<S, Q, R>(s, weights, at, out);
        }
        for at in (whole..size).step_by(S::LANES) {
            values.mix::<S, Q, 1>(s, weights, at, out);
        }
    }

    #[inline(always)]
    fn mix_codes<S: Floats, const Q: usize, const R: usize>(
        self,
        s: S,
        weights: &[[f32; BLOCK]; Q],
        seen: Range<usize>,
        out: &mut [f32],
    ) {
        let mut scaled = [[0.0; BLOCK]; Q];
        for (g, group) in bytemuck::cast_slice::<u8, CodedGroup>(self.cache.values).iter().enumerate() {
            group.scaled(s, weights, &mut scaled);
            let values = Values { rows: &group.codes, width: GROUP, first: g * GROUP, seen: seen.clone() };
            for at in (0..GROUP).step_by(R * S::LANES) {
                values.mix::<S, Q, R>(s, &scaled, at, out);
            }
        }
    }
}

/// What a cache holds that a vector of floats can be loaded from.
trait Element {
    /// There must be `LANES` values behind the pointer.
    unsafe fn load<S: Floats>(s: S, from: *const Self) -> S::F;

    /// A [`CodedGroup`] fetches ahead by itself.
    #[inline(always)]
    fn fetch<S: Floats>(_s: S, _at: *const Self) {}
}

impl Element for f16 {
    #[inline(always)]
    unsafe fn load<S: Floats>(s: S, from: *const f16) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { s.load_f16(from.cast()) }
    }

    #[inline(always)]
    fn fetch<S: Floats>(s: S, at: *const f16) {
        s.prefetch(at.cast(), AHEAD);
    }
}

impl Element for i8 {
    #[inline(always)]
    unsafe fn load<S: Floats>(s: S, from: *const i8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { s.load_i8(from) }
    }
}

/// A row for each position of a block, with `width` of a value's indices from `first` on.
struct Values<'a, E> {
    rows: &'a [E],
    width: usize,
    first: usize,
    seen: Range<usize>,
}

impl<E: Element> Values<'_, E> {
    /// Adds `R` vectors of the weighted rows, from column `at` on, to each result.
    #[inline(always)]
    fn mix<S: Floats, const Q: usize, const R: usize>(
        &self,
        s: S,
        weights: &[[f32; BLOCK]; Q],
        at: usize,
        out: &mut [f32],
    ) {
        let Values { rows, width, first, ref seen } = *self;
        let size = out.len() / Q;
        assert!(at + R * S::LANES <= width && first + width <= size);
        let values = rows[seen.start * width..seen.end * width].as_ptr();
        let weights = array!(q in Q => weights[q][seen.clone()].as_ptr());
        // SAFETY: the vectors lie within a row and a result, as asserted, and there is a row for each position seen.
        unsafe {
            let out = out.as_mut_ptr().add(first + at);
            let sums = array!(q in Q => array!(r in R => s.load(out.add(q * size + r * S::LANES))));
            let values = array!(r in R => values.add(at + r * S::LANES));
            store(s, multiply(s, weights, values, width, seen.len(), sums), out, size);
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
unsafe fn multiply<S: Floats, E: Element, const Q: usize, const R: usize>(
    s: S,
    a: [*const f32; Q],
    b: [*const E; R],
    stride: usize,
    depth: usize,
    mut sums: [[S::F; R]; Q],
) -> [[S::F; R]; Q] {
    for k in 0..depth {
        // SAFETY: the caller's promise.
        let b = array!(r in R => unsafe {
            if (r * S::LANES).is_multiple_of(KEY_TILE) {
                E::fetch(s, b[r].add(k * stride));
            }
            E::load(s, b[r].add(k * stride))
        });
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
