//! Llama, and the models that are built like it.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::config::Config;
use super::{Description, EMBEDDING, HEAD, Layout, STORED_HEAD};
use crate::gguf::quoted;

pub fn describe(config: &Config) -> Result<Description> {
    config.only("hidden_act", &["silu".into(), "swish".into()])?;
    config.only("rope_interleaved", &[false.into()])?;
    let (width, hidden) = (config.size("hidden_size", None)?, config.size("intermediate_size", None)?);
    let (vocabulary, layers) = (config.size("vocab_size", None)?, config.layers("num_hidden_layers")?);
    let heads = config.size("num_attention_heads", None)?;
    let kv_heads = config.size("num_key_value_heads", Some(heads))?;
    let head = config.size("head_dim", Some(width / heads))?;
    ensure!(heads.is_multiple_of(kv_heads), "config.json: {heads} heads cannot share {kv_heads} key and value heads");
    ensure!(head.is_multiple_of(2), "config.json: RoPE cannot turn a head of the odd size {head}");
    let trained = config.size("max_position_embeddings", Some(2048))?;
    // A GGUF's llama has no window, so it is the same model only within one.
    let context = config.size("sliding_window", Some(trained))?.min(trained);

    let mut model = Description::default();
    model.set_sizes(
        "llama",
        &[
            ("block_count", layers),
            ("context_length", context),
            ("embedding_length", width),
            ("feed_forward_length", hidden),
            ("vocab_size", vocabulary),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head),
            ("attention.value_length", head),
            ("rope.dimension_count", head),
        ],
    );
    model.metadata.set("llama.attention.layer_norm_rms_epsilon", config.positive("rms_norm_eps", Some(1e-6))?);
    add_rope(config, head, trained, &mut model)?;

    let (attention_bias, mlp_bias) =
        (config.get("attention_bias")? == Some(true), config.get("mlp_bias")? == Some(true));
    let parts: [(_, _, &[usize], _, _); 9] = [
        ("attn_norm", "input_layernorm", &[width], Layout::Same, false),
        ("attn_q", "self_attn.q_proj", &[width, heads * head], Layout::HalvedHeads(head), attention_bias),
        ("attn_k", "self_attn.k_proj", &[width, kv_heads * head], Layout::HalvedHeads(head), attention_bias),
        ("attn_v", "self_attn.v_proj", &[width, kv_heads * head], Layout::Same, attention_bias),
        ("attn_output", "self_attn.o_proj", &[heads * head, width], Layout::Same, attention_bias),
        ("ffn_norm", "post_attention_layernorm", &[width], Layout::Same, false),
        ("ffn_gate", "mlp.gate_proj", &[width, hidden], Layout::Same, mlp_bias),
        ("ffn_up", "mlp.up_proj", &[width, hidden], Layout::Same, mlp_bias),
        ("ffn_down", "mlp.down_proj", &[hidden, width], Layout::Same, mlp_bias),
    ];
    model.want(EMBEDDING, "embed_tokens.weight", &[width, vocabulary], Layout::Same);
    for layer in 0..layers {
        for (name, source, dims, layout, bias) in parts {
            let (name, source) = (format!("blk.{layer}.{name}"), format!("layers.{layer}.{source}"));
            model.want(&format!("{name}.weight"), &format!("{source}.weight"), dims, layout);
            if bias {
                model.want(&format!("{name}.bias"), &format!("{source}.bias"), &dims[1..], layout);
            }
        }
    }
    model.want("output_norm.weight", "norm.weight", &[width], Layout::Same);
    if config.get("tie_word_embeddings")? != Some(true) {
        model.want(HEAD, STORED_HEAD, &[width, vocabulary], Layout::Same);
    }
    Ok(model)
}

fn add_rope(config: &Config, head: usize, trained: usize, model: &mut Description) -> Result<()> {
    // transformers 5 renamed the section, and moved the base into it.
    let rope = config.section("rope_scaling")?.or(config.section("rope_parameters")?).unwrap_or_default();
    for place in [config, &rope] {
        place.only("partial_rotary_factor", &[1.into()])?;
    }
    let base = rope.positive("rope_theta", Some(config.positive("rope_theta", Some(10_000.0))?))?;
    model.metadata.set("llama.rope.freq_base", base);
    let original = rope.size("original_max_position_embeddings", Some(trained))?;
    match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => {}
        Some(kind @ ("linear" | "yarn")) => {
            model.metadata.set("llama.rope.scaling.type", kind);
            model.metadata.set("llama.rope.scaling.factor", rope.positive("factor", None)?);
            if kind == "yarn" {
                model.metadata.set("llama.rope.scaling.original_context_length", original as u32);
                rope.only("beta_fast", &[32.into()])?;
                rope.only("beta_slow", &[1.into()])?;
                rope.only("truncate", &[true.into()])?;
                rope.only("attention_factor", &[])?;
                rope.only("mscale_all_dim", &[0.into()])?;
            }
        }
        Some("llama3") => {
            let factor = rope.positive("factor", None)?;
            let (low, high) = (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
            ensure!(low < high, "config.json: low_freq_factor must be below high_freq_factor");
            // A pair that turns `high` times in the original context keeps its speed; one under `low` is fully slowed.
            let divisor = |pair: usize| {
                let turns = original as f32 * base.powf(-2.0 * pair as f32 / head as f32) / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                1.0 / (kept + (1.0 - kept) / factor)
            };
            model.rope_freqs = (0..head / 2).map(divisor).collect();
        }
        Some(other) => {
            bail!("cannot convert a model with {} RoPE scaling, only linear, yarn and llama3", quoted(other))
        }
    }
    Ok(())
}
