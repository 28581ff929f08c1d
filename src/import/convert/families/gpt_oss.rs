//! gpt-oss, whose experts' gate and up rows alternate. They are published in MXFP4, and fine-tuned transposed.

use anyhow::{Result, ensure};
use serde_json::json;

use super::decoder::Decoder;
use super::experts::Experts;
use super::{Description, Input, Pick, Wanted, rope, tensor};

pub fn describe(input: &Input) -> Result<Description> {
    let config = input.text.with_defaults(json!({
        "head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "max_position_embeddings": 131_072,
    }));
    config.only("swiglu_limit", &[7.into()])?;
    config.only("swiglu_alpha", &[1.702.into()])?;
    let sizes = Decoder::read(&config)?;
    ensure!(sizes.period(&config, 2)? == 2, "config.json: cannot convert a gpt-oss whose layer_types do not alternate");
    let mut model = sizes.start("gpt-oss", input)?;
    rope::add(&config, sizes.head, &mut model)?;
    model.set_sizes(&[("attention.sliding_window", config.size("sliding_window", Some(128))?)]);
    let experts = Experts::read(&config, "intermediate_size", &mut model)?;
    let Experts { count, width, hidden } = experts;

    let alternate = |first: usize| Pick::new(2 * hidden, move |at| 2 * at + first);
    let as_stored = if input.has("layers.0.mlp.experts.down_proj_blocks") { Wanted::mxfp4 } else { Wanted::transposed };
    for layer in 0..sizes.layers {
        let matrices = experts.named("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj", "mlp.experts.down_proj");
        let [gate, up, down] = matrices.map(as_stored);
        let parts = [
            sizes.norm("attn_norm", "input_layernorm"),
            sizes.norm("post_attention_norm", "post_attention_layernorm"),
            tensor("attn_sinks.weight", "self_attn.sinks", &[sizes.heads]),
            experts.router("mlp.router").biased(true),
            gate.rows(alternate(0)),
            up.rows(alternate(1)),
            down,
            tensor("ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias", &[hidden, count]).columns(alternate(0)),
            tensor("ffn_up_exps.bias", "mlp.experts.gate_up_proj_bias", &[hidden, count]).columns(alternate(1)),
            tensor("ffn_down_exps.bias", "mlp.experts.down_proj_bias", &[width, count]),
        ];
        model.add_layer(layer, sizes.attention(true));
        model.add_layer(layer, parts);
    }
    model.add([sizes.norm("output_norm", "norm")]);
    Ok(model)
}
