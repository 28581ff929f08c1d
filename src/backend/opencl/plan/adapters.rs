//! Products whose matrices may have LoRA adapters. Two small products come first, and their result is the large one's
//! bias, so that it still finishes with its activation or its addition.

use anyhow::Result;

use super::{Builder, Input, Use};
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::ops::product::Finish;
use crate::backend::opencl::ops::{Pass, Step};
use crate::backend::opencl::weights::{Order, Part};
use crate::model::{Linear, LowRank, Matrix};
use crate::quant::Type;

/// Matrices that share an input, on the device.
#[derive(Default)]
pub struct Uploaded {
    parts: Vec<Part>,
    /// The adapters' `down`s, stacked; and their `up`s, with the matrices' biases.
    halves: Option<[Vec<Part>; 2]>,
}

impl Builder<'_> {
    pub(super) fn upload(&self, linears: &[&Linear], finish: Finish) -> Result<Uploaded> {
        let order = if let Finish::Gate(_) = finish { Order::Interleaved } else { Order::Stacked };
        let parts = self.parts(linears, order)?;
        let changes: Vec<_> = linears.iter().filter_map(|linear| linear.weight.low_rank()).collect();
        if changes.is_empty() {
            return Ok(Uploaded { parts, halves: None });
        }
        let downs: Vec<_> = changes.iter().map(|change| Linear::from(change.down.clone())).collect();
        let downs = self.parts(&Vec::from_iter(&downs), Order::Stacked)?;
        let ups = self.parts(&Vec::from_iter(&widened_ups(linears, &changes)?), order)?;
        Ok(Uploaded { parts, halves: Some([downs, ups]) })
    }

    /// `out_row` says where the result for the first token of a pass goes.
    pub(super) fn product(
        &mut self,
        uploaded: &Uploaded,
        input: Input,
        finish: Finish,
        out: &Rows,
        out_row: fn(&Pass) -> usize,
    ) -> Result<Step> {
        let Some([downs, ups]) = &uploaded.halves else {
            return self.plain_product(&uploaded.parts, input, finish, out, out_row);
        };
        let rows = |parts: &[Part]| parts.last().map_or(0, |part| part.rows.end);
        let reduced = self.rows(Use::Reduced, rows(downs))?;
        // The kernels read biases in pairs, hence one to spare. The head has room for fewer tokens than the batch.
        let width = rows(ups) + 1;
        let count = out.buffer.bytes() / Rows::bytes(1, out.width);
        let added = if count < self.span.batch {
            Rows::new(&self.device.context, count, width)
        } else {
            self.rows(Use::Adapted, width)
        }?;
        let biased = |part: &Part| Part { token_biases: Some(added.clone()), ..part.clone() };
        let mut steps = [
            self.plain_product(downs, input, Finish::PLAIN, &reduced, |pass| pass.rows.start)?,
            self.plain_product(ups, (&reduced, None), Finish::PLAIN, &added, out_row)?,
            self.plain_product(&Vec::from_iter(uploaded.parts.iter().map(biased)), input, finish, out, out_row)?,
        ];
        Ok(Box::new(move |pass| steps.iter_mut().try_for_each(|step| step(pass))))
    }
}

/// For each of `linears` its bias, and its `up` with zeros in the columns of the others' ranks.
fn widened_ups(linears: &[&Linear], changes: &[&LowRank]) -> Result<Vec<Linear>> {
    let are_alike = changes.iter().all(|change| change.up.kind() == changes[0].up.kind());
    let kind = if are_alike { changes[0].up.kind() } else { Type::F32 };
    let size = kind.block_bytes();
    let columns: usize = changes.iter().map(|change| change.down.rows()).sum();
    let mut first = 0;
    let widen = |linear: &&Linear| {
        let mut data = vec![0; linear.weight.rows() * columns * size];
        if let Some(LowRank { down, up }) = linear.weight.low_rank() {
            let mut values = vec![0.0; up.columns()];
            for (row, out) in data.chunks_exact_mut(columns * size).enumerate() {
                up.decode_row(row, &mut values);
                let bytes = if are_alike { up.row(row) } else { bytemuck::cast_slice(&values) };
                out[first * size..][..down.rows() * size].copy_from_slice(&bytes[..down.rows() * size]);
            }
            first += down.rows();
        }
        let weight = Matrix::new(kind, linear.weight.rows(), columns, data.into())?;
        Ok(Linear { bias: linear.bias.clone(), ..weight.into() })
    };
    linears.iter().map(widen).collect()
}
