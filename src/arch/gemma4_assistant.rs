//! Gemma 4's assistant: a few narrow layers of Gemma 4, which read the caches of the target's last ones.

use anyhow::{Context, Result, ensure};

use super::keys::Keys;
use super::loader::{self, Loader, check_target};
use super::{Family, gemma3, gemma4, rope};
use crate::model::{Attention, Clusters, Companion, Layer, Mixer, Model};

pub const FAMILY: Family = Family { name: "gemma4-assistant", companion: Some(load), ..gemma4::FAMILY };
pub const TARGET: &str = gemma4::FAMILY.name;

const CENTROIDS: &str = "masked_embd_centroids";
/// What the published assistants choose. llama.cpp has no key for it.
const CHOSEN_CENTROIDS: usize = 32;

fn load(loader: &Loader, target: &Model) -> Result<Companion> {
    let &Loader { ref keys, ref weights, width, .. } = loader;
    check_target("values in its hidden state", keys.required("embedding_length_out", Keys::size)?, target.width)?;
    check_target("tokens", weights.rows("token_embd")?, target.vocab())?;
    keys.required("attention.sliding_window", Keys::nonzero)?;
    ensure!(keys.is_list(gemma3::PATTERN), "metadata {} must be a list of flags", keys.full(gemma3::PATTERN));
    // All of its layers share a cache, whatever this says.
    keys.used("attention.shared_kv_layers");
    let windows = gemma3::windows(loader)?;
    let sliding_head_size = loader::head_size(keys, "_swa", loader.head_size)?;
    ensure!(weights.has("rope_freqs") || !windows.contains(&None), "tensor rope_freqs.weight is missing");

    let ropes = vec![rope::full(loader)?, rope::sliding(loader, sliding_head_size)?];
    let mut model = loader.model(ropes, |block| {
        let window = windows[block.index];
        let (head_size, rope) = window.map_or((loader.head_size, 0), |_| (sliding_head_size, gemma3::SLIDING_ROPE));
        let owner = target.last_cache(window.is_some());
        let owner = owner.with_context(|| format!("the model has no cache for layer {} to read", block.index))?;
        let attention = block.shared_attention(head_size, owner)?;
        Ok(Layer {
            output_scale: block.weights.floats("layer_output_scale.weight", &[1])?[0],
            ..block.layer(Mixer::Attention(Attention { window, rope: Some(rope), scale: 1.0, ..attention }))?
        })
    })?;
    Ok(Companion {
        clusters: weights.has(CENTROIDS).then(|| clusters(loader, &mut model)).transpose()?,
        model,
        tokens: target.embedding.tokens.clone(),
        scale: target.embedding.scale,
        token_norm: None,
        hidden_norm: None,
        input: weights.linear("nextn.pre_projection", width, 2 * target.width)?,
        output: Some(weights.linear("nextn.post_projection", target.width, width)?),
        shares_head: false,
    })
}

/// Takes the model's head into the sparse one.
fn clusters(loader: &Loader, model: &mut Model) -> Result<Clusters> {
    let Loader { keys, weights, .. } = loader;
    let count = weights.rows(CENTROIDS)?;
    let ordering = weights.floats("masked_embd_ordering", &[model.vocab()])?;
    let are_ids = ordering.iter().all(|&id| id >= 0.0 && id.fract() == 0.0);
    ensure!(are_ids, "tensor masked_embd_ordering has values that are not tokens");
    Ok(Clusters {
        centroids: weights.linear(CENTROIDS, count, model.width)?,
        tokens: ordering.into_iter().map(|id| id as u32).collect(),
        chosen: keys.nonzero("masked_embedding.top_k")?.unwrap_or(CHOSEN_CENTROIDS).min(count),
        head: model.head.take().context("it has no head")?.output,
    })
}
