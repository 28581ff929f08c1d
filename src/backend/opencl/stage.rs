//! Runs a plan's steps on the slots that it keeps.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use super::buffer::Transfers;
use super::context::Context;
use super::device::Device;
use super::ops::Pass;
use super::ops::state::State;
use super::plan::{Course, HeadSteps, Hosted, Plan};
use crate::backend::{Batch, JOURNAL, Output, Row, Segment, Span, Stage, StateShape};
use crate::error::{Classify, ErrorKind};
use crate::model::Model;

const NO_HEAD: &str = "the model has no head, and so no logits";

pub struct GpuStage {
    plan: Plan,
    first_layer: usize,
    /// The most rows in a pass.
    batch: usize,
    /// For each layer of the stage.
    shapes: Vec<StateShape>,
    /// A slot that is not in use has no layers.
    slots: Vec<Vec<State>>,
    context: Arc<Context>,
}

impl GpuStage {
    /// `progress` is told the share of the layers that is ready. Each `hosted` layer adds two waits to a pass.
    pub fn new(
        device: &Arc<Device>,
        model: &Arc<Model>,
        span: Span,
        hosted: Option<Hosted>,
        progress: &mut dyn FnMut(f32),
    ) -> Result<GpuStage> {
        ensure!(!span.embeds, "embeddings are looked up on the CPU");
        ensure!(span.head, "the device takes the last layers, and so gives the outputs");
        let plan = Plan::new(device, model, &span, hosted, progress).kind(ErrorKind::Device)?;
        let uploaded = device.context.finish();
        uploaded
            .with_context(|| format!("cannot upload the weights to {}", device.describe()))
            .kind(ErrorKind::Device)?;
        Ok(GpuStage {
            plan,
            first_layer: span.layers.start,
            batch: span.batch,
            shapes: span.shapes(model),
            slots: Vec::new(),
            context: device.context.clone(),
        })
    }

    /// What the user should know: the kernels that gave way to others.
    pub fn notes(&self) -> &[String] {
        &self.plan.notes
    }

    /// Does `work` on the states of a slot, which comes into being if need be.
    fn with_slot<T>(&mut self, slot: usize, work: impl FnOnce(&mut [State], &Arc<Context>) -> Result<T>) -> Result<T> {
        if self.slots.len() <= slot {
            self.slots.resize_with(slot + 1, Vec::new);
        }
        if self.slots[slot].is_empty() {
            self.slots[slot].extend(self.shapes.iter().copied().map(State::new));
        }
        Ok(work(&mut self.slots[slot], &self.context).kind(ErrorKind::Device)?)
    }

    /// Takes the recurrent layers through some rows of their journals.
    fn replay(&mut self, segment: Segment) -> Result<()> {
        let Plan { table, model: Course { steps, .. }, replays, .. } = &mut self.plan;
        let pass = Pass { rows: segment.rows.clone(), segments: std::slice::from_ref(&segment), slots: &self.slots };
        Transfers::run(&self.context, |transfers| {
            table.write(transfers, pass.segments, &[Row { token: None, rotary: [0; 3] }; JOURNAL])?;
            replays.iter().try_for_each(|replay| {
                pass.slots[segment.slot][replay.layer].recall(&segment, &replay.projected)?;
                steps[replay.steps.clone()].iter_mut().try_for_each(|step| step(&pass))
            })
        })
    }

    fn run(&mut self, batch: &mut Batch) -> Result<()> {
        let count = batch.rows.len();
        // The table keeps packed segments apart, so one launch takes them all.
        let whole = [Segment::whole(count)];
        let segments = if self.plan.table.packed { &whole } else { batch.segments };
        for segment in segments {
            self.with_slot(segment.slot, |states, context| {
                states.iter_mut().try_for_each(|state| state.reserve(context, segment.end()).map(drop))
            })?;
        }
        let Plan { table, model, companion, .. } = &mut self.plan;
        let course = companion.as_mut().filter(|_| batch.for_companion).unwrap_or(model);
        let Course { hidden, per_layer, steps, outputs_from, norm, normed, head } = course;
        let all = Pass { rows: 0..count, segments, slots: &self.slots };
        let outputs = Pass { rows: count - batch.outputs..count, ..all };
        let finished = Pass { rows: count - batch.finished(normed.width)..count, ..all };
        Transfers::run(&self.context, |transfers| {
            table.write(transfers, batch.segments, batch.rows)?;
            transfers.write_rows(hidden, &batch.hidden[..count * hidden.width])?;
            if let Some(inputs) = per_layer {
                transfers.write_rows(inputs, &batch.per_layer[..count * inputs.width])?;
            }
            let (remembering, rest) = steps.split_at_mut(*outputs_from);
            remembering.iter_mut().try_for_each(|step| step(&all))?;
            if !finished.rows.is_empty() {
                rest.iter_mut().try_for_each(|step| step(&finished))?;
            }
            if !batch.normed.is_empty() {
                norm(&Pass::of(count - batch.normed.len() / normed.width..count))?;
                transfers.read_rows(normed, batch.normed)?;
            }
            if outputs.rows.is_empty() {
                return Ok(());
            }
            match &mut batch.result {
                Output::Logits(logits) => head.as_mut().context(NO_HEAD)?.logits(transfers, outputs.rows, logits),
                Output::Greedy(ids) => head.as_mut().context(NO_HEAD)?.greedy(transfers, outputs.rows, ids),
                Output::Hidden(values) => {
                    norm(&outputs)?;
                    transfers.read_rows(normed, &mut values[..outputs.rows.len() * normed.width])
                }
            }
        })
    }
}

