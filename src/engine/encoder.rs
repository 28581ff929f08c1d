//! Takes whole sequences through a model at once and remembers nothing, as embeddings of texts and images need.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::budget::mib;
use super::layout::Offload;
use super::{DecodeOn, Engine, Layout, Phase, Placement, Settings, Stages};
use crate::backend::cpu::Products;
use crate::backend::opencl::Device;
use crate::backend::{Batch, Output, Row, Segment, qnn};
use crate::error::Classify;
use crate::model::{Linear, Mixer, Model};
use crate::{ErrorKind, Setting, system};

/// The scratch grows by so many rows at a time.
const GROWTH: usize = 512;

pub(crate) struct Encoder {
    model: Arc<Model>,
    layout: Layout,
    two_way: bool,
    /// `None` while they are released.
    stages: Option<Stages>,
    normed: Vec<f32>,
}

impl Encoder {
    /// The model's `trained_context` bounds a sequence. The scratch starts at the settings' batch.
    pub fn new(
        model: Arc<Model>,
        settings: &Settings,
        two_way: bool,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Encoder> {
        check_alike(&model)?;
        let mut layout = Layout::on_cpu(&model, &Settings { context: Some(0), sequences: None, ..settings.clone() })?;
        layout.batch = settings.batch.unwrap_or(GROWTH).clamp(1, 16 * GROWTH);
        layout.transient = true;
        layout.cache = Default::default();
        layout.prunes_head = false;
        layout.qnn = settings.qnn.as_ref().map(qnn::Device::open).transpose().kind(ErrorKind::Device)?.map(Arc::new);
        if let Some(count @ 1..) = settings.gpu_layers.or(settings.decode_on.map(|_| usize::MAX)) {
            let device = Device::open(&settings.opencl()).context("cannot run layers on a GPU");
            layout.offload(&model, device.kind(ErrorKind::Device)?, count, DecodeOn::Gpu);
        }
        let mut stages = prepare(&model, &layout, progress)?;
        layout.notes.append(&mut stages.notes);
        Ok(Encoder { model, layout, two_way, stages: Some(stages), normed: Vec::new() })
    }

    /// One for two-way sequences of up to `rows`, with the threads of `engine`, and wholly on its GPU if it has one.
    /// The caller needs `more` bytes beside it.
    pub fn beside(engine: &Engine, model: Arc<Model>, rows: usize, more: u64) -> Result<Encoder> {
        check_alike(&model)?;
        let mut layout = layout_beside(engine, rows);
        check_memory(&layout, layout.memory(&model) + more)?;
        let mut stages = Stages::new(&model, &layout, &mut |_| {})?;
        layout.notes.append(&mut stages.notes);
        Ok(Encoder { model, layout, two_way: true, stages: Some(stages), normed: Vec::new() })
    }

    pub fn memory_beside(engine: &Engine, model: &Model, rows: usize) -> u64 {
        layout_beside(engine, rows).memory(model)
    }

    /// Multiplies these matrices on its CPU threads.
    pub fn products<'a>(&self, linears: impl Iterator<Item = &'a Linear>) -> Result<Products> {
        Products::new(linears, self.layout.isa, self.layout.threads.prefill)
    }

    /// Takes one sequence of ready embeddings through one layer.
    pub fn run_layer(&mut self, layer: usize, rows: &[Row], hidden: &mut [f32]) -> Result<()> {
        let stages = self.stages.as_mut().context("the encoder has been released")?;
        stages.of(Phase::Prompt).stage_of(layer).encode_layer(layer, rows, hidden)
    }

    pub fn placement(&self) -> Placement {
        Placement::of(&self.layout, &self.model)
    }

    pub fn notes(&self) -> &[String] {
        &self.layout.notes
    }

    /// The rows that a pass can have before the scratch has to grow.
    pub fn batch(&self) -> usize {
        self.layout.batch
    }

    /// Gives back the scratch, the threads and a device's copy of the weights. The next pass makes them anew.
    pub fn release(&mut self) {
        self.stages = None;
        self.normed = Vec::new();
    }

