//! The sizes and the tables that Llama's descendants share.

use anyhow::{Result, ensure};

use super::{Config, Description, Input, Pick, Wanted, tensor, weight};
use crate::import::convert::{EMBEDDING, HEAD, STORED_HEAD};

const STORED_EMBEDDING: &str = "embed_tokens.weight";

#[derive(Clone, Copy)]
pub struct Decoder {
    pub width: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head: usize,
    pub context: usize,
    pub epsilon: f32,
    pub tied: bool,
}

impl Decoder {
    /// `config` is the text's, with the family's defaults.
    pub fn read(config: &Config) -> Result<Decoder> {
        let width = config.size("hidden_size", None)?;
        let heads = config.size("num_attention_heads", None)?;
        let kv_heads = config.size("num_key_value_heads", Some(heads))?;
        let head = config.size("head_dim", Some(width / heads))?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads cannot share {kv_heads} key and value heads"
        );
        Ok(Decoder {
            width,
            hidden: config.size("intermediate_size", None)?,
            vocabulary: config.size("vocab_size", None)?,
            layers: config.layers("num_hidden_layers")?,
            heads,
            kv_heads,
            head,
            context: config.size("max_position_embeddings", Some(2048))?,
            epsilon: config.positive("rms_norm_eps", Some(1e-6))?,
            tied: config.flag("tie_word_embeddings")?,
        })
    }

    /// For a family whose GGUF has no window: it is the same model only within one.
    pub fn within_window(self, config: &Config) -> Result<Decoder> {
        if config.get("use_sliding_window")? == Some(false) {
            return Ok(self);
        }
        Ok(Decoder { context: config.size("sliding_window", Some(self.context))?.min(self.context), ..self })
    }

    /// For each layer, whether it is of the cheap kind that a family puts between those with full attention. Without
    /// `layer_types`, one of those ends each `period`.
    pub fn cheap_layers(&self, config: &Config, period: usize) -> Result<Vec<bool>> {
        let Some(kinds) = config.get::<Vec<String>>("layer_types")? else {
            return Ok((1..=self.layers).map(|number| !number.is_multiple_of(period)).collect());
        };
        ensure!(kinds.len() == self.layers, "config.json has {} layer_types for {} layers", kinds.len(), self.layers);
        Ok(kinds.iter().map(|kind| kind != "full_attention").collect())
    }

    /// How often a layer with full attention comes.
    pub fn period(&self, config: &Config, usual: usize) -> Result<usize> {
        let cheap = self.cheap_layers(config, usual)?;
        let period = 1 + cheap.iter().take_while(|&&cheap| cheap).count();
        let repeats = (1..).zip(cheap).all(|(number, cheap)| cheap == (number % period != 0));
        ensure!(repeats, "config.json: cannot convert a model whose layer_types do not repeat");
        Ok(period)
    }

    /// The sizes, the embedding and the head.
    pub fn start(&self, architecture: &'static str, input: &Input) -> Result<Description> {
        let mut model = Description::new(architecture);
        model.set_sizes(&[
            ("block_count", self.layers),
            ("context_length", self.context),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("vocab_size", self.vocabulary),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head),
            ("attention.value_length", self.head),
        ]);
        model.set("attention.layer_norm_rms_epsilon", self.epsilon);
        let wrapper_ties = input.whole.get("tie_word_embeddings")?.unwrap_or(input.whole.has("text_config"));
        add_ends(input, STORED_EMBEDDING, self.tied || wrapper_ties, &[self.width, self.vocabulary], &mut model)?;
        Ok(model)
    }

    pub fn norm(&self, name: &str, source: &str) -> Wanted {
        weight(name, source, &[self.width])
    }

    /// The norms before attention and before the feed-forward block.
    pub fn norms(&self) -> [Wanted; 2] {
        [self.norm("attn_norm", "input_layernorm"), self.norm("ffn_norm", "post_attention_layernorm")]
    }

    /// Query, key, value and output.
    pub fn attention(&self, biased: bool) -> [Wanted; 4] {
        let &Decoder { width, heads, kv_heads, head, .. } = self;
        [
            weight("attn_q", "self_attn.q_proj", &[width, heads * head]),
            weight("attn_k", "self_attn.k_proj", &[width, kv_heads * head]),
            weight("attn_v", "self_attn.v_proj", &[width, kv_heads * head]),
            weight("attn_output", "self_attn.o_proj", &[heads * head, width]),
        ]
        .map(|part| part.biased(biased))
    }

    /// For a family whose GGUF turns neighbouring rows together, where the checkpoint turns a head's two halves.
    pub fn paired_attention(&self, biased: bool) -> [Wanted; 4] {
        let head = self.head;
        let paired =
            |heads| Pick::new(heads * head, move |row| row - row % head + row % head / 2 + row % 2 * (head / 2));
        let [query, key, value, output] = self.attention(biased);
        [query.rows(paired(self.heads)), key.rows(paired(self.kv_heads)), value, output]
    }

    pub fn head_norms(&self) -> [Wanted; 2] {
        [
            weight("attn_q_norm", "self_attn.q_norm", &[self.head]),
            weight("attn_k_norm", "self_attn.k_norm", &[self.head]),
        ]
    }

    pub fn feed_forward(&self, biased: bool) -> [Wanted; 3] {
        let &Decoder { width, hidden, .. } = self;
        [
            weight("ffn_gate", "mlp.gate_proj", &[width, hidden]),
            weight("ffn_up", "mlp.up_proj", &[width, hidden]),
            weight("ffn_down", "mlp.down_proj", &[hidden, width]),
        ]
        .map(|part| part.biased(biased))
    }
}

/// Adds the embedding, and the head if it is another matrix. A tied pair is saved under either name, or both; as in
/// transformers, two that differ are not tied, whatever the configuration says.
pub fn add_ends(input: &Input, embedding: &str, tied: bool, dims: &[usize], model: &mut Description) -> Result<()> {
    let differ = input.weights.map_or(Ok(false), |weights| weights.differ(embedding, STORED_HEAD))?;
    if !tied || differ {
        model.add([tensor(EMBEDDING, embedding, dims), tensor(HEAD, STORED_HEAD, dims)]);
    } else {
        let only_head = !input.has(embedding) && input.has(STORED_HEAD);
        model.add([tensor(EMBEDDING, if only_head { STORED_HEAD } else { embedding }, dims)]);
        model.passed_over.push(STORED_HEAD.into());
    }
    Ok(())
}

pub fn only_silu(config: &Config) -> Result<()> {
    config.only("hidden_act", &["silu".into(), "swish".into()])
}
