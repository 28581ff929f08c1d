//! Refuses keys of RoPE and attention that loading has not read, since they would change the arithmetic.

use anyhow::{Result, ensure};

use super::loader::Loader;
use crate::gguf::quoted;
use crate::model::{Mixer, Model};

pub fn check(loader: &Loader, model: &Model) -> Result<()> {
    for key in loader.keys.unread().into_iter().filter(|key| key.starts_with("rope.") || key.starts_with("attention."))
    {
        ensure!(
            changes_nothing(loader, model, key)?,
            "metadata {} is not supported for the {} family",
            quoted(&loader.keys.full(key)),
            loader.family.name
        );
    }
    Ok(())
}

fn changes_nothing(loader: &Loader, model: &Model, key: &str) -> Result<bool> {
    let keys = &loader.keys;
    let has_windows = (model.layers.iter())
        .any(|layer| matches!(&layer.mixer, Mixer::Attention(attention) if attention.window.is_some()));
    Ok(match key {
        // A remark, and the epsilon of the kind of norm that the family lacks.
        "rope.scaling.finetuned" | "attention.layer_norm_epsilon" | "attention.layer_norm_rms_epsilon" => true,
        _ if key.starts_with("rope.") && model.ropes.is_empty() => true,
        "attention.sliding_window" => {
            loader.family.window_ignored || keys.nonzero(key)?.is_none_or(|window| window >= loader.context)
        }
        "attention.sliding_window_pattern"
        | "rope.freq_base_swa"
        | "rope.local.freq_base"
        | "rope.dimension_count_swa" => !has_windows,
        "attention.key_length_swa" | "attention.value_length_swa" => keys.size(key)? == Some(loader.head_size),
        "attention.shared_kv_layers" => keys.nonzero(key)?.is_none(),
        "attention.scale"
        | "attention.max_alibi_bias"
        | "attention.clamp_kqv"
        | "attention.temperature_scale"
        | "rope.scaling.yarn_log_multiplier" => keys.factor(key)?.is_none(),
        "rope.freq_scale" | "rope.partial_rotary_factor" => keys.float(key)? == Some(1.0),
        _ => false,
    })
}
