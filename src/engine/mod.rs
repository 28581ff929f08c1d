//! Takes rows through the layers, wherever those run, and knows what each sequence's caches hold.
//!
//! [`crate::Session`] is built on this. Use it directly for logits or hidden states.

pub mod bench;
mod budget;
mod companion;
#[cfg(test)]
mod companion_tests;
mod encoder;
mod inputs;
mod layout;
mod pass;
mod placement;
mod plan;
pub mod prompt_cache;
mod rewind;
mod sequence;
mod settings;
mod stages;
#[cfg(test)]
pub(crate) mod tests;
mod trail;
pub mod tune;
mod weights;

pub(crate) use encoder::Encoder;
pub use inputs::{Arrangement, EMBEDDED, Embedded, Inputs};
pub use pass::{MOST_BEST, Piece, Want};
pub use placement::Placement;
pub use settings::{Adapter, DecodeOn, Settings};
pub use weights::Weights;

use std::sync::Arc;

use anyhow::Result;

use crate::backend::StateShape;
use crate::gguf::{Gguf, Watch};
use crate::model::Model;
use crate::{Error, ErrorKind, Setting};
use layout::Layout;
use pass::Tables;
use plan::Plan;
use sequence::Sequence;
use stages::Stages;

/// What a pass is for. With [`DecodeOn::Cpu`], each has stages of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Rows that were given.
    #[default]
    Prompt,
    /// Rows that were generated or guessed.
    Decode,
}

/// A model on its devices, with a slot for each of [`Settings::sequences`].
pub struct Engine {
    model: Arc<Model>,
    watch: Watch,
    /// The fingerprint of a companion that came in a file of its own.
    companions_file: Option<[u8; 32]>,
    adapters_digest: Vec<u8>,
    layout: Layout,
    /// What each layer remembers.
    shapes: Vec<StateShape>,
    /// `None` from [`Engine::release`] until they are needed again.
    stages: Option<Stages>,
    sequences: Vec<Sequence>,
    tables: Tables,
    /// Bytes of the slots' room that images take: an encoder at work, and its results.
    guest_memory: u64,
    growth_of_reads: f32,
}

/// What a prompt must keep to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// The most rows in a sequence.
    pub context: usize,
    /// The most rows in a pass.
    pub batch: usize,
    /// The tokens that the model has embeddings and logits for.
    pub vocab: usize,
    /// The length of an embedding.
    pub width: usize,
}

impl Bounds {
    /// Refuses a prompt that cannot be evaluated, before any work is spent on it.
    pub fn admit(&self, prompt: &Inputs) -> Result<(), Error> {
        if prompt.is_empty() {
            return Err(ErrorKind::InvalidRequest.error("the prompt is empty"));
        }
        if prompt.len() > self.context {
            return Err(self.too_long(prompt.len()));
        }
        if let Some(block) = prompt.two_way_blocks().find(|block| block.len() > self.batch) {
            let fault =
                format!("an image or other block of {} rows is more than the batch of {}", block.len(), self.batch);
            return Err(ErrorKind::InvalidRequest.error(fault).see(&[Setting::Batch, Setting::ImageMaxTokens]));
        }
        prompt.check(0, self.vocab, self.width)
    }

    pub(crate) fn too_long(&self, count: impl std::fmt::Display) -> Error {
        let fault = format!("the prompt has {count} tokens, more than the context of {}", self.context);
        ErrorKind::PromptTooLong.error(fault).see(&[Setting::Context])
    }
}

impl Engine {
    /// Prepares the layers where `settings` puts them. `progress` goes from 0 to 1.
    pub fn new(weights: &Weights, settings: &Settings, progress: &mut dyn FnMut(f32)) -> Result<Engine> {
        weights.check_generates()?;
        let mut start = |settings: &Settings| Engine::with_layout(weights, Layout::new(weights, settings)?, progress);
        let planned_gpu = || Plan::saved(weights, settings).is_some_and(|plan| plan.gpu.is_some());
        match start(settings) {
            // Only the plan asked for the GPU, and a stale plan may cost only time.
            Err(cause) if settings.decode_on.is_none() && planned_gpu() => {
                let mut engine = start(&Settings { gpu_layers: Some(0), ..settings.clone() })?;
                let note = format!("the saved plan no longer holds, so run `pudu tune` again: {cause:#}");
                engine.layout.notes.push(note);
                Ok(engine)
            }
            engine => engine,
        }
    }

