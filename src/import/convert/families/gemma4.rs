//! Gemma 4, dense or with experts, and the assistant that drafts for it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::decoder::Decoder;
use super::experts::Experts;
use super::qwen::EXPERT_NAMES;
use super::{Config, Description, Input, Wanted, computed, gemma, rope, tensor, weight};

/// A divisor that stops a pair from turning.
const STILL: f32 = 1e30;

pub fn describe(input: &Input) -> Result<Description> {
    let config = with_defaults(&input.text);
    text("gemma4", input, &config, config.get("num_kv_shared_layers")?.unwrap_or(0))
}

pub fn assistant(input: &Input) -> Result<Description> {
    let config = with_defaults(&input.text);
    let Decoder { width, layers, vocabulary, .. } = Decoder::read(&config)?;
    let mut model = text("gemma4-assistant", input, &config, layers)?;
    let target = input.whole.size("backbone_hidden_size", Some(1536))?;
    model.set_sizes(&[("embedding_length_out", target), ("nextn_predict_layers", layers)]);
    model.add([
        weight("nextn.pre_projection", "pre_projection", &[2 * target, width]),
        weight("nextn.post_projection", "post_projection", &[width, target]),
    ]);
    if input.whole.flag("use_ordered_embeddings")? {
        let centroids = input.whole.size("num_centroids", Some(2048))?;
        model.set_sizes(&[("masked_embedding.top_k", input.whole.size("centroid_intermediate_top_k", Some(32))?)]);
        model.add([
            weight("masked_embd_centroids", "masked_embedding.centroids", &[width, centroids]),
            tensor("masked_embd_ordering", "masked_embedding.token_ordering", &[vocabulary]),
        ]);
    }
    Ok(model)
}

fn with_defaults(config: &Config) -> Config {
    let defaults = json!({
        "vocab_size": 262_144, "max_position_embeddings": 131_072, "sliding_window": 512, "num_hidden_layers": 30,
        "hidden_size_per_layer_input": 256, "global_head_dim": 512,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    });
    gemma::with_defaults(config, defaults).aliased("moe_intermediate_size", "expert_intermediate_size")
}

