//! Repacks a checkpoint's MXFP4 experts as a GGUF's, with every value unchanged.

use anyhow::{Result, ensure};
use safetensors::Dtype;

use super::output::{Data, Sink};
use super::table::{Pick, Wanted};
use super::weights::{Stored, Weights};
use crate::quant::Type;

const BLOCK: usize = Type::MXFP4.block_len();
const CODE_BYTES: usize = BLOCK / 2;

pub struct Mxfp4 {
    codes: Stored,
    scales: Stored,
    experts: usize,
    rows: usize,
    pick: Pick,
    blocks_per_row: usize,
}

impl Mxfp4 {
    pub fn find(Wanted { source, dims, rows: pick, .. }: Wanted, weights: &mut Weights) -> Result<Mxfp4> {
        let [columns, rows, experts] = dims[..].try_into()?;
        ensure!(columns.is_multiple_of(BLOCK), "tensor {source}: rows of {columns} are not whole MXFP4 blocks");
        let blocks_per_row = columns / BLOCK;
        let pick = pick.unwrap_or_else(|| Pick::new(rows, |row| row));
        let codes = weights.take(&format!("{source}_blocks"), &[experts, pick.among, blocks_per_row, CODE_BYTES])?;
        let scales = weights.take(&format!("{source}_scales"), &[experts, pick.among, blocks_per_row])?;
        ensure!([codes.dtype(), scales.dtype()] == [Dtype::U8; 2], "tensor {source}: MXFP4 must be stored as bytes");
        Ok(Mxfp4 { codes, scales, experts, rows, pick, blocks_per_row })
    }
}

impl Data for Mxfp4 {
    fn write(&self, sink: &mut Sink) -> Result<()> {
        let blocks = self.pick.among * self.blocks_per_row;
        for expert in 0..self.experts {
            let scales = self.scales.bytes(expert * blocks..(expert + 1) * blocks)?;
            let codes = self.codes.bytes(expert * blocks * CODE_BYTES..(expert + 1) * blocks * CODE_BYTES)?;
            let starts = (0..self.rows).map(|row| (self.pick.source)(row) * self.blocks_per_row);
            let mut bytes = Vec::new();
            for block in starts.flat_map(|start| start..start + self.blocks_per_row) {
                // The checkpoint puts neighbours in a byte, and the GGUF weights that are half a block apart.
                let code = |at: usize| codes[block * CODE_BYTES + at / 2] >> (at % 2 * 4) & 15;
                bytes.push(scales[block]);
                bytes.extend((0..CODE_BYTES).map(|at| code(at) | code(at + CODE_BYTES) << 4));
            }
            sink.bytes(&bytes)?;
        }
        Ok(())
    }

    fn kind(&self) -> Option<Type> {
        Some(Type::MXFP4)
    }
}
