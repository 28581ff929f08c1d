//! The CPU's kernels. They neither allocate nor schedule, and are safe to call.
#![allow(unsafe_code)]
// Counted loops over small arrays are what the compiler turns into registers.
#![allow(clippy::needless_range_loop)]

mod attend;
mod coarse;
mod coded;
mod delta;
mod float_product;
mod formats;
mod isa;
mod product;
mod quantise;
mod simd;
pub mod vector;

pub use attend::{BLOCK, HeadCache, KEY_TILE, MAX_QUERIES, Queries};
pub use coarse::{CoarseGroup, pack as pack_coarse};
pub use coded::{CodedGroup, WORD};
pub use delta::DeltaStep;
pub use isa::Isa;
pub use product::Sums;
pub use quantise::{Quantised, Scaling};
pub use vector::Curve;

use anyhow::Result;

use super::buffer::Buffer;
use crate::backend::CacheType;
use crate::model::{Matrix, Norm};
use product::Memory;
use simd::Floats;

/// Rows of a matrix in one unit of work: the outputs that make one group of the next product's input.
pub const BAND: usize = crate::quant::GROUP;
/// No tile has more tokens. A batch of up to so many is one tile, and is multiplied straight from the file's layout.
pub const MAX_TILE: usize = 16;

/// Some tokens' activations, in the forms that the matrices to come need.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub tokens: usize,
    /// A row for each token.
    pub floats: &'a [f32],
    /// What `Kernels::quantise` made of each tile in turn, for each [`Scaling`].
    pub quantised: [&'a [Quantised]; Scaling::ALL.len()],
    /// Must change whenever `quantised` is written anew: a [`Scratch`] keeps what it has made of it.
    pub filling: u64,
}

/// A band of a matrix.
#[derive(Clone, Copy)]
pub struct Band<'a> {
    pub index: usize,
    /// Where the weights start that the thread is likely to multiply next. `None` stands for the matrix's next band.
    next: Option<&'a u8>,
}

impl Band<'_> {
    pub fn new(index: usize) -> Self {
        Band { index, next: None }
    }

    /// Names the band that is likely to come next. A quantised kernel fetches as many bytes of it as this one has.
    pub fn followed_by(self, matrix: &Matrix, index: usize) -> Band<'_> {
        Band { index: self.index, next: matrix.data().get(index * BAND * matrix.row_bytes()) }
    }
}

/// One thread's room for a product.
pub struct Scratch {
    memory: Memory,
    /// The last rows of a matrix, padded to a whole band.
    short_band: Buffer<u8>,
}

impl Scratch {
    /// For matrices whose rows have at most `columns` weights, in at most `row_bytes`.
    pub fn new(columns: usize, row_bytes: usize) -> Result<Scratch> {
        Ok(Scratch { memory: Memory::new(columns)?, short_band: Buffer::new(BAND * row_bytes)? })
    }

    pub fn bytes(columns: usize, row_bytes: usize) -> usize {
        Memory::bytes(columns) + BAND * row_bytes
    }
}

pub trait Kernels: Send + Sync {
    /// Tokens in each tile of a batch of `tokens`.
    fn tile(&self, tokens: usize) -> usize;
    /// Quantises one tile, a row for each token, of a batch of `tokens`. `out` has room for a whole tile.
    fn quantise(&self, values: &[f32], tokens: usize, scaling: Scaling, out: &mut [Quantised]);
    /// Multiplies one band of `matrix`. `out` has room for whole tiles.
    fn product(&self, matrix: &Matrix, band: Band, input: &Input, scratch: &mut Scratch, out: &mut [Sums]);
    /// As `product`, for a band that is made of these `rows`.
    fn product_of_rows(&self, matrix: &Matrix, rows: &[u32], input: &Input, scratch: &mut Scratch, out: &mut [Sums]);
    /// For each row of a band of the head's coarse copy, the sum of its codes times one token.
    fn coarse_product(&self, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums);
    /// `spare` is scratch as long as the queries, and aligned to 16 bytes.
    fn attend(&self, cache: HeadCache, queries: Queries, spare: &mut [f32], out: &mut [f32]);
    fn normalise(&self, norm: &Norm, values: &mut [f32]);
    fn activate(&self, curve: Curve, values: &mut [f32]);
    /// A head's key or value in the exported form. `out` is aligned as f16.
    fn encode(&self, kind: CacheType, values: &[f32], out: &mut [u8]);
    fn delta_step(&self, input: &DeltaStep, state: &mut [f32], out: &mut [f32]);
    fn argmax(&self, values: &[f32]) -> Option<usize>;
}