/// The last `shared` layers read the caches of others.
fn text(architecture: &'static str, input: &Input, config: &Config, shared: usize) -> Result<Description> {
    gemma::only_gelu(config)?;
    config.only("use_bidirectional_attention", &["vision".into(), false.into()])?;
    let sliding = Decoder::read(config)?;
    let Decoder { width, layers, vocabulary, .. } = sliding;
    ensure!(shared <= layers, "config.json: {shared} of {layers} layers cannot share a cache");
    let full = full_layer(config, sliding)?;
    let mut slides = sliding.cheap_layers(config, 6)?;
    slides[layers - 1] = false;
    let doubles = config.flag("use_double_wide_mlp")?;
    let sizes_of = |layer: usize| Decoder {
        hidden: sliding.hidden << usize::from(doubles && layer >= layers - shared),
        ..if slides[layer] { sliding } else { full }
    };
    let per_layer = match config.value("hidden_size_per_layer_input").filter(|&size| size != 0) {
        Some(_) => config.size("hidden_size_per_layer_input", None)?,
        None => 0,
    };

    let mut model = full.start(architecture, input)?;
    model.set_sizes(&[
        ("attention.key_length_swa", sliding.head),
        ("attention.value_length_swa", sliding.head),
        ("rope.dimension_count_swa", sliding.head),
        ("attention.sliding_window", config.size("sliding_window", None)?),
        ("attention.shared_kv_layers", shared),
        ("embedding_length_per_layer_input", per_layer),
    ]);
    model.set("attention.sliding_window_pattern", slides.clone());
    model.set_list("attention.head_count_kv", (0..layers).map(|layer| sizes_of(layer).kv_heads));
    model.set_list("feed_forward_length", (0..layers).map(|layer| sizes_of(layer).hidden));
    add_full_rope(config, full.head, &mut model)?;
    gemma::add_sliding_rope(config, &mut model)?;
    gemma::add_logit_cap(config, &mut model)?;
    let experts = config.flag("enable_moe_block")?.then(|| Experts::read(config, "moe_intermediate_size", &mut model));
    let experts = experts.transpose()?;

    model.add([full.norm("output_norm", "norm")]);
    if per_layer > 0 {
        model.add([
            weight("per_layer_token_embd", "embed_tokens_per_layer", &[layers * per_layer, vocabulary]),
            weight("per_layer_model_proj", "per_layer_model_projection", &[width, layers * per_layer]),
            weight("per_layer_proj_norm", "per_layer_projection_norm", &[per_layer]),
        ]);
    }
    let keys_are_values = config.flag("attention_k_eq_v")?;
    for (layer, &slides) in slides.iter().enumerate() {
        let sizes = sizes_of(layer);
        let [query, key, value, output] = sizes.attention(false);
        let [query_norm, key_norm] = sizes.head_norms();
        model.add_layer(layer, gemma::norms(&sizes));
        model.add_layer(layer, [query, query_norm, output, tensor("layer_output_scale.weight", "layer_scalar", &[1])]);
        if layer < layers - shared {
            model.add_layer(layer, [key, key_norm]);
            model.add_layer(layer, (slides || !keys_are_values).then_some(value));
        } else {
            model.passed_over.extend([key, key_norm, value].map(|unused| format!("layers.{layer}.{}", unused.source)));
        }
        model.add_layer(layer, sizes.feed_forward(false));
        if let Some(experts) = experts {
            model.add_layer(layer, routing(&sizes, &experts));
            model.add_layer(layer, experts.matrices(input, &format!("layers.{layer}."), "experts", EXPERT_NAMES));
        }
        if per_layer > 0 {
            let parts = [
                weight("inp_gate", "per_layer_input_gate", &[width, per_layer]),
                weight("proj", "per_layer_projection", &[per_layer, width]),
                sizes.norm("post_norm", "post_per_layer_input_norm"),
            ];
            model.add_layer(layer, parts);
        }
    }
    Ok(model)
}

/// The sizes of a layer that sees the whole context. Later versions of transformers list them for each such layer.
fn full_layer(config: &Config, sliding: Decoder) -> Result<Decoder> {
    let listed: Option<BTreeMap<String, Value>> = config.get("per_layer_config")?;
    let Some(listed) = listed else {
        let own_heads = config.size("num_global_key_value_heads", Some(sliding.kv_heads))?;
        let kv_heads = if config.flag("attention_k_eq_v")? { own_heads } else { sliding.kv_heads };
        return Ok(Decoder { head: config.size("global_head_dim", None)?, kv_heads, ..sliding });
    };
    let first = Config::default().with_defaults(listed.into_values().next().unwrap_or_default());
    let head = first.size("head_dim", Some(sliding.head))?;
    Ok(Decoder { head, kv_heads: first.size("num_key_value_heads", Some(sliding.kv_heads))?, ..sliding })
}

/// Only the fastest pairs turn, but their frequencies and their places are those of the whole head.
fn add_full_rope(config: &Config, head: usize, model: &mut Description) -> Result<()> {
    let rope = rope::of_layers(config, "full_attention")?.unwrap_or_default();
    rope.only("rope_type", &["proportional".into()])?;
    let turning = (rope.positive("partial_rotary_factor", Some(1.0))? * head as f32 / 2.0) as usize;
    let factor = rope.positive("factor", Some(1.0))?;
    model.set("rope.dimension_count", head as u32);
    model.set("rope.freq_base", rope.positive("rope_theta", None)?);
    model.add([computed("rope_freqs.weight", head / 2, move |pair| if pair < turning { factor } else { STILL })]);
    Ok(())
}

fn routing(sizes: &Decoder, experts: &Experts) -> [Wanted; 6] {
    [
        experts.router("router.proj"),
        tensor("ffn_gate_inp.scale", "router.scale", &[sizes.width]),
        tensor("ffn_down_exps.scale", "router.per_expert_scale", &[experts.count]),
        sizes.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        sizes.norm("post_ffw_norm_1", "post_feedforward_layernorm_1"),
        sizes.norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ]
}
