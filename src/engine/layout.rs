//! Resolves the settings: which layers run where, and at what sizes.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::companion::carried_shape;
use super::plan::Plan;
use super::{DecodeOn, Settings, Weights};
use crate::backend::cpu::{Isa, Threads};
use crate::backend::opencl::Device;
use crate::backend::{CacheType, Span, StateShape, qnn};
use crate::error::Classify;
use crate::model::{Matrix, Model};
use crate::{ErrorKind, Setting, system};

const DEFAULT_CONTEXT: usize = 4096;
/// Far above any model's, and low enough that no size overflows.
const LARGEST_CONTEXT: usize = 1 << 24;
const DEFAULT_BATCH: usize = 512;
const MOST_THREADS: usize = 1024;
const MOST_SEQUENCES: usize = 256;

#[derive(Clone)]
pub struct Layout {
    pub context: usize,
    pub batch: usize,
    pub sequences: usize,
    /// Of keys and of values.
    pub cache: [CacheType; 2],
    /// As [`Span::transient`].
    pub transient: bool,
    pub isa: Isa,
    pub threads: Threads,
    pub gpu: Option<Offload>,
    /// The routed experts of the layers before this one are never on the GPU.
    pub cpu_expert_layers: usize,
    /// Whether the experts that stay mapped are more than the memory holds.
    pub pages_experts: bool,
    /// Multiplies for the first stage.
    pub qnn: Option<Arc<qnn::Device>>,
    /// Whether the CPU may decode with a coarse copy of the head.
    pub prunes_head: bool,
    pub single_prompt: bool,
    pub cache_folder: Option<PathBuf>,
    /// Bytes that all slots and checkpoints may take together.
    pub room: u64,
    /// What `-ngl auto` came to.
    pub origin: &'static str,
    /// Where the result differs from what was asked for.
    pub notes: Vec<String>,
}

/// The layers from `cut` on, and the head, run on `device`.
#[derive(Clone)]
pub struct Offload {
    pub device: Arc<Device>,
    pub cut: usize,
    pub decode_on: DecodeOn,
}

impl Layout {
    pub fn new(weights: &Weights, settings: &Settings) -> Result<Layout> {
        let model = &weights.model;
        let mut layout = Layout::on_cpu(model, settings)?;
        layout.notes.extend_from_slice(&weights.notes);
        layout.qnn = settings.qnn.as_ref().map(qnn::Device::open).transpose().kind(ErrorKind::Device)?.map(Arc::new);
        let plan = Plan::saved(weights, settings);
        if let Some(plan) = &plan {
            layout.threads = Threads { prefill: plan.prompt_threads, decode: plan.threads };
            layout.take_threads(settings);
            layout.origin = "; as `pudu tune` chose";
        }
        // Saying where to decode asks for the prompt to run on the GPU.
        match (plan.and_then(|plan| plan.gpu), settings.gpu_layers.or(settings.decode_on.map(|_| usize::MAX))) {
            (Some(gpu), _) => {
                let stale =
                    "the plan's tile sizes were for other kernels, so the defaults are used; run `pudu tune` again";
                layout.cpu_expert_layers = layout.cpu_expert_layers.max(gpu.cpu_expert_layers.min(model.layers.len()));
                layout.notes.extend(gpu.tuning.is_none().then(|| stale.into()));
                layout.offload(
                    model,
                    gpu.open(settings).kind(ErrorKind::Device)?,
                    gpu.layers.get(),
                    settings.decode_on.unwrap_or(gpu.decode_on),
                );
            }
            (None, Some(0)) => {
                let fault = ErrorKind::InvalidSettings.error("decoding on the GPU needs a layer there");
                ensure!(settings.decode_on != Some(DecodeOn::Gpu), fault.see(&[Setting::DecodeOn, Setting::GpuLayers]));
            }
            (None, Some(count)) => {
                let device = Device::open(&settings.opencl()).context("cannot run layers on a GPU");
                layout.offload(
                    model,
                    device.kind(ErrorKind::Device)?,
                    count,
                    settings.decode_on.unwrap_or(DecodeOn::Gpu),
                );
                layout.origin = "";
            }
            (None, None) if layout.origin.is_empty() && layout.qnn.is_none() => {
                layout.origin = "; `pudu tune` may find a faster plan"
            }
            (None, None) => {}
        }
        let available = system::available_memory().unwrap_or(u64::MAX).saturating_sub(settings.reserved_memory);
        layout.fit(weights, settings.context.is_none(), available)?;
        Ok(layout)
    }

