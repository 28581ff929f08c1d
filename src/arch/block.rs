//! The parts of a layer that families share.

use anyhow::Result;

use super::Gate;
use super::loader::Loader;
use super::weights::Weights;
use crate::model::{Attention, FeedForward, Ffn, KeyValue, KeyValueSource, Layer, Linear, Mixer, Tweaks};

pub struct Block<'a, 'file> {
    loader: &'a Loader<'file>,
    pub index: usize,
    pub weights: Weights<'file>,
}

impl<'a, 'file> Block<'a, 'file> {
    pub fn new(loader: &'a Loader<'file>, index: usize) -> Self {
        Block { loader, index, weights: loader.weights.of_layer(index) }
    }

    /// The norms and the feed-forward block around a mixer.
    pub fn layer(&self, mixer: Mixer) -> Result<Layer> {
        let &Loader { family, width, .. } = self.loader;
        Ok(Layer {
            norms_replace: false,
            mixer_norm: self.weights.norm(family.mixer_norm, width)?,
            mixer,
            mixer_post_norm: self.weights.norm_if(family.post_norms, "post_attention_norm", width)?,
            ffn_norm: self.weights.norm(family.ffn_norm, width)?,
            ffn: self.ffn()?,
            ffn_post_norm: self.weights.norm_if(family.post_norms, "post_ffw_norm", width)?,
            residual_scale: 1.0,
            per_layer: None,
            output_scale: 1.0,
        })
    }

    /// Attention over the whole context, with a cache of its own and the model's first rotation.
    pub fn attention(&self) -> Result<Attention> {
        self.own_attention(self.loader.head_size, false)
    }

    pub fn own_attention(&self, head_size: usize, gated: bool) -> Result<Attention> {
        let [query, key, value] = self.projections(head_size, gated)?;
        let key_norm = self.weights.norm_if(self.loader.family.head_norms, "attn_k_norm", head_size)?;
        let source = KeyValueSource::Own(KeyValue { key, value, key_norm, value_norm: None });
        Ok(Attention { gated, ..self.attention_with(head_size, query, source)? })
    }

    /// Attention that reads the cache of `owner`. Files may still carry key and value weights for it.
    pub fn shared_attention(&self, head_size: usize, owner: usize) -> Result<Attention> {
        self.weights.skip(&["attn_k", "attn_v", "attn_k_norm"]);
        let query = if self.weights.has("attn_qkv") {
            let [query, ..] = self.projections(head_size, false)?;
            query
        } else {
            self.weights.linear("attn_q", self.loader.heads[self.index] * head_size, self.loader.width)?
        };
        self.attention_with(head_size, query, KeyValueSource::Shared(owner))
    }

    /// Query, key and value.
    fn projections(&self, head_size: usize, gated: bool) -> Result<[Linear; 3]> {
        let (weights, width) = (&self.weights, self.loader.width);
        let query_rows = self.loader.heads[self.index] * head_size * if gated { 2 } else { 1 };
        let rows = self.loader.kv_heads[self.index] * head_size;
        if weights.has("attn_qkv") {
            return weights.fused("attn_qkv", [query_rows, rows, rows], width);
        }
        let query = weights.linear("attn_q", query_rows, width)?;
        let value = if self.loader.family.values_optional && !weights.has("attn_v") { "attn_k" } else { "attn_v" };
        Ok([query, weights.linear("attn_k", rows, width)?, weights.linear(value, rows, width)?])
    }

    fn attention_with(&self, head_size: usize, query: Linear, source: KeyValueSource) -> Result<Attention> {
        let heads = self.loader.heads[self.index];
        Ok(Attention {
            heads,
            kv_heads: self.loader.kv_heads[self.index],
            head_size,
            query,
            gated: false,
            query_norm: self.weights.norm_if(self.loader.family.head_norms, "attn_q_norm", head_size)?,
            source,
            rope: Some(0),
            scale: (head_size as f32).sqrt().recip(),
            window: None,
            tweaks: Tweaks::default(),
            always_causal: false,
            output: self.weights.linear("attn_output", self.loader.width, heads * head_size)?,
        })
    }

    fn ffn(&self) -> Result<Ffn> {
        match self.loader.family.experts.map_or(Ok(None), |load| load(self.loader, self))? {
            Some(experts) => Ok(Ffn::Experts(experts)),
            None => Ok(self.feed_forward()?.into()),
        }
    }

    pub fn feed_forward(&self) -> Result<FeedForward> {
        let (&Loader { family, width, .. }, size) = (self.loader, self.loader.ffn_sizes[self.index]);
        let widen = |stem| self.weights.linear(stem, size, width);
        let (gate, up) = match family.gate {
            Gate::Separate => (Some(widen("ffn_gate")?), widen("ffn_up")?),
            Gate::Fused => self.weights.fused("ffn_up", [size, size], width).map(|[gate, up]| (Some(gate), up))?,
            Gate::Absent => (None, widen("ffn_up")?),
        };
        Ok(FeedForward { gate, up, down: self.weights.linear("ffn_down", width, size)?, activation: family.activation })
    }
}
