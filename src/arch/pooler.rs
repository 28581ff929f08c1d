//! What makes a model of any family one that embeds texts.

use anyhow::{Result, bail, ensure};

use super::keys::Keys;
use super::{Family, Loader};
use crate::model::{Linear, Mixer, Model, Pooler, Pooling};

const POOLING: &str = "pooling_type";
const RANK: usize = 4;

pub fn is_wanted(family: &Family, keys: &Keys) -> Result<bool> {
    Ok(keys.nonzero(POOLING)?.is_some() | is_two_way(family, keys)?)
}

fn is_two_way(family: &Family, keys: &Keys) -> Result<bool> {
    Ok(!keys.bool("attention.causal")?.unwrap_or(true) || family.two_way)
}

/// Gives the model a pooler in place of its head, if the file calls for one.
pub fn attach(loader: &Loader, model: &mut Model) -> Result<()> {
    let Loader { family, keys, weights, .. } = loader;
    if !is_wanted(family, keys)? {
        return Ok(());
    }
    let ranks = keys.size(POOLING)? == Some(RANK) || weights.has("cls") || weights.has("cls.output");
    ensure!(!ranks, "this is a reranker or a classifier, which pudu does not run");
    let pooling = match keys.nonzero(POOLING)? {
        None => None,
        Some(1) => Some(Pooling::Mean),
        Some(2) => Some(Pooling::Cls),
        Some(3) => Some(Pooling::Last),
        Some(other) => bail!("metadata {} is {other}, which is no pooling that pudu knows", keys.full(POOLING)),
    };
    let two_way = is_two_way(family, keys)?;
    let has_windows = (model.layers.iter())
        .any(|layer| matches!(&layer.mixer, Mixer::Attention(attention) if attention.window.is_some()));
    let windows_are_known = family.two_way || !two_way || !has_windows;
    ensure!(windows_are_known, "attention that is not causal is not supported with this family's windows");

    let mut dense = Vec::new();
    let mut width = model.width;
    for stem in ["dense_2", "dense_3"].into_iter().filter(|stem| weights.has(stem)) {
        let weight = weights.matrix(stem, weights.rows(stem)?, width)?;
        width = weight.rows();
        dense.push(Linear { bias: weights.optional_floats(&format!("{stem}.bias"), width)?, ..weight.into() });
    }
    model.head = None;
    model.pooler = Some(Pooler { pooling, two_way, dense, usual_length: keys.nonzero("max_seq_length")? });
    Ok(())
}
