//! Runs a model's companion. Its cache, if it has one, takes every row right after the pass that evaluates it. So
//! that is the state of one more layer, and goes wherever the others' goes.

use anyhow::Result;

use super::trail::Trail;
use super::{DecodeOn, Engine, Inputs, Layout, Phase};
use crate::ErrorKind;
use crate::backend::cpu::Ends;
use crate::backend::{Batch, Best, FEW_ROWS, Output, Segment, StateShape};
use crate::error::Classify;
use crate::model::{Companion, Model};

/// What a companion's passes fill.
pub(super) struct Desk {
    ends: Ends,
    /// The target's hidden state after the final norm, for the last rows of its pass.
    targets: Vec<f32>,
    /// The companion's input for each row.
    joined: Vec<f32>,
    /// Of the last guess: its state after the final norm, what the next guess takes of that, and its logits.
    normed: Vec<f32>,
    carried: Vec<f32>,
    logits: Vec<f32>,
}

impl Desk {
    pub fn new(model: &Model, layout: &Layout) -> Result<Option<Desk>> {
        let Some(companion) = &model.companion else { return Ok(None) };
        // Zeroed vectors take no memory until they are written.
        Ok(Some(Desk {
            ends: Ends::new(companion, layout.isa)?,
            targets: vec![0.0; layout.batch * model.width],
            joined: vec![0.0; layout.batch * 2 * model.width],
            normed: vec![0.0; companion.model.width],
            carried: vec![0.0; model.width],
            logits: vec![0.0; model.vocab()],
        }))
    }

    pub fn bytes(model: &Model, layout: &Layout) -> usize {
        let Some(companion) = &model.companion else { return 0 };
        let rows = if companion.has_cache() { layout.batch } else { layout.sequences.max(FEW_ROWS) };
        let floats = (3 * rows + 3) * model.width + model.vocab();
        floats * size_of::<f32>() + Ends::bytes(companion) + layout.sequences * Trail::bytes(model.width)
    }

    /// Room for the hidden states that the companion needs of a pass.
    pub fn targets(&mut self, model: &Model, rows: usize, outputs: usize) -> &mut [f32] {
        &mut self.targets[..needed_rows(model, rows, outputs) * model.width]
    }
}

/// How many of the last rows of a pass.
fn needed_rows(model: &Model, rows: usize, outputs: usize) -> usize {
    if model.companion.as_deref().is_some_and(Companion::has_cache) { rows } else { outputs }
}

/// A row of a companion's cache comes from the hidden state of the row before. The last one is therefore a state
/// like a recurrent layer's, which the engine holds.
pub(super) fn carried_shape(model: &Model) -> Option<StateShape> {
    let shape = StateShape::Recurrent { conv: model.width, matrices: 0, row: 0 };
    model.companion.as_deref().is_some_and(Companion::has_cache).then_some(shape)
}

impl Layout {
    /// Whether the CPU's stage of a split model runs the companion, and whether the GPU's does. It goes where the
    /// caches are that it reads.
    pub(super) fn companions_side(&self, model: &Model) -> [bool; 2] {
        let Some((companion, gpu)) = model.companion.as_deref().zip(self.gpu.as_ref()) else { return [false; 2] };
        if companion.has_cache() {
            return [false, true];
        }
        let guesses = gpu.decode_on == DecodeOn::Gpu;
        [true, false].map(|on_cpu| guesses && companion.borrowed_caches().all(|layer| (layer < gpu.cut) == on_cpu))
    }

    pub(super) fn runs_companion(&self, model: &Model) -> bool {
        let decodes_on_cpu = self.gpu.as_ref().is_none_or(|gpu| gpu.decode_on == DecodeOn::Cpu);
        model.companion.is_some() && (decodes_on_cpu || self.companions_side(model).contains(&true))
    }
}

impl Engine {
    pub(crate) fn runs_companion(&self) -> bool {
        self.layout.runs_companion(&self.model)
    }

    /// Whether `layer` stands for the [`carried_shape`].
    pub(super) fn is_carried(&self, layer: usize) -> bool {
        carried_shape(&self.model).is_some() && layer + 1 == self.shapes.len()
    }

