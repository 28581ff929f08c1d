//! Qwen3.5, dense or with experts, and its block for multi-token prediction.

use anyhow::{Result, ensure};
use serde_json::json;

use super::decoder::{Decoder, only_silu};
use super::experts::Experts;
use super::qwen::EXPERT_NAMES;
use super::{Config, Description, Input, Pick, Wanted, rope, tensor, weight};

pub fn dense(input: &Input) -> Result<Description> {
    describe(input, false)
}

pub fn with_experts(input: &Input) -> Result<Description> {
    describe(input, true)
}

fn describe(input: &Input, has_experts: bool) -> Result<Description> {
    let mut config = input.text.with_defaults(json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    }));
    if has_experts {
        config = config.aliased("intermediate_size", "shared_expert_intermediate_size");
    }
    only_silu(&config)?;
    config.only("attn_output_gate", &[true.into()])?;
    let sizes = Decoder::read(&config)?;
    let mut model = sizes.start(if has_experts { "qwen35moe" } else { "qwen35" }, input)?;
    let rope = rope::parameters(&config)?;
    rope::add_with(&rope, sizes.head, &mut model)?;
    rope::add_sections(&rope, [11, 11, 10], &mut model)?;
    let period = sizes.period(&config, config.size("full_attention_interval", Some(4))?)?;
    model.set_sizes(&[("full_attention_interval", period)]);
    let delta_net = delta_net(&config, sizes.width, &mut model)?;
    let experts = has_experts.then(|| Experts::read(&config, "moe_intermediate_size", &mut model)).transpose()?;
    let shared = config.size("shared_expert_intermediate_size", Some(sizes.hidden))?;
    if has_experts {
        model.set_sizes(&[("expert_shared_feed_forward_length", shared)]);
    }

    let norm = |name, source| sizes.norm(name, source).plus_one();
    let add_layer = |model: &mut Description, layer: usize, source: &str, mixer: &[Wanted]| {
        let mut parts =
            vec![norm("attn_norm", "input_layernorm"), norm("post_attention_norm", "post_attention_layernorm")];
        parts.extend_from_slice(mixer);
        if let Some(experts) = experts {
            parts.extend(experts.matrices(input, source, "mlp.experts", EXPERT_NAMES));
            parts.extend([
                experts.router("mlp.gate"),
                weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", &[sizes.width]),
                weight("ffn_gate_shexp", "mlp.shared_expert.gate_proj", &[sizes.width, shared]),
                weight("ffn_up_shexp", "mlp.shared_expert.up_proj", &[sizes.width, shared]),
                weight("ffn_down_shexp", "mlp.shared_expert.down_proj", &[shared, sizes.width]),
            ]);
        } else {
            parts.extend(sizes.feed_forward(false));
        }
        model.add_under(&format!("blk.{layer}."), source, parts);
    };
    let attention = gated_attention(&sizes);
    for layer in 0..sizes.layers {
        let mixer = if (layer + 1).is_multiple_of(period) { &attention[..] } else { &delta_net };
        add_layer(&mut model, layer, &format!("layers.{layer}."), mixer);
    }
    model.add([norm("output_norm", "norm")]);

    // transformers drops this block when it saves a model, and leaves its key.
    if input.has("mtp.fc.weight") {
        add_layer(&mut model, sizes.layers, "mtp.layers.0.", &attention);
        let parts = [
            weight("eh_proj", "fc", &[2 * sizes.width, sizes.width]),
            norm("enorm", "pre_fc_norm_embedding"),
            norm("hnorm", "pre_fc_norm_hidden"),
            norm("shared_head_norm", "norm"),
        ];
        model.add_under(&format!("blk.{}.nextn.", sizes.layers), "mtp.", parts);
        model.set_sizes(&[("block_count", sizes.layers + 1), ("nextn_predict_layers", 1)]);
    }
    Ok(model)
}

fn gated_attention(sizes: &Decoder) -> [Wanted; 6] {
    let [mut query, key, value, output] = sizes.attention(false);
    query.dims[1] *= 2;
    let [query_norm, key_norm] = sizes.head_norms().map(Wanted::plus_one);
    [query, key, value, output, query_norm, key_norm]
}

/// Also sets the keys.
fn delta_net(config: &Config, width: usize, model: &mut Description) -> Result<[Wanted; 9]> {
    let key_heads = config.size("linear_num_key_heads", None)?;
    let heads = config.size("linear_num_value_heads", None)?;
    let head = config.size("linear_key_head_dim", None)?;
    let taps = config.size("linear_conv_kernel_dim", None)?;
    config.only("linear_value_head_dim", &[head.into()])?;
    ensure!(heads.is_multiple_of(key_heads), "config.json: {heads} value heads cannot share {key_heads} key heads");
    let values = heads * head;
    let before_values = 2 * key_heads * head;
    model.set_sizes(&[
        ("ssm.conv_kernel", taps),
        ("ssm.state_size", head),
        ("ssm.group_count", key_heads),
        ("ssm.time_step_rank", heads),
        ("ssm.inner_size", values),
    ]);

    // The checkpoint keeps together the value heads of a key head. The GGUF deals them out in turn.
    let dealt = |first: usize, size: usize| {
        Pick::new(first + heads * size, move |at| {
            let Some(at) = at.checked_sub(first) else { return at };
            let number = at / size;
            first + (number % key_heads * (heads / key_heads) + number / key_heads) * size + at % size
        })
    };
    Ok([
        weight("attn_qkv", "linear_attn.in_proj_qkv", &[width, before_values + values])
            .rows(dealt(before_values, head)),
        weight("ssm_conv1d", "linear_attn.conv1d", &[taps, before_values + values]).rows(dealt(before_values, head)),
        weight("attn_gate", "linear_attn.in_proj_z", &[width, values]).rows(dealt(0, head)),
        weight("ssm_alpha", "linear_attn.in_proj_a", &[width, heads]).rows(dealt(0, 1)),
        weight("ssm_beta", "linear_attn.in_proj_b", &[width, heads]).rows(dealt(0, 1)),
        tensor("ssm_dt.bias", "linear_attn.dt_bias", &[heads]).rows(dealt(0, 1)),
        tensor("ssm_a", "linear_attn.A_log", &[heads]).rows(dealt(0, 1)).changed(|log| -log.exp()),
        weight("ssm_norm", "linear_attn.norm", &[head]),
        weight("ssm_out", "linear_attn.out_proj", &[values, width]).columns(dealt(0, head)),
    ])
}
