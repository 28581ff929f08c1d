//! `pudu convert` on a checkpoint of every family, against what transformers made of it, and on GGUF files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pudu::gguf::{Declaration, Gguf, Metadata, Tensor, Type, Writer};
use pudu::text::Tokenizer;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::Value;

use crate::support::{Case, Run, Scratch, pudu, read_npy, tiny};

/// A file of `models/checkpoints`, which `scripts/check-convert` writes.
#[derive(Deserialize)]
struct Checkpoint {
    name: String,
    config: Value,
    tensors: Layout,
    tokenizer: String,
    texts: Vec<String>,
    token_ids: Vec<Vec<u32>>,
    ids: Vec<u32>,
    /// One of each `stride`, for `ids`. An assistant has none by itself.
    logits: Vec<f32>,
    stride: usize,
    tolerance: f32,
    adapter: Option<Adapter>,
}

#[derive(Deserialize)]
struct Adapter {
    config: Value,
    tensors: Layout,
    logits: Vec<f32>,
}

type Layout = BTreeMap<String, (Dtype, Vec<usize>)>;

fn checkpoints() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models/checkpoints")
}

/// The script makes the same values.
fn seeded(name: &str, dtype: Dtype, shape: &[usize]) -> Vec<u8> {
    let count: usize = shape.iter().product();
    let seed = crc32fast::hash(name.as_bytes());
    let stir = |bits: u32, factor: u32| bits.wrapping_mul(factor) ^ bits.wrapping_mul(factor) >> 15;
    let mut bytes = Vec::new();
    for at in 0..count {
        let bits = [0x9e37_79b1, 0x85eb_ca6b, 0xc2b2_ae35].into_iter().fold(seed.wrapping_add(at as u32), stir);
        let unit = f64::from(bits) / 2f64.powi(32);
        let value = match shape {
            _ if name.ends_with("_scale_inv") => (0.5 + unit) / 8.0,
            [] | [_] => 0.3 + 0.8 * unit,
            &[.., row] => (2.0 * unit - 1.0) * (3.0 / row as f64).sqrt(),
        };
        match dtype {
            Dtype::I64 => bytes.extend(((at * 5 % count) as i64).to_le_bytes()),
            Dtype::F8_E4M3 => bytes.push(bits as u8 & 0xbf),
            Dtype::U8 if name.ends_with("_scales") => bytes.push(121 + (bits % 3) as u8),
            Dtype::U8 => bytes.push(bits as u8),
            _ => bytes.extend((value as f32).to_le_bytes()),
        }
    }
    bytes
}

