//! Gemma 2: a window in every other layer, and soft caps on the attention scores and the logits.

use anyhow::Result;

use super::block::Block;
use super::{Family, Loader, gemma3, rope};
use crate::model::{Attention, Layer, Mixer, Model};

pub const FAMILY: Family = Family { name: "gemma2", load, head_norms: false, ..gemma3::FAMILY };

/// The 27B model scales its queries differently, and only its depth tells it apart.
const LAYERS_OF_27B: usize = 46;

fn load(loader: &Loader) -> Result<Model> {
    let keys = &loader.keys;
    // The first files that were published lack these three.
    let window = keys.nonzero("attention.sliding_window")?.unwrap_or(4096);
    let score_cap = keys.factor("attn_logit_softcapping")?.unwrap_or(50.0);
    let logit_cap = keys.factor("final_logit_softcapping")?.unwrap_or(30.0);
    let mut model = alternating(loader, window, |block, mut attention| {
        attention.tweaks.soft_cap = Some(score_cap);
        if loader.layers == LAYERS_OF_27B {
            attention.scale = ((loader.width / attention.heads) as f32).sqrt().recip();
        }
        block.layer(Mixer::Attention(attention))
    })?;
    model.embedding.scale = (loader.width as f32).sqrt();
    if let Some(head) = &mut model.head {
        head.soft_cap = Some(logit_cap);
    }
    Ok(model)
}

/// A model whose even layers have `window`. They are rotated as the others are, unless they have a base of their own.
pub fn alternating(
    loader: &Loader,
    window: usize,
    layer: impl Fn(&Block, Attention) -> Result<Layer>,
) -> Result<Model> {
    let slides = loader.keys.pattern(gemma3::PATTERN, gemma3::PATTERN, 2, loader.layers)?;
    let mut ropes = vec![rope::full(loader)?];
    if let Some(base) = loader.keys.factor("rope.freq_base_swa")? {
        ropes.push(rope::scaled(loader, base)?);
    }
    let rope = Some(ropes.len() - 1);
    loader.model(ropes, |block| {
        let full = block.attention()?;
        layer(block, if slides[block.index] { Attention { window: Some(window), rope, ..full } } else { full })
    })
}
