//! Experts that go through the phases together: as many as have room in the workspace's activations.
//! When decoding that is all of them.

use arrayvec::ArrayVec;

use super::super::activations::{Cut, Run};
use super::super::kernel::{BAND, Band, Curve, Kernels, Sums, vector};
use super::super::offload::Ready;
use super::super::team::{Grid, MOST_IN_SERIES};
use super::super::workspace::{Scratch, Workspace, multiply};
use super::routing::{Routing, Visit};
use crate::model::{Expert, Experts, Gating};

pub struct Wave<'a> {
    gating: Gating,
    is_first: bool,
    members: ArrayVec<(&'a Expert, &'a [Visit]), MOST_IN_SERIES>,
    /// Where each member's tokens lie in the activations.
    runs: ArrayVec<Run, MOST_IN_SERIES>,
}

impl<'a> Wave<'a> {
    /// Each has at most `capacity` rows, which must hold any one expert's.
    pub fn all(
        kernels: &'static dyn Kernels,
        capacity: usize,
        experts: &'a Experts,
        routing: &'a Routing,
    ) -> impl Iterator<Item = Wave<'a>> {
        let mut rest = routing.groups();
        std::iter::from_fn(move || {
            let is_first = rest.len() == routing.groups().len();
            let mut wave = Wave { gating: experts.gating, is_first, members: ArrayVec::new(), runs: ArrayVec::new() };
            let mut first = 0;
            for group in rest.iter().take(MOST_IN_SERIES) {
                let run = Run { first, tokens: group.visits.len() };
                first += run.rows(kernels);
                if first > capacity {
                    break;
                }
                wave.members.push((&experts.each[group.expert], routing.visits(group)));
                wave.runs.push(run);
            }
            rest = &rest[wave.runs.len()..];
            (!wave.runs.is_empty()).then_some(wave)
        })
    }

    /// Makes each member's tokens, from a row for each of the batch's, its input.
    pub fn gather(&self, workspace: &mut Workspace, rows: &[f32]) {
        let Workspace { kernels, team, input, .. } = workspace;
        let Expert { gate, up, .. } = self.members[0].0;
        let width = gate.weight.columns();
        let (writers, parts) = input.prepare_runs(*kernels, &self.runs, &[gate, up], Cut::Tokens);
        team.for_each(parts, |(member, part), scratch| {
            let visits = &self.members[member].1[part.0.rows()];
            let gathered = &mut scratch.rows[..visits.len() * width];
            for (row, visit) in gathered.chunks_exact_mut(width).zip(visits) {
                row.copy_from_slice(&rows[visit.token as usize * width..][..width]);
            }
            writers[member].write(part, gathered, width);
        });
    }

    /// Multiplies by the gates and the ups, which gives the input of the downs.
    pub fn widen(&self, workspace: &mut Workspace) {
        let Workspace { kernels, team, input, spare, .. } = workspace;
        let kernels = *kernels;
        let Expert { gate, down, .. } = self.members[0].0;
        let width = gate.weight.columns();
        let (writers, parts) = spare.prepare_runs(kernels, &self.runs, &[down], Cut::Bands);
        team.for_each(parts, |(member, part), Scratch { product, sums: [gates, ups], .. }| {
            let (expert, _) = self.members[member];
            let band = part.0.columns().start / BAND;
            let input = input.input_of(self.runs[member], width);
            let gate_band = Band::new(band).followed_by(&expert.up.weight, band);
            let is_last_band = part.0.columns().end == gate.weight.rows();
            let up_band = match self.members.get(member + 1).filter(|_| is_last_band) {
                Some((next, _)) => Band::new(band).followed_by(&next.gate.weight, 0),
                None => Band::new(band).followed_by(&expert.gate.weight, band + 1),
            };
            let gates =
                multiply(kernels, &expert.gate, gate_band, &input, Ready::NONE, product, gates).as_flattened_mut();
            let ups = multiply(kernels, &expert.up, up_band, &input, Ready::NONE, product, ups).as_flattened_mut();
            apply(kernels, self.gating, gates, ups);
            writers[member].write(part, gates, BAND);
        });
        spare.finish_runs(kernels, &self.runs, down, team);
    }

    /// Multiplies by the downs, and adds the weighted results to `totals[band][token]`.
    pub fn narrow(&self, workspace: &mut Workspace, totals: &mut [Sums]) {
        let Workspace { kernels, team, spare, .. } = workspace;
        let first = &self.members[0].0.down.weight;
        let tokens = totals.len() / first.rows().div_ceil(BAND);
        team.for_each(Grid::rows(totals, tokens, 1), |mut part, Scratch { product, sums: [sums, _], .. }| {
            let band = part.rows().start;
            let totals = part.row(band);
            if self.is_first {
                totals.fill([0.0; BAND]);
            }
            for (member, ((expert, visits), &run)) in self.members.iter().zip(&self.runs).enumerate() {
                let band = match self.members.get(member + 1) {
                    Some((next, _)) => Band::new(band).followed_by(&next.down.weight, band),
                    None => Band::new(band).followed_by(first, band + 1),
                };
                let input = spare.input_of(run, first.columns());
                let results = multiply(*kernels, &expert.down, band, &input, Ready::NONE, product, sums);
                for (result, visit) in results.iter().zip(*visits) {
                    let total = &mut totals[visit.token as usize];
                    *total = std::array::from_fn(|row| total[row] + visit.weight * result[row]);
                }
            }
        });
    }
}

/// Leaves the result in `gates`.
fn apply(kernels: &dyn Kernels, gating: Gating, gates: &mut [f32], ups: &mut [f32]) {
    match gating {
        Gating::Plain(activation) => kernels.activate(activation.into(), gates),
        Gating::Clamped { slope, limit } => {
            // `g * sigmoid(slope * g)` is `silu(slope * g) / slope`. Unlike `min`, `clamp` lets NaN through.
            gates.iter_mut().for_each(|gate| *gate = slope * gate.clamp(f32::MIN, limit));
            ups.iter_mut().for_each(|up| *up = (up.clamp(-limit, limit) + 1.0) / slope);
            kernels.activate(Curve::Silu, gates);
        }
    }
    vector::multiply(gates, ups);
}
