//! Granite: Llama with four scales, dense or with experts.

use anyhow::Result;

use super::block::Block;
use super::keys::Keys;
use super::{Family, Loader, experts, llama, rope};
use crate::model::{Attention, Experts, Layer, Mixer, Model};

pub const FAMILY: Family = Family { name: "granite", load, window_ignored: false, ..llama::FAMILY };
pub const WITH_EXPERTS: Family = Family { name: "granitemoe", experts: Some(experts), ..FAMILY };

fn load(loader: &Loader) -> Result<Model> {
    let keys = &loader.keys;
    // The converter uses this key, despite its name, to switch RoPE off.
    let rope = keys.bool("rope.scaling.finetuned")?.unwrap_or(true).then_some(0);
    let scale = keys.factor("attention.scale")?;
    let residual_scale = keys.factor("residual_scale")?.unwrap_or(1.0);
    let mut model = loader.model(vec![rope::full(loader)?], |block| {
        let usual = block.attention()?;
        let attention = Attention { rope, scale: scale.unwrap_or(usual.scale), ..usual };
        Ok(Layer { residual_scale, ..block.layer(Mixer::Attention(attention))? })
    })?;
    model.embedding.scale = keys.factor("embedding_scale")?.unwrap_or(1.0);
    if let Some(head) = &mut model.head {
        head.scale = keys.required("logit_scale", Keys::float)?.recip();
    }
    Ok(model)
}

fn experts(loader: &Loader, block: &Block) -> Result<Option<Experts>> {
    let shared = loader.keys.nonzero(experts::SHARED_SIZE)?.map(|size| experts::shared(loader, block, size));
    Ok(Some(Experts { shared: shared.transpose()?, ..experts::routed(loader, block, loader.ffn_sizes[block.index])? }))
}
