//! GPT-2: learned positions, layer norm, and a feed-forward block with no gate.

use anyhow::Result;

use super::{Family, Gate, Loader, USUAL};
use crate::model::{Activation, Attention, Mixer, Model};

pub const FAMILY: Family = Family {
    name: "gpt2",
    load,
    centred_norms: true,
    activation: Activation::Gelu,
    gate: Gate::Absent,
    biased: &["attn_output", "ffn_up", "ffn_down"],
    ..USUAL
};

fn load(loader: &Loader) -> Result<Model> {
    let mut model = loader
        .model(Vec::new(), |block| block.layer(Mixer::Attention(Attention { rope: None, ..block.attention()? })))?;
    model.embedding.positions = Some(loader.weights.matrix("position_embd", loader.context, loader.width)?);
    Ok(model)
}
