//! From a text's rows to its vector. Beside the layers this is little work, so it is plain code.

use crate::model::{Linear, Pooling};
use crate::{Error, ErrorKind};

/// `rows` holds texts of these `lengths`, one after another.
pub fn pool(pooling: Pooling, mut rows: &[f32], lengths: &[usize], width: usize) -> Vec<Vec<f32>> {
    let vector = |&length: &usize| {
        let text = rows.split_off(..length * width).expect("there is a row for each token");
        match pooling {
            Pooling::Cls => text[..width].to_vec(),
            Pooling::Last => text[text.len() - width..].to_vec(),
            Pooling::Mean => {
                let mut sums = vec![0.0; width];
                for row in text.chunks_exact(width) {
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
                sums.into_iter().map(|sum| sum / length as f32).collect()
            }
        }
    };
    lengths.iter().map(vector).collect()
}

/// Each row of weights is decoded once for all the vectors.
pub fn project(linear: &Linear, vectors: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let matrix = &linear.weight;
    let mut results = vec![linear.bias.clone().unwrap_or_else(|| vec![0.0; matrix.rows()]); vectors.len()];
    let mut weights = vec![0.0; matrix.columns()];
    for row in 0..matrix.rows() {
        matrix.decode_row(row, &mut weights);
        for (result, vector) in results.iter_mut().zip(vectors) {
            result[row] += dot(&weights, vector);
        }
    }
    results
}

/// Scales it to length 1.
pub fn normalise(vector: &mut [f32]) -> Result<(), Error> {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    if !length.is_normal() {
        return Err(ErrorKind::InvalidModel.error("an embedding has no direction: the model's weights are damaged"));
    }
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    Ok(())
}

/// In lanes, so that it is vectorised.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 16;
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
