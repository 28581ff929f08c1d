//! What sentence-transformers puts around a model: its pooling, dense modules and longest text.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::config::{Config, read_json};
use super::input::Input;
use super::table::{Description, weight};
use super::{EMBEDDING, HEAD, STORED_HEAD, splitting};
use crate::gguf::quoted;
use crate::import::inside;

pub const MODULES: &str = "modules.json";
pub const SETTINGS: &str = "sentence_bert_config.json";

/// In other families the makers' own code often changes attention, and no key says so.
const ARCHITECTURES: [&str; 5] = ["bert", "nomic-bert", "gemma-embedding", "gemma3", "qwen3"];
/// Each mode's name, the flag that older versions had for it, and its number in a GGUF.
const POOLINGS: [(&str, &str, Option<u32>); 6] = [
    ("mean", "pooling_mode_mean_tokens", Some(1)),
    ("cls", "pooling_mode_cls_token", Some(2)),
    ("lasttoken", "pooling_mode_lasttoken", Some(3)),
    ("max", "pooling_mode_max_tokens", None),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", None),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn kind(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    fn config(&self, input: &Input) -> Result<Config> {
        let name = format!("{}/config.json", self.path);
        inside(input.folder, &name)?;
        Config::read(input.folder, &name)?.with_context(|| format!("it has no {name}"))
    }
}

/// Makes an embedding model of one that has the modules.
pub fn add(input: &Input, model: &mut Description) -> Result<()> {
    let Some(modules) = read_json::<Vec<Module>>(input.folder, MODULES)? else { return Ok(()) };
    let family = model.architecture;
    ensure!(ARCHITECTURES.contains(&family), "{MODULES}: cannot convert a sentence model of the {family} family");
    // Every vector is scaled to length 1.
    let normalisers = usize::from(modules.last().is_some_and(|last| last.kind() == "Normalize"));
    let (pooling, dense) = split(&modules[..modules.len() - normalisers]).with_context(|| {
        let kinds: Vec<_> = modules.iter().map(Module::kind).collect();
        format!("{MODULES}: cannot convert the modules {}", quoted(&kinds.join(", ")))
    })?;
    model.set("pooling_type", pooling_type(&pooling.config(input)?)?);
    model.tensors.retain(|wanted| wanted.name != HEAD);
    model.passed_over.push(STORED_HEAD.into());
    add_dense(input, dense, model)?;
    add_length(input, model)?;
    if model.metadata.string("tokenizer.ggml.model")? != Some("bert") {
        input.text.only("is_causal", &[(family != "gemma-embedding").into()])?;
        input.file(SETTINGS)?.only("do_lower_case", &[false.into()])?;
        add_closing_token(input, model)?;
    }
    Ok(())
}

/// The pooling, and the dense modules after it.
fn split(modules: &[Module]) -> Option<(&Module, &[Module])> {
    let [first, pooling, dense @ ..] = modules else { return None };
    let are_dense = dense.len() <= 2 && dense.iter().all(|module| module.kind() == "Dense");
    (first.kind() == "Transformer" && pooling.kind() == "Pooling" && are_dense).then_some((pooling, dense))
}

fn pooling_type(config: &Config) -> Result<u32> {
    let flagged = POOLINGS.iter().filter(|(_, flag, _)| config.value(flag) == Some(&true.into()));
    let modes: Vec<&str> = match config.value("pooling_mode") {
        Some(Value::Array(modes)) => modes.iter().map(|mode| mode.as_str().unwrap_or_default()).collect(),
        Some(mode) => vec![mode.as_str().unwrap_or_default()],
        None => flagged.map(|&(mode, ..)| mode).collect(),
    };
    match POOLINGS.iter().find(|&&(mode, ..)| modes == [mode] || modes.is_empty()) {
        Some(&(.., Some(number))) => Ok(number),
        _ => bail!("cannot convert the pooling {}", quoted(&modes.join(" and "))),
    }
}

fn add_dense(input: &Input, modules: &[Module], model: &mut Description) -> Result<()> {
    let embedding = model.tensors.iter().find(|wanted| wanted.name == EMBEDDING);
    let mut width = embedding.context("the model has no embedding")?.dims[0];
    for (name, module) in ["dense_2", "dense_3"].into_iter().zip(modules) {
        let config = module.config(input)?;
        let activation = config.get("activation_function")?.unwrap_or_else(|| String::from("Tanh"));
        ensure!(
            activation.ends_with(".Identity"),
            "cannot convert a dense module with the activation {}",
            quoted(&activation)
        );
        config.only("use_residual", &[false.into()])?;
        let outputs = config.size("out_features", None)?;
        model.set_sizes(&[(&format!("{name}_feat_in"), width), (&format!("{name}_feat_out"), outputs)]);
        let matrix = weight(name, &format!("{}/linear", module.path), &[width, outputs]);
        model.add([matrix.biased(config.get("bias")?.unwrap_or(true))]);
        model.modules.push(module.path.clone());
        width = outputs;
    }
    Ok(())
}

/// Newer versions leave it to the tokenizer, which has a huge float for "none".
fn add_length(input: &Input, model: &mut Description) -> Result<()> {
    let own = input.file(SETTINGS)?.get::<f64>("max_seq_length")?;
    let length = own.or(input.file("tokenizer_config.json")?.get("model_max_length")?);
    let context = model.metadata.uint(&format!("{}.context_length", model.architecture))?.unwrap_or_default();
    if let Some(length) = length.filter(|length| (1.0..context as f64).contains(length)) {
        model.set("max_seq_length", length as u32);
    }
    Ok(())
}

/// Qwen3's is not the token that ends its answers.
fn add_closing_token(input: &Input, model: &mut Description) -> Result<()> {
    #[derive(Deserialize)]
    struct Tokenizer {
        post_processor: Option<Value>,
    }
    let tokenizer = read_json::<Tokenizer>(input.folder, "tokenizer.json")?.and_then(|read| read.post_processor);
    let [_, closing] = frame(tokenizer.as_ref())?;
    if let Some(id) = closing {
        model.metadata.set("tokenizer.ggml.eos_token_id", id);
    }
    let is_asked_for = input.file("tokenizer_config.json")?.flag("add_eos_token")?;
    model.metadata.set("tokenizer.ggml.add_eos_token", closing.is_some() || is_asked_for);
    Ok(())
}

/// The tokens that a post-processor puts before and after a text.
pub fn frame(post_processor: Option<&Value>) -> Result<[Option<u32>; 2]> {
    let number = |id: &Value| id.as_u64().and_then(|id| id.try_into().ok());
    for step in post_processor.map(splitting::steps).unwrap_or_default() {
        if step["type"] == "BertProcessing" {
            return Ok(["cls", "sep"].map(|name| number(&step[name][1])));
        }
        let Some(pieces) = step["single"].as_array() else { continue };
        let id = |piece: &Value| number(&step["special_tokens"][piece["SpecialToken"]["id"].as_str()?]["ids"][0]);
        let ends = [pieces.first(), pieces.last()].map(|piece| piece.and_then(id));
        let is_whole = pieces.len() == 1 + ends.iter().flatten().count();
        ensure!(is_whole, "tokenizer.json: cannot convert a template with several tokens on a side of the text");
        return Ok(ends);
    }
    Ok([None; 2])
}
