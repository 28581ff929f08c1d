//! LFM2, dense or with experts.

use anyhow::Result;
use serde_json::json;

use super::decoder::Decoder;
use super::experts::Experts;
use super::{Config, Description, Input, Wanted, computed, rope, tensor, weight};

const SIGMOID_GATING: usize = 2;

pub fn dense(input: &Input) -> Result<Description> {
    input.text.only("model_type", &["lfm2".into()])?;
    let config = with_defaults(&input.text.clone().aliased("intermediate_size", "block_ff_dim"));
    let sizes = Decoder { hidden: hidden(&config)?, ..Decoder::read(&config)? };
    let mut model = start("lfm2", input, &config, &sizes)?;
    for layer in 0..sizes.layers {
        model.add_layer(layer, feed_forward(&sizes));
    }
    Ok(model)
}

pub fn with_experts(input: &Input) -> Result<Description> {
    let config = with_defaults(&input.text);
    config.only("routed_scaling_factor", &[1.into()])?;
    let sizes = Decoder::read(&config)?;
    let mut model = start("lfm2moe", input, &config, &sizes)?;
    let experts = Experts::read(&config, "moe_intermediate_size", &mut model)?;
    let dense_layers = config.get("num_dense_layers")?.unwrap_or(2).min(sizes.layers);
    model.set_sizes(&[("leading_dense_block_count", dense_layers), ("expert_gating_func", SIGMOID_GATING)]);
    for layer in 0..dense_layers {
        model.add_layer(layer, feed_forward(&sizes));
    }
    for layer in dense_layers..sizes.layers {
        let bias = match config.get("use_expert_bias")?.unwrap_or(true) {
            true => tensor("exp_probs_b.bias", "feed_forward.expert_bias", &[experts.count]),
            false => computed("exp_probs_b.bias", experts.count, |_| 0.0),
        };
        let source = format!("layers.{layer}.");
        model.add_layer(layer, [experts.router("feed_forward.gate"), bias]);
        model.add_layer(layer, experts.matrices(input, &source, "feed_forward.experts", ["w1", "w3", "w2"]));
    }
    Ok(model)
}

fn with_defaults(config: &Config) -> Config {
    let config = config.clone().aliased("rms_norm_eps", "norm_eps").aliased("tie_word_embeddings", "tie_embedding");
    config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true, "max_position_embeddings": 128_000,
        "vocab_size": 65536, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 12288,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
    }))
}

/// The configuration gives the width that a block without a gate would have.
fn hidden(config: &Config) -> Result<usize> {
    let given = config.size("block_ff_dim", config.get("intermediate_size")?)?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(given);
    }
    let gated = 2 * given / 3;
    let Some(factor) = config.get::<f64>("block_ffn_dim_multiplier")? else { return Ok(gated) };
    let scaled = (factor * gated as f64) as u32;
    Ok((scaled as usize).next_multiple_of(config.size("block_multiple_of", None)?))
}

/// All but the feed-forward blocks.
fn start(architecture: &'static str, input: &Input, config: &Config, sizes: &Decoder) -> Result<Description> {
    config.only("conv_bias", &[false.into()])?;
    let &Decoder { width, heads, head, .. } = sizes;
    let taps = config.size("conv_L_cache", Some(3))?;
    let convolves = match config.get::<Vec<usize>>("full_attn_idxs")?.filter(|_| !config.has("layer_types")) {
        Some(attending) => (0..sizes.layers).map(|layer| !attending.contains(&layer)).collect(),
        None => sizes.cheap_layers(config, 1)?,
    };
    let mut model = sizes.start(architecture, input)?;
    rope::add(config, head, &mut model)?;
    model.set_sizes(&[("shortconv.l_cache", taps)]);
    let kv_heads = convolves.iter().map(|&convolves| if convolves { 0 } else { sizes.kv_heads });
    model.set_list("attention.head_count_kv", kv_heads);

    let [query, key, value, _] = sizes.attention(false);
    let attention = [
        query,
        key,
        value,
        weight("attn_output", "self_attn.out_proj", &[heads * head, width]),
        weight("attn_q_norm", "self_attn.q_layernorm", &[head]),
        weight("attn_k_norm", "self_attn.k_layernorm", &[head]),
    ];
    let convolution = [
        weight("shortconv.in_proj", "conv.in_proj", &[width, 3 * width]),
        weight("shortconv.conv", "conv.conv", &[taps, width]),
        weight("shortconv.out_proj", "conv.out_proj", &[width, width]),
    ];
    model.add([sizes.norm("token_embd_norm", "embedding_norm")]);
    for (layer, convolves) in convolves.into_iter().enumerate() {
        model.add_layer(layer, [sizes.norm("attn_norm", "operator_norm"), sizes.norm("ffn_norm", "ffn_norm")]);
        model.add_layer(layer, if convolves { convolution.to_vec() } else { attention.to_vec() });
    }
    Ok(model)
}

fn feed_forward(&Decoder { width, hidden, .. }: &Decoder) -> [Wanted; 3] {
    [
        weight("ffn_gate", "feed_forward.w1", &[width, hidden]),
        weight("ffn_up", "feed_forward.w3", &[width, hidden]),
        weight("ffn_down", "feed_forward.w2", &[hidden, width]),
    ]
}