    pub(super) fn on_cpu(model: &Model, settings: &Settings) -> Result<Layout> {
        let trained = model.trained_context;
        let positions = model.embedding.positions.as_ref().map(|table| table.rows());
        let limit = positions.unwrap_or(LARGEST_CONTEXT);
        let context = match settings.context {
            None => trained.min(limit).min(DEFAULT_CONTEXT),
            Some(0) => trained.min(limit),
            Some(context) => context,
        };
        let invalid = |fault: String, setting| ErrorKind::InvalidSettings.error(fault).see(&[setting]);
        ensure!(
            context <= limit,
            invalid(
                format!("a context of {context} tokens is more than this model's limit of {limit}"),
                Setting::Context
            )
        );
        let sequences = settings.sequences.unwrap_or(1);
        ensure!(
            (1..=MOST_SEQUENCES).contains(&sequences),
            invalid(format!("there can be 1 to {MOST_SEQUENCES} sequences, not {sequences}"), Setting::Sequences)
        );
        let mut notes = Vec::new();
        if context > trained {
            notes.push(format!("the model was trained for {trained} tokens, fewer than the context of {context}"));
        }
        let mut layout = Layout {
            context,
            batch: settings.batch.unwrap_or(DEFAULT_BATCH).clamp(1, context.max(1) * sequences),
            sequences,
            cache: [settings.key_cache, settings.value_cache],
            transient: false,
            isa: settings.isa.unwrap_or_else(Isa::best),
            threads: Threads::detect(),
            gpu: None,
            cpu_expert_layers: settings.cpu_expert_layers.min(model.layers.len()),
            pages_experts: false,
            qnn: None,
            cache_folder: settings.cache_folder.clone(),
            prunes_head: !settings.whole_head,
            single_prompt: settings.single_prompt,
            room: u64::MAX,
            origin: "",
            notes,
        };
        layout.take_threads(settings);
        Ok(layout)
    }

    fn take_threads(&mut self, settings: &Settings) {
        let Threads { prefill, decode } = self.threads;
        self.threads = Threads {
            prefill: settings.prompt_threads.or(settings.threads).unwrap_or(prefill).clamp(1, MOST_THREADS),
            decode: settings.threads.unwrap_or(decode).clamp(1, MOST_THREADS),
        };
    }

    pub(super) fn offload(&mut self, model: &Model, device: Arc<Device>, count: usize, decode_on: DecodeOn) {
        let sources: Vec<_> = model.layers.iter().map(|layer| layer.mixer.shared_cache()).collect();
        let asked = sources.len().saturating_sub(count - 1);
        let cut = nearest_cut(&sources, asked);
        if cut != asked {
            let moved = sources.len() - cut + 1;
            self.notes
                .push(format!("{count} layers on the GPU would part layers that share a cache, so it has {moved}"));
        }
        self.gpu = Some(Offload { device, cut, decode_on });
    }

