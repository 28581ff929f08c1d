//! What loading makes of a file. The logits of what it accepts are tested in `tests/suite`.

use std::path::Path;

use super::*;
use crate::gguf::{Declaration, Metadata, Value, Writer};
use crate::model::{Attention, KeyValueSource, Mixer};
use crate::quant::Type;

/// One of the tiny models, open for changes.
struct Edit {
    family: String,
    metadata: Metadata,
    tensors: Vec<(Declaration, Vec<u8>)>,
}

impl Edit {
    fn of(name: &str) -> Edit {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("models/tiny/arch/{name}.gguf"));
        let gguf = Gguf::open(&path, true).unwrap();
        let tensors = gguf.tensors().map(|tensor| {
            (
                Declaration { name: tensor.name.clone(), dims: tensor.dims.clone(), kind: tensor.kind },
                tensor.data.to_vec(),
            )
        });
        Edit { family: family(&gguf).unwrap().name.into(), tensors: tensors.collect(), metadata: gguf.metadata }
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Edit {
        let prefix = if key.starts_with("general.") { String::new() } else { format!("{}.", self.family) };
        self.metadata.set(&(prefix + key), value);
        self
    }

    fn without(mut self, ending: &str) -> Edit {
        self.tensors.retain(|(tensor, _)| !tensor.name.ends_with(ending));
        let mut kept = Metadata::default();
        for (key, value) in self.metadata.iter().filter(|(key, _)| !key.ends_with(ending)) {
            kept.set(key, value.clone());
        }
        Edit { metadata: kept, ..self }
    }

    fn with(self, name: &str, values: &[f32]) -> Edit {
        let mut edit = self.without(name);
        let declaration = Declaration { name: name.into(), dims: vec![values.len()], kind: Type::F32 };
        edit.tensors.push((declaration, bytemuck::cast_slice(values).to_vec()));
        edit
    }

    fn load(&self) -> Result<Model> {
        let declarations: Vec<_> = self.tensors.iter().map(|(declaration, _)| declaration.clone()).collect();
        let mut writer = Writer::new(Vec::new(), &self.metadata, &declarations)?;
        self.tensors.iter().try_for_each(|(_, data)| writer.write(data))?;
        load(&Gguf::from_bytes(writer.finish()?.into())?)
    }
}

fn attention(model: &mut Model, layer: usize) -> &mut Attention {
    let Mixer::Attention(attention) = &mut model.layers[layer].mixer else { panic!("layer {layer} is recurrent") };
    attention
}

fn yarn() -> Edit {
    let edit = Edit::of("qwen2").set("rope.scaling.type", "yarn").set("rope.scaling.factor", 4f32);
    edit.set("rope.scaling.original_context_length", 4096u32)
        .set("rope.freq_base", 1e4f32)
        .set("rope.dimension_count", 16u32)
}

fn rotations(edit: Edit) -> Vec<(Vec<f64>, f32)> {
    edit.load().unwrap().ropes.into_iter().map(|rope| (rope.frequencies, rope.magnitude)).collect()
}

#[test]
fn ollamas_names_give_gemmas_bases() {
    let bare = || Edit::of("gemma3").without("rope.freq_base").without("rope.freq_base_swa");
    let ours = rotations(bare().set("rope.freq_base", 1e6f32).set("rope.freq_base_swa", 300f32));
    assert_eq!(rotations(bare().set("rope.global.freq_base", 1e6f32).set("rope.local.freq_base", 300f32)), ours);
    assert!(rotations(bare()).iter().zip(&ours).all(|(usual, set)| usual != set));
}

#[test]
fn yarn_blends_where_its_keys_say() {
    // Pair i turns 4096 / (2 pi 10^(i/2)) times: 652, 206, 65, 21, 6.5, 2.1, 0.65 and 0.21.
    let cases = [
        (yarn(), [0.0, 0.0, 0.0, 0.25, 0.5, 0.75, 1.0, 1.0]),
        (
            yarn().set("rope.scaling.yarn_beta_fast", 8f32).set("rope.scaling.yarn_beta_slow", 4f32),
            [0.0, 0.0, 0.0, 0.0, 0.5, 1.0, 1.0, 1.0],
        ),
        (yarn().set("rope.scaling.beta_fast", 128f32), [0.0, 0.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.0]),
        (yarn().set("rope.scaling.yarn_ext_factor", 0f32), [1.0; 8]),
    ];
    for (edit, shares) in cases {
        let (frequencies, _) = rotations(edit).remove(0);
        for (pair, (frequency, share)) in (0..).zip(frequencies.into_iter().zip(shares)) {
            let expected = 10f64.powf(-f64::from(pair) / 2.0) * (1.0 - 0.75 * share);
            assert!((frequency / expected - 1.0).abs() < 1e-9, "pair {pair} of {shares:?}");
        }
    }
}

