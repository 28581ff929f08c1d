//! Gemma 4: Gemma 3 with longer heads in its full layers, per-layer embeddings, last layers that
//! read the caches of earlier ones, and in some sizes experts beside the dense block.

use anyhow::{Context, Result, ensure};

use super::block::Block;
use super::keys::Keys;
use super::{Family, Loader, experts, gemma3, loader, rope};
use crate::model::{
    Attention, Experts, KeyValueSource, Layer, Mixer, Model, Norm, PerLayerBlock, PerLayerEmbedding, SharedExpert,
};

pub const FAMILY: Family = Family {
    name: "gemma4",
    load,
    rope_factors: true,
    values_optional: true,
    experts: Some(experts),
    ..gemma3::FAMILY
};

fn load(loader: &Loader) -> Result<Model> {
    let &Loader { ref keys, ref weights, width, layers, .. } = loader;
    // Gemma 3 has defaults for these two. Here a guess would run wrong.
    keys.required("attention.sliding_window", Keys::nonzero)?;
    ensure!(keys.is_list(gemma3::PATTERN), "metadata {} must be a list of flags", keys.full(gemma3::PATTERN));
    let windows = gemma3::windows(loader)?;
    let sliding_head_size = loader::head_size(keys, "_swa", loader.head_size)?;
    let owners = layers.saturating_sub(keys.size("attention.shared_kv_layers")?.unwrap_or(0));
    let input_size = keys.nonzero("embedding_length_per_layer_input")?;
    if windows.contains(&None) {
        // Factors of 1e30 in it are what keeps most of a full layer's head from turning.
        ensure!(weights.has("rope_freqs"), "tensor rope_freqs.weight is missing");
    }

    let ropes = vec![rope::full(loader)?, rope::sliding(loader, sliding_head_size)?];
    let mut model = loader.model(ropes, |block| {
        let window = windows[block.index];
        let (head_size, rope) = window.map_or((loader.head_size, 0), |_| (sliding_head_size, gemma3::SLIDING_ROPE));
        let attention = if block.index < owners {
            with_value_norm(block.own_attention(head_size, false)?)
        } else {
            let owner = windows[..owners].iter().rposition(|&earlier| earlier == window);
            let owner = owner.with_context(|| format!("layer {} has no earlier cache to share", block.index))?;
            block.shared_attention(head_size, owner)?
        };
        let attention = Attention { always_causal: window.is_none(), ..attention };
        let output_scale = block.weights.optional_floats("layer_output_scale.weight", 1)?;
        Ok(Layer {
            per_layer: input_size.map(|size| per_layer_block(block, size, width)).transpose()?,
            output_scale: output_scale.map_or(1.0, |scale| scale[0]),
            ..block.layer(Mixer::Attention(Attention { window, rope: Some(rope), scale: 1.0, ..attention }))?
        })
    })?;
    if let Some(size) = input_size {
        model.embedding.per_layer = Some(PerLayerEmbedding {
            size,
            tokens: weights.matrix("per_layer_token_embd", model.vocab(), size * layers)?,
            projection: weights.linear("per_layer_model_proj", size * layers, width)?,
            norm: weights.norm("per_layer_proj_norm", size)?,
        });
    }
    gemma3::scale_ends(loader, model)
}

/// Values are normalised as keys are, but with no weights.
fn with_value_norm(mut attention: Attention) -> Attention {
    if let KeyValueSource::Own(own) = &mut attention.source {
        own.value_norm = own.key_norm.clone().map(|norm| Norm { weight: vec![1.0; norm.weight.len()], ..norm });
    }
    attention
}

fn per_layer_block(block: &Block, size: usize, width: usize) -> Result<PerLayerBlock> {
    Ok(PerLayerBlock {
        gate: block.weights.linear("inp_gate", size, width)?,
        projection: block.weights.linear("proj", width, size)?,
        norm: block.weights.norm("post_norm", width)?,
    })
}

fn experts(loader: &Loader, block: &Block) -> Result<Option<Experts>> {
    let weights = &block.weights;
    let width = loader.width;
    if !weights.has("ffn_gate_inp") {
        return Ok(None);
    }
    let mut experts = experts::routed(loader, block, loader.keys.required(experts::SIZE, Keys::size)?)?;
    let norm = weights.norm("pre_ffw_norm_2", width)?;
    let weight = weights.floats("ffn_gate_inp.scale", &[width])?;
    let weight = weight.into_iter().map(|scale| scale / (width as f32).sqrt()).collect();
    experts.router.norm = Some(Norm { weight, ..norm.clone() });
    experts.norm = Some(norm);
    experts.post_norm = Some(weights.norm("post_ffw_norm_2", width)?);
    let scales = weights.optional_floats("ffn_down_exps.scale", experts.each.len())?;
    experts.each.iter_mut().zip(scales.into_iter().flatten()).for_each(|(expert, scale)| expert.scale = scale);
    let post_norm = Some(weights.norm("post_ffw_norm_1", width)?);
    experts.shared = Some(SharedExpert { block: block.feed_forward()?, gate: None, post_norm });
    Ok(Some(experts))
}
