//! The stages that a layout calls for.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::companion::Desk;
use super::{DecodeOn, Layout, Phase};
use crate::ErrorKind;
use crate::backend::cpu::{CpuExperts, CpuStage};
use crate::backend::opencl::{GpuStage, Hosted};
use crate::backend::{Span, Stage};
use crate::error::Classify;
use crate::model::Model;

/// Stages that together run every layer.
pub(super) struct Pipeline(pub Vec<(Span, Box<dyn Stage>)>);

impl Pipeline {
    /// A companion's caches come after the model's layers, in the last stage.
    pub fn stage_of(&mut self, layer: usize) -> &mut dyn Stage {
        let (_, stage) =
            self.0.iter_mut().find(|(span, _)| span.head || span.layers.contains(&layer)).expect("a stage has it");
        &mut **stage
    }
}

pub(super) struct Stages {
    main: Pipeline,
    /// Takes the prompts, where the CPU decodes what a GPU has read.
    pub for_prompts: Option<Pipeline>,
    /// What the user should know, such as a kernel that gave way to its baseline.
    pub notes: Vec<String>,
    pub desk: Option<Desk>,
}

impl Stages {
    /// Depends on nothing but the model and the layout. `progress` goes from 0 to 1.
    pub fn new(model: &Arc<Model>, layout: &Layout, progress: &mut dyn FnMut(f32)) -> Result<Stages> {
        let on_cpu = |span: &Span| {
            let mut stage = CpuStage::new(model.clone(), span.clone(), layout.isa, layout.threads)?;
            if span.head && layout.prunes_head {
                stage.prune_head(layout.cache_folder.clone())?;
            }
            anyhow::Ok(stage)
        };
        let span = layout.cpu_span(model);
        let mut first = on_cpu(&span)?;
        let share = span.layers.len() as f32 / model.layers.len() as f32;
        if let Some(qnn) = &layout.qnn {
            let matrices = layout.qnn_matrices(model);
            let loaded = qnn.load(&matrices, layout.cache_folder.as_deref(), &mut |done| progress(share * done));
            first.attach(loaded.kind(ErrorKind::Device)?);
        }
        let mut stages = Stages {
            main: Pipeline(vec![(span, Box::new(first))]),
            for_prompts: None,
            notes: Vec::new(),
            desk: Desk::new(model, layout)?,
        };
        if let Some(gpu) = &layout.gpu {
            let span = layout.gpu_span(model, gpu);
            let [left_to_cpu, _] = layout.expert_spans(model, gpu);
            let host = CpuExperts::new(model.clone(), &left_to_cpu, layout.isa, layout.threads)?;
            let before = if left_to_cpu.companion { usize::MAX } else { left_to_cpu.layers.end };
            let hosted = host.map(|host| Hosted { before, host: Arc::new(Mutex::new(host)) });
            let mut progress = |done| progress(share + (1.0 - share) * done);
            let stage = GpuStage::new(&gpu.device, model, span.clone(), hosted, &mut progress);
            let stage = stage.kind(ErrorKind::Device)?;
            stages.notes.extend_from_slice(stage.notes());
            stages.main.0.push((span, Box::new(stage)));
            if gpu.decode_on == DecodeOn::Cpu {
                let span = layout.whole_span(model);
                let whole = Pipeline(vec![(span.clone(), Box::new(on_cpu(&span)?))]);
                stages.for_prompts = Some(std::mem::replace(&mut stages.main, whole));
            }
        }
        progress(1.0);
        Ok(stages)
    }

    /// The pipeline that runs `phase`.
    pub fn of(&mut self, phase: Phase) -> &mut Pipeline {
        self.with_desk(phase).0
    }

    pub fn with_desk(&mut self, phase: Phase) -> (&mut Pipeline, Option<&mut Desk>) {
        (self.for_prompts.as_mut().filter(|_| phase == Phase::Prompt).unwrap_or(&mut self.main), self.desk.as_mut())
    }

    /// The stage that runs the companion in `phase`, and what it works with.
    pub fn companion(&mut self, phase: Phase) -> Option<(&mut dyn Stage, &mut Desk)> {
        let (pipeline, desk) = self.with_desk(phase);
        let (_, stage) = pipeline.0.iter_mut().find(|(span, _)| span.companion)?;
        Some((&mut **stage, desk?))
    }

    pub fn release(&mut self, slot: usize) {
        for (_, stage) in self.for_prompts.iter_mut().chain([&mut self.main]).flat_map(|pipeline| &mut pipeline.0) {
            stage.release(slot);
        }
    }
}
