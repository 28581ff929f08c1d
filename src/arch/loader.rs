//! What every family reads in the same way: the model's sizes, its embedding and its head.

use anyhow::{Result, ensure};

use super::block::Block;
use super::keys::Keys;
use super::weights::Weights;
use super::{Family, rope};
use crate::gguf::Gguf;
use crate::model::{Embedding, Head, Layer, MAX_HEAD_SIZE, MAX_LAYERS, MAX_SIZE, Mixer, Model, Rope};

pub struct Loader<'a> {
    pub family: &'static Family,
    pub keys: Keys<'a>,
    pub weights: Weights<'a>,
    pub width: usize,
    pub context: usize,
    pub layers: usize,
    pub head_size: usize,
    /// These three have a value for each layer.
    pub heads: Vec<usize>,
    pub kv_heads: Vec<usize>,
    pub ffn_sizes: Vec<usize>,
}

impl<'a> Loader<'a> {
    pub fn new(gguf: &'a Gguf, family: &'static Family) -> Result<Loader<'a>> {
        Loader::open(gguf, family, false)
    }

    /// Its layers include those for multi-token prediction.
    pub fn with_drafting_blocks(gguf: &'a Gguf, family: &'static Family) -> Result<Loader<'a>> {
        Loader::open(gguf, family, true)
    }

    fn open(gguf: &'a Gguf, family: &'static Family, drafts: bool) -> Result<Loader<'a>> {
        let keys = Keys::new(&gguf.metadata, family.name);
        let experts = keys.size("expert_count")?.unwrap_or(0);
        ensure!(
            experts == 0 || family.experts.is_some(),
            "this is a mixture of {experts} experts, and pudu runs only dense models of the {} family",
            family.name
        );

        let blocks = keys.required("block_count", Keys::size)?;
        ensure!(blocks <= MAX_LAYERS, "{} is {blocks}, over the limit of {MAX_LAYERS}", keys.full("block_count"));
        // The last blocks may be for multi-token prediction, which only drafts.
        let layers = blocks.saturating_sub(keys.size("nextn_predict_layers")?.filter(|_| !drafts).unwrap_or(0));
        ensure!(layers > 0, "{} is {blocks}, which leaves no layers to run", keys.full("block_count"));
        let epsilon =
            if family.centred_norms { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
        let weights = Weights::new(gguf, family, keys.required(epsilon, Keys::float)?);
        weights.skip_layers(layers..blocks);

        let per_layer = |keys: &Keys, key: &str| keys.sizes(key, layers);
        let width = keys.required("embedding_length", Keys::size)?;
        let heads = keys.required("attention.head_count", per_layer)?;
        let first_heads = heads.iter().copied().find(|&count| count > 0).unwrap_or(0);
        ensure!(first_heads > 0, "metadata {} is 0", keys.full("attention.head_count"));
        let context = keys.required("context_length", |keys, key| keys.metadata.uint(&keys.full(key)))?;
        let ffn_sizes = match per_layer(&keys, "feed_forward_length")? {
            // A model with experts in every layer need not have one.
            None if experts > 0 => vec![0; layers],
            _ => keys.required("feed_forward_length", per_layer)?,
        };
        Ok(Loader {
            family,
            weights,
            width,
            context: context.min(MAX_SIZE as u64) as usize,
            layers,
            head_size: head_size(&keys, "", width / first_heads)?,
            kv_heads: per_layer(&keys, "attention.head_count_kv")?.unwrap_or_else(|| heads.clone()),
            heads,
            ffn_sizes,
            keys,
        })
    }

    /// A model with nothing but attention layers, all alike.
    pub fn plain_model(&self) -> Result<Model> {
        self.model(vec![rope::full(self)?], |block| block.layer(Mixer::Attention(block.attention()?)))
    }

    /// Puts the usual embedding and head around a family's layers.
    pub fn model(&self, ropes: Vec<Rope>, layer: impl Fn(&Block) -> Result<Layer>) -> Result<Model> {
        let Loader { weights, width, .. } = self;
        let vocab = weights.rows("token_embd")?;
        let tokens = weights.matrix("token_embd", vocab, *width)?;
        let layers = (0..self.layers).map(|index| layer(&Block::new(self, index))).collect::<Result<_>>()?;
        let output = if weights.has("output") {
            weights.linear("output", vocab, *width)?
        } else {
            // In training, an adapter for the table leaves the head alone.
            weights.adapt("output.weight", tokens.clone())?.into()
        };
        Ok(Model {
            width: *width,
            trained_context: self.context,
            embedding: Embedding { tokens, scale: 1.0, bias: None, positions: None, per_layer: None, deepstack: 0 },
            layers,
            ropes,
            final_norm: weights.norm(self.family.output_norm, *width)?,
            head: Some(Head { output, scale: 1.0, soft_cap: None }),
            companion: None,
            pooler: None,
        })
    }
}

/// Refuses a companion that was made for a model of another size.
pub fn check_target(what: &str, expected: usize, found: usize) -> Result<()> {
    ensure!(expected == found, "it drafts for another model: one with {expected} {what}, and this has {found}");
    Ok(())
}

/// Reads the head lengths whose keys end in `suffix`.
pub fn head_size(keys: &Keys, suffix: &str, default: usize) -> Result<usize> {
    let key = keys.size(&format!("attention.key_length{suffix}"))?.unwrap_or(default);
    let value = keys.size(&format!("attention.value_length{suffix}"))?.unwrap_or(default);
    ensure!(key == value, "key heads of length {key} with value heads of length {value} are not supported");
    ensure!((1..=MAX_HEAD_SIZE).contains(&key), "the head length is {key}, outside the limits of 1 to {MAX_HEAD_SIZE}");
    Ok(key)
}
