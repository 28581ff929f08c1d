//! Weights that are published as 8-bit floats, with a scale for all of a matrix or for each square of it.

use anyhow::{Result, ensure};

/// The side of a square.
pub const SIDE: usize = 128;

pub struct Scales {
    values: Vec<f32>,
    rows: usize,
    columns: usize,
    /// The squares down and across each matrix.
    down: usize,
    across: usize,
}

impl Scales {
    /// For weights of this `shape`.
    pub fn new(values: Vec<f32>, shape: &[usize]) -> Result<Scales> {
        let (outer, &[rows, columns]) = shape.split_last_chunk().unwrap_or((&[], &[1, 1]));
        let matrices = outer.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        let [down, across] = [rows, columns].map(|size| if values.len() == matrices { 1 } else { size.div_ceil(SIDE) });
        let fits = shape.len() >= 2 && values.len() == matrices.saturating_mul(down).saturating_mul(across);
        ensure!(fits, "{} scales do not fit weights of the shape {shape:?}", values.len());
        Ok(Scales { values, rows, columns, down, across })
    }

    /// Decodes the weights from number `first` on.
    pub fn decode(&self, first: usize, bytes: &[u8]) -> Vec<f32> {
        let scale = |at: usize| {
            let row = at / self.columns;
            let square_row = row / self.rows * self.down + row % self.rows / SIDE % self.down;
            self.values[square_row * self.across + at % self.columns / SIDE % self.across]
        };
        (first..).zip(bytes).map(|(at, &byte)| e4m3(byte) * scale(at)).collect()
    }
}

/// Moved into an f16, the bits mean 256 times less. The largest code is no number, and there is no infinity.
fn e4m3(byte: u8) -> f32 {
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
    if byte & 0x7f == 0x7f { f32::NAN } else { half::f16::from_bits(bits).to_f32() * 256.0 }
}