    /// One pass, over sequences of these `lengths`, none of them 0. `hidden` has the model's width for each row, and
    /// holds the ready embeddings. Returns the rows after the final norm.
    pub fn run(&mut self, lengths: &[usize], rows: &[Row], hidden: &mut [f32]) -> Result<&[f32]> {
        let mut end = 0;
        let segment = |length: &usize| {
            end += length;
            Segment { slot: 0, rows: end - length..end, position: 0, two_way: self.two_way }
        };
        let segments: Vec<_> = lengths.iter().map(segment).collect();
        let is_whole = end == rows.len() && hidden.len() == end * self.model.width && !lengths.contains(&0);
        ensure!(is_whole, "the sequences do not make up the rows");

        if self.stages.is_none() || rows.len() > self.layout.batch {
            self.stages = None;
            let batch = if rows.len() > self.layout.batch { rows.len().next_multiple_of(GROWTH) } else { self.batch() };
            let layout = Layout { batch, ..self.layout.clone() };
            self.stages = Some(prepare(&self.model, &layout, &mut |_| {})?);
            self.layout = layout;
        }
        self.normed.resize(hidden.len(), 0.0);
        let mut batch = Batch {
            segments: &segments,
            rows,
            hidden,
            per_layer: &mut vec![0.0; rows.len() * self.model.per_layer_width()],
            outputs: rows.len(),
            result: Output::Hidden(&mut self.normed),
            normed: &mut [],
            for_companion: false,
            needs_only_best: false,
            is_prompt: true,
        };
        for (_, stage) in self.stages.iter_mut().flat_map(|stages| &mut stages.of(Phase::Prompt).0) {
            stage.forward(&mut batch).kind(ErrorKind::Device)?;
        }
        let fault = "an embedding is not finite: the model's weights are damaged, or a device computes wrongly";
        // No early exit, so that it is vectorised.
        let is_finite = self.normed.iter().fold(true, |all, value| all & value.is_finite());
        ensure!(is_finite, ErrorKind::InvalidModel.error(fault));
        Ok(&self.normed)
    }
}

fn prepare(model: &Arc<Model>, layout: &Layout, progress: &mut dyn FnMut(f32)) -> Result<Stages> {
    check_memory(layout, layout.memory(model))?;
    Stages::new(model, layout, progress)
}

fn layout_beside(engine: &Engine, rows: usize) -> Layout {
    let host = engine.layout.clone();
    Layout {
        context: rows,
        batch: rows,
        sequences: 1,
        cache: Default::default(),
        gpu: host.gpu.clone().map(|gpu| Offload { cut: 0, decode_on: DecodeOn::Gpu, ..gpu }),
        cpu_expert_layers: 0,
        qnn: None,
        prunes_head: false,
        transient: true,
        notes: Vec::new(),
        ..host
    }
}

fn check_memory(layout: &Layout, needed: u64) -> Result<()> {
    let available = system::available_memory().unwrap_or(u64::MAX);
    ensure!(needed <= available, {
        let rows = layout.batch;
        let fault =
            format!("a pass of {rows} rows needs {} MiB, and {} MiB are available", mib(needed), mib(available));
        ErrorKind::OutOfMemory.error(fault).see(layout.gpu.as_ref().map(|_| Setting::GpuLayers).as_slice())
    });
    Ok(())
}

/// One cache has to serve every layer.
fn check_alike(model: &Model) -> Result<()> {
    let heads = |mixer: &Mixer| match mixer {
        Mixer::Attention(attention) if mixer.shared_cache().is_none() => {
            Some((attention.kv_heads, attention.head_size))
        }
        _ => None,
    };
    let first = heads(&model.layers[0].mixer);
    let are_alike = first.is_some() && model.layers.iter().all(|layer| heads(&layer.mixer) == first);
    let fault = "only a model whose layers all have the same attention heads can give embeddings";
    ensure!(are_alike, ErrorKind::InvalidModel.error(fault));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::tests::{settings, weights};

    /// The normed rows of each text, from one pass.
    fn encode(family: &str, gpu_layers: usize, two_way: bool, texts: &[&[u32]]) -> Vec<f32> {
        let model = weights(family).model;
        let settings = Settings { gpu_layers: Some(gpu_layers), ..settings(1) };
        let mut encoder = Encoder::new(model.clone(), &settings, two_way, &mut |_| {}).unwrap();
        let rows = texts.iter().flat_map(|ids| (0..).zip(*ids));
        let rows: Vec<_> = rows.map(|(at, &id)| Row { token: Some(id), rotary: [at; 3] }).collect();
        let lengths: Vec<_> = texts.iter().map(|ids| ids.len()).collect();
        encoder.run(&lengths, &rows, &mut vec![0.0; rows.len() * model.width]).unwrap().to_vec()
    }

    #[test]
    fn a_sequence_gives_the_same_rows_whatever_shares_its_pass() {
        let ids: Vec<u32> = (0..200).map(|at| at * 7 % 300).collect();
        let texts: Vec<&[u32]> = [5, 1, 70, 200, 3, 64, 130, 9, 2, 17].iter().map(|&len| &ids[200 - len..]).collect();
        for two_way in [false, true] {
            let alone: Vec<_> = texts.iter().flat_map(|text| encode("gemma3", 0, two_way, &[text])).collect();
            assert!(alone == encode("gemma3", 0, two_way, &texts));
        }
    }

    #[test]
    fn a_model_with_other_mixers_is_refused() {
        for family in ["lfm2", "gemma4"] {
            let refusal = Encoder::new(weights(family).model, &settings(1), false, &mut |_| {}).err().unwrap();
            assert!(refusal.to_string().contains("the same attention heads"), "{family}");
        }
    }
}
