//! Holds each kernel against plain scalar code, on random data in shapes that leave tiles partly filled.

pub mod attention;
pub mod product;
pub mod recurrent;
pub mod rowwise;

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::buffer::{Buffer, Rows};
use super::context::Context;
use super::device::Device;
use super::ops;
use super::program::Operation;
use super::tuning::Tuning;
use crate::backend::Verdict;
use crate::model::{Linear, Matrix, Norm};
use crate::quant::Type;

/// Every kernel, type and variant that the device can run.
pub fn check(device: &Arc<Device>) -> Vec<Verdict> {
    operations(&device.tuning).iter().flat_map(|operation| device.verdicts(operation)).collect()
}

fn operations(tuning: &Tuning) -> Vec<Operation> {
    let mut all = Vec::new();
    all.extend(Type::ALL.iter().map(|&kind| ops::product::matvec(kind, false, tuning)));
    // What adding changes does not depend on the type.
    all.extend([Type::F16, Type::Q4_0].map(|kind| ops::product::matvec(kind, true, tuning)));
    all.extend(Type::ALL.iter().map(|&kind| ops::product::gemm(kind, tuning)));
    // The head sizes of published models.
    for size in [64, 96, 128, 256, 512] {
        all.extend([ops::attention::one(size, tuning), ops::attention::batch(size, tuning)]);
    }
    all.extend([ops::attention::store(tuning), ops::attention::merge(tuning)]);
    all.extend([ops::rowwise::norm(tuning), ops::rowwise::argmax(tuning)]);
    all.extend([ops::recurrent::conv(tuning), ops::recurrent::delta_net(tuning)]);
    all
}

/// The largest difference as a share of the largest expected value; infinite if a result is not finite.
pub fn relative_error(got: &[f32], want: &[f32]) -> f32 {
    assert_eq!(got.len(), want.len());
    let peak = want.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
    let errors =
        got.iter().zip(want).map(|(got, want)| if got.is_finite() { (got - want).abs() } else { f32::INFINITY });
    errors.fold(0.0, f32::max) / peak
}

/// Between -1 and 1.
pub fn random(count: usize, rng: &mut Rng) -> Vec<f32> {
    (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

fn random_norm(size: usize, centred: bool, rng: &mut Rng) -> Norm {
    let weight = random(size, rng).iter().map(|value| 1.0 + value / 2.0).collect();
    Norm { centred, weight, bias: centred.then(|| random(size, rng)), epsilon: 0.01 }
}

/// For the fields of a mixer that its own kernels do not read.
fn unused_linear() -> Linear {
    Matrix::random(Type::F32, 1, 1, &mut Rng::with_seed(0)).into()
}

fn padded(values: &[f32], width: usize) -> Vec<f32> {
    let mut padded = Vec::new();
    Rows::pad(values, width, &mut padded);
    padded
}

fn upload(context: &Arc<Context>, values: &[f32], width: usize) -> Result<Rows> {
    Ok(Rows { buffer: Buffer::of(context, &padded(values, width))?, width })
}

/// The error of `rows`, whose padding must still be zero.
fn rows_error(rows: &Rows, want: &[f32]) -> Result<f32> {
    Ok(relative_error(&rows.buffer.read()?, &padded(want, rows.width)))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn normed(norm: Option<&Norm>, x: &[f32]) -> Vec<f32> {
    let Some(norm) = norm else { return x.into() };
    let mean = if norm.centred { x.iter().sum::<f32>() / x.len() as f32 } else { 0.0 };
    let x: Vec<_> = x.iter().map(|value| value - mean).collect();
    let deviation = (dot(&x, &x) / x.len() as f32 + norm.epsilon).sqrt();
    (0..x.len()).map(|i| x[i] / deviation * norm.weight[i] + norm.bias.as_ref().map_or(0.0, |bias| bias[i])).collect()
}

#[cfg(test)]
mod tests {
    use super::super::Options;
    use super::super::program::Program;
    use super::super::tuning::Variant;
    use super::*;

    #[test]
    fn every_kernel_is_right_on_random_shapes() {
        let device = Device::open(&Options::default()).unwrap();
        for operation in operations(&device.tuning) {
            let program = Program::build(&device.context, &operation, Variant::BASELINE, operation.group, None);
            let program = Arc::new(program.unwrap());
            for seed in 1..12 {
                let verdict = operation.measure(&program, seed).unwrap();
                assert!(verdict.is_ok(), "{} with seed {seed}: {verdict:?}", operation.name());
            }
        }
    }

    #[test]
    fn a_result_that_is_not_a_number_is_as_wrong_as_can_be() {
        assert_eq!(relative_error(&[1.0, 3.0], &[1.0, 4.0]), 0.25);
        assert_eq!(relative_error(&[f32::NAN, 4.0], &[1.0, 4.0]), f32::INFINITY);
    }
}
