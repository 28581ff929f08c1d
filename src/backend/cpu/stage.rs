//! The CPU as a stage: what it prepares, and the order of a pass.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::attention::Angles;
use super::buffer::Buffer;
use super::experts::{Demand, Routed};
use super::head::{Finisher, coarse_head_bytes};
use super::kernel::Isa;
use super::packing;
use super::pass::{Pass, Tokens};
use super::recurrent;
use super::slots::Slots;
use super::team::Crew;
use super::topology::{Threads, Topology};
use super::workspace::{Sizes, Workspace};
use crate::backend::{Accelerator, Batch, Best, FEW_ROWS, Row, Segment, Span, Stage, StateShape};
use crate::model::{Companion, Model};

pub struct CpuStage {
    model: Arc<Model>,
    span: Span,
    threads: Threads,
    pass: Pass,
    finisher: Finisher,
    /// For a companion with a whole head of its own.
    companions_finisher: Option<Finisher>,
    /// Whether the last logits were the companion's.
    has_guessed: bool,
}

impl CpuStage {
    pub fn new(model: Arc<Model>, span: Span, isa: Isa, threads: Threads) -> Result<CpuStage> {
        let sizes = Sizes::of(&model, &span);
        let topology = Topology::detect();
        let pass = Pass {
            workspace: Workspace::new(isa.kernels(), &sizes, threads.prefill.max(threads.decode).max(1), &topology)?,
            slots: Slots::new(&model, &span),
            first_index: 0,
            taps: model.layers.iter().map(|layer| recurrent::by_tap(&layer.mixer)).collect(),
            angles: if span.layers.is_empty() && !span.companion { Vec::new() } else { Angles::all(&model, &span)? },
            spots: Vec::new(),
            projected: Buffer::new(span.batch * sizes.projected)?,
            convolved: Buffer::new(span.batch * sizes.projected)?,
            mixed: Buffer::new(span.batch * sizes.columns)?,
            routed: Demand::of(&model, &span).map(Routed::new).transpose()?,
        };
        let finisher = Finisher::new(&model)?;
        let companions_finisher =
            span.companion(&model).and_then(Companion::with_own_head).map(Finisher::new).transpose()?;
        Ok(CpuStage { model, span, threads, pass, finisher, companions_finisher, has_guessed: false })
    }

    /// Leaves the prompt's products to `accelerator`, for the matrices that it takes.
    pub fn attach(&mut self, accelerator: Box<dyn Accelerator>) {
        self.pass.workspace.attach(accelerator);
    }

    /// Lets decoding read a coarse copy of the head, which is kept in `cache` or else in the usual cache folder.
    pub fn prune_head(&mut self, cache: Option<PathBuf>) -> Result<()> {
        let companion = self.model.companion.as_ref().map(|companion| &companion.model);
        let companion = companion.filter(|model| coarse_head_bytes(model).is_some());
        if let Some((finisher, model)) = self.companions_finisher.as_mut().zip(companion) {
            finisher.prune(model, cache.clone())?;
        }
        if coarse_head_bytes(&self.model).is_some() { self.finisher.prune(&self.model, cache) } else { Ok(()) }
    }

