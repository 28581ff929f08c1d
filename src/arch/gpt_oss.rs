//! gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped activation.

use anyhow::Result;

use super::block::Block;
use super::keys::Keys;
use super::{Family, Loader, USUAL, experts, gemma2};
use crate::model::{Experts, Gating, Mixer, Model};

pub const FAMILY: Family = Family {
    name: "gpt-oss",
    load,
    experts: Some(experts),
    ffn_norm: "post_attention_norm",
    biased: &["attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"],
    ..USUAL
};

fn load(loader: &Loader) -> Result<Model> {
    let window = loader.keys.required("attention.sliding_window", Keys::nonzero)?;
    gemma2::alternating(loader, window, |block, mut attention| {
        attention.tweaks.sinks = Some(block.weights.floats("attn_sinks.weight", &[attention.heads])?);
        block.layer(Mixer::Attention(attention))
    })
}

fn experts(loader: &Loader, block: &Block) -> Result<Option<Experts>> {
    let size = loader.keys.required(experts::SIZE, Keys::size)?;
    Ok(Some(Experts { gating: Gating::Clamped { slope: 1.702, limit: 7.0 }, ..experts::routed(loader, block, size)? }))
}