    /// Keeps the hidden states of the pass that has just run, and shows its rows to a companion with a cache.
    pub(super) fn follow_pass(&mut self, phase: Phase, outputs: usize) -> Result<()> {
        let Engine { model, tables, sequences, stages: Some(stages), .. } = self else { return Ok(()) };
        let Some((companion, desk)) = model.companion.as_deref().zip(stages.desk.as_mut()) else { return Ok(()) };
        let width = model.width;
        let count = tables.rows.len();
        let rows = count - needed_rows(model, count, outputs)..count;
        for segment in tables.segments.iter().filter_map(|segment| segment.within(&rows)) {
            let sequence = &mut sequences[segment.slot];
            for (row, position) in segment.rows.zip(segment.position..) {
                if companion.has_cache() {
                    let joined = &mut desk.joined[row * 2 * width..][..2 * width];
                    if let Some(embedding) = sequence.inputs.embedding(position) {
                        joined[..width].copy_from_slice(&embedding[..width]);
                    }
                    match sequence.trail.get(position) {
                        Some(hidden) => joined[width..].copy_from_slice(hidden),
                        // As in llama.cpp, zeros come before the first row.
                        None => joined[width..].fill(0.0),
                    }
                    desk.ends.join(companion, tables.rows[row].token, joined);
                }
                sequence.trail.put(position + 1, &desk.targets[(row - rows.start) * width..][..width]);
            }
        }
        let Some((stage, desk)) = stages.companion(phase).filter(|_| companion.has_cache()) else { return Ok(()) };
        let mut batch = Batch {
            segments: &tables.segments,
            rows: &tables.rows,
            hidden: &mut desk.joined[..count * 2 * width],
            per_layer: &mut [],
            outputs: 0,
            result: Output::Logits(&mut []),
            normed: &mut [],
            needs_only_best: false,
            is_prompt: phase == Phase::Prompt,
            for_companion: true,
        };
        Ok(stage.forward(&mut batch).kind(ErrorKind::Device)?)
    }

    /// The companion's logits for the token after `inputs`, exact as far as those of [`Engine::best_logits`] are.
    /// `inputs` are the slot's rows and a token, or else those of the last call and a token. Gives `None` if there
    /// is nothing to go on.
    pub(crate) fn guess(
        &mut self,
        slot: usize,
        inputs: &Inputs,
        vocab: usize,
        count: usize,
        also: impl IntoIterator<Item = u32>,
    ) -> Result<Option<&mut [f32]>> {
        self.hand_over(slot, Phase::Decode)?;
        self.watch.check()?;
        let Engine { model, tables, sequences, stages: Some(stages), .. } = self else { return Ok(None) };
        // The head may be shared, and then forgets the last pass.
        tables.forget_outputs();
        let Some((companion, (stage, desk))) = model.companion.as_deref().zip(stages.companion(Phase::Decode)) else {
            return Ok(None);
        };
        let held = sequences[slot].len();
        let last = inputs.len() - 1;
        let hidden = if last == held { sequences[slot].trail.get(held) } else { Some(&desk.carried[..]) };
        let Some((hidden, token)) = hidden.zip(inputs.row(last).token) else { return Ok(None) };
        let joined = &mut desk.joined[..2 * model.width];
        joined[model.width..].copy_from_slice(hidden);
        desk.ends.join(companion, Some(token), joined);

        // Without a cache it sees what the slot's last row saw, and every guess of a draft turns as the first.
        let (position, turned_as) = if companion.has_cache() { (last, last) } else { (held - 1, held) };
        let mut batch = Batch {
            segments: &[Segment { slot, rows: 0..1, position, two_way: false }],
            rows: &[inputs.row(turned_as)],
            hidden: joined,
            per_layer: &mut [],
            outputs: usize::from(companion.clusters.is_none()),
            result: Output::Logits(&mut desk.logits),
            normed: &mut desk.normed,
            needs_only_best: true,
            is_prompt: false,
            for_companion: true,
        };
        stage.forward(&mut batch).kind(ErrorKind::Device)?;
        match &companion.clusters {
            Some(clusters) => desk.ends.score(clusters, &desk.normed, &mut desk.logits),
            None => {
                let best = Best { count: count.max(1), also: &mut also.into_iter() };
                stage.sharpen(0, best, &mut desk.logits[..vocab]);
            }
        }
        match &companion.output {
            Some(output) => desk.ends.project(output, &desk.normed, &mut desk.carried),
            None => desk.carried.copy_from_slice(&desk.normed),
        }
        // A damaged companion costs only time.
        let logits = &mut desk.logits[..vocab];
        Ok(logits.iter().fold(true, |all, logit| all & logit.is_finite()).then_some(logits))
    }
}
