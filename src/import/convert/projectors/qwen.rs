//! The image encoder of Qwen3-VL and Qwen3.5.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Input, Pick, Projector, Tower, biased, tensor, weight};
use crate::gguf::Value;

/// A patch's kernel spans so many frames of a video.
const FRAMES: usize = 2;

pub fn describe(input: &Input, projector: &mut Projector) -> Result<()> {
    let has_taps =
        input.whole.value("model_type").and_then(|name| name.as_str()).is_some_and(|name| name.contains("_vl"));
    let vision = projector.vision.with_defaults(json!({
        "hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16,
        "deepstack_visual_indexes": [8, 16, 24],
    }));
    let vision = vision.aliased("num_hidden_layers", "depth").aliased("num_attention_heads", "num_heads");
    vision.only("temporal_patch_size", &[json!(FRAMES)])?;
    vision.only("spatial_merge_size", &[json!(2)])?;
    projector.vision = vision.clone();
    let positions = vision.size("num_position_embeddings", Some(2304))?;
    let tower @ Tower { width, inner, .. } = projector.tower(positions.isqrt() * vision.size("patch_size", None)?)?;
    projector.set_levels(true)?;
    projector.set_sizes(&[("spatial_merge_size", 2)]);
    let rope = vision.section("rope_parameters")?.unwrap_or_default();
    projector.set("rope.freq_base", rope.positive("rope_theta", Some(10_000.0))?);
    let size = projector.processor.section("size")?.unwrap_or_default();
    let area = |old, new, usual| anyhow::Ok(projector.processor.get(old)?.or(size.get(new)?).unwrap_or(usual));
    let [least, most] = [area("min_pixels", "shortest_edge", 1 << 16)?, area("max_pixels", "longest_edge", 1 << 24)?];
    projector.set_pixels(least, most)?;

    let taps: Vec<usize> = vision.get("deepstack_visual_indexes")?.filter(|_| has_taps).unwrap_or_default();
    let are_layers = taps.is_sorted_by(|a, b| a < b) && taps.iter().all(|&tap| tap < tower.layers);
    ensure!(are_layers, "deepstack_visual_indexes must be layers, in order");
    projector.set("is_deepstack_layers", (0..tower.layers).map(|layer| taps.contains(&layer)).collect::<Value>());

    let pixels = tower.patch * tower.patch;
    let kernel = |name: &str, frame: usize| {
        let order = Pick::new(3 * FRAMES * pixels, move |at| (at / pixels * FRAMES + frame) * pixels + at % pixels);
        tower.patches(name, "patch_embed.proj.weight").columns(order)
    };
    let merger = |first: &str, second: &str| {
        [biased(first, "linear_fc1", &[4 * width; 2]), biased(second, "linear_fc2", &[4 * width, projector.text_width])]
    };
    let model = &mut projector.model;
    let ends = [
        kernel("patch_embd.weight", 0),
        kernel("patch_embd.weight.1", 1),
        tensor("patch_embd.bias", "patch_embed.proj.bias", &[width]),
        weight("position_embd", "pos_embed", &[width, positions]),
        biased("post_ln", "merger.norm", &[width]),
    ];
    model.add_under("v.", "visual.", ends);
    model.add_under("mm.", "visual.merger.", merger("0", "2"));
    for (number, layer) in taps.into_iter().enumerate() {
        let parts = merger("fc1", "fc2").into_iter().chain([biased("norm", "norm", &[4 * width])]);
        model.add_under(&format!("v.deepstack.{layer}."), &format!("visual.deepstack_merger_list.{number}."), parts);
    }
    for layer in 0..tower.layers {
        let parts = [
            biased("ln1", "norm1", &[width]),
            biased("attn_qkv", "attn.qkv", &[width, 3 * width]),
            biased("attn_out", "attn.proj", &[width, width]),
            biased("ln2", "norm2", &[width]),
            biased("ffn_up", "mlp.linear_fc1", &[width, inner]),
            biased("ffn_down", "mlp.linear_fc2", &[inner, width]),
        ];
        model.add_under(&format!("v.blk.{layer}."), &format!("visual.blocks.{layer}."), parts);
    }
    Ok(())
}
