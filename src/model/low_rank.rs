//! What LoRA adapters add to a matrix.

use std::ops::Range;

use anyhow::Result;

use super::Matrix;

/// The matrix `up · down`, which is never formed. Both are of floats, and the adapters' scales are in `down`.
#[derive(Clone)]
pub struct LowRank {
    /// A row for each unit of the rank, and the columns of the matrix.
    pub down: Matrix,
    /// The rows of the matrix. Zeros fill them to a multiple of [`LowRank::ALIGNMENT`] columns.
    pub up: Matrix,
}

impl LowRank {
    /// The most lanes that a vector has.
    pub const ALIGNMENT: usize = 16;

    pub(super) fn view(&self, rows: Range<usize>) -> Result<LowRank> {
        Ok(LowRank { down: self.down.clone(), up: self.up.view(rows)? })
    }

    pub(super) fn add_row(&self, row: usize, out: &mut [f32]) {
        const PIECE: usize = 64;
        let mut factor = [0.0];
        let mut values = [0.0; PIECE];
        let factors = self.up.row(row).chunks_exact(self.up.kind().block_bytes());
        for (unit, bytes) in factors.take(self.down.rows()).enumerate() {
            self.up.kind().decode(bytes, &mut factor);
            let pieces = self.down.row(unit).chunks(PIECE * self.down.kind().block_bytes());
            for (out, bytes) in out.chunks_mut(PIECE).zip(pieces) {
                self.down.kind().decode(bytes, &mut values[..out.len()]);
                out.iter_mut().zip(values).for_each(|(out, value)| *out += factor[0] * value);
            }
        }
    }
}
