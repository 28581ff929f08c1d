//! Holds each kernel against plain scalar code, on random data in shapes that leave tiles partly filled.

pub mod attention;
pub mod experts;
pub mod product;
pub mod recurrent;
pub mod rowwise;

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::buffer::{Buffer, Rows, Transfers, UNIT};
use super::context::Context;
use super::ops::table::Table;
use crate::backend::{Row, Segment};
use crate::model::{Linear, Matrix, Norm, Rope};
use crate::quant::Type;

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
    let padding = &[0.0; UNIT][..width.next_multiple_of(UNIT) - width];
    values.chunks(width).flat_map(|row| row.iter().chain(padding)).copied().collect()
}

/// Segments that follow each other, each of its own slot, from their positions and lengths.
fn segments(spans: impl IntoIterator<Item = (usize, usize)>, two_way: bool) -> Vec<Segment> {
    let mut end = 0;
    let segment = |(slot, (position, length))| {
        end += length;
        Segment { slot, rows: end - length..end, position, two_way }
    };
    spans.into_iter().enumerate().map(segment).collect()
}

fn table(context: &Arc<Context>, ropes: &[Rope], segments: &[Segment], rows: &[Row]) -> Result<Table> {
    let mut table = Table::new(context, ropes, 0, rows.len())?;
    Transfers::run(context, |transfers| table.write(transfers, segments, rows))?;
    Ok(table)
}

/// A row that loses nothing when, after the norm's weights, each span of 32 is rounded to 8 bits.
/// So the integer variants are held to the same limit as the baseline.
fn lossless_row(columns: usize, norm: Option<&Norm>, rng: &mut Rng) -> Vec<f32> {
    let mut row = vec![0.0; columns];
    for span in row.chunks_mut(UNIT) {
        let step = (0.5 + rng.f32()) / 127.0;
        span.fill_with(|| f32::from(rng.i8(-127..)) * step);
        span[rng.usize(..span.len())] = -127.0 * step;
    }
    if let Some(norm) = norm {
        row.iter_mut().zip(&norm.weight).for_each(|(value, weight)| *value /= weight);
    }
    row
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
    use super::*;

    #[test]
    fn a_result_that_is_not_a_number_is_as_wrong_as_can_be() {
        assert_eq!(relative_error(&[1.0, 3.0], &[1.0, 4.0]), 0.25);
        assert_eq!(relative_error(&[f32::NAN, 4.0], &[1.0, 4.0]), f32::INFINITY);
    }
}
