//! Moves a sequence's state: back to an earlier position, into another slot, and to the other phase's stages.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::sequence::{CHECKPOINTS, Checkpoint, Route};
use super::{Engine, Phase};
use crate::ErrorKind;
use crate::backend::StateShape;
use crate::error::Classify;

impl Engine {
    /// Whether some layer can only go back to a copy.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.shapes.iter().any(|shape| shape.is_recurrent())
    }

    /// Whether going far back takes a [`Engine::checkpoint`].
    pub fn is_volatile(&self) -> bool {
        self.shapes.iter().any(|shape| shape.is_volatile())
    }

    /// Makes sure that the slot's next 8 rows can be taken back, one by one. Allocates only the first time.
    pub fn snapshot(&mut self, slot: usize, phase: Phase) -> Result<()> {
        self.hand_over(slot, phase)?;
        let position = self.sequences[slot].len();
        self.sequences[slot].trail.snapshot(position);
        if self.is_recurrent() {
            self.sequences[slot].snapshot = None;
            let stages = &mut self.stages()?.of(phase).0;
            stages.iter_mut().try_for_each(|(_, stage)| stage.save(slot, position)).kind(ErrorKind::Device)?;
            self.sequences[slot].snapshot = Some(position);
        }
        Ok(())
    }

    /// Lets the slot come back here, however far it goes on. Where memory is short its older checkpoints give
    /// way, and then this one.
    pub fn checkpoint(&mut self, slot: usize) -> Result<()> {
        let sequence = &mut self.sequences[slot];
        let earliest = sequence.earliest;
        let position = sequence.len();
        if position == 0 || sequence.checkpoints.last().is_some_and(|last| last.position == position) {
            return Ok(());
        }
        if sequence.checkpoints.len() == CHECKPOINTS {
            // The first is shared by the most prompts.
            sequence.checkpoints.remove(1);
        }
        let volatile: Vec<_> = self.layers(StateShape::is_volatile).collect();
        let bytes: usize = volatile.iter().map(|(_, shape)| shape.bytes(shape.needed(earliest, position).len())).sum();
        while self.spare_memory() < bytes as u64 {
            let checkpoints = &mut self.sequences[slot].checkpoints;
            // One that another slot shares would free nothing.
            let Some(own) = checkpoints.iter().rposition(|saved| Arc::strong_count(saved) == 1) else { return Ok(()) };
            checkpoints.remove(own);
        }
        let mut layers = Vec::new();
        for (layer, shape) in volatile {
            layers.push((layer, self.export(slot, layer, shape.needed(earliest, position))?));
        }
        self.sequences[slot].checkpoints.push(Arc::new(Checkpoint { earliest, position, layers }));
        Ok(())
    }

    /// What [`Engine::rewind`] would reach.
    pub fn reach(&self, slot: usize, target: usize) -> usize {
        self.sequences[slot].route(target, self.is_recurrent(), false).0
    }

    /// Goes back to `target` or to the nearest position before it that can be had, and returns that. The caller
    /// evaluates the rest again.
    pub fn rewind(&mut self, slot: usize, target: usize) -> Result<usize> {
        let sequence = &self.sequences[slot];
        let side = sequence.side;
        let (reached, route) = sequence.route(target, self.is_recurrent(), false);
        let outcome = match route {
            Route::InPlace => Ok(()),
            Route::Snapshot(saved) => {
                self.stages()?.of(side).0.iter_mut().try_for_each(|(_, stage)| stage.restore(slot, saved..reached))
            }
            Route::Checkpoint(index) => self.restore(slot, &sequence.checkpoints[index].clone()),
        };
        self.sequences[slot].truncate(if outcome.is_ok() { reached } else { 0 });
        Ok(outcome.kind(ErrorKind::Device).map(|()| reached)?)
    }

    /// What [`Engine::copy_prefix`] would reach.
    pub fn reach_of_copy(&self, source: usize, target: usize) -> usize {
        self.sequences[source].route(target, self.is_recurrent(), true).0
    }

    /// Makes `slot` hold the rows of another slot up to `target`, or to the nearest position before it that can be
    /// had, and returns that. The source stays as it is.
    pub fn copy_prefix(&mut self, source: usize, slot: usize, target: usize) -> Result<usize> {
        let recurrent = self.is_recurrent();
        let [from, to] = self.sequences.get_disjoint_mut([source, slot])?;
        let (reached, route) = from.route(target, recurrent, true);
        let kept = if from.side == to.side { from.inputs.shared_prefix(&to.inputs).min(reached) } else { 0 };
        to.truncate(kept);
        if reached == 0 {
            return Ok(0);
        }
        to.inputs.extend_to(&from.inputs, reached);
        to.longest = to.longest.max(reached);
        to.side = from.side;
        to.snapshot = None;
        to.earliest = from.earliest;
        to.checkpoints.clone_from(&from.checkpoints);

        let mut copy = || {
            let earliest = self.sequences[source].earliest;
            for (layer, shape) in self.layers(|shape| shape != StateShape::Shared).collect::<Vec<_>>() {
                let positions = match route {
                    _ if shape.is_whole() => kept..reached,
                    Route::InPlace => shape.needed(earliest, reached),
                    _ => continue,
                };
                let state = self.export(source, layer, positions.clone())?;
                self.import(slot, layer, positions, &state)?;
            }
            match route {
                Route::Checkpoint(index) => self.restore(slot, &self.sequences[source].checkpoints[index].clone()),
                _ => Ok(()),
            }
        };
        let outcome = copy();
        self.sequences[slot].truncate(if outcome.is_ok() { reached } else { 0 });
        outcome.map(|()| reached)
    }

    pub(super) fn restore(&mut self, slot: usize, checkpoint: &Checkpoint) -> Result<()> {
        let Checkpoint { earliest, position, layers } = checkpoint;
        for (layer, state) in layers {
            self.import(slot, *layer, self.shapes[*layer].needed(*earliest, *position), state)?;
        }
        let sequence = &mut self.sequences[slot];
        sequence.earliest = *earliest;
        sequence.snapshot = None;
        sequence.longest = sequence.longest.max(*position);
        Ok(())
    }

    /// Moves the slot's state to the stages that run `phase`, if those are others.
    pub(super) fn hand_over(&mut self, slot: usize, phase: Phase) -> Result<()> {
        self.stages()?;
        let Engine { stages: Some(stages), model, sequences, layout, .. } = self else { unreachable!("just made") };
        let sequence = &mut sequences[slot];
        if stages.for_prompts.is_none() || sequence.side == phase {
            return Ok(());
        }
        let end = sequence.len();
        let shapes = layout.whole_span(model).shapes(model).into_iter().enumerate();
        for (layer, shape) in shapes.filter(|&(_, shape)| shape != StateShape::Shared) {
            let positions = if shape.is_whole() { sequence.synced..end } else { shape.needed(sequence.earliest, end) };
            if !positions.is_empty() {
                let state = stages.of(sequence.side).stage_of(layer).export(slot, layer, positions.clone());
                let moved =
                    state.and_then(|state| stages.of(phase).stage_of(layer).import(slot, layer, positions, &state));
                moved.kind(ErrorKind::Device)?;
            }
        }
        sequence.side = phase;
        sequence.synced = end;
        sequence.snapshot = None;
        let prompts_are_done = sequences.iter().all(|other| other.side == Phase::Decode || other.len() == 0);
        if layout.single_prompt && phase == Phase::Decode && prompts_are_done {
            stages.for_prompts = None;
        }
        Ok(())
    }

    /// The layers whose state is of some kind.
    pub(super) fn layers(&self, kind: impl Fn(StateShape) -> bool) -> impl Iterator<Item = (usize, StateShape)> {
        self.shapes.iter().copied().enumerate().filter(move |&(_, shape)| kind(shape))
    }

    pub(super) fn export(&mut self, slot: usize, layer: usize, positions: Range<usize>) -> Result<Vec<u8>> {
        if self.is_carried(layer) {
            let hidden = self.sequences[slot].trail.get(positions.end).context("the last hidden state is lost")?;
            return Ok(bytemuck::cast_slice(hidden).to_vec());
        }
        let side = self.sequences[slot].side;
        Ok(self.stages()?.of(side).stage_of(layer).export(slot, layer, positions).kind(ErrorKind::Device)?)
    }

    pub(super) fn import(&mut self, slot: usize, layer: usize, positions: Range<usize>, state: &[u8]) -> Result<()> {
        if self.is_carried(layer) {
            let hidden: Vec<_> = state.as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw)).collect();
            self.sequences[slot].trail.put(positions.end, &hidden);
            return Ok(());
        }
        let side = self.sequences[slot].side;
        Ok(self.stages()?.of(side).stage_of(layer).import(slot, layer, positions, state).kind(ErrorKind::Device)?)
    }
}
