//! One value at a time: the last resort, and the oracle for the quantised products.

use half::{bf16, f16};

use super::super::coarse::{self, CoarseGroup};
use super::super::coded::Scoring;
use super::super::formats::{self, Coding, Format, Visitor};
use super::super::product::{Job, Memory, Sums};
use super::super::quantise::BLOCK_GROUPS;
use super::super::simd::Floats;
use super::super::{BLOCK, Kernels};
use crate::quant::{GROUP, Group, Type};

#[derive(Clone, Copy)]
pub struct Scalar;

impl Floats for Scalar {
    const LANES: usize = 1;
    const REGISTERS: usize = 16;
    const TILE: usize = 4;
    type F = f32;

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics! {
        fn splat(value: f32) -> f32 = value;
        #[unsafe] fn load(from: *const f32) -> f32 = from.read_unaligned();
        #[unsafe] fn load_f16(from: *const u16) -> f32 = f16::from_bits(from.read_unaligned()).to_f32();
        #[unsafe] fn load_bf16(from: *const u16) -> f32 = bf16::from_bits(from.read_unaligned()).to_f32();
        #[unsafe] fn load_i8(from: *const i8) -> f32 = f32::from(*from);
        #[unsafe] fn store(to: *mut f32, value: f32) = to.write_unaligned(value);
        #[unsafe] fn store_f16(to: *mut u16, value: f32) = to.write_unaligned(f16::from_f32(value).to_bits());
        fn add(a: f32, b: f32) -> f32 = a + b;
        fn mul(a: f32, b: f32) -> f32 = a * b;
        fn div(a: f32, b: f32) -> f32 = a / b;
        fn fma(a: f32, b: f32, c: f32) -> f32 = a.mul_add(b, c);
        fn max(a: f32, b: f32) -> f32 = if a > b { a } else { b };
        fn min(a: f32, b: f32) -> f32 = if a < b { a } else { b };
        fn low_bits_as_exponent(a: f32) -> f32 = f32::from_bits(a.to_bits() << 23);
        fn sum(a: f32) -> f32 = a;
        fn largest(a: f32) -> f32 = a;
        fn prefetch(_at: *const u8, _offset: usize) = ();
    }

    fn coarse_band(self, groups: &[CoarseGroup], token: &[super::super::Quantised], out: &mut Sums) {
        coarse::scalar(groups, token, out);
    }

    fn score_codes(self, scoring: Scoring, scores: &mut [[f32; BLOCK]]) {
        scoring.scalar(scores);
    }

    fn quantised_product(self, job: &Job, _memory: &mut Memory, out: &mut [Sums]) {
        formats::visit(job.kind, Product(*job, out));
    }
}

struct Product<'a>(Job<'a>, &'a mut [Sums]);

impl Visitor for Product<'_> {
    /// Takes from the format only how its sums are scaled; `quant` decodes the blocks.
    fn visit<W: Format>(self) {
        multiply(self.0, W::CODING, self.1);
    }
}

fn multiply(job: Job, coding: Coding, out: &mut [Sums]) {
    let (tile, length) = (Scalar.tile(job.tokens), GROUP / coding.spans);
    let per_block = job.kind.block_len() / GROUP;
    out[..job.tokens].fill([0.0; _]);
    for (row, bytes) in job.weights.chunks_exact(job.stride()).enumerate() {
        for (block, bytes) in bytes.chunks_exact(job.kind.block_bytes()).enumerate() {
            let at = job.kind.floats().0[0];
            let block_scale = f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32();
            let mut groups = [Group::default(); BLOCK_GROUPS];
            for (slot, group) in groups.iter_mut().zip(job.kind.groups(bytes)) {
                *slot = group;
            }
            for (t, out) in out[..job.tokens].iter_mut().enumerate() {
                let token = |g| &job.activations[(t / tile * job.groups + block * per_block + g) * tile + t % tile];
                let mut exact = 0;
                for (g, group) in groups[..per_block].iter().enumerate() {
                    let x = token(g);
                    for (span, (w, a)) in group.codes.chunks(length).zip(x.codes.chunks(length)).enumerate() {
                        let dot: i32 = w.iter().zip(a).map(|(&w, &a)| i32::from(w) * i32::from(a)).sum();
                        if coding.by_block {
                            // An f16 times a byte is exact, so the division gives the byte back.
                            let integer = if job.kind == Type::Q1_0 { 1.0 } else { group.scales[span] / block_scale };
                            exact += dot * integer as i32;
                        } else {
                            out[row] = (dot as f32 * x.scale).mul_add(group.scales[span], out[row]);
                        }
                        if coding.minimums {
                            let total: i32 = a.iter().copied().map(i32::from).sum();
                            out[row] = (total as f32 * x.scale).mul_add(group.mins[span], out[row]);
                        }
                    }
                }
                if coding.by_block {
                    out[row] = (exact as f32 * token(0).scale).mul_add(block_scale, out[row]);
                }
            }
        }
    }
}
