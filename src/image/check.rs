//! Holds both back ends against each operation's definition, on random data in odd shapes.

use std::array::from_fn;

use anyhow::Result;
use fastrand::Rng;

use super::operation::{Job, Kind, Operation};
use super::shape::Shape;
use super::{Filter, cpu, opencl};
use crate::backend::Verdict;
use crate::backend::opencl::Device;
use crate::backend::opencl::check::{random, relative_error};

/// The CPU may differ from the definition by rounding alone.
const ROUNDING: f32 = 1e-5;

/// The rows of `pudu check` for the CPU.
pub fn on_cpu() -> Vec<Verdict> {
    let verdict = |kind: Kind| {
        let outcome = match error(kind, &mut Rng::with_seed(1), cpu::run) {
            Ok(error) if error <= ROUNDING => Ok(error),
            Ok(error) => Err(format!("relative error {error:.1e}, allowed {ROUNDING:.0e}")),
            Err(why) => Err(format!("{why:#}")),
        };
        Verdict { backend: "cpu".into(), kernel: kind.name().into(), variant: "scalar".into(), outcome }
    };
    Kind::ALL.map(verdict).into()
}

/// The rows of `pudu check` for an OpenCL device.
pub fn on_opencl(device: &Device) -> Vec<Verdict> {
    // The kernels' own names have a prefix, since `tanh` is taken in OpenCL C.
    let verdicts = |kind: Kind| {
        let named = move |verdict| Verdict { kernel: kind.name().into(), ..verdict };
        device.verdicts(&opencl::recipe(kind)).into_iter().map(named)
    };
    Kind::ALL.into_iter().flat_map(verdicts).collect()
}

/// The worst relative error of `run` over a few cases.
pub(super) fn error(kind: Kind, rng: &mut Rng, run: impl Fn(&Job, &[f32], &[f32]) -> Result<Vec<f32>>) -> Result<f32> {
    let mut worst = 0.0;
    for case in 0..4 {
        let (job, x, y) = sample(kind, case, rng)?;
        worst = relative_error(&run(&job, &x, &y)?, &defined(&job, &x, &y)).max(worst);
    }
    Ok(worst)
}

/// A job and its inputs. The four cases between them take every path of a kernel.
fn sample(kind: Kind, case: usize, rng: &mut Rng) -> Result<(Job, Vec<f32>, Vec<f32>)> {
    let sizes = [rng.usize(5..10) | 1, rng.usize(3..6), 5, 2];
    let mut varied = |vary: &dyn Fn(usize, usize) -> usize| from_fn(|axis| vary(axis, rng.usize(1..3)));
    let (mut from, mut other) = (Shape::new(&sizes)?, Shape::new(&[1])?);
    let operation = match kind {
        Kind::Concat => {
            other = Shape::new(&varied(&|axis, more| sizes[axis] + if axis == case { more } else { 0 }))?;
            Operation::Concat { other, axis: case }
        }
        Kind::Pad => {
            let before: [usize; 4] = varied(&|axis, more| usize::from(axis == case) * more);
            Operation::Pad { before, after: varied(&|_, more| more - 1) }
        }
        Kind::Repeat => Operation::Repeat {
            to: Shape::new(&varied(&|axis, times| sizes[axis] * if axis == case { 3 } else { times }))?,
        },
        Kind::Upscale => {
            let to = varied(&|axis, more| if axis == case { 2 * sizes[axis] } else { sizes[axis] + 2 * more - 3 });
            Operation::Upscale { to: Shape::new(&to)?, filter: [Filter::Bilinear, Filter::Nearest][case % 2] }
        }
        Kind::Tanh => Operation::Tanh,
        Kind::TimestepEmbedding => {
            from = Shape::new(&sizes[..1])?;
            Operation::TimestepEmbedding { dim: [1, 7, 32, 65][case], max_period: 10_000 }
        }
        Kind::GroupNorm => {
            from = Shape::new(&[sizes[0], 13, 5, 2])?;
            Operation::GroupNorm { groups: [1, 2, 4, 5][case], epsilon: 0.01 }
        }
    };
    let (mean, range) = match kind {
        Kind::Tanh => (0.0, [1e-3, 3.0, 200.0, 1e30][case]),
        Kind::TimestepEmbedding => (500.0, 500.0),
        Kind::GroupNorm => ([1e6, 0.0][case % 2], 1.0),
        _ => (0.0, 1.0),
    };
    let x = random(from.count(), rng).iter().map(|value| mean + range * value).collect();
    Ok((operation.on(from)?, x, random(other.count(), rng)))
}

/// The result in f64, a value at a time, and without the tables and runs that the back ends share.
fn defined(job: &Job, x: &[f32], y: &[f32]) -> Vec<f32> {
    let Job { operation, from, to } = *job;
    let (sizes, new_sizes) = (from.sizes(), to.sizes());
    let read = |place| from.index(place).map(|index| f64::from(x[index]));
    let value = |mut at: [usize; 4]| match operation {
        Operation::Concat { other, axis } => read(at).or_else(|| {
            at[axis] -= sizes[axis];
            other.index(at).map(|index| y[index].into())
        }),
        Operation::Pad { before, .. } => read(from_fn(|axis| at[axis].wrapping_sub(before[axis]))).or(Some(0.0)),
        Operation::Repeat { .. } => read(from_fn(|axis| at[axis] % sizes[axis])),
        Operation::Upscale { filter, .. } => {
            let nearest = from_fn(|axis| (at[axis] as f32 / (new_sizes[axis] as f32 / sizes[axis] as f32)) as usize);
            // A pixel counts for less with its distance, and for nothing from a distance of 1 on.
            let weight = |axis: usize, pixel: usize| {
                let centre = (at[axis] as f64 + 0.5) * sizes[axis] as f64 / new_sizes[axis] as f64;
                (1.0 - (centre.clamp(0.5, sizes[axis] as f64 - 0.5) - (pixel as f64 + 0.5)).abs()).max(0.0)
            };
            let share =
                |[i, j, ..]: [usize; 4]| Some(read([i, j, nearest[2], nearest[3]])? * weight(0, i) * weight(1, j));
            match filter {
                Filter::Nearest => read(nearest),
                Filter::Bilinear => (0..from.span(1)).map(|pixel| share(from.place(pixel))).sum(),
            }
        }
        Operation::Tanh => read(at).map(f64::tanh),
        Operation::TimestepEmbedding { dim, max_period } if at[0] < dim / 2 * 2 => {
            let exponent = (at[0] % (dim / 2)) as f64 / (dim / 2) as f64;
            let angle = f64::from(x[at[1]] * (-f64::from(max_period).ln() * exponent).exp() as f32);
            Some(if at[0] < dim / 2 { angle.cos() } else { angle.sin() })
        }
        Operation::TimestepEmbedding { .. } => Some(0.0),
        Operation::GroupNorm { groups, epsilon } => {
            let channels = sizes[2].div_ceil(groups);
            let first = at[2] / channels * channels;
            let group = &x[from.index([0, 0, first, at[3]])?..][..channels.min(sizes[2] - first) * from.span(1)];
            let average =
                |of: &dyn Fn(f64) -> f64| group.iter().map(|&x| of(x.into())).sum::<f64>() / group.len() as f64;
            let mean = average(&|x| x);
            Some((read(at)? - mean) / (average(&|x| (x - mean).powi(2)) + f64::from(epsilon)).sqrt())
        }
    };
    (0..to.count()).map(|index| value(to.place(index)).expect("the job fits its inputs") as f32).collect()
}
