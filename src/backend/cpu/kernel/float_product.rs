//! A band of F32, F16 or BF16 rows times f32 activations.
//!
//! Lanes run along the row and are summed after every `STRETCH` columns, whatever the tile, so a
//! token's result does not depend on its batch.

use std::ops::Range;

use super::MAX_TILE;
use super::product::Sums;
use super::simd::{Floats, array};
use crate::quant::Type;

/// Columns at a time: a tile of activations stays in the first-level cache.
const STRETCH: usize = 768;
const TOKENS: usize = 6;
const LINE: usize = 64;
/// How far past the next rows a stream is fetched.
const LEAD: usize = 4096;

/// `weights` holds up to a band of rows, and `activations` a row for each token.
pub fn run<S: Floats>(s: S, kind: Type, columns: usize, weights: &[u8], activations: &[f32], out: &mut [Sums]) {
    match kind {
        Type::F32 => run_as::<S, { Type::F32 as u32 }>(s, columns, weights, activations, out),
        Type::F16 => run_as::<S, { Type::F16 as u32 }>(s, columns, weights, activations, out),
        Type::BF16 => run_as::<S, { Type::BF16 as u32 }>(s, columns, weights, activations, out),
        _ => unreachable!("{kind} is quantised"),
    }
}

#[rustfmt::skip]
fn run_as<S: Floats, const KIND: u32>(s: S, columns: usize, weights: &[u8], activations: &[f32], out: &mut [Sums]) {
    let streams = activations.len() <= MAX_TILE * columns;
    for (x, out) in activations.chunks(TOKENS * columns).zip(out.chunks_mut(TOKENS)) {
        let band = Band::<KIND> { columns, weights, activations: x, streams };
        match x.len() / columns {
            1 => s.enter(#[inline(always)] || band.multiply::<S, 4, 1>(s, out)),
            2 => s.enter(#[inline(always)] || band.multiply::<S, 4, 2>(s, out)),
            3 => s.enter(#[inline(always)] || band.multiply::<S, 4, 3>(s, out)),
            4 => band.multiply_many::<S, 4>(s, out),
            5 => band.multiply_many::<S, 5>(s, out),
            _ => band.multiply_many::<S, TOKENS>(s, out),
        }
    }
}

#[derive(Clone, Copy)]
struct Band<'a, const KIND: u32> {
    columns: usize,
    weights: &'a [u8],
    activations: &'a [f32],
    /// A few tokens wait for memory, and so take the weights in address order. More keep their activations in the cache.
    streams: bool,
}

impl<const KIND: u32> Band<'_, KIND> {
    const BYTES: usize = if KIND == Type::F32 as u32 { 4 } else { 2 };

    /// Takes as many rows at once as leave registers for `T` tokens.
    #[rustfmt::skip]
    fn multiply_many<S: Floats, const T: usize>(self, s: S, out: &mut [Sums]) {
        if const { S::REGISTERS == 32 } {
            s.enter(#[inline(always)] || self.multiply::<S, 4, T>(s, out));
        } else {
            s.enter(#[inline(always)] || self.multiply::<S, 2, T>(s, out));
        }
    }

    #[inline(always)]
    fn multiply<S: Floats, const R: usize, const T: usize>(self, s: S, out: &mut [Sums]) {
        let row_bytes = self.columns * Self::BYTES;
        let rows = self.weights.len() / row_bytes;
        let (stretches, tiles) = (self.columns.div_ceil(STRETCH), rows.div_ceil(R));
        let x = array!(t in T => &self.activations[t * self.columns..][..self.columns]);
        out[..T].fill([0.0; _]);
        for step in 0..stretches * tiles {
            let (tile, stretch) =
                if self.streams { (step / stretches, step % stretches) } else { (step % tiles, step / tiles) };
            let range = stretch * STRETCH..self.columns.min((stretch + 1) * STRETCH);
            // Meanwhile as many bytes are fetched as are used, in address order: the next rows, or the next band.
            let ahead = match self.streams {
                true => (tile + 1) * R * row_bytes + R * range.start * Self::BYTES + LEAD,
                false => self.weights.len() + (rows * range.start + tile * R * range.len()) * Self::BYTES,
            };
            let ahead = self.weights.as_ptr().wrapping_add(ahead);
            // A tile that sticks out repeats the last row.
            let w = array!(r in R => &self.weights[(tile * R + r).min(rows - 1) * row_bytes..][..row_bytes]);
            let sums = Self::tile(s, w, x, range, ahead);
            for (out, sums) in out[..T].iter_mut().zip(sums) {
                for (out, sum) in out[tile * R..][..R].iter_mut().zip(sums) {
                    *out += sum;
                }
            }
        }
    }

    #[inline(always)]
    fn tile<S: Floats, const R: usize, const T: usize>(
        s: S,
        w: [&[u8]; R],
        x: [&[f32]; T],
        range: Range<usize>,
        mut ahead: *const u8,
    ) -> [[f32; R]; T] {
        let mut lanes = [[s.splat(0.0); R]; T];
        let whole = range.end - range.len() % S::LANES;
        for at in (range.start..whole).step_by(S::LANES) {
            for line in 0..(R * S::LANES * Self::BYTES).div_ceil(LINE) {
                s.prefetch(ahead, line * LINE);
            }
            ahead = ahead.wrapping_add(R * S::LANES * Self::BYTES);
            let weights = array!(r in R => {
                let from = w[r].as_ptr().wrapping_add(at * Self::BYTES);
                // SAFETY: the range lies within every row, and a whole vector is left of it.
                unsafe {
                    match KIND {
                        _ if KIND == Type::F32 as u32 => s.load(from.cast()),
                        _ if KIND == Type::F16 as u32 => s.load_f16(from.cast()),
                        _ => s.load_bf16(from.cast()),
                    }
                }
            });
            for t in 0..T {
                // SAFETY: as for the weights.
                let x = unsafe { s.load(x[t].as_ptr().add(at)) };
                for r in 0..R {
                    lanes[t][r] = s.fma(weights[r], x, lanes[t][r]);
                }
            }
        }
        let mut sums = array!(t in T => array!(r in R => s.sum(lanes[t][r])));
        if whole < range.end {
            Self::add_columns(&w, &x, whole..range.end, sums.as_flattened_mut());
        }
        sums
    }

    /// Adds the columns that fill no vector to `sums[token][row]`.
    #[inline(never)]
    fn add_columns(w: &[&[u8]], x: &[&[f32]], columns: Range<usize>, sums: &mut [f32]) {
        let kind = Type::from_id(KIND).expect("a float type");
        for at in columns {
            for (r, row) in w.iter().enumerate() {
                let mut weight = [0.0];
                kind.decode(&row[at * Self::BYTES..][..Self::BYTES], &mut weight);
                for (sums, x) in sums.chunks_exact_mut(w.len()).zip(x) {
                    sums[r] += weight[0] * x[at];
                }
            }
        }
    }
}
