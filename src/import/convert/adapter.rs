//! Turns a LoRA adapter of PEFT's into a GGUF. The base model's table gives its names, and the order of its rows.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::config::Config;
use super::input::Input;
use super::table::{Description, Wanted, tensor};
use super::weights::Weights;
use super::{Checkpoint, EMBEDDING, HEAD, STORED_HEAD, families};

pub const ADAPTER_FILES: [&str; 2] = [SETTINGS, WEIGHTS];
const SETTINGS: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// The folder or the repository of the model that the adapter in `folder` was trained on.
pub fn base_of(folder: &Path) -> Result<String> {
    settings(folder)?.get("base_model_name_or_path")?.with_context(|| format!("{SETTINGS} names no base model"))
}

fn settings(folder: &Path) -> Result<Config> {
    let settings = Config::read(folder, SETTINGS)?.with_context(|| format!("it has no {SETTINGS}"))?;
    settings.only("peft_type", &["LORA".into()])?;
    for key in ["use_dora", "lora_bias", "use_qalora"] {
        settings.only(key, &[false.into()])?;
    }
    for key in ["rank_pattern", "alpha_pattern"] {
        settings.only(key, &[json!({})])?;
    }
    for key in ["layer_replication", "alora_invocation_tokens"] {
        settings.only(key, &[])?;
    }
    Ok(settings)
}

impl Checkpoint {
    /// `base` is a folder with the base model's config.json.
    pub fn adapter(folder: &Path, name: &str, base: &Path) -> Result<Checkpoint> {
        let settings = settings(folder)?;
        let rank = settings.size("r", Some(8))?;
        let alpha = settings.positive("lora_alpha", Some(8.0))?;
        let weights = Weights::open(folder, &[WEIGHTS.to_owned()])?;
        let mut base = families::describe(&Input::read(base, None)?).context("its base model")?;
        // An adapter can train a head that the base model has tied.
        let embedding = base.tensors.iter().find(|wanted| wanted.name == EMBEDDING).map(|wanted| wanted.dims.clone());
        base.tensors.retain(|wanted| wanted.name != HEAD);
        base.add(embedding.map(|dims| tensor(HEAD, STORED_HEAD, &dims)));

        let mut model = Description::new(base.architecture);
        model.metadata.set("general.type", "adapter");
        model.metadata.set("adapter.type", "lora");
        // Readers divide by the rank, where rsLoRA divides by its root.
        let root = if settings.flag("use_rslora")? { (rank as f32).sqrt() } else { 1.0 };
        model.metadata.set("adapter.lora.alpha", alpha * root);
        for wanted in base.tensors {
            let stem = wanted.source.trim_end_matches(".weight").to_owned();
            // PEFT saves the frozen embedding and head beside their adapters.
            model.passed_over.push(format!("{stem}.base_layer."));
            model.add(adapted(wanted, &stem, rank, &weights));
        }
        ensure!(!model.tensors.is_empty(), "none of its tensors fits its base model");
        Checkpoint::assembled(folder, name, model, weights)
    }
}

/// What the adapter has for one of the base model's tensors.
fn adapted(base: Wanted, stem: &str, rank: usize, weights: &Weights) -> Vec<Wanted> {
    let factor = |letter: &str, source: &str, dims: [usize; 2]| {
        tensor(&format!("{}.lora_{letter}", base.name), &format!("{stem}.{source}"), &dims)
    };
    match base.dims[..] {
        [inputs, outputs] if weights.has(&format!("{stem}.lora_A.weight")) => vec![
            Wanted { columns: base.columns.clone(), ..factor("a", "lora_A.weight", [inputs, rank]) },
            Wanted {
                rows: base.rows.clone(),
                change: base.change.clone(),
                ..factor("b", "lora_B.weight", [rank, outputs])
            },
        ],
        [width, tokens] if weights.has(&format!("{stem}.lora_embedding_A")) => vec![
            factor("a", "lora_embedding_A", [rank, tokens]).transposed(),
            factor("b", "lora_embedding_B", [rank, width]),
        ],
        [_] if base.name.ends_with("norm.weight") && weights.has(&base.source) => vec![base],
        _ => Vec::new(),
    }
}
