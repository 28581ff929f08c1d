//! BERT, which norms its embedding and then each sum, and Nomic's, which has RoPE and a gate.

use anyhow::Result;

use super::{Family, Gate, Loader, USUAL, gpt2};
use crate::model::{Activation, Model};

pub const NOMIC: Family = Family {
    name: "nomic-bert",
    load: |loader| adapt(loader, loader.plain_model()?),
    centred_norms: true,
    biased: &["attn_output"],
    mixer_norm: "layer_output_norm",
    ffn_norm: "attn_output_norm",
    output_norm: "token_embd_norm",
    two_way: true,
    ..USUAL
};

pub const FAMILY: Family = Family {
    name: "bert",
    load: |loader| adapt(loader, (gpt2::FAMILY.load)(loader)?),
    activation: Activation::GeluExact,
    gate: Gate::Absent,
    biased: gpt2::FAMILY.biased,
    ..NOMIC
};

fn adapt(loader: &Loader, mut model: Model) -> Result<Model> {
    // Each layer has read its last norm for its first, and the model its first for its last. All move on by one.
    for layer in &mut model.layers {
        std::mem::swap(&mut layer.mixer_norm, &mut model.final_norm);
        layer.norms_replace = true;
    }
    // A text is a pair's first sentence.
    let Loader { weights, width, .. } = loader;
    if weights.has("token_types") {
        let types = weights.matrix("token_types", weights.rows("token_types")?, *width)?;
        types.decode_row(0, model.embedding.bias.insert(vec![0.0; *width]));
    }
    Ok(model)
}
