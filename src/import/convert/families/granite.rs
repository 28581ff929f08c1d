//! Granite 3, dense or with experts, and those of Granite 4 that have no Mamba layers.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, only_silu};
use super::experts::{Experts, halves};
use super::{Description, Input, Wanted, rope, weight};

const SCALES: [(&str, &str); 4] = [
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("attention.scale", "attention_multiplier"),
    ("logit_scale", "logits_scaling"),
];

pub fn dense(input: &Input) -> Result<Description> {
    let (sizes, mut model) = start("granite", input)?;
    for layer in 0..sizes.layers {
        model.add_layer(layer, sizes.feed_forward(input.text.flag("mlp_bias")?));
    }
    Ok(model)
}

pub fn with_experts(input: &Input) -> Result<Description> {
    let config = &input.text;
    let (sizes, mut model) = start("granitemoe", input)?;
    let experts = Experts::read(config, "intermediate_size", &mut model)?;
    for layer in 0..sizes.layers {
        let [router, gate_up, down] = match input.has(&format!("layers.{layer}.block_sparse_moe.router.weight")) {
            true => ["router", "experts.gate_up_proj", "experts.down_proj"],
            false => ["router.layer", "input_linear.weight", "output_linear.weight"],
        }
        .map(|name| format!("block_sparse_moe.{name}"));
        model.add_layer(layer, [experts.router(&router)]);
        model.add_layer(layer, experts.stacked(&gate_up, &down));
    }
    if config.value("shared_intermediate_size").is_some_and(|size| size != 0) {
        let hidden = config.size("shared_intermediate_size", None)?;
        model.set_sizes(&[("expert_shared_feed_forward_length", hidden)]);
        for layer in 0..sizes.layers {
            model.add_layer(layer, shared_block("_shexp", sizes.width, hidden));
        }
    }
    Ok(model)
}

pub fn hybrid(input: &Input) -> Result<Description> {
    let config = &input.text;
    let kinds: Vec<String> = config.get("layer_types")?.unwrap_or_default();
    let only_attends = !kinds.is_empty() && kinds.iter().all(|kind| kind == "attention" || kind == "full_attention");
    ensure!(only_attends, "cannot convert a Granite with Mamba layers, which pudu does not run");
    let turns = config.value("position_embedding_type").is_some_and(|kind| kind == "rope");
    let mut model = if config.value("num_local_experts").is_some_and(|count| count == 0) {
        let hidden = config.size("shared_intermediate_size", Some(1024))?;
        let (sizes, mut model) = start("granite", input)?;
        model.set_sizes(&[("feed_forward_length", hidden)]);
        for layer in 0..sizes.layers {
            model.add_layer(layer, shared_block("", sizes.width, hidden));
        }
        model
    } else {
        // llama.cpp has the switch only in dense models.
        ensure!(turns, "cannot convert a Granite with experts and without RoPE");
        with_experts(input)?
    };
    // Despite its name, this key is the switch for RoPE.
    model.set("rope.scaling.finetuned", turns);
    Ok(model)
}

/// All but the feed-forward blocks.
fn start(architecture: &'static str, input: &Input) -> Result<(Decoder, Description)> {
    let config = &input.text;
    only_silu(config)?;
    let sizes = Decoder::read(config)?;
    let mut model = sizes.start(architecture, input)?;
    rope::add(config, sizes.head, &mut model)?;
    for (ours, theirs) in SCALES {
        model.set(ours, config.positive(theirs, Some(1.0))?);
    }
    model.add([sizes.norm("output_norm", "norm")]);
    for layer in 0..sizes.layers {
        model.add_layer(layer, sizes.norms());
        model.add_layer(layer, sizes.paired_attention(config.flag("attention_bias")?));
    }
    Ok((sizes, model))
}

fn shared_block(suffix: &str, width: usize, hidden: usize) -> [Wanted; 3] {
    halves([
        weight(&format!("ffn_gate{suffix}"), "shared_mlp.input_linear", &[width, hidden]),
        weight(&format!("ffn_up{suffix}"), "shared_mlp.input_linear", &[width, hidden]),
        weight(&format!("ffn_down{suffix}"), "shared_mlp.output_linear", &[hidden, width]),
    ])
}
