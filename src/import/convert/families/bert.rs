//! BERT and Nomic's BERT.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Config, Description, Input, Wanted, rope, tensor, weight};

pub fn describe(input: &Input) -> Result<Description> {
    let config = &input.text;
    config.only("hidden_act", &["gelu".into()])?;
    config.only("position_embedding_type", &["absolute".into()])?;
    config.only("is_decoder", &[false.into()])?;
    let context = config.size("max_position_embeddings", Some(512))?;
    let (Sizes { width, hidden, layers }, mut model) = start("bert", config, context)?;

    // The first checkpoints kept TensorFlow's names.
    let is_early = !input.has("embeddings.LayerNorm.weight");
    let norm = |name: &str, source: &str| -> [Wanted; 2] {
        [("weight", "gamma"), ("bias", "beta")].map(|(part, early)| {
            let source = format!("{source}.LayerNorm.{}", if is_early { early } else { part });
            tensor(&format!("{name}.{part}"), &source, &[width])
        })
    };
    model.add([weight("position_embd", "embeddings.position_embeddings", &[width, context])]);
    model.add(norm("token_embd_norm", "embeddings"));
    for layer in 0..layers {
        let matrices = [
            weight("attn_q", "attention.self.query", &[width, width]),
            weight("attn_k", "attention.self.key", &[width, width]),
            weight("attn_v", "attention.self.value", &[width, width]),
            weight("attn_output", "attention.output.dense", &[width, width]),
            weight("ffn_up", "intermediate.dense", &[width, hidden]),
            weight("ffn_down", "output.dense", &[hidden, width]),
        ];
        let norms = [norm("attn_output_norm", "attention.output"), norm("layer_output_norm", "output")].concat();
        let parts = matrices.map(|part| part.biased(true)).into_iter().chain(norms);
        model.add_under(&format!("blk.{layer}."), &format!("encoder.layer.{layer}."), parts);
    }
    Ok(model)
}

/// Its configuration has the makers' names or those of transformers.
pub fn nomic(input: &Input) -> Result<Description> {
    let config = (input.text.clone())
        .aliased("hidden_size", "n_embd")
        .aliased("intermediate_size", "n_inner")
        .aliased("num_attention_heads", "n_head")
        .aliased("num_hidden_layers", "n_layer")
        .aliased("layer_norm_eps", "layer_norm_epsilon")
        .aliased("hidden_act", "activation_function")
        .aliased("rope_theta", "rotary_emb_base")
        .aliased("max_trained_positions", "max_position_embeddings");
    config.only("hidden_act", &["silu".into(), "swiglu".into()])?;
    config.only("rotary_emb_fraction", &[1.into()])?;
    config.only("rotary_emb_scale_base", &[])?;
    config.only("moe_every_n_layers", &[0.into()])?;
    for key in ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"] {
        config.only(key, &[false.into()])?;
    }
    let context = config.size("max_trained_positions", Some(2048))?;
    let (Sizes { width, hidden, layers }, mut model) = start("nomic-bert", &config, context)?;
    let rope = rope::parameters(&config)?.with_defaults(json!({"rope_theta": 1000}));
    // Dynamic scaling starts only beyond the trained length.
    rope.only("rope_type", &["default".into(), "dynamic".into()])?;
    model.set("rope.freq_base", rope.positive("rope_theta", None)?);

    model.add([weight("token_embd_norm", "emb_ln", &[width]).biased(true)]);
    for layer in 0..layers {
        let parts = [
            weight("attn_qkv", "attn.Wqkv", &[width, 3 * width]),
            weight("attn_output", "attn.out_proj", &[width, width]),
            weight("attn_output_norm", "norm1", &[width]).biased(true),
            weight("ffn_up", "mlp.fc11", &[width, hidden]),
            weight("ffn_gate", "mlp.fc12", &[width, hidden]),
            weight("ffn_down", "mlp.fc2", &[hidden, width]),
            weight("layer_output_norm", "norm2", &[width]).biased(true),
        ];
        model.add_under(&format!("blk.{layer}."), &format!("encoder.layers.{layer}."), parts);
    }
    Ok(model)
}

struct Sizes {
    width: usize,
    hidden: usize,
    layers: usize,
}

/// The keys, and the tables of tokens and of their types.
fn start(architecture: &'static str, config: &Config, context: usize) -> Result<(Sizes, Description)> {
    let width = config.size("hidden_size", None)?;
    let hidden = config.size("intermediate_size", None)?;
    let layers = config.layers("num_hidden_layers")?;
    let heads = config.size("num_attention_heads", None)?;
    let types = config.size("type_vocab_size", Some(2))?;
    ensure!(width.is_multiple_of(heads), "config.json: {heads} heads do not divide a width of {width}");

    let mut model = Description::new(architecture);
    model.set_sizes(&[
        ("block_count", layers),
        ("context_length", context),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", heads),
    ]);
    model.set("attention.layer_norm_epsilon", config.positive("layer_norm_eps", Some(1e-12))?);
    model.set("attention.causal", false);
    model.metadata.set("tokenizer.ggml.token_type_count", types as u32);
    model.add([
        weight("token_embd", "embeddings.word_embeddings", &[width, config.size("vocab_size", None)?]),
        weight("token_types", "embeddings.token_type_embeddings", &[width, types]),
    ]);
    // The heads of its training, and buffers.
    let unused = ["pooler.", "cls.", "embeddings.position_ids", "embeddings.token_type_ids"];
    model.passed_over.extend(unused.map(String::from));
    Ok((Sizes { width, hidden, layers }, model))
}
