//! Gemma 2 and 3, whose norms are stored less one.

use anyhow::Result;
use serde_json::{Value, json};

use super::decoder::Decoder;
use super::{Config, Description, Input, Wanted, rope};

pub fn gemma2(input: &Input) -> Result<Description> {
    let config = with_defaults(
        &input.text,
        json!({
            "vocab_size": 256_000, "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        }),
    );
    config.only("use_bidirectional_attention", &[false.into()])?;
    let (sizes, mut model) = start("gemma2", input, &config, 2)?;
    rope::add(&config, sizes.head, &mut model)?;
    // A reader takes a missing cap for the usual one, and divides by one of 0.
    for cap in ["attn_logit_softcapping", "final_logit_softcapping"] {
        model.set(cap, config.positive(cap, None)?);
    }
    let scale = query_scale(&config, &sizes, 46)?;
    for layer in 0..sizes.layers {
        let [query, key, value, output] = sizes.attention(false);
        model.add_layer(layer, [query.changed(move |weight| weight * scale), key, value, output]);
    }
    Ok(model)
}

pub fn gemma3(input: &Input) -> Result<Description> {
    let architecture = if input.text.flag("use_bidirectional_attention")? { "gemma-embedding" } else { "gemma3" };
    let defaults = json!({"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6});
    let config = with_defaults(&input.text, defaults);
    config.only("attn_logit_softcapping", &[])?;
    let (sizes, mut model) = start(architecture, input, &config, config.size("sliding_window_pattern", Some(6))?)?;
    let full = rope::of_layers(&config, "full_attention")?.unwrap_or(rope::parameters(&config)?);
    full.only("partial_rotary_factor", &[1.into()])?;
    rope::add_with(&full.inheriting(&config, &["rope_theta"]), sizes.head, &mut model)?;
    add_sliding_rope(&config, &mut model)?;
    add_logit_cap(&config, &mut model)?;
    let scale = query_scale(&config, &sizes, 62)?;
    for layer in 0..sizes.layers {
        let [query_norm, key_norm] = sizes.head_norms();
        model.add_layer(layer, sizes.attention(false));
        model.add_layer(layer, [query_norm.changed(move |weight| (weight + 1.0) * scale), key_norm.plus_one()]);
    }
    Ok(model)
}

/// The published Gemma 3 configurations hold only what differs from these.
pub fn with_defaults(config: &Config, own: Value) -> Config {
    config.with_defaults(own).with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "tie_word_embeddings": true,
    }))
}

/// All but attention and its rotation.
fn start(architecture: &'static str, input: &Input, config: &Config, period: usize) -> Result<(Decoder, Description)> {
    only_gelu(config)?;
    let sizes = Decoder::read(config)?;
    let mut model = sizes.start(architecture, input)?;
    model.set_sizes(&[
        ("attention.sliding_window", config.size("sliding_window", None)?),
        ("attention.sliding_window_pattern", sizes.period(config, period)?),
    ]);
    model.add([sizes.norm("output_norm", "norm").plus_one()]);
    for layer in 0..sizes.layers {
        model.add_layer(layer, norms(&sizes).map(Wanted::plus_one));
        model.add_layer(layer, sizes.feed_forward(false));
    }
    Ok((sizes, model))
}

pub fn norms(sizes: &Decoder) -> [Wanted; 4] {
    [
        sizes.norm("attn_norm", "input_layernorm"),
        sizes.norm("post_attention_norm", "post_attention_layernorm"),
        sizes.norm("ffn_norm", "pre_feedforward_layernorm"),
        sizes.norm("post_ffw_norm", "post_feedforward_layernorm"),
    ]
}

/// No key holds the scale of the scores: readers derive it, in another way at the depth of the 27B model. This factor
/// on the queries makes up the difference, and is 1 for the published models.
fn query_scale(config: &Config, sizes: &Decoder, layers_of_27b: usize) -> Result<f32> {
    let derived = if sizes.layers == layers_of_27b { sizes.width / sizes.heads } else { sizes.head };
    Ok((derived as f32 / config.positive("query_pre_attn_scalar", None)?).sqrt())
}

pub fn add_sliding_rope(config: &Config, model: &mut Description) -> Result<()> {
    let rope = rope::of_layers(config, "sliding_attention")?.unwrap_or_default();
    rope.only("rope_type", &["default".into()])?;
    rope.only("partial_rotary_factor", &[1.into()])?;
    let beside = config.positive("rope_local_base_freq", Some(10_000.0))?;
    model.set("rope.freq_base_swa", rope.positive("rope_theta", Some(beside))?);
    Ok(())
}

pub fn add_logit_cap(config: &Config, model: &mut Description) -> Result<()> {
    const CAP: &str = "final_logit_softcapping";
    if config.has(CAP) {
        model.set(CAP, config.positive(CAP, None)?);
    }
    Ok(())
}

pub fn only_gelu(config: &Config) -> Result<()> {
    config.only("hidden_activation", &["gelu_pytorch_tanh", "gelu_new"].map(Into::into))
}
