//! One value at a time: the last resort, and the oracle for the quantised products.

use half::{bf16, f16};

use super::super::Kernels;
use super::super::formats::{self, Format, Visitor};
use super::super::product::{Job, Sums};
use super::super::simd::Floats;
use crate::quant::GROUP;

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

    fn quantised_product(self, job: Job, _panel: &mut [u8], out: &mut [Sums]) {
        formats::visit(job.kind, Product(job, out));
    }
}

struct Product<'a>(Job<'a>, &'a mut [Sums]);

impl Visitor for Product<'_> {
    /// Takes from the format only how many scales a group has; `quant` decodes the blocks.
    fn visit<W: Format>(self) {
        let (Product(job, out), coding) = (self, W::CODING);
        let (tile, length) = (Scalar.tile(job.tokens), GROUP / coding.spans);
        out[..job.tokens].fill([0.0; _]);
        for (row, bytes) in job.weights.chunks_exact(job.stride()).enumerate() {
            for (g, group) in job.kind.groups(bytes).enumerate() {
                for (t, out) in out[..job.tokens].iter_mut().enumerate() {
                    let x = &job.activations[(t / tile * job.groups + g) * tile + t % tile];
                    for (span, (w, a)) in group.codes.chunks(length).zip(x.codes.chunks(length)).enumerate() {
                        let dot: i32 = w.iter().zip(a).map(|(&w, &a)| i32::from(w) * i32::from(a)).sum();
                        out[row] = (dot as f32 * x.scale).mul_add(group.scales[span], out[row]);
                        if coding.minimums {
                            let total: i32 = a.iter().copied().map(i32::from).sum();
                            out[row] = (total as f32 * x.scale).mul_add(group.mins[span], out[row]);
                        }
                    }
                }
            }
        }
    }
}
