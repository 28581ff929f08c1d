//! Which model to load, and where to run it.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use clap::{ArgGroup, Args};
use pudu::import;
use pudu::vision::ProjectorSource;
use pudu::{CacheType, DecodeOn, Fp16, Isa, Qnn, QnnBackend, Settings};

use super::adapters::Adapters;
use super::ignored::Ignored;
use crate::cli::console::Bar;
use crate::cli::overwrite;

#[derive(Args)]
#[command(next_help_heading = "Model", group = ArgGroup::new("source").required(true))]
pub struct Source {
    /// A GGUF file, or the first part of a split one
    #[arg(short, long, value_name = "FILE", group = "source")]
    model: Vec<PathBuf>,
    /// [-hf] A Hugging Face repository or address: downloaded once, and converted if it has no GGUF
    #[arg(long, aliases = ["hf", "hfr"], value_name = "REPO[:TYPE]", group = "source")]
    hf_repo: Option<String>,
    /// [-hff] The file to take from that repository
    #[arg(long, alias = "hff", value_name = "FILE", conflicts_with = "model")]
    hf_file: Option<String>,
}

impl Source {
    /// Of several, the last counts.
    pub fn path(&self) -> Result<PathBuf> {
        Ok(self.paths()?.pop().unwrap_or_default())
    }

    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        let Some(repo) = &self.hf_repo else { return Ok(self.model.clone()) };
        let path = fetch(repo, self.hf_file.as_deref())?;
        overwrite::check_input(&path).map(|()| vec![path])
    }
}

pub fn fetch(repo: &str, file: Option<&str>) -> Result<PathBuf> {
    match file {
        Some(file) => import::resolve_file(repo, file, &mut Bar::default()),
        None => import::resolve(repo, &mut Bar::default()),
    }
}

#[derive(Args)]
#[command(next_help_heading = "Placement")]
pub struct Gpu {
    /// The OpenCL device, by a part of its name or its platform's
    #[arg(long, alias = "dev", value_name = "NAME")]
    device: Option<String>,
    /// The OpenCL driver to load in place of the usual ones
    #[arg(long, value_name = "PATH")]
    opencl_lib: Option<PathBuf>,
    /// Whether the GPU may compute in half precision
    #[arg(long, default_value = "auto", value_name = "auto|on|off", hide_possible_values = true)]
    gpu_fp16: Fp16,
    /// Multiply the prompt's matrices with this back end of Qualcomm's QNN; htp is the NPU [default: htp]
    #[arg(long, value_name = "htp|gpu|cpu", hide_possible_values = true, requires = "qnn_dir")]
    pub qnn: Option<QnnBackend>,
    /// Use QNN, from the libraries in this folder
    #[arg(long, value_name = "DIR")]
    pub qnn_dir: Option<PathBuf>,
}

impl Gpu {
    pub fn settings(&self) -> Settings {
        let backend = self.qnn.unwrap_or(QnnBackend::Htp);
        let mut settings = Settings::default();
        settings.qnn = self.qnn_dir.clone().map(|folder| Qnn { backend, folder });
        settings.device = self.device.clone();
        settings.opencl_library = self.opencl_lib.clone();
        settings.gpu_fp16 = self.gpu_fp16;
        settings
    }
}

/// All but the flags that `bench` takes lists for.
#[derive(Args)]
pub struct Loading {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    adapters: Adapters,
    /// Read the file into memory instead of mapping it
    #[arg(long)]
    no_mmap: bool,
    /// Read all of the head for every token, and keep no coarse copy of it
    #[arg(long)]
    whole_head: bool,
    #[command(flatten)]
    gpu: Gpu,
    /// Tokens of prompt and answer together; 0 is the trained length [default: up to 4096, or what a prompt needs]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,
    /// The most prompt tokens in one pass
    #[arg(short, long, value_name = "N")]
    batch_size: Option<std::num::NonZeroUsize>,
    /// [-ctk] How the cache stores keys; q8_0 takes about half the memory
    #[arg(long, alias = "ctk", default_value = "f16", value_name = "f16|q8_0")]
    #[arg(hide_possible_values = true, ignore_case = true)]
    cache_type_k: CacheType,
    /// [-ctv] The same for values
    #[arg(long, alias = "ctv", default_value = "f16", value_name = "f16|q8_0")]
    #[arg(hide_possible_values = true, ignore_case = true)]
    cache_type_v: CacheType,
    /// [-tb] Threads for the prompt [default: as -t]
    #[arg(long, alias = "tb", value_name = "N", value_parser = threads)]
    threads_batch: Option<usize>,
    /// Where the layers of -ngl run once the prompt is done
    #[arg(long, value_name = "cpu|gpu", hide_possible_values = true)]
    decode_on: Option<DecodeOn>,
    /// [-cmoe] Leave the routed experts on the CPU, and only the rest of each layer to -ngl
    #[arg(long, alias = "cmoe")]
    cpu_moe: bool,
    /// [-ncmoe] The same for the model's first N layers
    #[arg(long, alias = "ncmoe", value_name = "N", default_value_t = 0, hide_default_value = true)]
    n_cpu_moe: usize,
    /// The CPU's instruction set [default: the best that it has]
    #[arg(long, value_name = "NAME")]
    isa: Option<Isa>,
    #[command(flatten)]
    _ignored: Ignored,
}

