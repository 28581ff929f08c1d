//! EmbeddingGemma: Gemma 3 whose tokens see each other both ways.

use anyhow::Result;

use super::{Family, Loader, gemma3};
use crate::model::{Mixer, Model};

pub const FAMILY: Family = Family { name: "gemma-embedding", load, two_way: true, ..gemma3::FAMILY };

fn load(loader: &Loader) -> Result<Model> {
    let mut model = (gemma3::FAMILY.load)(loader)?;
    for layer in &mut model.layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            // The file's window has half on each side of a token.
            attention.window = attention.window.map(|window| window / 2 + 1);
        }
    }
    Ok(model)
}
