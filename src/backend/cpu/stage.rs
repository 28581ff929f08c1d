//! The CPU as a stage: what it prepares, and how its state goes in and out.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::attention::Angles;
use super::buffer::Buffer;
use super::cache::{Cache, Shape};
use super::kernel::{Isa, MAX_TILE};
use super::pass::{Memory, Pass, Tokens};
use super::recurrent::Recurrent;
use super::topology::{CoreSet, Threads, Topology};
use super::workspace::{Sizes, Workspace};
use crate::backend::{Accelerator, Batch, LayerState, Span, Stage};
use crate::model::{Mixer, Model};

pub struct CpuStage {
    model: Arc<Model>,
    span: Span,
    threads: Threads,
    /// Where the calling thread runs during a pass.
    cores: Option<CoreSet>,
    pass: Pass,
}

impl CpuStage {
    pub fn new(model: Arc<Model>, span: Span, isa: Isa, threads: Threads) -> Result<CpuStage> {
        let (sizes, topology) = (Sizes::of(&model, &span), Topology::detect());
        let memory = |(index, layer): (usize, &crate::model::Layer)| {
            Ok(match &layer.mixer {
                mixer if !span.layers.contains(&index) || mixer.shared_cache().is_some() => Memory::None,
                Mixer::Attention(attention) => Memory::Cache(Cache::new(Shape::of(attention, &span))?),
                Mixer::ShortConv(conv) => Memory::Recurrent(Recurrent::new(&layer.mixer, &conv.kernel, conv.taps)?),
                Mixer::DeltaNet(net) => Memory::Recurrent(Recurrent::new(&layer.mixer, &net.kernel, net.taps)?),
            })
        };
        let pass = Pass {
            workspace: Workspace::new(isa.kernels(), &sizes, threads.prefill.max(threads.decode).max(1), &topology)?,
            memories: model.layers.iter().enumerate().map(memory).collect::<Result<_>>()?,
            angles: if span.layers.is_empty() { Vec::new() } else { Angles::all(&model, &span)? },
            projected: Buffer::new(span.batch * sizes.projected)?,
            convolved: Buffer::new(span.batch * sizes.projected)?,
            mixed: Buffer::new(span.batch * sizes.columns)?,
            logits: Buffer::new(MAX_TILE * model.vocab())?,
        };
        Ok(CpuStage { model, span, threads, cores: topology.cores_for(0), pass })
    }

    /// Leaves the prompt's products to `accelerator`, for the matrices that it takes.
    pub fn attach(&mut self, accelerator: Box<dyn Accelerator>) {
        self.pass.workspace.attach(accelerator);
    }

    fn recurrent_states(&mut self) -> impl Iterator<Item = &mut Recurrent> {
        self.pass.memories.iter_mut().filter_map(|memory| match memory {
            Memory::Recurrent(state) => Some(state),
            _ => None,
        })
    }
}

/// Bytes that the stage can come to hold beside the mapped weights.
pub fn memory_needed(model: &Model, span: &Span) -> u64 {
    let sizes = Sizes::of(model, span);
    let state = |mixer: &Mixer| match (mixer, mixer.recurrent_state()) {
        _ if mixer.shared_cache().is_some() => 0,
        (Mixer::Attention(attention), _) => Shape::of(attention, span).len().saturating_mul(2),
        // The state and its snapshot.
        (_, (conv, matrices)) => 2 * 4 * (conv + matrices),
    };
    let scratch = 4 * (span.batch * (2 * sizes.projected + 2 * sizes.columns) + MAX_TILE * model.vocab());
    model.layers[span.layers.clone()].iter().map(|layer| state(&layer.mixer)).fold(scratch, usize::saturating_add)
        as u64
}

impl Stage for CpuStage {
    fn forward(&mut self, batch: &mut Batch) -> Result<()> {
        let count = batch.ids.len();
        ensure!((1..=self.span.batch).contains(&count), "a batch of {count} tokens does not fit this stage");
        ensure!(batch.position + count <= self.span.context, "the context of {} tokens is full", self.span.context);
        if batch.position == 0 {
            self.recurrent_states().for_each(Recurrent::reset);
        }
        let _pinned = self.cores.as_ref().map(CoreSet::pin);
        let (model, pass) = (&*self.model, &mut self.pass);
        pass.workspace.team.use_threads(if count == 1 { self.threads.decode } else { self.threads.prefill });
        pass.workspace.offload.wanted = batch.is_prompt;
        if self.span.embeds {
            pass.embed(model, batch);
        }
        pass.angles.iter_mut().for_each(|angles| angles.fill(&mut pass.workspace, batch.position, count));

        let (hidden, per_layer) =
            (&mut batch.hidden[..count * model.width], &batch.per_layer[..count * model.per_layer_width()]);
        let mut tokens = Tokens { position: batch.position, hidden, per_layer };
        let (layers, last_stateful) = (self.span.layers.clone(), model.last_stateful_layer());
        for index in layers.start..layers.end.min(last_stateful) {
            pass.layer(model, index, &mut tokens);
        }
        let (silent, mut wanted) = tokens.split(model, count - batch.outputs);
        if layers.contains(&last_stateful) && !silent.hidden.is_empty() {
            pass.mix(model, last_stateful, &silent, false);
        }
        if batch.outputs > 0 {
            for index in layers.start.max(last_stateful)..layers.end {
                pass.layer(model, index, &mut wanted);
            }
            if self.span.head {
                pass.head(model, wanted.hidden, &mut batch.result);
            }
        }
        pass.workspace.offload.outcome()
    }

    fn save(&mut self) -> Result<()> {
        self.recurrent_states().for_each(|state| state.save());
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        self.recurrent_states().for_each(|state| state.restore());
        Ok(())
    }

    fn export(&mut self, layer: usize, positions: Range<usize>) -> Result<LayerState> {
        Ok(match &mut self.pass.memories[layer] {
            Memory::None => LayerState::Shared,
            Memory::Cache(cache) => {
                let (keys, values) = cache.export(positions);
                LayerState::Attention { keys, values }
            }
            Memory::Recurrent(state) => {
                let (conv, matrices) = state.parts();
                LayerState::Recurrent { conv: conv.to_vec(), matrices: matrices.to_vec() }
            }
        })
    }

    fn import(&mut self, layer: usize, positions: Range<usize>, state: &LayerState) -> Result<()> {
        match (&mut self.pass.memories[layer], state) {
            (Memory::None, LayerState::Shared) => {}
            (Memory::Cache(cache), LayerState::Attention { keys, values }) => cache.import(positions, keys, values),
            (Memory::Recurrent(state), LayerState::Recurrent { conv, matrices }) => {
                state.parts().0.copy_from_slice(conv);
                state.parts().1.copy_from_slice(matrices);
            }
            _ => bail!("the saved state of layer {layer} is of another kind"),
        }
        Ok(())
    }
}
