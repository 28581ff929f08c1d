//! Gemma 4's image encoder. Its audio encoder is left out.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Input, Projector, Tower, Wanted, tensor, weight};

const CLAMPS: [&str; 4] = ["input_min", "input_max", "output_min", "output_max"];
/// llama.cpp wants a size, and does not use it.
const NOMINAL_SIDE: usize = 224;

pub fn describe(input: &Input, projector: &mut Projector) -> Result<()> {
    let vision = projector.vision.with_defaults(json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "patch_size": 16,
    }));
    let vision = vision.aliased("hidden_act", "hidden_activation").aliased("layer_norm_eps", "rms_norm_eps");
    projector.vision = vision.clone();
    let tower @ Tower { width, inner, .. } = projector.tower(NOMINAL_SIDE)?;
    projector.set_levels(false)?;

    let merge = vision.size("pooling_kernel_size", Some(3))?;
    ensure!(merge <= 32, "cannot merge squares of {merge} patches");
    let token = (tower.patch * merge).pow(2);
    projector.set_pixels(token, token.saturating_mul(projector.processor.size("max_soft_tokens", Some(280))?))?;
    projector.set_sizes(&[("projector.scale_factor", merge)]);
    let rope = vision.section("rope_parameters")?.unwrap_or_default();
    projector.set("rope.freq_base", rope.positive("rope_theta", Some(100.0))?);
    projector.set("two_way", input.text.value("use_bidirectional_attention").is_some_and(|what| what == "vision"));

    let positions = [width, vision.size("position_embedding_size", Some(10_240))?, 2];
    let model = &mut projector.model;
    model.add([
        tower.patches_by_pixel("vision_tower.patch_embedder.input_proj.weight"),
        tensor("v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table", &positions),
        weight("mm.input_projection", "embed_vision.embedding_projection", &[width, projector.text_width]),
    ]);
    if vision.flag("standardize")? {
        model.add_under("v.", "vision_tower.", ["std_bias", "std_scale"].map(|name| tensor(name, name, &[width])));
    }

    let head = vision.size("head_dim", Some(64))?;
    let queries = head * vision.size("num_attention_heads", None)?;
    let keys = head * vision.size("num_key_value_heads", Some(12))?;
    let clamps = if vision.flag("use_clipped_linears")? { &CLAMPS[..] } else { &[] };
    let matrix = |(name, source, dims): (&str, &str, [usize; 2])| {
        let clamp = |end: &&str| bound(&format!("{name}.{end}"), &format!("{source}.{end}"));
        clamps.iter().map(clamp).chain([weight(name, &format!("{source}.linear"), &dims)]).collect::<Vec<_>>()
    };
    for layer in 0..tower.layers {
        let norms = [
            weight("ln1", "input_layernorm", &[width]),
            weight("attn_q_norm", "self_attn.q_norm", &[head]),
            weight("attn_k_norm", "self_attn.k_norm", &[head]),
            weight("attn_post_norm", "post_attention_layernorm", &[width]),
            weight("ln2", "pre_feedforward_layernorm", &[width]),
            weight("ffn_post_norm", "post_feedforward_layernorm", &[width]),
        ];
        let matrices = [
            ("attn_q", "self_attn.q_proj", [width, queries]),
            ("attn_k", "self_attn.k_proj", [width, keys]),
            ("attn_v", "self_attn.v_proj", [width, keys]),
            ("attn_out", "self_attn.o_proj", [queries, width]),
            ("ffn_gate", "mlp.gate_proj", [width, inner]),
            ("ffn_up", "mlp.up_proj", [width, inner]),
            ("ffn_down", "mlp.down_proj", [inner, width]),
        ];
        let parts = norms.into_iter().chain(matrices.into_iter().flat_map(matrix));
        model.add_under(&format!("v.blk.{layer}."), &format!("vision_tower.encoder.layers.{layer}."), parts);
    }
    Ok(())
}

/// One that is not in use is stored as infinite, which no weight may be.
fn bound(name: &str, source: &str) -> Wanted {
    tensor(name, source, &[1]).changed(|value| value.clamp(f32::MIN, f32::MAX))
}