    fn with_layout(weights: &Weights, mut layout: Layout, progress: &mut dyn FnMut(f32)) -> Result<Engine> {
        let model = weights.model.clone();
        let mut stages = Stages::new(&model, &layout, progress)?;
        layout.notes.append(&mut stages.notes);
        if model.companion.is_some() && !layout.runs_companion(&model) {
            layout.notes.push("the draft model is not used: the GPU has only some of the caches that it reads".into());
        }
        Ok(Engine {
            watch: weights.watch(),
            adapters_digest: weights.adapters_digest.clone(),
            companions_file: weights.companions_file.as_ref().map(Gguf::fingerprint),
            shapes: layout.shapes(&model),
            stages: Some(stages),
            sequences: (0..layout.sequences).map(|_| Sequence::default()).collect(),
            tables: Tables::new(&model, &layout),
            guest_memory: 0,
            growth_of_reads: (model.read_for(2) / model.read_for(1) - 1.0) as f32,
            model,
            layout,
        })
    }

    /// Where the layers run.
    pub fn placement(&self) -> Placement {
        Placement::of(&self.layout, &self.model)
    }

    /// What was done otherwise than asked, such as lowering the context to fit in memory.
    pub fn notes(&self) -> &[String] {
        &self.layout.notes
    }

    /// What a prompt must keep to.
    pub fn bounds(&self) -> Bounds {
        let Layout { context, batch, .. } = self.layout;
        Bounds { context, batch, vocab: self.model.vocab(), width: self.model.width }
    }

    /// The number of slots.
    pub fn slots(&self) -> usize {
        self.sequences.len()
    }

    /// The rows that `slot` has evaluated.
    pub fn inputs(&self, slot: usize) -> &Inputs {
        &self.sequences[slot].inputs
    }

    /// Whether a decoded token's logits are the same in a pass of any size.
    pub(crate) fn decodes_exactly(&self) -> bool {
        self.layout.gpu.as_ref().is_none_or(|gpu| gpu.decode_on == DecodeOn::Cpu)
    }

    /// The share that a second row adds to the weights that a pass reads, by choosing other experts.
    pub(crate) fn growth_of_reads(&self) -> f32 {
        self.growth_of_reads
    }

    /// Whether a GPU or an NPU takes part in prompts.
    pub(crate) fn offloads_prompts(&self) -> bool {
        self.layout.gpu.is_some() || self.layout.qnn.is_some()
    }

    /// Whether prompts and answers run on the same devices, and so can share a pass.
    pub(crate) fn mixes_phases(&self) -> bool {
        self.layout.qnn.is_none() && self.layout.gpu.as_ref().is_none_or(|gpu| gpu.decode_on == DecodeOn::Gpu)
    }

    /// Empties a slot, and gives its memory back.
    pub fn clear(&mut self, slot: usize) {
        self.sequences[slot] = Sequence::default();
        if let Some(stages) = &mut self.stages {
            stages.release(slot);
        }
    }

    /// Empties every slot, and gives back the scratch, the threads and a device's copy of the weights. The next
    /// pass makes them anew.
    pub fn release(&mut self) {
        self.stages = None;
        self.sequences.fill_with(Sequence::default);
        self.tables = Tables::new(&self.model, &self.layout);
    }

    /// Has it decode on the threads of `other`, with which it takes turns.
    pub(crate) fn share_threads(&mut self, other: &mut Engine) -> Result<()> {
        if let Some(crew) = other.stages()?.of(Phase::Decode).0.iter().find_map(|(_, stage)| stage.crew()) {
            self.stages()?.of(Phase::Decode).0.iter_mut().for_each(|(_, stage)| stage.share_crew(crew));
        }
        Ok(())
    }

    fn stages(&mut self) -> Result<&mut Stages> {
        match &mut self.stages {
            Some(stages) => Ok(stages),
            released => Ok(released.insert(Stages::new(&self.model, &self.layout, &mut |_| {})?)),
        }
    }
}
