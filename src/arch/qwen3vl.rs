//! The text model of Qwen3-VL: Qwen3, with its pairs dealt to time, height and width.

use anyhow::Result;

use super::{Family, Loader, qwen3, rope};
use crate::model::{Mixer, Model, Rope};

pub const FAMILY: Family = Family { name: "qwen3vl", load, ..qwen3::FAMILY };

fn load(loader: &Loader) -> Result<Model> {
    let sections = loader.keys.required("rope.dimension_sections", |keys, key| keys.sizes(key, 3))?;
    let rope = Rope { sections: [sections[0], sections[1], sections[2]], ..rope::full(loader)? };
    let mut model = loader.model(vec![rope], |block| block.layer(Mixer::Attention(block.attention()?)))?;
    model.embedding.deepstack = loader.keys.size("n_deepstack_layers")?.unwrap_or(0);
    Ok(model)
}
