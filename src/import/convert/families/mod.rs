//! Each family's keys and tensors.

mod decoder;
mod experts;
mod rope;

mod bert;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod phi3;
mod qwen;
mod qwen35;

use anyhow::{Context, Result};

use super::Describe;
use super::config::Config;
use super::input::Input;
use super::table::{Description, Pick, Wanted, computed, tensor, weight};
use crate::gguf::quoted;

/// By `model_type`. A model that also sees or hears is listed with the family of its text.
const FAMILIES: &[(&[&str], Describe)] = &[
    (&["llama", "idefics3", "smolvlm"], llama::describe),
    (&["mistral", "ministral", "ministral3", "mistral3"], llama::mistral),
    (&["smollm3"], llama::smollm3),
    (&["gpt2"], gpt2::describe),
    (&["gpt_oss"], gpt_oss::describe),
    (&["qwen2"], qwen::qwen2),
    (&["qwen3"], qwen::qwen3),
    (&["qwen3_moe"], qwen::qwen3_moe),
    (&["qwen3_vl"], qwen::qwen3_vl),
    (&["qwen3_5", "qwen3_5_text"], qwen35::dense),
    (&["qwen3_5_moe", "qwen3_5_moe_text"], qwen35::with_experts),
    (&["gemma2"], gemma::gemma2),
    (&["gemma3", "gemma3_text"], gemma::gemma3),
    (&["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"], gemma4::describe),
    (&["gemma4_assistant", "gemma4_unified_assistant"], gemma4::assistant),
    (&["phi3"], phi3::describe),
    (&["granite"], granite::dense),
    (&["granitemoe", "granitemoeshared"], granite::with_experts),
    (&["granitemoehybrid"], granite::hybrid),
    (&["lfm2", "lfm2_vl"], lfm2::dense),
    (&["lfm2_moe"], lfm2::with_experts),
    (&["bert"], bert::describe),
    (&["nomic_bert"], bert::nomic),
];

/// The starts of the names of what turns images and sound into embeddings.
const TOWERS: [&str; 9] = [
    "vision_tower.",
    "vision_model.",
    "vision_embedder.",
    "visual.",
    "connector.",
    "multi_modal_projector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];

pub fn describe(input: &Input) -> Result<Description> {
    let model_type: String = input.whole.get("model_type")?.context("config.json has no model_type")?;
    let family = FAMILIES.iter().find(|(types, _)| types.contains(&model_type.as_str()));
    let (_, describe) =
        family.with_context(|| format!("cannot convert model type {}; look for a GGUF of it", quoted(&model_type)))?;
    let mut model = describe(input)?;
    model.passed_over.extend(TOWERS.map(String::from));
    Ok(model)
}
