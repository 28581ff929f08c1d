//! The encoder's layers as a model description.

use anyhow::{Result, ensure};

use super::reader::{Reader, matrix_of};
use crate::arch::Keys;
use crate::model::{
    Activation, Attention, Axial, Embedding, FeedForward, KeyValue, KeyValueSource, Layer, Linear, MAX_HEAD_SIZE,
    MAX_LAYERS, MAX_SIZE, Mixer, Model, Norm, Pairing, Rope,
};

/// One layer's tensors.
pub struct Block<'a> {
    reader: &'a Reader<'a>,
    index: usize,
}

/// SigLIP: layer norms, biases, and no rotation.
pub fn siglip(reader: &Reader) -> Result<Model> {
    model(reader, None, |block| block.layer(block.attention()?, Reader::layer_norm))
}

/// `rotation` has the base of the frequencies.
pub fn model(
    reader: &Reader,
    rotation: Option<(Axial, f64)>,
    layer: impl Fn(&Block) -> Result<Layer>,
) -> Result<Model> {
    let count = reader.keys.required("block_count", Keys::nonzero)?;
    ensure!(count <= MAX_LAYERS, "{count} layers are over the limit of {MAX_LAYERS}");
    let mut layers: Vec<_> = (0..count).map(|index| layer(&Block { reader, index })).collect::<Result<_>>()?;
    let mut ropes = Vec::new();
    for layer in &mut layers {
        if let (Mixer::Attention(attention), Some((axial, base))) = (&mut layer.mixer, rotation) {
            if ropes.is_empty() {
                ropes.push(rope(attention.head_size, axial, base)?);
            }
            attention.rope = Some(0);
        }
    }
    let width = reader.width;
    let tokens = matrix_of(std::iter::repeat_n(0.0, width), 1, width)?;
    Ok(Model {
        width,
        trained_context: MAX_SIZE,
        embedding: Embedding { tokens, scale: 1.0, bias: None, positions: None, per_layer: None, deepstack: 0 },
        layers,
        ropes,
        final_norm: reader.bare_norm(width),
        head: None,
        pooler: None,
        companion: None,
    })
}

fn rope(head_size: usize, axial: Axial, base: f64) -> Result<Rope> {
    ensure!(head_size.is_multiple_of(4) && head_size <= MAX_HEAD_SIZE, "a head of {head_size} cannot turn both ways");
    let pairs = head_size / 4;
    let frequencies = (0..2 * pairs).map(|pair| base.powf(-((pair % pairs) as f64) / pairs as f64)).collect();
    Ok(Rope { pairing: Pairing::Halves, frequencies, long: None, magnitude: 1.0, sections: [0; 3], axial: Some(axial) })
}

impl<'a> Block<'a> {
    pub fn name(&self, stem: &str) -> String {
        format!("v.blk.{}.{stem}", self.index)
    }

    fn linear(&self, stem: &str, columns: usize) -> Result<Linear> {
        self.reader.linear(&self.name(stem), columns)
    }

    pub fn attention(&self) -> Result<Attention> {
        let width = self.reader.width;
        let [query, key, value] = match self.reader.has(&self.name("attn_qkv")) {
            true => thirds(self.linear("attn_qkv", width)?)?,
            false => [self.linear("attn_q", width)?, self.linear("attn_k", width)?, self.linear("attn_v", width)?],
        };
        let heads = self.reader.keys.required("attention.head_count", Keys::nonzero)?;
        let head_size = (query.weight.rows() / heads).max(1);
        Ok(Attention {
            heads,
            kv_heads: key.weight.rows() / head_size,
            head_size,
            output: self.linear("attn_out", query.weight.rows())?,
            query,
            gated: false,
            query_norm: None,
            source: KeyValueSource::Own(KeyValue { key, value, key_norm: None, value_norm: None }),
            rope: None,
            scale: 1.0 / (head_size as f32).sqrt(),
            window: None,
            always_causal: false,
            tweaks: Default::default(),
        })
    }

    fn feed_forward(&self) -> Result<FeedForward> {
        let reader = self.reader;
        // Early files have the two names the wrong way round.
        let is_swapped = reader.columns(&self.name("ffn_up"))? != reader.width;
        let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
        let up = self.linear(up, reader.width)?;
        // Gemma 4's files name no activation. Its maker's is the same GELU as the others'.
        let uses_silu = reader.keys.metadata.bool("clip.use_silu")? == Some(true);
        Ok(FeedForward {
            gate: reader.has(&self.name("ffn_gate")).then(|| self.linear("ffn_gate", reader.width)).transpose()?,
            down: self.linear(down, up.weight.rows())?,
            up,
            activation: if uses_silu { Activation::Silu } else { Activation::Gelu },
        })
    }

    pub fn layer(&self, attention: Attention, norm: fn(&Reader<'a>, &str, usize) -> Result<Norm>) -> Result<Layer> {
        let reader = self.reader;
        let norm = |stem: &str| norm(reader, &self.name(stem), reader.width);
        let optional_norm = |stem: &str| reader.has(&self.name(stem)).then(|| norm(stem)).transpose();
        Ok(Layer {
            norms_replace: false,
            mixer_norm: norm("ln1")?,
            mixer: Mixer::Attention(attention),
            mixer_post_norm: optional_norm("attn_post_norm")?,
            ffn_norm: norm("ln2")?,
            ffn: self.feed_forward()?.into(),
            ffn_post_norm: optional_norm("ffn_post_norm")?,
            residual_scale: 1.0,
            per_layer: None,
            output_scale: reader.floats(&self.name("out_scale.weight"), 1)?.map_or(1.0, |scale| scale[0]),
        })
    }
}

fn thirds(fused: Linear) -> Result<[Linear; 3]> {
    let rows = fused.weight.rows() / 3;
    let third = |index: usize| {
        let rows = index * rows..(index + 1) * rows;
        let bias = fused.bias.as_ref().map(|bias| bias[rows.clone()].to_vec());
        anyhow::Ok(Linear { weight: fused.weight.view(rows)?, bias, clamps: fused.clamps })
    };
    Ok([third(0)?, third(1)?, third(2)?])
}
