//! GPT-2, whose matrices are stored transposed.

use anyhow::{Result, ensure};

use super::decoder::add_ends;
use super::{Description, Input, weight};

pub fn describe(input: &Input) -> Result<Description> {
    let config = &input.text;
    config.only("activation_function", &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"].map(Into::into))?;
    config.only("scale_attn_weights", &[true.into()])?;
    config.only("scale_attn_by_inverse_layer_idx", &[false.into()])?;
    let width = config.size("n_embd", None)?;
    let heads = config.size("n_head", None)?;
    let layers = config.layers("n_layer")?;
    let context = config.size("n_positions", Some(1024))?;
    let hidden = config.size("n_inner", Some(4 * width))?;
    ensure!(width.is_multiple_of(heads), "config.json: {heads} heads do not divide a width of {width}");

    let mut model = Description::new("gpt2");
    model.set_sizes(&[
        ("block_count", layers),
        ("context_length", context),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", heads),
    ]);
    model.set("attention.layer_norm_epsilon", config.positive("layer_norm_epsilon", Some(1e-5))?);

    let tied = config.get("tie_word_embeddings")?.unwrap_or(true);
    add_ends(input, "wte.weight", tied, &[width, config.size("vocab_size", None)?], &mut model)?;
    model.add([weight("position_embd", "wpe", &[width, context])]);
    for layer in 0..layers {
        let parts = [
            weight("attn_norm", "ln_1", &[width]),
            weight("attn_qkv", "attn.c_attn", &[width, 3 * width]).transposed(),
            weight("attn_output", "attn.c_proj", &[width, width]).transposed(),
            weight("ffn_norm", "ln_2", &[width]),
            weight("ffn_up", "mlp.c_fc", &[width, hidden]).transposed(),
            weight("ffn_down", "mlp.c_proj", &[hidden, width]).transposed(),
        ];
        model.add_under(&format!("blk.{layer}."), &format!("h.{layer}."), parts.map(|part| part.biased(true)));
    }
    model.add([weight("output_norm", "ln_f", &[width]).biased(true)]);
    Ok(model)
}
