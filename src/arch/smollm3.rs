//! SmolLM3: Llama with no rotation in every fourth layer.

use anyhow::Result;

use super::{Family, Loader, USUAL, rope};
use crate::model::{Attention, Mixer, Model, Pairing};

pub const FAMILY: Family = Family { name: "smollm3", load, pairing: Pairing::Adjacent, ..USUAL };

fn load(loader: &Loader) -> Result<Model> {
    loader.model(vec![rope::full(loader)?], |block| {
        let rope = (block.index % 4 != 3).then_some(0);
        block.layer(Mixer::Attention(Attention { rope, ..block.attention()? }))
    })
}
