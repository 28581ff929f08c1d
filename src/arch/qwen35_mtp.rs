//! Qwen3.5's block for multi-token prediction: one more layer of gated attention, with a cache of its own.

use anyhow::Result;

use super::block::Block;
use super::keys::Keys;
use super::loader::{Loader, check_target};
use crate::model::{Companion, Embedding, Head, Mixer, Model};

pub fn load(loader: &Loader, target: &Model) -> Result<Companion> {
    let &Loader { ref keys, width, layers, .. } = loader;
    let index = layers.saturating_sub(keys.required("nextn_predict_layers", Keys::nonzero)?);
    check_target("values in its hidden state", width, target.width)?;
    check_target("layers", index, target.layers.len())?;
    // These are the target's, or in a file of its own copies of them. Of several blocks the first makes every guess.
    loader.weights.skip(&["token_embd", "output", "output_norm"]);
    loader.weights.skip_layers(0..index);
    loader.weights.skip_layers(index + 1..layers);
    keys.used("attention.recurrent_layers");

    let block = Block::new(loader, index);
    let weights = &block.weights;
    let table = |stem| weights.has(stem).then(|| weights.matrix(stem, target.vocab(), width)).transpose();
    let tokens = table("nextn.embed_tokens")?.unwrap_or_else(|| target.embedding.tokens.clone());
    let own_head = table("nextn.shared_head_head")?;
    let shares_head = own_head.is_none();
    let head = own_head.map(Into::into).or_else(|| Some(target.head.as_ref()?.output.clone()));
    let own_norm = weights.norm_if(weights.has("nextn.shared_head_norm"), "nextn.shared_head_norm", width)?;
    Ok(Companion {
        model: Model {
            width,
            trained_context: target.trained_context,
            embedding: Embedding {
                tokens: tokens.clone(),
                scale: 1.0,
                bias: None,
                positions: None,
                per_layer: None,
                deepstack: 0,
            },
            layers: vec![block.layer(Mixer::Attention(block.own_attention(loader.head_size, true)?))?],
            ropes: vec![super::qwen35::text_rope(loader)?],
            final_norm: own_norm.unwrap_or_else(|| target.final_norm.clone()),
            head: head.map(|output| Head { output, scale: 1.0, soft_cap: None }),
            companion: None,
            pooler: None,
        },
        tokens,
        scale: 1.0,
        token_norm: Some(weights.norm("nextn.enorm", width)?),
        hidden_norm: Some(weights.norm("nextn.hnorm", width)?),
        input: weights.linear("nextn.eh_proj", width, 2 * width)?,
        output: None,
        shares_head,
        clusters: None,
    })
}
