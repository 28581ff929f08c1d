//! One matrix on QNN: how its numbers are kept in the range of f16, and how its results are checked.
//!
//! The NPU saturates where f16 overflows, so an overflow cannot be seen afterwards. Instead the weights and each
//! token are scaled by powers of two, which is exact, until their lengths rule one out: no dot product, nor any
//! part of one, exceeds the product of its vectors' lengths. That also lifts small values clear of underflow.

use anyhow::{Context, Result, ensure};

use super::provider::{Graph, Provider};
use super::{CHUNK, host, name, onnx};
use crate::model::Matrix;
use crate::system::CacheFile;

/// Their product is half of the largest f16.
const LONGEST_ROW: f64 = 128.0;
const LONGEST_TOKEN: f64 = 256.0;

/// The rows of a matrix that [`verify`] computes on the CPU.
const VERIFIED_ROWS: usize = 32;
/// Leaves room for sums that are kept in f16.
const TOLERANCE: f64 = 0.02;

pub struct Product {
    matrix: Matrix,
    graph: Graph,
    /// What the graph's weights were divided by.
    divisor: f32,
    verified: bool,
}

impl Product {
    pub fn new(provider: &Provider, matrix: &Matrix) -> Result<Product> {
        Product::load(provider, matrix, &compile(provider, matrix)?)
    }

    /// As `new`, but compiles only what the cache lacks.
    pub fn cached(provider: &Provider, matrix: &Matrix, cache: Option<&std::path::Path>) -> Result<Product> {
        let Some(compiler) = provider.compiler() else { return Product::new(provider, matrix) };
        // Fine-tunes of one model differ in nothing but their weights.
        let weights = format!("{CHUNK} {} {}", crc32fast::hash(matrix.data()), crc32fast::hash(matrix.row(0)));
        let file = CacheFile::new(cache, "qnn", &[compiler, &name(matrix), &weights]);
        // The cache may have come from a phone with another NPU.
        if let Some(Ok(product)) = file.read().map(|compiled| Product::load(provider, matrix, &compiled)) {
            return Ok(product);
        }
        let compiled = compile(provider, matrix)?;
        file.write(&compiled);
        Product::load(provider, matrix, &compiled)
    }

    fn load(provider: &Provider, matrix: &Matrix, compiled: &[u8]) -> Result<Product> {
        let (divisor, model) = compiled.split_first_chunk().context("its compiled form is empty")?;
        let (graph, divisor) = (provider.load(model)?, f32::from_le_bytes(*divisor));
        Ok(Product { matrix: matrix.clone(), graph, divisor, verified: false })
    }

    /// `input` and `out` have a row for each token.
    pub fn multiply(&mut self, input: &[f32], out: &mut [f32]) -> Result<()> {
        let (rows, columns) = (self.matrix.rows(), self.matrix.columns());
        for (input, out) in input.chunks(CHUNK * columns).zip(out.chunks_mut(CHUNK * rows)) {
            let (mut scaled, mut factors) = (vec![0.0; CHUNK * columns], [0.0; CHUNK]);
            for ((token, scaled), factor) in input.chunks(columns).zip(scaled.chunks_mut(columns)).zip(&mut factors) {
                let divisor = divisor(length(token), LONGEST_TOKEN);
                scaled.iter_mut().zip(token).for_each(|(scaled, value)| *scaled = value * divisor.recip());
                *factor = divisor * self.divisor;
            }
            self.graph.run(&scaled, out)?;
            for (row, factor) in out.chunks_mut(rows).zip(factors) {
                row.iter_mut().for_each(|value| *value *= factor);
            }
            if !self.verified {
                verify(&self.matrix, input, out)?;
                self.verified = true;
            }
        }
        Ok(())
    }
}

/// The weights' divisor, followed by the model that the provider loads.
fn compile(provider: &Provider, matrix: &Matrix) -> Result<Vec<u8>> {
    let mut row = vec![0.0; matrix.columns()];
    let mut longest = 0.0;
    for index in 0..matrix.rows() {
        matrix.kind().decode(matrix.row(index), &mut row);
        let length = length(&row);
        ensure!(length.is_finite(), "its weights are not finite: the model is damaged");
        longest = length.max(longest);
    }
    let divisor = divisor(longest, LONGEST_ROW);
    let model = onnx::model(matrix, divisor);
    // Some releases print the compiler's progress.
    Ok([&divisor.to_le_bytes(), &host::noisy(|| provider.compile(model))?[..]].concat())
}

fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The power of two that brings `length` closest below `limit`. If `length` is not finite, neither is the result,
/// so that saturation cannot hide a damaged value.
fn divisor(length: f64, limit: f64) -> f32 {
    (length / limit).log2().ceil().clamp(f32::MIN_EXP.into(), f64::INFINITY).exp2() as f32
}

/// Holds some of the results against the CPU's, and returns the worst token's relative error.
pub fn verify(matrix: &Matrix, input: &[f32], out: &[f32]) -> Result<f32> {
    let (rows, columns) = (matrix.rows(), matrix.columns());
    let mut weights = vec![0.0; columns];
    let mut squares = vec![(0.0, f64::MIN_POSITIVE); input.len() / columns];
    for row in (0..rows).rev().step_by(rows.div_ceil(VERIFIED_ROWS)) {
        matrix.kind().decode(matrix.row(row), &mut weights);
        for ((token, out), (error, size)) in input.chunks(columns).zip(out.chunks(rows)).zip(&mut squares) {
            let terms = token.iter().zip(&weights).map(|(&value, &weight)| f64::from(value) * f64::from(weight));
            let (sum, spread) = terms.fold((0.0, 0.0), |(sum, spread), term| (sum + term, spread + term * term));
            *error += (f64::from(out[row]) - sum).powi(2);
            // Terms that cancel still leave their rounding errors.
            *size += spread.max(sum * sum);
        }
    }
    let worst = squares.iter().map(|(error, size)| (error / size).sqrt().abs()).max_by(f64::total_cmp).unwrap_or(0.0);
    ensure!(worst <= TOLERANCE, "its result differs from the CPU's, with a relative error of {worst:.1e}");
    Ok(worst as f32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Type;

    #[test]
    fn a_divisor_is_the_least_power_of_two_that_is_enough() {
        assert_eq!([256.0, 257.0, 3.0, 1e9].map(|length| divisor(length, 256.0)), [1.0, 2.0, 1.0 / 64.0, 4194304.0]);
        assert!(divisor(0.0, 256.0).recip().is_normal());
        assert!(!divisor(f64::NAN, 256.0).is_finite() && !divisor(f64::INFINITY, 256.0).is_finite());
    }

    #[test]
    fn one_wrong_token_fails_the_verification() {
        let weights: &[u8] = bytemuck::cast_slice(&[1.0f32, 2.0, 3.0, 4.0]);
        let matrix = Matrix::new(Type::F32, 2, 2, weights.to_vec().into()).unwrap();
        let input = [1e6, 0.0, 0.0, 0.0, 1.0, 1.0];
        assert_eq!(verify(&matrix, &input, &[1e6, 3e6, 0.0, 0.0, 3.0, 7.0]).unwrap(), 0.0);
        for wrong in [6.0, f32::NAN, -f32::NAN, f32::INFINITY] {
            assert!(verify(&matrix, &input, &[1e6, 3e6, 0.0, 0.0, 3.0, wrong]).is_err(), "{wrong}");
        }
    }
}