#[rustfmt::skip]
impl<S: Floats> Kernels for S {
    fn tile(&self, tokens: usize) -> usize {
        const { assert!(S::TILE <= MAX_TILE) };
        if tokens <= MAX_TILE { tokens } else { S::TILE }
    }

    fn quantise(&self, values: &[f32], tokens: usize, scaling: Scaling, out: &mut [Quantised]) {
        let tile = self.tile(tokens);
        self.enter(#[inline(always)] || quantise::quantise(*self, values, tile, scaling, out));
    }

    fn product(&self, matrix: &Matrix, band: Band, input: &Input, scratch: &mut Scratch, out: &mut [Sums]) {
        let band_bytes = BAND * matrix.row_bytes();
        let rest = &matrix.data()[band.index * band_bytes..];
        let mut weights = &rest[..band_bytes.min(rest.len())];
        if weights.len() < band_bytes && !matrix.kind().is_float() {
            scratch.short_band[..weights.len()].copy_from_slice(weights);
            weights = &scratch.short_band[..band_bytes];
        }
        multiply_band(*self, matrix, weights, band.next, input, &mut scratch.memory, out);
    }

    fn product_of_rows(&self, matrix: &Matrix, rows: &[u32], input: &Input, scratch: &mut Scratch, out: &mut [Sums]) {
        let band = &mut scratch.short_band[..BAND * matrix.row_bytes()];
        // The rows lie apart, so all are asked for before the first is waited for.
        for row in rows.iter().map(|&row| matrix.row(row as usize)) {
            (0..row.len().min(256)).step_by(64).for_each(|line| self.prefetch(row.as_ptr(), line));
        }
        for (place, &row) in band.chunks_exact_mut(matrix.row_bytes()).zip(rows) {
            place.copy_from_slice(matrix.row(row as usize));
        }
        multiply_band(*self, matrix, band, None, input, &mut scratch.memory, out);
    }

    fn coarse_product(&self, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums) {
        self.coarse_band(groups, token, out);
    }

    fn attend(&self, cache: HeadCache, queries: Queries, spare: &mut [f32], out: &mut [f32]) {
        attend::attend(*self, cache, queries, spare, out);
    }

    fn normalise(&self, norm: &Norm, values: &mut [f32]) {
        self.enter(#[inline(always)] || vector::normalise(norm, values));
    }

    fn activate(&self, curve: Curve, values: &mut [f32]) {
        self.enter(#[inline(always)] || vector::activate(*self, curve, values));
    }

    fn encode(&self, kind: CacheType, values: &[f32], out: &mut [u8]) {
        match kind {
            CacheType::F16 => self.enter(#[inline(always)] || vector::narrow(*self, values, bytemuck::cast_slice_mut(out))),
            CacheType::Q8_0 => self.enter(#[inline(always)] || quantise::q8_0(values, out)),
        }
    }

    fn delta_step(&self, input: &DeltaStep, state: &mut [f32], out: &mut [f32]) {
        self.enter(#[inline(always)] || delta::step(input, state, out));
    }

    fn argmax(&self, values: &[f32]) -> Option<usize> {
        self.enter(#[inline(always)] || vector::argmax(values))
    }
}

/// `weights` are rows in the format of `matrix`.
fn multiply_band<S: Floats>(
    s: S,
    matrix: &Matrix,
    weights: &[u8],
    next: Option<&u8>,
    input: &Input,
    memory: &mut Memory,
    out: &mut [Sums],
) {
    let kind = matrix.kind();
    let columns = matrix.columns();
    if kind.is_float() {
        return float_product::run(s, kind, columns, weights, &input.floats[..input.tokens * columns], out);
    }
    let job = product::Job::new(kind, columns, weights, input);
    s.quantised_product(&job.followed_by(next), memory, out);
}
