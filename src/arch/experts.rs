//! The feed-forward block of a mixture of experts, as far as families share it.

use anyhow::{Result, ensure};

use super::block::Block;
use super::keys::Keys;
use super::loader::Loader;
use crate::model::{Expert, Experts, FeedForward, Gating, Linear, MAX_EXPERTS, Router, Scoring, SharedExpert};

/// The key of one expert's width.
pub const SIZE: &str = "expert_feed_forward_length";
pub const SHARED_SIZE: &str = "expert_shared_feed_forward_length";

/// Experts of width `size` under a softmax, with nothing beside them.
pub fn routed(loader: &Loader, block: &Block, size: usize) -> Result<Experts> {
    let Loader { keys, width, family, .. } = loader;
    let weights = &block.weights;
    refuse_other_routers(keys)?;
    let count = keys.required("expert_count", Keys::nonzero)?;
    ensure!(count <= MAX_EXPERTS, "{} is {count}, over the limit of {MAX_EXPERTS}", keys.full("expert_count"));
    let router = Router {
        norm: None,
        projection: weights.linear("ffn_gate_inp", count, *width)?,
        scoring: Scoring::Softmax,
        bias: None,
        chosen: keys.required("expert_used_count", Keys::size)?,
    };
    let (gates, ups): (Vec<_>, Vec<_>) = if weights.has("ffn_gate_up_exps") {
        let fused = weights.stack("ffn_gate_up_exps", count, 2 * size, *width)?;
        let halves =
            |whole: &Linear| Ok((whole.weight.view(0..size)?.into(), whole.weight.view(size..2 * size)?.into()));
        fused.iter().map(halves).collect::<Result<_>>()?
    } else {
        (weights.stack("ffn_gate_exps", count, size, *width)?, weights.stack("ffn_up_exps", count, size, *width)?)
    };
    let downs = weights.stack("ffn_down_exps", count, *width, size)?;
    let each = gates.into_iter().zip(ups).zip(downs).map(|((gate, up), down)| Expert { gate, up, down, scale: 1.0 });
    let gating = Gating::Plain(family.activation);
    Ok(Experts { router, each: each.collect(), gating, norm: None, post_norm: None, shared: None })
}

/// An expert's width where the file may leave it out: the chosen ones then share the dense block's.
pub fn size_or_share(loader: &Loader, block: &Block) -> Result<usize> {
    let chosen = loader.keys.required("expert_used_count", Keys::nonzero)?;
    Ok(loader.keys.nonzero(SIZE)?.unwrap_or(loader.ffn_sizes[block.index] / chosen))
}

pub fn shared(loader: &Loader, block: &Block, size: usize) -> Result<SharedExpert> {
    let weights = &block.weights;
    let block = FeedForward {
        gate: Some(weights.linear("ffn_gate_shexp", size, loader.width)?),
        up: weights.linear("ffn_up_shexp", size, loader.width)?,
        down: weights.linear("ffn_down_shexp", loader.width, size)?,
        activation: loader.family.activation,
    };
    Ok(SharedExpert { block, gate: None, post_norm: None })
}

/// llama.cpp passes over these keys in our families, and so runs such a file wrong.
fn refuse_other_routers(keys: &Keys) -> Result<()> {
    let is_usual = [
        ("expert_group_count", keys.size("expert_group_count")?.is_none_or(|groups| groups <= 1)),
        ("expert_weights_scale", keys.factor("expert_weights_scale")?.is_none_or(|scale| scale == 1.0)),
        ("expert_weights_norm", keys.bool("expert_weights_norm")?.unwrap_or(true)),
    ];
    for (key, usual) in is_usual {
        ensure!(usual, "metadata {} calls for a kind of router that is not supported", keys.full(key));
    }
    Ok(())
}
