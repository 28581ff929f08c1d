//! Norms and products that belong to no layer, such as those on either side of an image encoder.

use anyhow::Result;

use super::activations::Scalings;
use super::kernel::{Isa, MAX_TILE};
use super::topology::Topology;
use super::workspace::{Factor, Sizes, Workspace};
use crate::model::{Activation, Linear, Norm};

/// Rows at a time.
const BATCH: usize = 128;

pub struct Products {
    workspace: Workspace,
}

fn sizes<'a>(linears: impl Iterator<Item = &'a Linear>) -> Sizes {
    let mut sizes =
        Sizes { batch: BATCH, columns: 1, projected: 0, rows: 0, row_bytes: 1, scalings: Scalings::default() };
    for linear @ Linear { weight, .. } in linears {
        sizes.scalings = sizes.scalings.and(Scalings::of([linear]));
        sizes.columns = sizes.columns.max(weight.columns());
        sizes.row_bytes = sizes.row_bytes.max(weight.row_bytes());
    }
    Sizes { rows: MAX_TILE * sizes.columns, ..sizes }
}

impl Products {
    pub fn new<'a>(linears: impl Iterator<Item = &'a Linear>, isa: Isa, threads: usize) -> Result<Products> {
        let mut workspace = Workspace::new(isa.kernels(), &sizes(linears), threads, &Topology::detect())?;
        workspace.team.use_threads(threads);
        Ok(Products { workspace })
    }

    /// The most that one can come to hold.
    pub fn bytes<'a>(linears: impl Iterator<Item = &'a Linear>, threads: usize) -> usize {
        Workspace::bytes(&sizes(linears), threads)
    }

    pub fn normalise(&mut self, norm: &Norm, rows: &mut [f32]) {
        let kernels = self.workspace.kernels;
        self.workspace.each_row(rows, norm.weight.len(), |_, row, _| kernels.normalise(norm, row));
    }

    /// `first(norm(x))` for each row, and then `second(activation(..))` if there is one. The matrices must be among
    /// those that it was made for.
    pub fn multiply(
        &mut self,
        rows: &[f32],
        norm: Option<&Norm>,
        first: &Linear,
        second: Option<(Activation, &Linear)>,
    ) -> Vec<f32> {
        let workspace = &mut self.workspace;
        let _pinned = workspace.team.pin();
        let last = second.map_or(first, |(_, second)| second);
        let columns = first.weight.columns();
        let mut out = vec![0.0; rows.len() / columns * last.weight.rows()];
        for (rows, out) in rows.chunks(BATCH * columns).zip(out.chunks_mut(BATCH * last.weight.rows())) {
            workspace.load(rows, norm, &[first]);
            if let Some((activation, second)) = second {
                workspace.gate(first, activation.into(), Factor::One, second);
            }
            workspace.project(&[last], out);
        }
        out
    }
}