#[test]
fn yarn_that_is_not_truncated_blends_between_the_pairs() {
    let (frequencies, _) = rotations(yarn().set("rope.scaling.yarn_truncate", false)).remove(0);
    // From pair 2.618 to pair 5.628.
    let shares = [2, 3, 5, 6].map(|pair| (1.0 - frequencies[pair] * 10f64.powf(pair as f64 / 2.0)) / 0.75);
    assert_eq!(shares.map(|share| (share * 1000.0).round()), [0.0, 127.0, 791.0, 1000.0]);

    let as_gpt_oss = || {
        let edit = Edit::of("gemma4").set("rope.scaling.type", "yarn").set("rope.scaling.factor", 32f32);
        edit.set("rope.scaling.original_context_length", 4096u32).set("rope.freq_base", 150_000f32)
    };
    assert_eq!(rotations(as_gpt_oss()), rotations(as_gpt_oss().set("rope.scaling.yarn_truncate", false)));
    assert_ne!(rotations(as_gpt_oss()), rotations(as_gpt_oss().set("rope.scaling.yarn_truncate", true)));
}

#[test]
fn a_mixture_needs_no_dense_width_and_its_experts_are_views() {
    let model = Edit::of("../variant/gpt-oss-odd").without("gpt-oss.feed_forward_length").load().unwrap();
    let [first, second] = [0, 1].map(|index| model.layers[0].experts().unwrap().each[index].up.weight.data());
    assert_eq!(first.as_ptr_range().end, second.as_ptr());
}

#[test]
fn keys_that_change_nothing_are_accepted() {
    let edit = yarn().set("attention.max_alibi_bias", 0f32).set("rope.scaling.finetuned", true);
    let edit = edit.set("rope.scaling.yarn_ext_factor", -1f32).set("rope.scaling.yarn_attn_factor", 1f32);
    assert_eq!(rotations(edit.set("attention.sliding_window", 4u32).set("rope.freq_scale", 1f32)), rotations(yarn()));
}

