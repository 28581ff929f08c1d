//! Mistral 3 and Ministral 3: Llama whose queries grow with their position.

use anyhow::Result;

use super::{Family, Loader, llama, rope};
use crate::model::{Mixer, Model, Temperature};

pub const FAMILY: Family = Family { name: "mistral3", load, yarn_multiplier: true, ..llama::FAMILY };

fn load(loader: &Loader) -> Result<Model> {
    let keys = &loader.keys;
    let period = keys.nonzero("rope.scaling.original_context_length")?.unwrap_or(loader.context);
    let temperature = keys.factor("attention.temperature_scale")?.map(|scale| Temperature { scale, period });
    let scale = keys.factor("attention.scale")?;
    loader.model(vec![rope::full(loader)?], |block| {
        let mut attention = block.attention()?;
        attention.scale = scale.unwrap_or(attention.scale);
        attention.tweaks.temperature = temperature;
        block.layer(Mixer::Attention(attention))
    })
}
