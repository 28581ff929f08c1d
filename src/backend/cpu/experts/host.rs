//! Runs the routed experts of layers that are otherwise on a GPU.

use std::sync::Arc;

use anyhow::Result;

use super::super::buffer::Buffer;
use super::super::kernel::Isa;
use super::super::topology::{Threads, Topology};
use super::super::workspace::{Sizes, Workspace};
use super::{Demand, Routed};
use crate::backend::{ExpertHost, FEW_ROWS, Span};
use crate::model::Model;

pub struct CpuExperts {
    model: Arc<Model>,
    /// The last layer that was run. One that is no later begins a pass.
    latest: usize,
    threads: Threads,
    workspace: Workspace,
    routed: Routed,
    input: Buffer<f32>,
}

impl CpuExperts {
    /// For the layers of `span`. `None` if none of them has experts.
    pub fn new(model: Arc<Model>, span: &Span, isa: Isa, threads: Threads) -> Result<Option<CpuExperts>> {
        let Some(demand) = Demand::of(&model, span) else { return Ok(None) };
        let sizes = Sizes::of(&model, span);
        let workspace =
            Workspace::new(isa.kernels(), &sizes, threads.prefill.max(threads.decode), &Topology::detect())?;
        let input = Buffer::new(span.batch * model.width)?;
        Ok(Some(CpuExperts { latest: usize::MAX, threads, workspace, routed: Routed::new(demand)?, input, model }))
    }

    /// Bytes of scratch that it can come to hold.
    pub fn memory_needed(model: &Model, span: &Span, threads: Threads) -> u64 {
        let Some(demand) = Demand::of(model, span) else { return 0 };
        let workspace = Workspace::bytes(&Sizes::of(model, span), threads.prefill.max(threads.decode));
        (workspace + demand.bytes() + span.batch * model.width * size_of::<f32>()) as u64
    }
}

impl ExpertHost for CpuExperts {
    fn input(&mut self, tokens: usize) -> &mut [f32] {
        &mut self.input[..tokens * self.model.width]
    }

    fn run(&mut self, layer: usize, tokens: usize) -> &[f32] {
        if layer <= std::mem::replace(&mut self.latest, layer) {
            self.routed.watch_memory();
        }
        let team = &mut self.workspace.team;
        let _pinned = team.pin();
        team.use_threads(if tokens <= FEW_ROWS { self.threads.decode } else { self.threads.prefill });
        let companions = self.model.companion.iter().flat_map(|companion| &companion.model.layers);
        let layer = self.model.layers.iter().chain(companions).nth(layer).expect("the model's or its companion's");
        let experts = layer.experts().expect("asked only for layers with experts");
        self.routed.run(&mut self.workspace, experts, &layer.ffn_norm, &self.input[..tokens * self.model.width])
    }
}