fn weights(layout: &Layout) -> Vec<u8> {
    let data: Vec<_> = layout.iter().map(|(name, (dtype, shape))| seeded(name, *dtype, shape)).collect();
    let views = (layout.iter().zip(&data))
        .map(|((name, (dtype, shape)), data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

impl Checkpoint {
    fn read(path: &Path) -> Checkpoint {
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    fn named(name: &str) -> Checkpoint {
        Checkpoint::read(&checkpoints().join(format!("{name}.json")))
    }

    fn save(&self) -> Scratch {
        let folder = Scratch::new();
        folder.file("config.json", self.config.to_string());
        folder.file("tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": "<|end|>"}"#);
        let tokenizer = checkpoints().join(format!("tokenizers/{}.json", self.tokenizer));
        folder.file("tokenizer.json", fs::read(tokenizer).unwrap());
        folder.file("model.safetensors", weights(&self.tensors));
        folder
    }

    /// The folder, and its `model.gguf`.
    fn converted(&self, kind: &str) -> (Scratch, Gguf) {
        let folder = self.save();
        let gguf = converted(&folder.path(""), kind, &folder.path("model.gguf"));
        (folder, gguf)
    }

    #[track_caller]
    fn check(&self, folder: &Scratch, flags: &[&str], expected: &[f32]) {
        let logits = logits(&folder.path("model.gguf"), &self.ids, flags);
        let error = distance(&logits.into_iter().step_by(self.stride).collect::<Vec<_>>(), expected);
        assert!(error <= self.tolerance, "{} {flags:?} is off by {error}", self.name);
    }
}

fn convert(source: &str, kind: &str, out: &str) -> Run {
    pudu(["convert", source, "--type", kind, "-o", out])
}

#[track_caller]
fn converted(source: &str, kind: &str, out: &str) -> Gguf {
    convert(source, kind, out).ok();
    Gguf::open(out.as_ref(), false).unwrap()
}

fn logits(model: &str, ids: &[u32], flags: &[&str]) -> Vec<f32> {
    let scratch = Scratch::new();
    let ids = ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    pudu(
        ["logits", "-m", model, "--ids", &ids, "-c", "256", "-t", "1", "-o", &scratch.path("out.npy")]
            .iter()
            .chain(flags),
    )
    .ok();
    read_npy(scratch.path("out.npy").as_ref())
}

/// Relative to the length of `expected`.
fn distance(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let squares: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.dims.iter().product()];
    tensor.kind.decode(&tensor.data, &mut values);
    values
}

#[test]
fn every_family_has_the_logits_and_the_ids_of_transformers() {
    let paths = fs::read_dir(checkpoints()).unwrap().map(|entry| entry.unwrap().path());
    let all: Vec<_> = paths.filter(|path| path.is_file()).map(|path| Checkpoint::read(&path)).collect();
    assert!(all.len() > 30);
    for checkpoint in all {
        let (folder, gguf) = checkpoint.converted("f32");
        let tokenizer = Tokenizer::new(&gguf).unwrap();
        let ids: Vec<_> = checkpoint.texts.iter().map(|text| tokenizer.encode(text, true).unwrap()).collect();
        assert_eq!(ids, checkpoint.token_ids, "{}", checkpoint.name);
        if !checkpoint.name.contains("assistant") {
            checkpoint.check(&folder, &[], &checkpoint.logits);
        }
    }
}

#[test]
fn an_adapter_has_the_logits_of_peft() {
    for checkpoint in ["llama", "gpt2", "gemma2", "qwen35"].map(Checkpoint::named) {
        let (base, _) = checkpoint.converted("f32");
        let Adapter { config, tensors, logits } = checkpoint.adapter.as_ref().unwrap();
        let folder = Scratch::new();
        let mut config = config.clone();
        config["base_model_name_or_path"] = base.path("").into();
        folder.file("adapter_config.json", config.to_string());
        folder.file("adapter_model.safetensors", weights(tensors));
        let out = folder.path("lora.gguf");
        convert(&folder.path(""), "f16", &out).ok();
        checkpoint.check(&base, &["--lora", &out], logits);

        config["use_dora"] = true.into();
        folder.file("adapter_config.json", config.to_string());
        convert(&folder.path(""), "f16", &out).fails_with("use_dora");
    }
}

#[test]
fn a_converted_assistant_drafts_for_its_target() {
    let (target, _) = Checkpoint::named("gemma4").converted("f32");
    let (assistant, gguf) = Checkpoint::named("gemma4-assistant-sparse").converted("f32");
    assert_eq!(values(gguf.tensor("masked_embd_ordering").unwrap())[..3], [0.0, 5.0, 10.0]);
    let run = ["-m", &target.path("model.gguf"), "-no-cnv", "-p", "the", "-n", "8", "--temp", "0", "-t", "1"];
    let drafted = pudu(run.into_iter().chain(["-md", &assistant.path("model.gguf")])).ok();
    assert_eq!(drafted.stdout, pudu(run).ok().stdout);
}

#[test]
fn qwen35s_block_for_drafts_is_kept_if_it_was_saved() {
    let mut checkpoint = Checkpoint::named("qwen35");
    let (_, gguf) = checkpoint.converted("f32");
    let sizes = |gguf: &Gguf| {
        ["block_count", "nextn_predict_layers"].map(|key| gguf.metadata.uint(&format!("qwen35.{key}")).unwrap())
    };
    assert_eq!(sizes(&gguf), [Some(3), Some(1)]);
    for (name, source, shift) in [
        ("nextn.eh_proj", "fc", 0.0),
        ("nextn.enorm", "pre_fc_norm_embedding", 1.0),
        ("nextn.hnorm", "pre_fc_norm_hidden", 1.0),
        ("nextn.shared_head_norm", "norm", 1.0),
        ("attn_q_norm", "layers.0.self_attn.q_norm", 1.0),
    ] {
        let source = format!("mtp.{source}.weight");
        let stored = seeded(&source, Dtype::F32, &checkpoint.tensors[&source].1);
        let expected: Vec<_> = stored.as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw) + shift).collect();
        assert_eq!(values(gguf.tensor(&format!("blk.2.{name}.weight")).unwrap()), expected, "{name}");
    }
    checkpoint.tensors.retain(|name, _| !name.starts_with("mtp."));
    assert_eq!(sizes(&checkpoint.converted("f32").1), [Some(2), None]);
}

#[test]
fn experts_are_quantised_and_their_router_is_not() {
    let names = ["ffn_gate_inp.weight", "ffn_up_exps.weight", "ffn_down_exps.weight", "ffn_down_exps.bias"];
    let kinds = |gguf: &Gguf| names.map(|name| gguf.tensor(&format!("blk.1.{name}")).unwrap().kind.name());
    for (name, expected) in
        [("gpt-oss", ["F32", "Q5_0", "Q8_0", "F32"]), ("gpt-oss-mxfp4", ["F32", "MXFP4", "MXFP4", "F32"])]
    {
        let checkpoint = Checkpoint::named(name);
        let (_, direct) = checkpoint.converted("q4_k_m");
        assert_eq!(kinds(&direct), expected);
        let (folder, _) = checkpoint.converted("f32");
        let again = converted(&folder.path("model.gguf"), "q4_k_m", &folder.path("again.gguf"));
        assert!(direct.tensors().zip(again.tensors()).all(|(a, b)| a.kind == b.kind && *a.data == *b.data));
    }
}

#[test]
fn a_gguf_keeps_its_metadata_and_nearly_its_weights_in_each_mix() {
    let scratch = Scratch::new();
    let source = Gguf::open(tiny("type/q6_k").as_ref(), false).unwrap();
    for (kind, main, error) in [("q4_k_m", Type::Q4_K, 0.09), ("Q5_K_M", Type::Q5_K, 0.045), ("q6_k", Type::Q6_K, 0.0)]
    {
        let gguf = converted(&tiny("type/q6_k"), kind, &scratch.path("out.gguf"));
        let mut kept = source.metadata.iter().filter(|(key, _)| *key != "general.file_type");
        assert!(kept.all(|(key, value)| gguf.metadata.get(key) == Some(value)));
        assert_eq!(gguf.tensor("blk.0.ffn_up.weight").unwrap().kind, main);
        for tensor in source.tensors() {
            let distance = distance(&values(gguf.tensor(&tensor.name).unwrap()), &values(tensor));
            assert!(distance <= if tensor.dims.len() == 1 { 0.0 } else { error }, "{kind} {}: {distance}", tensor.name);
        }
    }
}

#[test]
fn a_split_gguf_becomes_one_and_no_part_is_overwritten() {
    let scratch = Scratch::new();
    let source = Gguf::open(tiny("arch/llama").as_ref(), false).unwrap();
    let tensors: Vec<_> = source.tensors().collect();
    let mut parts = Vec::new();
    for (number, tensors) in (0u16..).zip(tensors.chunks(tensors.len().div_ceil(2))) {
        let mut metadata = if number == 0 { source.metadata.clone() } else { Metadata::default() };
        metadata.set("split.no", number);
        metadata.set("split.count", 2u16);
        let declare =
            |&Tensor { ref name, ref dims, kind, .. }| Declaration { name: name.clone(), dims: dims.clone(), kind };
        let declarations: Vec<_> = tensors.iter().copied().map(declare).collect();
        let mut writer = Writer::new(Vec::new(), &metadata, &declarations).unwrap();
        tensors.iter().for_each(|tensor| writer.write(&tensor.data).unwrap());
        parts.push(scratch.file(&format!("m-0000{}-of-00002.gguf", number + 1), writer.finish().unwrap()));
    }
    for part in &parts {
        convert(&parts[0], "q8_0", part).fails_with("input");
    }
    let whole = scratch.path("whole.gguf");
    assert!(converted(&parts[0], "f32", &whole).metadata.get("split.count").is_none());
    let case = Case::named("arch/llama");
    let expected = read_npy(&Path::new(&tiny(&case.name)).with_extension("npy"));
    assert!(f64::from(distance(&logits(&whole, &case.ids, &[]), &expected)) <= case.tolerance);
}

#[test]
fn a_file_that_is_no_source_is_named() {
    let folder = Checkpoint::named("gpt2").save();
    let out = folder.path("out.gguf");
    convert(&folder.path("model.safetensors"), "f16", &out).fails_with("give the folder");
    convert(&folder.path("missing.gguf"), "f16", &out).fails_with("missing.gguf: No such file");
    convert(&folder.file("notes.txt", "some words"), "f16", &out).fails_with("GGUF");
}
