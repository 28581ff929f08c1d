//! The three projectors whose encoder is SigLIP.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Input, Projector, Tower, biased, tensor, weight};

fn usual(projector: &mut Projector, heads: usize, width: usize, patch: usize) {
    projector.vision = projector.vision.with_defaults(json!({
        "hidden_size": width, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": heads,
        "image_size": 224, "patch_size": patch, "num_patches": 256,
    }));
}

/// Older checkpoints have one more level in their names.
fn prefix(input: &Input) -> &'static str {
    if input.has("vision_tower.post_layernorm.weight") { "vision_tower." } else { "vision_tower.vision_model." }
}

/// All but the patches' kernel.
fn encoder(projector: &mut Projector, tower: Tower, prefix: &str, positions: usize) -> Result<()> {
    let Tower { width, inner, .. } = tower;
    projector.set_levels(true)?;
    let model = &mut projector.model;
    model.passed_over.push(format!("{prefix}head."));
    model.add_under(
        "v.",
        prefix,
        [
            tensor("patch_embd.bias", "embeddings.patch_embedding.bias", &[width]),
            weight("position_embd", "embeddings.position_embedding", &[width, positions]),
            biased("post_ln", "post_layernorm", &[width]),
        ],
    );
    for layer in 0..tower.layers {
        let parts = [
            biased("ln1", "layer_norm1", &[width]),
            biased("attn_q", "self_attn.q_proj", &[width, width]),
            biased("attn_k", "self_attn.k_proj", &[width, width]),
            biased("attn_v", "self_attn.v_proj", &[width, width]),
            biased("attn_out", "self_attn.out_proj", &[width, width]),
            biased("ln2", "layer_norm2", &[width]),
            biased("ffn_up", "mlp.fc1", &[width, inner]),
            biased("ffn_down", "mlp.fc2", &[inner, width]),
        ];
        model.add_under(&format!("v.blk.{layer}."), &format!("{prefix}encoder.layers.{layer}."), parts);
    }
    Ok(())
}

/// An encoder for squares of one size. Also gives the patches on a side.
fn square_encoder(projector: &mut Projector, prefix: &str) -> Result<(Tower, usize)> {
    let pixels = projector.vision.size("image_size", None)?;
    let tower = projector.tower(pixels)?;
    let side = pixels / tower.patch;
    encoder(projector, tower, prefix, side * side)?;
    projector.model.add([tower.patches("v.patch_embd.weight", &format!("{prefix}embeddings.patch_embedding.weight"))]);
    Ok((tower, side))
}

fn joined_width(tower: Tower, merge: usize) -> Result<usize> {
    ensure!(merge <= 32, "cannot merge squares of {merge} patches");
    Ok(tower.width * merge * merge)
}

pub fn idefics3(input: &Input, projector: &mut Projector) -> Result<()> {
    usual(projector, 16, 1152, 32);
    let (tower, _) = square_encoder(projector, "vision_model.")?;
    let merge = input.whole.size("scale_factor", Some(2))?;
    let tile = projector.vision.size("image_size", None)?;
    let processor = &projector.processor;
    processor.section("max_image_size")?.unwrap_or_default().only("longest_edge", &[json!(tile)])?;
    let longest = processor.section("size")?.unwrap_or_default().size("longest_edge", Some(4 * tile))?;
    if processor.get("do_image_splitting")? == Some(false) {
        projector.set("preproc_max_tiles", 1u32);
    }
    projector.set_sizes(&[("projector.scale_factor", merge), ("preproc_image_size", longest)]);
    let dims = [joined_width(tower, merge)?, projector.text_width];
    projector.model.add([weight("mm.model.fc", "connector.modality_projection.proj", &dims)]);
    Ok(())
}

pub fn gemma3(input: &Input, projector: &mut Projector) -> Result<()> {
    usual(projector, 12, 768, 16);
    let (Tower { width, .. }, side) = square_encoder(projector, prefix(input))?;
    let merge = side / input.whole.size("mm_tokens_per_image", Some(256))?.isqrt();
    ensure!(merge > 0, "it has more tokens for an image than patches");
    projector.set_sizes(&[("projector.scale_factor", merge)]);
    let parts = [
        weight("soft_emb_norm", "mm_soft_emb_norm", &[width]).plus_one(),
        tensor("input_projection.weight", "mm_input_projection_weight", &[projector.text_width, width]),
    ];
    projector.model.add_under("mm.", "multi_modal_projector.", parts);
    Ok(())
}

pub fn lfm2(input: &Input, projector: &mut Projector) -> Result<()> {
    usual(projector, 12, 768, 16);
    let whole = &input.whole;
    whole.only("projector_hidden_act", &[json!("gelu")])?;
    let positions = projector.vision.size("num_patches", None)?;
    let tower = projector.tower(positions.isqrt() * projector.vision.size("patch_size", None)?)?;
    let prefix = prefix(input);
    encoder(projector, tower, prefix, positions)?;

    let merge = whole.size("downsample_factor", Some(2))?;
    let joined = joined_width(tower, merge)?;
    let inner = whole.size("projector_hidden_size", Some(2560))?;
    let has_biases = whole.get("projector_bias")?.unwrap_or(true);
    let has_norm = whole.get("projector_use_layernorm")?.unwrap_or(true);
    let norm = has_norm.then(|| biased("input_norm", "layer_norm", &[joined]));
    let linears = [
        weight("1", "linear_1", &[joined, inner]).biased(has_biases),
        weight("2", "linear_2", &[inner, projector.text_width]).biased(has_biases),
    ];
    projector.model.add([tower.patches_by_pixel(&format!("{prefix}embeddings.patch_embedding.weight"))]);
    projector.model.add_under("mm.", "multi_modal_projector.", norm.into_iter().chain(linears));

    let processor = projector.processor.clone();
    let pixels =
        |key, usual| anyhow::Ok(processor.size(key, Some(usual))?.saturating_mul((tower.patch * merge).pow(2)));
    let splits = processor.get("do_image_splitting")?.unwrap_or(true);
    projector.set_pixels(pixels("min_image_tokens", 64)?, pixels("max_image_tokens", 256)?)?;
    projector.set_sizes(&[
        ("projector.scale_factor", merge),
        ("preproc_image_size", processor.size("tile_size", Some(512))?),
        ("preproc_min_tiles", if splits { processor.size("min_tiles", Some(2))? } else { 1 }),
        ("preproc_max_tiles", if splits { processor.size("max_tiles", Some(10))? } else { 1 }),
    ]);
    projector.set("preproc_tolerance", processor.positive("max_pixels_tolerance", Some(2.0))?);
    projector.set("preproc_thumbnail", processor.get("use_thumbnail")?.unwrap_or(true));
    Ok(())
}