    /// The model or its companion, and what works out its logits.
    fn head(&mut self) -> (&Model, &mut Finisher, &mut Workspace) {
        let companion = self.model.companion.as_ref().filter(|_| self.has_guessed);
        let finisher = self.companions_finisher.as_mut().filter(|_| self.has_guessed).unwrap_or(&mut self.finisher);
        (companion.map_or(&self.model, |companion| &companion.model), finisher, &mut self.pass.workspace)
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
    let routed = Demand::of(model, span).map_or(0, Demand::bytes);
    (own + routed + Workspace::bytes(&sizes, threads.prefill.max(threads.decode))) as u64
}

impl Stage for CpuStage {
    fn forward(&mut self, batch: &mut Batch) -> Result<()> {
        let count = batch.rows.len();
        ensure!((1..=self.span.batch).contains(&count), "a batch of {count} rows does not fit this stage");
        for segment in batch.segments {
            ensure!(segment.end() <= self.span.context, "the context of {} tokens is full", self.span.context);
            let slots = self.opened(segment.slot)?;
            if segment.position == 0 && !batch.for_companion {
                slots.start_anew(segment.slot);
            }
        }
        let _pinned = self.pass.workspace.team.pin();
        let pass = &mut self.pass;
        pass.workspace.team.use_threads(if count <= FEW_ROWS { self.threads.decode } else { self.threads.prefill });
        pass.workspace.offload.wanted = batch.is_prompt;
        if let Some(routed) = &mut pass.routed {
            routed.watch_memory();
        }
        let (model, layers) = match self.span.companion(&self.model).filter(|_| batch.for_companion) {
            Some(Companion { model, input, .. }) => {
                pass.first_index = self.model.layers.len();
                pass.workspace.load(batch.hidden, None, &[input]);
                batch.hidden = pass.workspace.project(&[input], std::mem::take(&mut batch.hidden));
                (model, 0..model.layers.len())
            }
            None => {
                pass.first_index = 0;
                if self.span.embeds {
                    pass.embed(&self.model, batch);
                }
                (&*self.model, self.span.layers.clone())
            }
        };
        for angles in &mut pass.angles {
            angles.fill(&mut pass.workspace, batch.rows);
        }

        let finished = batch.finished(model.width);
        let runs = self.span.transient.then(|| packing::pack(batch.segments, self.span.batch, &mut pass.spots));
        let segments = runs.as_deref().unwrap_or(batch.segments);
        let mut tokens = Tokens { segments, rows: 0..count, hidden: batch.hidden, per_layer: batch.per_layer };
        let last_stateful = model.last_stateful_layer();
        for index in layers.start..layers.end.min(last_stateful) {
            pass.layer(model, index, &mut tokens);
        }
        let (mut silent, mut wanted) = tokens.split(model, count - finished);
        if layers.contains(&last_stateful) && !silent.rows.is_empty() {
            pass.mix(model, last_stateful, &mut silent, false);
        }
        if finished > 0 {
            for index in layers.start.max(last_stateful)..layers.end {
                pass.layer(model, index, &mut wanted);
            }
        }
        let gives_outputs = self.span.head || batch.for_companion;
        if gives_outputs && !batch.normed.is_empty() {
            let kernels = pass.workspace.kernels;
            batch.normed.copy_from_slice(&batch.hidden[batch.hidden.len() - batch.normed.len()..]);
            pass.workspace.each_row(batch.normed, model.width, |_, row, _| kernels.normalise(&model.final_norm, row));
        }
        if gives_outputs && batch.outputs > 0 {
            self.has_guessed = batch.for_companion;
            let (model, finisher, workspace) = self.head();
            finisher.finish(workspace, model, batch)?;
        }
        self.pass.workspace.offload.outcome()
    }

    fn encode_layer(&mut self, layer: usize, rows: &[Row], hidden: &mut [f32]) -> Result<()> {
        ensure!(self.span.transient && rows.len() <= self.span.batch, "{} rows do not fit this stage", rows.len());
        self.opened(0)?;
        let pass = &mut self.pass;
        let _pinned = pass.workspace.team.pin();
        pass.workspace.team.use_threads(self.threads.prefill);
        pass.spots.clear();
        for angles in &mut pass.angles {
            angles.fill(&mut pass.workspace, rows);
        }
        let segments = &[Segment::whole(rows.len())];
        pass.layer(&self.model, layer, &mut Tokens { segments, rows: 0..rows.len(), hidden, per_layer: &[] });
        Ok(())
    }

    fn sharpen(&mut self, row: usize, best: Best, logits: &mut [f32]) {
        let _pinned = self.pass.workspace.team.pin();
        let (model, finisher, workspace) = self.head();
        finisher.sharpen(workspace, model, row, best, logits);
    }

    fn await_coarse_head(&mut self) -> bool {
        if let Some((finisher, companion)) = self.companions_finisher.as_mut().zip(self.model.companion.as_ref()) {
            finisher.await_copy(&companion.model);
        }
        self.finisher.await_copy(&self.model)
    }

    fn crew(&self) -> Option<&Arc<Crew>> {
        Some(self.pass.workspace.team.crew())
    }

    fn share_crew(&mut self, crew: &Arc<Crew>) {
        self.pass.workspace.team.share(crew);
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
