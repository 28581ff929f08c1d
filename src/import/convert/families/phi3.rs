//! Phi-3, Phi-3.5 and Phi-4, whose projections are fused in the GGUF too.

use anyhow::Result;
use serde_json::json;

use super::decoder::{Decoder, only_silu};
use super::{Description, Input, rope, weight};

pub fn describe(input: &Input) -> Result<Description> {
    let config = input.text.with_defaults(json!({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}));
    only_silu(&config)?;
    let sizes = Decoder::read(&config)?.within_window(&config)?;
    let Decoder { width, hidden, heads, kv_heads, head, .. } = sizes;
    let mut model = sizes.start("phi3", input)?;
    rope::add_with(&rope::parameters(&config)?, head, &mut model)?;
    for layer in 0..sizes.layers {
        let parts = [
            weight("attn_qkv", "self_attn.qkv_proj", &[width, (heads + 2 * kv_heads) * head]),
            weight("attn_output", "self_attn.o_proj", &[heads * head, width]),
            weight("ffn_up", "mlp.gate_up_proj", &[width, 2 * hidden]),
            weight("ffn_down", "mlp.down_proj", &[hidden, width]),
        ];
        model.add_layer(layer, sizes.norms());
        model.add_layer(layer, parts);
    }
    model.add([sizes.norm("output_norm", "norm")]);
    Ok(model)
}
