//! Llama, and the models that are built like it: Mistral, Ministral 3 and SmolLM3.

use anyhow::{Result, ensure};
use serde_json::json;

use super::decoder::{Decoder, only_silu};
use super::{Config, Description, Input, rope};

pub fn describe(input: &Input) -> Result<Description> {
    input.text.only("model_type", &["llama", "vllama3"].map(Into::into))?;
    let config = input.text.with_defaults(json!({
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "vocab_size": 32000,
    }));
    like_llama("llama", input, &config)
}

pub fn mistral(input: &Input) -> Result<Description> {
    input.text.only("model_type", &["mistral", "ministral", "ministral3"].map(Into::into))?;
    let config = input.text.with_defaults(json!({
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 131_072,
    }));
    if config.value("model_type").is_none_or(|kind| kind != "ministral3") {
        return like_llama("llama", input, &config);
    }
    let config = config.with_defaults(json!({"head_dim": 128, "rms_norm_eps": 1e-5}));
    let mut model = like_llama("mistral3", input, &config)?;
    let rope = rope::parameters(&config)?;
    if let Some(scale) = rope.get::<f32>("llama_4_scaling_beta")? {
        model.set("attention.temperature_scale", scale);
        model.set_sizes(&[(
            "rope.scaling.original_context_length",
            rope.size("original_max_position_embeddings", None)?,
        )]);
    }
    Ok(model)
}

pub fn smollm3(input: &Input) -> Result<Description> {
    let config = input.text.with_defaults(json!({"rope_theta": 2e6, "tie_word_embeddings": true}));
    // A 1 in this list, despite its name, is a layer with RoPE.
    let turns: Option<Vec<u8>> = config.get("no_rope_layers")?;
    let is_usual = match turns {
        Some(turns) => (1..).zip(turns).all(|(number, turns)| (turns == 0) == (number % 4 == 0)),
        None => config.size("no_rope_layer_interval", Some(4))? == 4,
    };
    ensure!(is_usual, "config.json: cannot convert a SmolLM3 whose no_rope_layers are not every fourth");
    config.only("attention_bias", &[false.into()])?;
    config.only("mlp_bias", &[false.into()])?;
    like_llama("smollm3", input, &config)
}

fn like_llama(architecture: &'static str, input: &Input, config: &Config) -> Result<Description> {
    only_silu(config)?;
    config.only("rope_interleaved", &[false.into()])?;
    let sizes = Decoder::read(config)?.within_window(config)?;
    let mut model = sizes.start(architecture, input)?;
    rope::add(config, sizes.head, &mut model)?;
    for layer in 0..sizes.layers {
        model.add_layer(layer, sizes.norms());
        model.add_layer(layer, sizes.paired_attention(config.flag("attention_bias")?));
        model.add_layer(layer, sizes.feed_forward(config.flag("mlp_bias")?));
    }
    model.add([sizes.norm("output_norm", "norm")]);
    Ok(model)
}
