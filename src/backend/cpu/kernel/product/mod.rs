//! A band of quantised rows times int8 activations.
//!
//! Every kernel here gives the scalar one's bits: a span's integer sum is exact, and each output
//! takes its spans in order, as `sum = fma(dot * activation scale, weight scale, sum)`. In a coding
//! by block it is the block's sum that is exact, and it is added in the same way, after the block's minimums.

mod ahead;
mod by_block;
mod decode;
mod few;
mod multiplier;
pub mod one_bit;
mod prefill;

pub use ahead::Ahead;
pub use decode::decode;
pub use few::few;
pub use multiplier::{DotTile, Multiplier};
pub use prefill::{NextTile, Panel, Tile, prefill};

use anyhow::Result;

use super::super::buffer::Buffer;
use super::formats::{self, Coding, Format, InPlace, Unpacked, Visitor};
use super::simd::{Integers, unroll};
use super::{BAND, Input, MAX_TILE, Quantised, Scaling};
use crate::quant::{GROUP, Type};
use one_bit::KeptTables;
use prefill::PANEL_BYTES;

/// One token's outputs for a band.
pub type Sums = [f32; BAND];

/// Inputs whose sizes agree, which is what the kernels' pointer reads rest on.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub(super) kind: Type,
    /// `BAND` whole rows.
    pub(super) weights: &'a [u8],
    /// `[tile][group][token]`.
    pub(super) activations: &'a [Quantised],
    pub(super) groups: usize,
    pub(super) tokens: usize,
    /// The band that is likely to come next. It is only fetched.
    pub(super) next: *const u8,
    filling: u64,
}

impl<'a> Job<'a> {
    #[inline(always)]
    pub fn new(kind: Type, columns: usize, weights: &'a [u8], input: &Input<'a>) -> Self {
        assert_eq!(kind.bytes_for(columns).map(|row| row * BAND), Some(weights.len()));
        let (&Input { tokens, filling, .. }, activations) = (input, input.quantised[Scaling::of(kind) as usize]);
        Job { kind, weights, activations, groups: columns / GROUP, tokens, next: weights.as_ptr_range().end, filling }
    }

    /// Without a `next` band, it is the one that lies behind this one.
    #[inline(always)]
    pub fn followed_by(self, next: Option<&u8>) -> Self {
        Job { next: next.map_or(self.next, std::ptr::from_ref), ..self }
    }

    /// Where byte `at` is, counting on into the next band.
    #[inline(always)]
    fn address(&self, at: usize) -> *const u8 {
        match at.checked_sub(self.weights.len()) {
            Some(beyond) => self.next.wrapping_add(beyond),
            None => self.weights.as_ptr().wrapping_add(at),
        }
    }

    #[inline(always)]
    pub(super) fn stride(&self) -> usize {
        self.weights.len() / BAND
    }

    /// Block `block` of the vector of rows that starts at `row`.
    ///
    /// # Safety
    /// `W` must be the job's format, and the rows and the block must lie in the band.
    #[inline(always)]
    pub(super) unsafe fn blocks<S: Integers, W: Format>(&self, s: S, row: usize, block: usize) -> InPlace<S> {
        // SAFETY: the caller's promise.
        unsafe { self.bytes(s, row, block * W::KIND.block_bytes()) }
    }

    /// The same from byte `at` on.
    ///
    /// # Safety
    /// The rows must lie in the band, and have all that is read of them.
    #[inline(always)]
    pub(super) unsafe fn bytes<S: Integers>(&self, s: S, row: usize, at: usize) -> InPlace<S> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut first = self.weights.as_ptr().add(row * self.stride() + at);
            // No instruction. Left to itself the compiler steps a pointer for each row, more than there are registers.
            std::arch::asm!("/* {} */", inout(reg) first, options(pure, readonly, nostack));
            InPlace::new(s, first, self.stride())
        }
    }
}

/// What a thread's kernels keep outside the registers.
pub struct Memory {
    pub(super) panel: Buffer<u8>,
    pub(super) tables: KeptTables,
}

impl Memory {
    /// For rows of at most `columns`.
    pub fn new(columns: usize) -> Result<Memory> {
        Ok(Memory { panel: Buffer::new(PANEL_BYTES)?, tables: KeptTables::new(columns)? })
    }

    pub fn bytes(columns: usize) -> usize {
        PANEL_BYTES + KeptTables::bytes(columns)
    }
}

/// Picks the kernel for the job's format and number of tokens.
pub fn run<S: Integers>(s: S, job: &Job, memory: &mut Memory, out: &mut [Sums]) {
    struct Run<'a, S>(S, &'a Job<'a>, &'a mut Memory, &'a mut [Sums]);
    impl<S: Integers> Visitor for Run<'_, S> {
        #[rustfmt::skip]
        fn visit<W: Format>(self) {
            let Run(s, job, memory, out) = self;
            match job.tokens {
                1 if const { matches!(W::KIND, Type::Q1_0) } => s.decode_bits(job, memory, &mut out[0]),
                1 => s.enter(#[inline(always)] || s.decode_one::<W>(*job, &mut out[0])),
                2..=MAX_TILE => s.enter(#[inline(always)] || s.few::<W>(*job, out)),
                _ => s.prefill::<W>(*job, &mut memory.panel, out),
            }
        }
    }
    formats::visit(job.kind, Run(s, job, memory, out));
}

/// Adds one span, whose integer sums are `dot`, to `sum`.
#[inline(always)]
pub fn add_span<S: Integers>(
    s: S,
    (coding, span): (Coding, usize),
    dot: S::I,
    weights: &Unpacked<S>,
    token: &Quantised,
    sum: S::F,
) -> S::F {
    add_minimums(s, (coding, span), weights, token, add_exact(s, dot, weights.scales[span], token, sum))
}

/// Adds the integer sums of a span or a block, whose weights have `scales`, to `sum`.
#[inline(always)]
pub fn add_exact<S: Integers>(s: S, exact: S::I, scales: S::F, token: &Quantised, sum: S::F) -> S::F {
    s.fma(s.mul(s.to_float(exact), s.splat(token.scale)), scales, sum)
}

#[inline(always)]
pub fn add_minimums<S: Integers>(
    s: S,
    (coding, span): (Coding, usize),
    weights: &Unpacked<S>,
    token: &Quantised,
    sum: S::F,
) -> S::F {
    if coding.minimums { s.fma(s.splat(token.total(coding, span)), weights.minimums[span], sum) } else { sum }
}

/// Adds one group of `R` vectors of rows and `T` tokens to `sums`.
#[inline(always)]
fn add_group<S: Integers, W: Format, const R: usize, const T: usize>(
    s: S,
    coding: Coding,
    weights: &[Unpacked<S>; R],
    tokens: &[Quantised; T],
    sums: &mut [[S::F; R]; T],
) {
    unroll!(span in [0, 1] {
    if const { span < W::CODING.spans } {
            let dots = s.dot::<W, R, T>(coding, span, weights, tokens);
            for t in 0..T {
                for r in 0..R {
                    sums[t][r] = add_span(s, (coding, span), dots[t][r], &weights[r], &tokens[t], sums[t][r]);
                }
            }
        }
    });
}
