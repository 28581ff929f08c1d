//! What a user may choose about where and how a model runs.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::backend::cpu::Isa;
use crate::backend::opencl::{self, Fp16};
use crate::backend::{CacheType, qnn};

/// How to load a model. The default suits most devices; `None` always means "choose for me".
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Tokens of prompt and answer together; 0 is the length that the model was trained for.
    /// By default at most 4096, and less where memory is short.
    pub context: Option<usize>,
    /// The most prompt tokens in one pass.
    pub batch: Option<usize>,
    /// On the CPU, a prompt's passes are cut to about this time, which is how long a cancelled answer goes on.
    /// That costs some speed, and changes no logit. On a GPU or an NPU they are cut to 128 rows.
    pub longest_pass: Option<std::time::Duration>,
    /// How many answers can share a pass; 1 by default. Each may use the whole context, as memory allows.
    pub sequences: Option<usize>,
    /// How attention's cache stores keys. Q8_0 takes about half the memory, and changes the logits a little.
    pub key_cache: CacheType,
    /// The same for values.
    pub value_cache: CacheType,
    /// Threads for generation, and for the prompt unless `prompt_threads` is set. By default, the fast cores.
    pub threads: Option<usize>,
    /// Threads for the prompt.
    pub prompt_threads: Option<usize>,
    /// How many of the last layers run on OpenCL, the output head counting as one.
    /// By default the plan that `pudu tune` saved decides, and without one the CPU runs them all.
    pub gpu_layers: Option<usize>,
    /// Where those layers run once the prompt is done. Set without `gpu_layers` or a plan, it takes all layers.
    pub decode_on: Option<DecodeOn>,
    /// In so many of the model's first layers the routed experts stay on the CPU, even where the rest of the layer is on
    /// the GPU. `usize::MAX` is all of them.
    pub cpu_expert_layers: usize,
    /// The CPU's instruction set. By default, the best that it has.
    pub isa: Option<Isa>,
    /// The OpenCL device, by part of its name.
    pub device: Option<String>,
    /// The OpenCL driver to load in place of the usual ones.
    pub opencl_library: Option<PathBuf>,
    /// Whether the GPU may compute in half precision.
    pub gpu_fp16: Fp16,
    /// Has Qualcomm's QNN multiply the prompt's matrices, in the layers that are not on OpenCL.
    pub qnn: Option<qnn::Options>,
    /// The folder for GPU programs, coarse heads and plans. By default `PUDU_CACHE`, else the user's own cache folder.
    pub cache_folder: Option<PathBuf>,
    /// What guesses tokens ahead: a smaller model with the same vocabulary, Gemma 4's assistant, or Qwen3.5's MTP
    /// block. By default the model's own block, if it has one. It changes only the speed.
    pub draft_model: Option<PathBuf>,
    /// Load nothing that drafts, which spares its memory and its share of a prompt's time, and have requests not
    /// speculate unless they say so.
    pub no_speculation: bool,
    /// For an [`crate::Embedder`], in place of the file's own pooling.
    pub pooling: Option<crate::Pooling>,
    /// The file that lets the model read images. By default one that lies beside it.
    pub projector: crate::vision::ProjectorSource,
    /// The most tokens that an image becomes, which bounds its time and memory. By default
    /// [`crate::vision::DEFAULT_MAX_TOKENS`]; 0 is as many as the model's maker gives it.
    pub image_max_tokens: Option<usize>,
    /// LoRA adapters for the model. Their effects add up.
    pub adapters: Vec<Adapter>,
    /// Bytes of the available memory that another model is going to need.
    pub(crate) reserved_memory: u64,
    /// Read all of the head for every token, and keep no coarse copy of it in the cache folder. It changes only the speed.
    pub whole_head: bool,
    /// Read the file into memory instead of mapping it.
    pub no_mmap: bool,
    /// There will be one prompt, so [`DecodeOn::Cpu`] may free the GPU's copy of the weights after it.
    pub single_prompt: bool,
    /// Where chat templates run. By default on a thread of this process, which bounds less: see `docs/text.md`.
    pub template_sandbox: Option<std::sync::Arc<dyn crate::text::Sandbox>>,
}

/// A LoRA adapter.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a path")]
#[non_exhaustive]
pub struct Adapter {
    /// A GGUF file in llama.cpp's form.
    pub path: PathBuf,
    /// What its effect is multiplied by. It was trained at 1.
    #[serde(default = "as_trained")]
    pub scale: f32,
}

fn as_trained() -> f32 {
    1.0
}

impl Adapter {
    /// The file at `path`, with its effect multiplied by `scale`.
    pub fn new(path: impl Into<PathBuf>, scale: f32) -> Adapter {
        Adapter { path: path.into(), scale }
    }
}

/// Where generation runs when the prompt runs on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum DecodeOn {
    /// The cache is handed over, and the CPU runs every layer.
    Cpu,
    /// The layers stay where the prompt ran.
    Gpu,
}

impl Settings {
    /// What the OpenCL back end needs of these.
    pub fn opencl(&self) -> opencl::Options {
        opencl::Options {
            library: self.opencl_library.clone(),
            device: self.device.clone(),
            fp16: self.gpu_fp16,
            cache: self.cache_folder.clone(),
            ..Default::default()
        }
    }
}
