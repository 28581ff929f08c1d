//! LFM2: a short convolution in each layer that has no key heads.

use anyhow::{Result, bail};

use super::block::Block;
use super::keys::Keys;
use super::{Family, Loader, USUAL, experts, rope};
use crate::model::{Attention, Experts, Mixer, Model, Scoring, ShortConv};

pub const FAMILY: Family = Family { name: "lfm2", load, head_norms: true, output_norm: "token_embd_norm", ..USUAL };
pub const WITH_EXPERTS: Family = Family { name: "lfm2moe", experts: Some(experts), ..FAMILY };

fn load(loader: &Loader) -> Result<Model> {
    let width = loader.width;
    let taps = loader.keys.required("shortconv.l_cache", Keys::size)?;
    let window = loader.keys.nonzero("attention.sliding_window")?;
    loader.model(vec![rope::full(loader)?], |block| {
        block.layer(match loader.kv_heads[block.index] {
            0 => Mixer::ShortConv(ShortConv {
                input: block.weights.linear("shortconv.in_proj", 3 * width, width)?,
                kernel: block.weights.floats("shortconv.conv.weight", &[taps, width])?,
                taps,
                output: block.weights.linear("shortconv.out_proj", width, width)?,
            }),
            _ => Mixer::Attention(Attention { window, ..block.attention()? }),
        })
    })
}

fn experts(loader: &Loader, block: &Block) -> Result<Option<Experts>> {
    const SCORING: &str = "expert_gating_func";
    let keys = &loader.keys;
    if block.index < keys.size("leading_dense_block_count")?.unwrap_or(0) {
        return Ok(None);
    }
    let mut experts = experts::routed(loader, block, keys.required(experts::SIZE, Keys::size)?)?;
    experts.router.bias = Some(block.weights.floats("exp_probs_b.bias", &[experts.each.len()])?);
    experts.router.scoring = match keys.required(SCORING, Keys::size)? {
        1 => Scoring::Softmax,
        2 => Scoring::Sigmoid,
        other => bail!("metadata {} is {other}, and neither 1 (softmax) nor 2 (sigmoid)", keys.full(SCORING)),
    };
    Ok(Some(experts))
}
