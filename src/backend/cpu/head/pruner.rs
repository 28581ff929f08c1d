//! Bounds every logit from the coarse copy, and then makes exact those that could be among the best.

use std::path::PathBuf;

use anyhow::Result;

use super::super::buffer::Buffer;
use super::super::kernel::{BAND, vector};
use super::super::team::Grid;
use super::super::workspace::Workspace;
use super::coarse::{self, Probe};
use super::copy::Maker;
use super::scale_and_cap;
use crate::backend::{Best, ranking};
use crate::model::{Head, Model, Norm};

/// With more rows in a pass, their exact logits together cost about as much as the whole head.
pub const MOST_PRUNED: usize = 8;
/// Marks a logit that is on the list to be made exact.
const LISTED: f32 = f32::NEG_INFINITY;

/// How many of the highest bounds are tried first. The `count` best of them set the bar for the others.
fn first_tries(count: usize) -> usize {
    (2 * count + BAND).next_multiple_of(BAND)
}

pub struct Pruner {
    pub maker: Maker,
    /// What the copy is made for: the model's own, though a companion that shares the head may ask first.
    norm: Norm,
    /// The hidden state of the rows for which the last pass gave bounds.
    pub hidden: Vec<f32>,
    probes: Vec<Probe>,
    /// The tokens whose logits are made exact, and those logits.
    pub ids: Vec<u32>,
    exact: Buffer<f32>,
    ranked: Vec<(f32, u32)>,
}

impl Pruner {
    pub fn new(model: &Model, cache: Option<PathBuf>) -> Result<Pruner> {
        Ok(Pruner {
            maker: Maker::new(cache),
            norm: model.final_norm.clone(),
            hidden: Vec::with_capacity(MOST_PRUNED * model.width),
            probes: (0..MOST_PRUNED).map(|_| Probe::new(model.width)).collect(),
            ids: Vec::with_capacity(model.vocab()),
            exact: Buffer::new(model.vocab())?,
            ranked: Vec::with_capacity(ranking::room_for(first_tries(Best::MOST))),
        })
    }

    pub fn seek_copy(&mut self, head: &Head) {
        self.maker.start(&head.output.weight, &self.norm);
    }

    /// Fills `out` with a bound for each product of the head, unless the copy is not ready.
    pub fn bound(
        &mut self,
        workspace: &mut Workspace,
        model: &Model,
        head: &Head,
        hidden: &[f32],
        out: &mut [f32],
    ) -> bool {
        let Some(copy) = self.maker.copy(false) else { return false };
        let kernels = workspace.kernels;
        for (row, probe) in hidden.chunks(model.width).zip(&mut self.probes) {
            workspace.load(row, Some(&model.final_norm), &[&head.output]);
            copy.basis.aim(kernels, workspace.loaded(&head.output), probe);
        }
        self.hidden.extend_from_slice(hidden);
        let probes = &self.probes;
        workspace.team.for_each(Grid::columns(out, model.vocab(), BAND), |mut tile, _| {
            let first = tile.columns().start;
            for ((_, out), probe) in tile.each_row().zip(probes) {
                let mut bounds = [0.0; BAND];
                coarse::bound(kernels, copy.band(first / BAND), probe, &mut bounds);
                out.copy_from_slice(&bounds[..out.len()]);
                if let Some(bias) = &head.output.bias {
                    vector::add(out, &bias[first..]);
                }
            }
        });
        true
    }

    /// As `Stage::sharpen`. What is left as a bound is below the best logits.
    pub fn sharpen(&mut self, workspace: &mut Workspace, model: &Model, row: usize, best: Best, logits: &mut [f32]) {
        let Some((hidden, head)) = self.hidden.chunks(model.width).nth(row).zip(model.head.as_ref()) else { return };
        workspace.load(hidden, Some(&model.final_norm), &[&head.output]);
        if best.count > Best::MOST {
            workspace.project(&[&head.output], &mut self.exact);
            logits.copy_from_slice(&self.exact[..logits.len()]);
            return scale_and_cap(workspace.kernels, head, logits);
        }
        self.ids.clear();
        for id in best.also {
            if logits.get(id as usize).is_some_and(|&bound| bound != LISTED) {
                logits[id as usize] = LISTED;
                self.ids.push(id);
            }
        }
        let tried = self.ids.len();
        ranking::top(logits, first_tries(best.count), &mut self.ranked);
        for &(_, id) in &self.ranked {
            logits[id as usize] = LISTED;
            self.ids.push(id);
        }
        self.multiply(workspace, head, 0);

        let mut bounds_hold = true;
        for (ranked, &exact) in self.ranked.iter_mut().zip(&self.exact[tried..]) {
            bounds_hold &= exact <= ranked.0;
            ranked.0 = exact;
        }
        self.ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        // One bound that fails puts them all in doubt.
        let bar = self.ranked.get(best.count - 1).filter(|_| bounds_hold).map_or(f32::MIN, |&(exact, _)| exact);
        let rivals = self.ids.len();
        ranking::reaching(logits, bar, &mut self.ids);
        self.multiply(workspace, head, rivals);
        for (&id, &exact) in self.ids.iter().zip(self.exact.iter()) {
            logits[id as usize] = exact;
        }
    }

    /// Works out the logits of the listed tokens from `first` on.
    fn multiply(&mut self, workspace: &mut Workspace, head: &Head, first: usize) {
        let exact = &mut self.exact[first..self.ids.len()];
        workspace.project_rows(&head.output, &self.ids[first..], exact);
        scale_and_cap(workspace.kernels, head, exact);
    }
}
