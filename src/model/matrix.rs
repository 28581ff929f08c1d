//! A weight matrix, left in the format and the place that the file has it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::LowRank;
use crate::mapping::Bytes;
use crate::quant::Type;

/// `rows` outputs by `columns` inputs, row after row. Its data always has exactly that size.
#[derive(Clone)]
pub struct Matrix {
    kind: Type,
    rows: usize,
    columns: usize,
    data: Bytes,
    /// What adapters add to the weights in `data`.
    low_rank: Option<Arc<LowRank>>,
}

impl Matrix {
    pub fn new(kind: Type, rows: usize, columns: usize, data: Bytes) -> Result<Matrix> {
        ensure!(rows > 0 && columns > 0, "a matrix of {rows} by {columns} is empty");
        let size = kind.bytes_for(columns).and_then(|row| row.checked_mul(rows));
        ensure!(size == Some(data.len()), "{} bytes are not a {kind} matrix of {rows} by {columns}", data.len());
        Ok(Matrix { kind, rows, columns, data, low_rank: None })
    }

    pub fn adapted(self, low_rank: Option<LowRank>) -> Matrix {
        Matrix { low_rank: low_rank.map(Arc::new), ..self }
    }

    pub fn low_rank(&self) -> Option<&LowRank> {
        self.low_rank.as_deref()
    }

    /// Random weights of magnitude near 1, for self-checks. `columns` must be whole blocks.
    pub fn random(kind: Type, rows: usize, columns: usize, rng: &mut fastrand::Rng) -> Matrix {
        Matrix::new(kind, rows, columns, kind.random(rows * columns, rng).into()).expect("whole blocks")
    }

    pub fn kind(&self) -> Type {
        self.kind
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn data(&self) -> &Bytes {
        &self.data
    }

    pub fn row_bytes(&self) -> usize {
        self.data.len() / self.rows
    }

    pub fn row(&self, row: usize) -> &[u8] {
        &self.data[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// With what adapters add to it.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.kind.decode(self.row(row), out);
        if let Some(low_rank) = &self.low_rank {
            low_rank.add_row(row, out);
        }
    }

    /// Some rows as a matrix of their own, with no copy: how fused tensors are taken apart.
    pub fn view(&self, rows: Range<usize>) -> Result<Matrix> {
        let data = (rows.start <= rows.end && rows.end <= self.rows)
            .then(|| self.data.slice(rows.start * self.row_bytes()..rows.end * self.row_bytes()))
            .flatten()
            .with_context(|| format!("rows {rows:?} are not in a matrix of {}", self.rows))?;
        let low_rank = self.low_rank().map(|low_rank| low_rank.view(rows.clone())).transpose()?;
        Ok(Matrix::new(self.kind, rows.len(), self.columns, data)?.adapted(low_rank))
    }
}

/// `weight · x + bias`.
#[derive(Clone)]
pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
    pub clamps: Clamps,
}

/// The least and the most that a value of `x`, and of the result, may be.
#[derive(Clone, Copy, PartialEq)]
pub struct Clamps {
    pub input: Option<[f32; 2]>,
    pub output: Option<[f32; 2]>,
}

impl Clamps {
    pub const NONE: Clamps = Clamps { input: None, output: None };
}

impl From<Matrix> for Linear {
    fn from(weight: Matrix) -> Linear {
        Linear { weight, bias: None, clamps: Clamps::NONE }
    }
}