impl HeadSteps {
    fn logits<'a>(&mut self, transfers: &Transfers<'a>, rows: Range<usize>, logits: &'a mut [f32]) -> Result<()> {
        let width = self.logits.width;
        let pieces = logits[..rows.len() * width].chunks_mut(self.rows * width);
        rows.step_by(self.rows).zip(pieces).try_for_each(|(first, logits)| {
            (self.project)(&Pass::of(first..first + logits.len() / width))?;
            transfers.read_rows(&self.logits, logits)
        })
    }

    fn greedy<'a>(&mut self, transfers: &Transfers<'a>, rows: Range<usize>, ids: &'a mut [u32]) -> Result<()> {
        let pieces = ids[..rows.len()].chunks_mut(self.rows);
        rows.step_by(self.rows).zip(pieces).try_for_each(|(first, ids)| {
            let pass = Pass::of(first..first + ids.len());
            (self.project)(&pass)?;
            (self.choose)(&pass)?;
            transfers.read(&self.ids, 0, ids)
        })
    }
}

impl Stage for GpuStage {
    fn forward(&mut self, batch: &mut Batch) -> Result<()> {
        let Some(position) = batch.segments.first().map(|segment| segment.position) else { return Ok(()) };
        let work = if batch.rows.len() == batch.segments.len() { "decoding" } else { "prefill" };
        let outcome = self.run(batch);
        let failure = || format!("{work} failed at position {position} on {}", self.context.info.name);
        Ok(outcome.with_context(failure).kind(ErrorKind::Device)?)
    }

    fn encode_layer(&mut self, layer: usize, rows: &[Row], hidden: &mut [f32]) -> Result<()> {
        self.with_slot(0, |states, context| states[0].reserve(context, rows.len()).map(drop))?;
        let Plan { table, model: Course { steps, .. }, laps, .. } = &mut self.plan;
        let lap = laps.get(layer - self.first_layer).context("the stage is not transient")?;
        let pass = Pass { rows: 0..rows.len(), segments: &[Segment::whole(rows.len())], slots: &self.slots };
        let outcome = Transfers::run(&self.context, |transfers| {
            table.write(transfers, pass.segments, rows)?;
            transfers.write_rows(&lap.input, hidden)?;
            steps[lap.steps.clone()].iter_mut().try_for_each(|step| step(&pass))
        });
        let outcome =
            outcome.and_then(|()| Transfers::run(&self.context, |transfers| transfers.read_rows(&lap.output, hidden)));
        Ok(outcome.with_context(|| format!("encoding failed on {}", self.context.info.name)).kind(ErrorKind::Device)?)
    }

    fn save(&mut self, slot: usize, position: usize) -> Result<()> {
        self.with_slot(slot, |states, context| states.iter_mut().try_for_each(|state| state.save(context, position)))
    }

    fn restore(&mut self, slot: usize, positions: Range<usize>) -> Result<()> {
        self.with_slot(slot, |states, _| states.iter().try_for_each(State::restore))?;
        for position in positions.clone().step_by(self.batch) {
            let rows = 0..self.batch.min(positions.end - position);
            self.replay(Segment { slot, rows, position, two_way: false }).kind(ErrorKind::Device)?;
        }
        Ok(())
    }

    fn export(&mut self, slot: usize, layer: usize, positions: Range<usize>) -> Result<Vec<u8>> {
        let layer = layer - self.first_layer;
        self.with_slot(slot, |states, context| states[layer].export(context, positions))
    }

    fn import(&mut self, slot: usize, layer: usize, positions: Range<usize>, state: &[u8]) -> Result<()> {
        let layer = layer - self.first_layer;
        self.with_slot(slot, |states, context| states[layer].import(context, positions, state))
    }

    fn release(&mut self, slot: usize) {
        if let Some(states) = self.slots.get_mut(slot) {
            states.clear();
        }
    }
}