#[test]
fn what_would_run_wrong_is_refused_by_name() {
    let llama = || Edit::of("llama");
    let gemma4 = || Edit::of("gemma4");
    let experts = || Edit::of("../variant/lfm2moe");
    let cases = [
        (llama().set("rope.novel\n", 1u32), r#"metadata "llama.rope.novel\n" is not supported"#),
        (llama().set("attention.max_alibi_bias", 8f32), "max_alibi_bias"),
        (llama().set("attention.scale", 0.5f32), "attention.scale"),
        (llama().set("rope.freq_scale", 0.5f32), "rope.freq_scale"),
        (yarn().set("rope.scaling.yarn_log_multiplier", 1f32), "yarn_log_multiplier"),
        (yarn().set("rope.scaling.yarn_attn_factor", 0.8f32), "yarn_attn_factor"),
        (Edit::of("qwen3").set("attention.sliding_window", 4u32), "attention.sliding_window"),
        (Edit::of("gemma3").set("rope.global.freq_base", 77f32), "disagree"),
        (llama().set("general.architecture", "mamba\u{1b}"), r#"architecture "mamba\u{1b}" is not supported"#),
        (llama().set("general.architecture", "clip"), "vision projector"),
        (llama().set("general.type", "adapter"), "LoRA adapter"),
        (llama().without(".weight"), "holds no weights"),
        (llama().set("expert_count", 8u32), "mixture of 8 experts"),
        (llama().set("pooling_type", 4u32), "this is a reranker"),
        (experts().set("expert_used_count", 6u32), "the number of chosen experts is 6"),
        (experts().set("expert_count", 4u32), "ffn_gate_inp.weight has shape [32, 5]"),
        (experts().set("expert_count", 2000u32), "over the limit of 1024"),
        (experts().set("expert_gating_func", 3u32), "neither 1 (softmax) nor 2"),
        (experts().set("expert_weights_scale", 2.5f32), "expert_weights_scale calls for"),
        (experts().without("exp_probs_b.bias"), "blk.1.exp_probs_b.bias is missing"),
        (llama().set("rope.scaling.type", "dynamic"), r#"RoPE scaling "dynamic" is not supported"#),
        (llama().set("rope.scaling.type", "longrope"), "rope_factors_long.weight is missing"),
        (llama().with("blk.0.attn_q_norm.weight", &[1.0; 16]), r#""blk.0.attn_q_norm.weight" is unknown to the llama"#),
        (llama().set("block_count", 1u32), r#""blk.1.attn_norm.weight" is unknown"#),
        (llama().set("block_count", 3u32), "tensor blk.2.attn_q.weight is missing"),
        (llama().set("block_count", 2000u32), "over the limit of 1024"),
        (llama().set("attention.value_length", 8u32), "value heads of length 8"),
        (llama().set("attention.head_count", 0u32), "head_count is 0"),
        (llama().set("attention.head_count_kv", vec![2u32]), "has 1 values, and 2 are needed"),
        (llama().set("embedding_length", u64::MAX), "outside the limits"),
        (llama().set("feed_forward_length", 64u32), "has shape [64, 96], but the metadata calls for [64, 64]"),
        (llama().set("context_length", 0u32), "the context length is 0"),
        (llama().set("rope.dimension_count", 18u32), "cannot rotate 18 values of a head of 16"),
        (llama().set("rope.freq_base", f32::NAN), "llama.rope.freq_base is NaN"),
        (llama().with("rope_freqs.weight", &[0.0; 8]), "angles that are not finite"),
        (llama().with("output_norm.weight", &[f32::INFINITY; 64]), "output_norm.weight has values that are not finite"),
        (llama().without("attn_v.weight"), "blk.0.attn_v.weight is missing"),
        (llama().without("rms_epsilon"), "layer_norm_rms_epsilon is missing"),
        (Edit::of("qwen3").with("rope_freqs.weight", &[1.0; 16]), "unknown to the qwen3 family"),
        (Edit::of("granite").set("logit_scale", 0f32), "the logit scale is inf"),
        (Edit::of("qwen35").set("ssm.inner_size", 128u32), "128 values in 4 heads"),
        (gemma4().set("attention.shared_kv_layers", 5u32), "layer 1 has no earlier cache"),
        (gemma4().set("attention.head_count_kv", vec![1u32, 1, 1, 1, 1, 2]), "other heads or another window"),
        (gemma4().without("rope_freqs.weight"), "rope_freqs.weight is missing"),
    ];
    for (edit, wanted) in cases {
        let message = format!("{:#}", edit.load().err().unwrap_or_else(|| panic!("accepted, not {wanted:?}")));
        assert!(message.contains(wanted), "{message:?} lacks {wanted:?}");
    }
}

#[test]
fn prediction_layers_are_skipped() {
    let edit = Edit::of("qwen35").set("block_count", 5u32).set("nextn_predict_layers", 1u32);
    let edit = edit.with("blk.4.nextn.enorm.weight", &[1.0; 64]).with("blk.4.attn_norm.weight", &[1.0; 64]);
    assert_eq!(edit.load().unwrap().layers.len(), 4);
    assert!(edit.with("blk.5.attn_norm.weight", &[1.0; 64]).load().is_err());
}

#[test]
fn gemma4_without_value_weights_uses_its_key_weights() {
    let mut model = Edit::of("gemma4").without("blk.1.attn_v.weight").load().unwrap();
    let KeyValueSource::Own(own) = &attention(&mut model, 1).source else { panic!("layer 1 has a cache") };
    assert_eq!(own.key.weight.data().as_ptr(), own.value.weight.data().as_ptr());
}

#[test]
fn gemma3_of_62_layers_scales_by_its_width() {
    let mut edit = Edit::of("gemma3").set("block_count", 62u32);
    let first: Vec<_> = edit.tensors.iter().filter(|(tensor, _)| tensor.name.starts_with("blk.0.")).cloned().collect();
    for (layer, (tensor, data)) in (7..62).flat_map(|layer| first.iter().map(move |tensor| (layer, tensor))) {
        let name = tensor.name.replace("blk.0.", &format!("blk.{layer}."));
        edit.tensors.push((Declaration { name, ..tensor.clone() }, data.clone()));
    }
    assert_eq!(attention(&mut edit.load().unwrap(), 0).scale, 0.25);
}

#[test]
fn validation_catches_a_family_that_builds_a_wrong_model() {
    type Spoil = fn(&mut Model);
    let faults: [(&str, Spoil); 10] = [
        ("llama", |model| model.width += 1),
        ("llama", |model| model.ropes.clear()),
        ("llama", |model| model.ropes[0].frequencies.push(1.0)),
        ("llama", |model| attention(model, 0).kv_heads = 0),
        ("llama", |model| attention(model, 0).gated = true),
        ("llama", |model| attention(model, 0).source = KeyValueSource::Shared(1)),
        ("gpt2", |model| model.trained_context += 1),
        ("phi3", |model| model.ropes[0].long = Some((64, vec![1.0]))),
        ("gemma4", |model| model.embedding.per_layer = None),
        ("gemma4", |model| attention(model, 5).source = KeyValueSource::Shared(4)),
    ];
    for (number, (name, spoil)) in faults.into_iter().enumerate() {
        let mut model = Edit::of(name).load().unwrap();
        spoil(&mut model);
        assert!(model.validate().is_err(), "fault {number} passed");
    }
}
