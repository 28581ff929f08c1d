//! From the last hidden state to the outputs.
//!
//! A sampler needs only the best few logits, and the head can be half of what a token reads. So a coarse copy gives
//! a bound for each logit, and only the rows whose bound reaches the best ones are multiplied.

mod coarse;
mod copy;
mod pruner;
mod rotation;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::buffer::Buffer;
use super::kernel::{Curve, Kernels, vector};
use super::workspace::Workspace;
use crate::backend::{Batch, Best, FEW_ROWS, NOT_FINITE, Output};
use crate::model::{Head, Model};
use pruner::{MOST_PRUNED, Pruner};

/// A smaller head comes from the processor's cache.
const SMALLEST_PRUNED: usize = 8 << 20;

/// The size of the head's coarse copy, if one would pay. It cannot bound what an adapter adds.
pub fn coarse_head_bytes(model: &Model) -> Option<usize> {
    let head = Some(&model.head.as_ref()?.output.weight).filter(|head| head.low_rank().is_none())?;
    let whole = head.data().len();
    Some(copy::file_bytes(head)).filter(|&coarse| whole >= SMALLEST_PRUNED && 4 * coarse <= 3 * whole)
}

pub struct Finisher {
    /// Room for the logits of [`FEW_ROWS`], when only the best id is asked for.
    logits: Buffer<f32>,
    pruner: Option<Pruner>,
}

impl Finisher {
    pub fn new(model: &Model) -> Result<Finisher> {
        Ok(Finisher { logits: Buffer::new(FEW_ROWS * model.vocab())?, pruner: None })
    }

    /// From the first decoded token on, a coarse copy is sought or made in `cache`.
    pub fn prune(&mut self, model: &Model, cache: Option<PathBuf>) -> Result<()> {
        self.pruner = Some(Pruner::new(model, cache)?);
        Ok(())
    }

    /// Says whether the head is pruned from now on.
    pub fn await_copy(&mut self, model: &Model) -> bool {
        let Some((pruner, head)) = self.pruner.as_mut().zip(model.head.as_ref()) else { return false };
        pruner.seek_copy(head);
        pruner.maker.copy(true).is_some()
    }

    /// Gives the batch its result, from the hidden state of its last rows.
    pub fn finish(&mut self, workspace: &mut Workspace, model: &Model, batch: &mut Batch) -> Result<()> {
        let hidden = &batch.hidden[(batch.rows.len() - batch.outputs) * model.width..];
        let kernels = workspace.kernels;
        let head = || model.head.as_ref().context("the model has no head");
        let Finisher { logits, pruner } = self;
        if let Some(pruner) = pruner {
            pruner.hidden.clear();
            // The first token does not wait for the copy, nor share its cores with the making of it.
            if batch.needs_only_best && !batch.is_prompt {
                pruner.seek_copy(head()?);
            }
        }
        let mut pruner = pruner.as_mut().filter(|_| batch.needs_only_best && batch.outputs <= MOST_PRUNED);
        match &mut batch.result {
            Output::Hidden(out) => {
                out.copy_from_slice(hidden);
                workspace.each_row(out, model.width, |_, row, _| kernels.normalise(&model.final_norm, row));
            }
            Output::Logits(out) => score(workspace, model, head()?, hidden, out, pruner),
            Output::Greedy(ids) => {
                for (hidden, ids) in hidden.chunks(FEW_ROWS * model.width).zip(ids.chunks_mut(FEW_ROWS)) {
                    let rows = &mut logits[..ids.len() * model.vocab()];
                    score(workspace, model, head()?, hidden, rows, pruner.as_deref_mut());
                    for (row, (id, logits)) in ids.iter_mut().zip(rows.chunks_exact_mut(model.vocab())).enumerate() {
                        if let Some(pruner) = &mut pruner {
                            pruner.sharpen(
                                workspace,
                                model,
                                row,
                                Best { count: 1, also: &mut std::iter::empty() },
                                logits,
                            );
                        }
                        *id = kernels.argmax(logits).map_or(NOT_FINITE, |best| best as u32);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn sharpen(&mut self, workspace: &mut Workspace, model: &Model, row: usize, best: Best, logits: &mut [f32]) {
        if let Some(pruner) = &mut self.pruner {
            pruner.sharpen(workspace, model, row, best, logits);
        }
    }
}

/// Fills `out` with logits, or with their bounds where the pruner can give those.
fn score(
    workspace: &mut Workspace,
    model: &Model,
    head: &Head,
    hidden: &[f32],
    out: &mut [f32],
    pruner: Option<&mut Pruner>,
) {
    if !pruner.is_some_and(|pruner| pruner.bound(workspace, model, head, hidden, out)) {
        workspace.load(hidden, Some(&model.final_norm), &[&head.output]);
        workspace.project(&[&head.output], out);
    }
    let kernels = workspace.kernels;
    workspace.each_row(out, model.vocab(), |_, row, _| scale_and_cap(kernels, head, row));
}

/// Both keep the order, so a bound stays one.
fn scale_and_cap(kernels: &dyn Kernels, head: &Head, logits: &mut [f32]) {
    vector::scale(logits, head.scale);
    if let Some(cap) = head.soft_cap {
        kernels.activate(Curve::SoftCap(cap), logits);
    }
}