impl Loading {
    pub fn settings(&self, threads: usize, GpuLayers(gpu_layers): GpuLayers) -> Settings {
        let chosen = |count: &usize| *count > 0;
        let mut settings = self.gpu.settings();
        settings.context = self.ctx_size;
        settings.batch = self.batch_size.map(Into::into);
        settings.key_cache = self.cache_type_k;
        settings.value_cache = self.cache_type_v;
        settings.threads = Some(threads).filter(chosen);
        settings.prompt_threads = self.threads_batch.filter(chosen);
        settings.gpu_layers = gpu_layers;
        settings.decode_on = self.decode_on;
        settings.cpu_expert_layers = if self.cpu_moe { usize::MAX } else { self.n_cpu_moe };
        settings.isa = self.isa;
        settings.adapters = self.adapters.all();
        settings.no_mmap = self.no_mmap;
        settings.whole_head = self.whole_head;
        settings.template_sandbox = crate::cli::process::sandbox();
        settings
    }
}

#[derive(Args)]
pub struct Load {
    #[command(flatten)]
    loading: Loading,
    /// Threads [default: the fast cores]
    #[arg(short, long, value_name = "N", value_parser = threads)]
    threads: Option<usize>,
    /// [-ngl] How many of the last layers run on OpenCL, the head counting as one; `auto` follows `pudu tune`
    #[arg(long, aliases = ["ngl", "n-gpu-layers"], default_value = "auto", value_name = "N|all|auto")]
    gpu_layers: GpuLayers,
    #[command(flatten)]
    images: Images,
}

#[derive(Args)]
#[command(next_help_heading = "Images")]
struct Images {
    /// [-mm] The projector that lets the model read images [default: that of -hf, or one beside -m]
    #[arg(long, alias = "mm", value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Use no projector, and refuse images
    #[arg(long, conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// The most tokens that an image becomes; 0 is as many as the model's maker gives it [default: 280]
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<usize>,
}

impl Load {
    pub fn path(&self) -> Result<PathBuf> {
        self.loading.source.path()
    }

    pub fn settings(&self) -> Settings {
        let mut settings = self.loading.settings(self.threads.unwrap_or(0), self.gpu_layers);
        settings.image_max_tokens = self.images.image_max_tokens;
        let file = self.loading.source.hf_file.clone();
        settings.projector = match (&self.images.mmproj, self.loading.source.hf_repo.clone()) {
            _ if self.images.no_mmproj => ProjectorSource::None,
            (Some(path), _) => ProjectorSource::File(Arc::new(path.into())),
            (None, Some(repo)) => ProjectorSource::OnDemand(Arc::new(move || {
                let spec = file.as_ref().map_or_else(|| Ok(repo.clone()), |file| import::with_file(&repo, file))?;
                let path = import::resolve_projector(&spec, &mut Bar::default())?;
                Ok(overwrite::check_input(&path).map(|()| path)?)
            })),
            (None, None) => ProjectorSource::Beside,
        };
        settings
    }
}

/// A count of threads. llama.cpp's -1 and 0 both leave it to us, and come out as 0.
pub fn threads(text: &str) -> Result<usize> {
    Ok(if text == "-1" { 0 } else { text.parse()? })
}

#[derive(Clone, Copy)]
pub struct GpuLayers(Option<usize>);

impl FromStr for GpuLayers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<GpuLayers, Self::Err> {
        Ok(GpuLayers(match text {
            "auto" => None,
            "all" | "-1" => Some(usize::MAX),
            _ => Some(text.parse().map_err(|_| "expected a number of layers, `all` or `auto`")?),
        }))
    }
}
