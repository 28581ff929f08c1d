//! The routed experts of a layer.
//!
//! Tokens are grouped by expert, so each expert's weights are read once and meet all of its tokens. A token's results
//! are added in the order of the experts' numbers, which does not depend on the tokens beside it.

mod host;
mod paging;
mod routing;
mod wave;

pub use host::CpuExperts;

use anyhow::Result;

use super::buffer::Buffer;
use super::kernel::{BAND, Sums};
use super::workspace::Workspace;
use crate::backend::Span;
use crate::model::{Experts, Model, Norm};
use paging::Paging;
use routing::Routing;
use wave::Wave;

/// The most that any of a stage's layers needs.
#[derive(Clone, Copy)]
pub struct Demand {
    batch: usize,
    width: usize,
    experts: usize,
    chosen: usize,
}

impl Demand {
    /// `None` if no layer has experts.
    pub fn of(model: &Model, span: &Span) -> Option<Demand> {
        let most = |size: fn(&Experts) -> usize| span.experts(model).map(size).max();
        Some(Demand {
            batch: span.batch,
            width: most(|layer| layer.router.projection.weight.columns())?,
            experts: most(|layer| layer.each.len())?,
            chosen: most(|layer| layer.router.chosen)?,
        })
    }

    pub fn bytes(self) -> usize {
        self.batch * self.width * size_of::<f32>() + self.totals() * size_of::<Sums>() + Routing::bytes(self)
    }

    fn totals(self) -> usize {
        self.batch * self.width.max(self.experts).div_ceil(BAND)
    }
}

pub struct Routed {
    routing: Routing,
    paging: Paging,
    /// A row for each token: the experts' input, and at the end their result.
    rows: Buffer<f32>,
    /// The router's logits, and then the sums so far, as `[band][token]`.
    totals: Buffer<Sums>,
}

impl Routed {
    pub fn new(demand: Demand) -> Result<Routed> {
        Ok(Routed {
            routing: Routing::new(demand)?,
            paging: Paging::new(),
            rows: Buffer::new(demand.batch * demand.width)?,
            totals: Buffer::new(demand.totals())?,
        })
    }

    /// To be called once for each pass.
    pub fn watch_memory(&mut self) {
        self.paging.update();
    }

    /// The weighted sum of the chosen experts for each row of `hidden`. `norm` is the layer's.
    pub fn run(&mut self, workspace: &mut Workspace, experts: &Experts, norm: &Norm, hidden: &[f32]) -> &mut [f32] {
        let kernels = workspace.kernels;
        let router = &experts.router;
        let width = norm.weight.len();
        let tokens = hidden.len() / width;

        workspace.load(hidden, Some(router.norm.as_ref().unwrap_or(norm)), &[&router.projection]);
        let logits = workspace.project(&[&router.projection], self.totals.as_flattened_mut());
        self.routing.choose(&mut workspace.team, experts, logits);
        self.paging.ask(&mut workspace.team, experts, self.routing.groups_mut());

        let rows = &mut self.rows[..hidden.len()];
        workspace.each_row(rows, width, |token, row, _| {
            row.copy_from_slice(&hidden[token * width..][..width]);
            kernels.normalise(experts.norm.as_ref().unwrap_or(norm), row);
        });
        let totals = &mut self.totals[..tokens * width.div_ceil(BAND)];
        for wave in Wave::all(workspace.kernels, workspace.input.capacity(), experts, &self.routing) {
            wave.gather(workspace, rows);
            wave.widen(workspace);
            wave.narrow(workspace, totals);
        }
        workspace.each_row(rows, width, |token, row, _| {
            for (values, band) in row.chunks_mut(BAND).zip(totals.chunks(tokens)) {
                values.copy_from_slice(&band[token][..values.len()]);
            }
        });
        rows
    }
}
