//! Says where a model runs.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::{DecodeOn, Layout};
use crate::backend::{CacheType, KEYS, VALUES};
use crate::model::{Layer, Model};

/// Where a model really runs. It displays as one line.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// The model's layers, the output head counting as one.
    pub layers: usize,
    /// How many of the last of them are on `device`.
    pub gpu_layers: usize,
    /// How many of those leave their routed experts to the CPU.
    pub cpu_expert_layers: usize,
    /// The OpenCL device, if one is used.
    pub device: Option<String>,
    /// Where generation runs.
    pub decode_on: DecodeOn,
    /// The QNN back end, if one is used.
    pub qnn: Option<String>,
    /// How many of the prompt's matrices QNN multiplies.
    pub qnn_matrices: usize,
    /// How many the CPU does.
    pub cpu_matrices: usize,
    /// The CPU's instruction set.
    pub isa: String,
    /// Threads for generation.
    pub threads: usize,
    /// Threads for the prompt.
    pub prompt_threads: usize,
    /// Tokens of prompt and answer that fit.
    pub context: usize,
    /// The most prompt tokens in one pass.
    pub batch: usize,
    /// How many sequences can share a pass.
    pub sequences: usize,
    /// How keys are stored.
    pub key_cache: CacheType,
    /// How values are.
    pub value_cache: CacheType,
    #[serde(skip)]
    origin: &'static str,
}

impl Placement {
    pub(super) fn of(layout: &Layout, model: &Model) -> Placement {
        let layers = model.layers.len() + 1;
        let qnn_matrices = layout.qnn_matrices(model).len();
        let gpu = layout.gpu.as_ref();
        let left_to_cpu = gpu.map_or(0..0, |gpu| layout.expert_spans(model, gpu)[0].layers.clone());
        Placement {
            layers,
            cpu_expert_layers: model.layers[left_to_cpu].iter().filter_map(Layer::experts).count(),
            gpu_layers: gpu.map_or(0, |gpu| layers - gpu.cut),
            device: gpu.map(|gpu| gpu.device.describe()),
            decode_on: gpu.map_or(DecodeOn::Cpu, |gpu| gpu.decode_on),
            qnn: layout.qnn.as_ref().map(|qnn| qnn.describe()),
            qnn_matrices,
            cpu_matrices: layout.cpu_matrices(model).count() + usize::from(gpu.is_none()) - qnn_matrices,
            isa: layout.isa.to_string(),
            threads: layout.threads.decode,
            prompt_threads: layout.threads.prefill,
            context: layout.context,
            batch: layout.batch,
            sequences: layout.sequences,
            key_cache: layout.cache[KEYS],
            value_cache: layout.cache[VALUES],
            origin: layout.origin,
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (cut, head) = (self.layers - self.gpu_layers, self.layers - 1);
        let name = |layers: Range<usize>| match layers.len() {
            1 => format!("layer {}", layers.start),
            _ => format!("layers {}-{}", layers.start, layers.end - 1),
        };
        let to_the_end = |first| if first == head { "the head".into() } else { name(first..head) + " and the head" };
        let front = match cut {
            0 => "embeddings".into(),
            _ if cut > head => to_the_end(0),
            _ => name(0..cut),
        };
        let plural = if self.threads == 1 { "" } else { "s" };
        write!(f, "{front} on the CPU ({}, {} thread{plural}", self.isa, self.threads)?;
        if self.prompt_threads != self.threads {
            write!(f, ", {} for the prompt", self.prompt_threads)?;
        }
        write!(f, ")")?;
        if let Some(device) = &self.device {
            write!(f, ", {} on OpenCL: {device}", to_the_end(cut))?;
            if self.cpu_expert_layers > 0 {
                write!(f, "; the experts of {} of those layers on the CPU", self.cpu_expert_layers)?;
            }
            if self.decode_on == DecodeOn::Cpu {
                write!(f, "; after the prompt, all on the CPU")?;
            }
        }
        if let Some(qnn) = &self.qnn {
            write!(f, "; the prompt's matrices: {} on {qnn}, {} on the CPU", self.qnn_matrices, self.cpu_matrices)?;
        }
        write!(f, "; context {}", self.context)?;
        if self.sequences > 1 {
            write!(f, " for each of {} sequences", self.sequences)?;
        }
        if [self.key_cache, self.value_cache] != [CacheType::F16; 2] {
            write!(f, ", with {} keys and {} values", self.key_cache, self.value_cache)?;
        }
        f.write_str(self.origin)
    }
}