    /// Names all that the numbers in a sequence's state depend on. The stages are made from the layout alone, and
    /// every field is named here, so a new one cannot be overlooked.
    pub(super) fn arithmetic(&self) -> String {
        let Layout {
            context,
            batch,
            cache,
            isa,
            gpu,
            cpu_expert_layers,
            qnn,
            transient: _,
            sequences: _,
            threads: _,
            pages_experts: _,
            prunes_head: _,
            single_prompt: _,
            cache_folder: _,
            room: _,
            origin: _,
            notes: _,
        } = self;
        let gpu = gpu
            .as_ref()
            .map(|Offload { device, cut, decode_on }| (device.arithmetic(), cut, decode_on, cpu_expert_layers));
        let qnn = qnn.as_ref().map(|qnn| qnn.arithmetic());
        format!("{:?}", (env!("CARGO_PKG_VERSION"), context, batch, cache, isa, gpu, qnn))
    }

    /// What each layer remembers.
    pub(super) fn shapes(&self, model: &Model) -> Vec<StateShape> {
        self.whole_span(model).shapes(model).into_iter().chain(carried_shape(model)).collect()
    }

    /// The first stage. It exists even with no layers, since only the CPU embeds.
    pub(super) fn cpu_span(&self, model: &Model) -> Span {
        match &self.gpu {
            Some(gpu) => Span {
                layers: 0..gpu.cut,
                head: false,
                companion: self.companions_side(model)[0],
                ..self.whole_span(model)
            },
            None => self.whole_span(model),
        }
    }

    /// The matrices of the first stage, but for the head's.
    pub(super) fn cpu_matrices<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a Matrix> {
        let layers = model.layers[self.cpu_span(model).layers].iter().flat_map(|layer| layer.linears());
        layers.chain(model.embedding.per_layer.iter().map(|input| &input.projection)).map(|linear| &linear.weight)
    }

    /// Those that QNN takes. The head is not worth a copy: a prompt needs it for one token.
    pub(super) fn qnn_matrices<'a>(&self, model: &'a Model) -> Vec<&'a Matrix> {
        self.cpu_matrices(model).filter(|matrix| self.qnn.as_ref().is_some_and(|qnn| qnn.takes(matrix))).collect()
    }

    pub(super) fn gpu_span(&self, model: &Model, gpu: &Offload) -> Span {
        Span {
            embeds: false,
            layers: gpu.cut..model.layers.len(),
            companion: self.companions_side(model)[1],
            ..self.whole_span(model)
        }
    }

    /// The GPU's layers, cut in two: those that leave their routed experts to the CPU, and the others.
    pub(super) fn expert_spans(&self, model: &Model, gpu: &Offload) -> [Span; 2] {
        let cut = self.cpu_expert_layers.max(gpu.cut);
        let whole = Span { head: false, ..self.gpu_span(model, gpu) };
        // A companion follows the last layer.
        let leaves_all = self.cpu_expert_layers == model.layers.len();
        [
            Span { layers: gpu.cut..cut, companion: whole.companion && leaves_all, ..whole },
            Span { layers: cut..model.layers.len(), companion: whole.companion && !leaves_all, ..whole },
        ]
    }

    pub(super) fn whole_span(&self, model: &Model) -> Span {
        let Layout { context, batch, cache, transient, .. } = *self;
        Span {
            embeds: true,
            layers: 0..model.layers.len(),
            head: true,
            companion: model.companion.is_some(),
            context,
            batch,
            cache,
            transient,
        }
    }
}

/// The cut nearest to `asked` that parts no layer from the one whose cache it reads.
fn nearest_cut(sources: &[Option<usize>], asked: usize) -> usize {
    let whole = |&cut: &usize| sources[cut..].iter().flatten().all(|&source| source >= cut);
    (0..=sources.len()).filter(whole).min_by_key(|cut| cut.abs_diff(asked)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_moves_to_the_nearest_place_that_keeps_shared_caches_whole() {
        let sources = [None, None, None, None, Some(2), Some(3)];
        assert_eq!([0, 1, 2, 3, 4, 5, 6].map(|asked| nearest_cut(&sources, asked)), [0, 1, 2, 2, 2, 6, 6]);
    }
}
