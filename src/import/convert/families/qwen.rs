//! Qwen2 and Qwen3: dense, with experts, and the text of Qwen3-VL.

use anyhow::Result;
use serde_json::{Value, json};

use super::decoder::{Decoder, only_silu};
use super::experts::Experts;
use super::{Config, Description, Input, rope};

pub const EXPERT_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

pub fn qwen2(input: &Input) -> Result<Description> {
    let (sizes, mut model) = start("qwen2", input, &input.text)?;
    for layer in 0..sizes.layers {
        let [query, key, value, output] = sizes.attention(true);
        model.add_layer(layer, [query, key, value, output.biased(false)]);
        model.add_layer(layer, sizes.feed_forward(false));
    }
    Ok(model)
}

pub fn qwen3(input: &Input) -> Result<Description> {
    dense("qwen3", input, &input.text.with_defaults(json!({"head_dim": 128})))
}

pub fn qwen3_vl(input: &Input) -> Result<Description> {
    let config = input.text.with_defaults(json!({"head_dim": 128, "rope_theta": 5e5}));
    let mut model = dense("qwen3vl", input, &config)?;
    rope::add_sections(&rope::parameters(&config)?, [24, 20, 20], &mut model)?;
    let vision = input.whole.section("vision_config")?.unwrap_or_default();
    let taps = vision.get::<Vec<Value>>("deepstack_visual_indexes")?.map_or(3, |taps| taps.len());
    model.set_sizes(&[("n_deepstack_layers", taps)]);
    Ok(model)
}

pub fn qwen3_moe(input: &Input) -> Result<Description> {
    let config = input.text.with_defaults(json!({"norm_topk_prob": false}));
    config.only("decoder_sparse_step", &[1.into()])?;
    config.only("mlp_only_layers", &[json!([])])?;
    let (sizes, mut model) = start("qwen3moe", input, &config)?;
    let experts = Experts::read(&config, "moe_intermediate_size", &mut model)?;
    for layer in 0..sizes.layers {
        model.add_layer(layer, sizes.attention(false));
        model.add_layer(layer, sizes.head_norms());
        model.add_layer(layer, [experts.router("mlp.gate")]);
        model.add_layer(layer, experts.matrices(input, &format!("layers.{layer}."), "mlp.experts", EXPERT_NAMES));
    }
    Ok(model)
}

fn dense(architecture: &'static str, input: &Input, config: &Config) -> Result<Description> {
    let (sizes, mut model) = start(architecture, input, config)?;
    for layer in 0..sizes.layers {
        model.add_layer(layer, sizes.attention(false));
        model.add_layer(layer, sizes.head_norms());
        model.add_layer(layer, sizes.feed_forward(false));
    }
    Ok(model)
}

/// All but attention and the feed-forward blocks.
fn start(architecture: &'static str, input: &Input, config: &Config) -> Result<(Decoder, Description)> {
    let config = config.with_defaults(json!({"max_position_embeddings": 32768, "use_sliding_window": false}));
    only_silu(&config)?;
    let sizes = Decoder::read(&config)?.within_window(&config)?;
    let mut model = sizes.start(architecture, input)?;
    rope::add(&config, sizes.head, &mut model)?;
    model.add([sizes.norm("output_norm", "norm")]);
    for layer in 0..sizes.layers {
        model.add_layer(layer, sizes.norms());
    }
    Ok((sizes, model))
}
