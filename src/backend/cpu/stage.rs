//! The CPU as a stage: what it prepares, and the order of a pass.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::attention::Angles;
use super::buffer::Buffer;
use super::head::Finisher;
use super::kernel::Isa;
use super::pass::{Pass, Tokens};
use super::recurrent;
use super::slots::Slots;
use super::topology::{Threads, Topology};
use super::workspace::{Sizes, Workspace};
use crate::backend::{Accelerator, Batch, Best, FEW_ROWS, Span, Stage, StateShape};
use crate::model::Model;

pub struct CpuStage {
    model: Arc<Model>,
    span: Span,
    threads: Threads,
    pass: Pass,
    finisher: Finisher,
}

impl CpuStage {
    pub fn new(model: Arc<Model>, span: Span, isa: Isa, threads: Threads) -> Result<CpuStage> {
        let sizes = Sizes::of(&model, &span);
        let topology = Topology::detect();
        let pass = Pass {
            workspace: Workspace::new(isa.kernels(), &sizes, threads.prefill.max(threads.decode).max(1), &topology)?,
            slots: Slots::new(&model, &span),
            taps: model.layers.iter().map(|layer| recurrent::by_tap(&layer.mixer)).collect(),
            angles: if span.layers.is_empty() { Vec::new() } else { Angles::all(&model, &span)? },
            projected: Buffer::new(span.batch * sizes.projected)?,
            convolved: Buffer::new(span.batch * sizes.projected)?,
            mixed: Buffer::new(span.batch * sizes.columns)?,
        };
        Ok(CpuStage { finisher: Finisher::new(&model)?, model, span, threads, pass })
    }

    /// Leaves the prompt's products to `accelerator`, for the matrices that it takes.
    pub fn attach(&mut self, accelerator: Box<dyn Accelerator>) {
        self.pass.workspace.attach(accelerator);
    }

    /// Lets decoding read a coarse copy of the head, which is kept in `cache` or else in the usual cache folder.
    pub fn prune_head(&mut self, cache: Option<PathBuf>) -> Result<()> {
        self.finisher.prune(&self.model, cache)
    }

    fn opened(&mut self, slot: usize) -> Result<&mut Slots> {
        self.pass.slots.open(slot)?;
        Ok(&mut self.pass.slots)
    }
}

/// Bytes of scratch that the stage can come to hold, beside the mapped weights and its slots.
pub fn memory_needed(model: &Model, span: &Span, threads: Threads) -> u64 {
    let sizes = Sizes::of(model, span);
    let logits = if span.head { (FEW_ROWS + 2) * model.vocab() } else { 0 };
    let own = size_of::<f32>() * (span.batch * (2 * sizes.projected + sizes.columns) + logits);
    (own + Workspace::bytes(&sizes, threads.prefill.max(threads.decode))) as u64
}

impl Stage for CpuStage {
    fn forward(&mut self, batch: &mut Batch) -> Result<()> {
        let count = batch.rows.len();
        ensure!((1..=self.span.batch).contains(&count), "a batch of {count} rows does not fit this stage");
        for segment in batch.segments {
            ensure!(segment.end() <= self.span.context, "the context of {} tokens is full", self.span.context);
            let slots = self.opened(segment.slot)?;
            if segment.position == 0 {
                slots.start_anew(segment.slot);
            }
        }
        let _pinned = self.pass.workspace.team.pin();
        let model = &*self.model;
        let pass = &mut self.pass;
        pass.workspace.team.use_threads(if count <= FEW_ROWS { self.threads.decode } else { self.threads.prefill });
        pass.workspace.offload.wanted = batch.is_prompt;
        if self.span.embeds {
            pass.embed(model, batch);
        }
        for angles in &mut pass.angles {
            angles.fill(&mut pass.workspace, batch.rows);
        }

        let mut tokens =
            Tokens { segments: batch.segments, rows: 0..count, hidden: batch.hidden, per_layer: batch.per_layer };
        let layers = self.span.layers.clone();
        let last_stateful = model.last_stateful_layer();
        for index in layers.start..layers.end.min(last_stateful) {
            pass.layer(model, index, &mut tokens);
        }
        let (silent, mut wanted) = tokens.split(model, count - batch.outputs);
        if layers.contains(&last_stateful) && !silent.rows.is_empty() {
            pass.mix(model, last_stateful, &silent, false);
        }
        if batch.outputs > 0 {
            for index in layers.start.max(last_stateful)..layers.end {
                pass.layer(model, index, &mut wanted);
            }
            if self.span.head {
                self.finisher.finish(&mut pass.workspace, model, batch)?;
            }
        }
        pass.workspace.offload.outcome()
    }

    fn sharpen(&mut self, row: usize, best: Best, logits: &mut [f32]) {
        let _pinned = self.pass.workspace.team.pin();
        self.finisher.sharpen(&mut self.pass.workspace, &self.model, row, best, logits);
    }

    fn await_coarse_head(&mut self) -> bool {
        self.finisher.await_copy(&self.model)
    }

    fn save(&mut self, slot: usize, position: usize) -> Result<()> {
        self.opened(slot)?.save(slot, position);
        Ok(())
    }

    fn restore(&mut self, slot: usize, positions: Range<usize>) -> Result<()> {
        self.opened(slot)?;
        let _pinned = self.pass.workspace.team.pin();
        for index in self.span.layers.clone() {
            let mixer = &self.model.layers[index].mixer;
            if StateShape::of(mixer, &self.span).is_recurrent() {
                self.pass.replay(mixer, slot, index, positions.len(), self.span.batch);
            }
        }
        Ok(())
    }

    fn export(&mut self, slot: usize, layer: usize, positions: Range<usize>) -> Result<Vec<u8>> {
        Ok(self.opened(slot)?.export(slot, layer, positions))
    }

    fn import(&mut self, slot: usize, layer: usize, positions: Range<usize>, state: &[u8]) -> Result<()> {
        self.opened(slot)?.import(slot, layer, positions, state);
        Ok(())
    }

    fn release(&mut self, slot: usize) {
        self.pass.slots.close(slot);
    }
}
