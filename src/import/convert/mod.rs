//! Turns a Hugging Face checkpoint into a GGUF, or a GGUF into one of another type, a few rows at a time.

mod adapter;
mod arrange;
mod config;
mod families;
mod fp8;
mod input;
mod mix;
mod mxfp4;
mod output;
mod projectors;
mod requantise;
mod sentence;
mod splitting;
mod table;
mod vocabulary;
mod weights;
mod wordpiece;

pub use adapter::{ADAPTER_FILES, base_of};
pub use mix::FileType;
pub use weights::weight_files;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::gguf::Metadata;
use input::Input;
use output::Tensor;
use table::Description;
use weights::Weights;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// Every file that is read, but for the weights.
pub const DESCRIPTIONS: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    sentence::MODULES,
    sentence::SETTINGS,
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "3_Dense/config.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX,
];

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
const STORED_HEAD: &str = "lm_head.weight";
const WEIGHTS_PER_STEP: usize = 1 << 20;

/// Says what one GGUF takes from a checkpoint.
type Describe = fn(&Input) -> Result<Description>;

/// Reads everything but the weights, and refuses a model that would convert wrong.
pub fn describe(folder: &Path) -> Result<Description> {
    let input = Input::read(folder, None)?;
    input.check_quantisation()?;
    language_model(&input)
}

/// Whether the model in `folder` reads images, by an encoder that converts. It needs only config.json.
pub fn has_projector(folder: &Path) -> bool {
    Input::read(folder, None).is_ok_and(|input| projectors::has_one(&input))
}

fn language_model(input: &Input) -> Result<Description> {
    let mut model = families::describe(input)?;
    let generation = input.file("generation_config.json")?;
    if model.architecture.ends_with("bert") {
        wordpiece::add(input, &mut model)?;
    } else {
        vocabulary::add(input, &generation, &mut model)?;
    }
    sentence::add(input, &mut model)?;
    for (theirs, ours) in
        [("temperature", "temp"), ("top_p", "top_p"), ("min_p", "min_p"), ("repetition_penalty", "penalty_repeat")]
    {
        if let Some(value) = generation.get::<f32>(theirs)? {
            model.metadata.set(&format!("general.sampling.{ours}"), value);
        }
    }
    if let Some(count) = generation.get::<i32>("top_k")? {
        model.metadata.set("general.sampling.top_k", count.max(0));
    }
    Ok(model)
}

/// A model whose weights match its description, ready to be written.
pub struct Checkpoint {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    /// The files that the output may not replace.
    inputs: Vec<PathBuf>,
}

impl Checkpoint {
    /// The language model in `folder`, which gets this `name`.
    pub fn open(folder: &Path, name: &str) -> Result<Checkpoint> {
        Checkpoint::described(folder, name, language_model)
    }

    /// Its image encoder.
    pub fn projector(folder: &Path, name: &str) -> Result<Checkpoint> {
        Checkpoint::described(folder, name, projectors::describe)
    }

    fn described(folder: &Path, name: &str, describe: Describe) -> Result<Checkpoint> {
        let mut input = Input::read(folder, None)?;
        let files = weight_files(folder, folder.join(WEIGHTS).exists())?;
        let weights = Weights::open(folder, &files)?;
        input.weights = Some(&weights);
        input.check_quantisation()?;
        Checkpoint::assembled(folder, name, describe(&input)?, weights)
    }

    fn assembled(folder: &Path, name: &str, mut model: Description, mut weights: Weights) -> Result<Checkpoint> {
        for module in &model.modules {
            weights.add_module(folder, module)?;
        }
        model.tensors.sort_by_key(|wanted| mix::layer_of(&wanted.name));
        let tensors = model.tensors.into_iter().map(|wanted| arrange::find(wanted, &mut weights));
        let tensors = tensors.collect::<Result<_>>()?;
        if let Some(starts) = model.only_under {
            weights.forget_all_but(starts);
        }
        let mut inputs = weights.finish(&model.passed_over)?;
        let beside = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        inputs.extend(beside.filter(|path| path.extension().is_some_and(|end| end != "gguf")));
        let name = match model.name_needs.filter(|word| !name.to_lowercase().contains(word)) {
            Some(word) => format!("{name} ({word})"),
            None => name.to_owned(),
        };
        model.metadata.set("general.name", name);
        Ok(Checkpoint { metadata: model.metadata, tensors, inputs })
    }

    pub fn embeds(&self) -> bool {
        self.metadata.iter().any(|(key, _)| key.ends_with(".pooling_type"))
    }

    pub fn parameters(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.dims.iter().product::<usize>() as u64).sum()
    }
}
