//! What the engine knows of one slot: the rows that it holds, and how far back it can go.
//!
//! A whole attention cache can go back anywhere. A window's ring can for about a batch, and recurrent state not at
//! all, so those go back to a copy.

use std::sync::Arc;

use super::trail::Trail;
use super::{Inputs, Phase};
use crate::backend::{JOURNAL, StateShape};

/// The most that one sequence keeps.
pub(super) const CHECKPOINTS: usize = 3;

/// The state of the volatile layers at `position`, from which a sequence can go back to `earliest`.
pub(super) struct Checkpoint {
    pub earliest: usize,
    pub position: usize,
    pub layers: Vec<(usize, Vec<u8>)>,
}

impl Checkpoint {
    pub fn bytes(&self) -> usize {
        self.layers.iter().map(|(_, state)| state.len()).sum()
    }
}

/// A way back to an earlier position.
#[derive(Clone, Copy)]
pub(super) enum Route {
    /// What the stages hold will do.
    InPlace,
    /// From the snapshot at this position, through its journal.
    Snapshot(usize),
    Checkpoint(usize),
}

#[derive(Default)]
pub(super) struct Sequence {
    /// What the caches hold; its length is the next position.
    pub inputs: Inputs,
    /// The rings have overwritten what a position before this one would read.
    pub earliest: usize,
    /// Where the stages last saved their recurrent state.
    pub snapshot: Option<usize>,
    /// In order. Sequences with a common prefix share them.
    pub checkpoints: Vec<Arc<Checkpoint>>,
    /// Whose stages hold the state, where each phase has its own.
    pub side: Phase,
    /// The other side's whole caches are right up to here.
    pub synced: usize,
    /// The greatest length since the slot was released, which is what its memory goes by.
    pub longest: usize,
    pub trail: Trail,
}

impl Sequence {
    pub fn len(&self) -> usize {
        self.inputs.len()
    }

    /// The nearest position at or before `target` that can be had, and how. A snapshot cannot be read in place, so
    /// it is of no use for a `copy`.
    pub fn route(&self, target: usize, recurrent: bool, copy: bool) -> (usize, Route) {
        if target >= self.len() {
            return (self.len(), Route::InPlace);
        }
        let target = self.inputs.boundary(target);
        let replayed = |saved: usize| (self.inputs.boundary(target.min(saved + JOURNAL)), Route::Snapshot(saved));
        let near = match recurrent {
            true => self.snapshot.filter(|&saved| !copy && saved <= target).map(replayed),
            false => Some((target, Route::InPlace)),
        };
        let near = near.filter(|(near, _)| (self.earliest..=target).contains(near)).unwrap_or((0, Route::InPlace));
        let first_served = |saved: &Arc<Checkpoint>| if recurrent { saved.position } else { saved.earliest };
        let far = self.checkpoints.iter().rposition(|saved| first_served(saved) <= target);
        let far = far.map(|index| (target.min(self.checkpoints[index].position), Route::Checkpoint(index)));
        far.filter(|far| far.0 > near.0).unwrap_or(near)
    }

    /// Books the rows of `inputs` up to `end`, which the stages are about to store.
    pub fn advance(&mut self, inputs: &Inputs, end: usize, shapes: &[StateShape], batch: usize) {
        self.inputs.extend_to(inputs, end);
        self.longest = self.longest.max(end);
        let slack = end.saturating_sub(batch);
        if shapes.iter().filter_map(|shape| shape.ring()).any(|window| slack > window) {
            self.earliest = self.earliest.max(slack);
        }
    }

    /// Forgets the rows from `position` on, and every copy that holds one of them.
    pub fn truncate(&mut self, position: usize) {
        self.inputs.truncate(position);
        self.earliest = self.earliest.min(position);
        self.snapshot = self.snapshot.filter(|&saved| saved <= position);
        self.checkpoints.retain(|saved| saved.position <= position);
        self.synced = self.synced.min(position);
        self.trail.truncate(position);
    }
}
