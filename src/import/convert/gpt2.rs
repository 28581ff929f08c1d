//! GPT-2, whose matrices are stored transposed.

use anyhow::{Result, ensure};

use super::config::Config;
use super::{Description, EMBEDDING, HEAD, Layout, POSITIONS, STORED_HEAD};

pub fn describe(config: &Config) -> Result<Description> {
    config.only("activation_function", &["gelu_new".into(), "gelu_pytorch_tanh".into(), "gelu_fast".into()])?;
    config.only("scale_attn_weights", &[true.into()])?;
    config.only("scale_attn_by_inverse_layer_idx", &[false.into()])?;
    let (width, heads, layers) =
        (config.size("n_embd", None)?, config.size("n_head", None)?, config.layers("n_layer")?);
    let (vocabulary, context) = (config.size("vocab_size", None)?, config.size("n_positions", Some(1024))?);
    let hidden = config.size("n_inner", Some(4 * width))?;
    ensure!(width.is_multiple_of(heads), "config.json: {heads} heads do not divide a width of {width}");

    let mut model = Description::default();
    model.set_sizes(
        "gpt2",
        &[
            ("block_count", layers),
            ("context_length", context),
            ("embedding_length", width),
            ("feed_forward_length", hidden),
            ("attention.head_count", heads),
        ],
    );
    model.metadata.set("gpt2.attention.layer_norm_epsilon", config.positive("layer_norm_epsilon", Some(1e-5))?);

    model.want(EMBEDDING, "wte.weight", &[width, vocabulary], Layout::Same);
    model.want(POSITIONS, "wpe.weight", &[width, context], Layout::Same);
    let mut with_bias = |name: &str, source: &str, dims: &[usize]| {
        model.want(
            &format!("{name}.weight"),
            &format!("{source}.weight"),
            dims,
            if dims.len() == 2 { Layout::Transposed } else { Layout::Same },
        );
        model.want(&format!("{name}.bias"), &format!("{source}.bias"), &dims[dims.len() - 1..], Layout::Same);
    };
    let parts: [(_, _, &[usize]); 6] = [
        ("attn_norm", "ln_1", &[width]),
        ("attn_qkv", "attn.c_attn", &[width, 3 * width]),
        ("attn_output", "attn.c_proj", &[width, width]),
        ("ffn_norm", "ln_2", &[width]),
        ("ffn_up", "mlp.c_fc", &[width, hidden]),
        ("ffn_down", "mlp.c_proj", &[hidden, width]),
    ];
    for layer in 0..layers {
        for (name, source, dims) in parts {
            with_bias(&format!("blk.{layer}.{name}"), &format!("h.{layer}.{source}"), dims);
        }
    }
    with_bias("output_norm", "ln_f", &[width]);
    if config.get("tie_word_embeddings")? == Some(false) {
        model.want(HEAD, STORED_HEAD, &[width, vocabulary], Layout::Same);
    }
    Ok(model)
}
