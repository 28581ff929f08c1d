//! LoRA adapters: against llama.cpp, against merged weights, and what is refused.

use std::collections::BTreeMap;

use pudu::gguf::{Declaration, Gguf, Metadata, Type, Writer};

use crate::support::{Run, Scratch, answer, generation, pudu, read_npy, tiny};

type Tensors = Vec<(String, Vec<usize>, Vec<f32>)>;

const IDS: &str = "5,17,200,33,91,7,120,64,3,250,18,77,140,9,61,222,48,101";

fn write(path: &str, metadata: &Metadata, tensors: &Tensors) {
    let declare = |(name, dims, _): &(String, Vec<usize>, _)| Declaration {
        name: name.clone(),
        dims: dims.clone(),
        kind: Type::F32,
    };
    let declarations: Vec<_> = tensors.iter().map(declare).collect();
    let mut writer = Writer::new(std::fs::File::create(path).unwrap(), metadata, &declarations).unwrap();
    tensors.iter().for_each(|(.., values)| writer.write(bytemuck::cast_slice(values)).unwrap());
    writer.finish().unwrap();
}

fn adapter_for(architecture: &str) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.type", "adapter");
    metadata.set("general.architecture", architecture);
    metadata.set("adapter.type", "lora");
    metadata
}

fn logits(model: &str, ids: &str, flags: &[&str]) -> Vec<f32> {
    let scratch = Scratch::new();
    let out = scratch.path("out.npy");
    pudu([&["logits", "-m", model, "--ids", ids, "-c", "256", "-o", &out], flags].concat()).ok();
    read_npy(out.as_ref())
}

/// The worst of so many rows.
fn error(got: &[f32], expected: &[f32], rows: usize) -> f32 {
    assert_eq!(got.len(), expected.len());
    let row = |(got, expected): (&[f32], &[f32])| {
        let distance: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (distance / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
    };
    got.chunks(got.len() / rows).zip(expected.chunks(got.len() / rows)).map(row).max_by(f32::total_cmp).unwrap()
}

/// A line of `models/tiny/lora/cases.jsonl`.
#[derive(serde::Deserialize)]
struct Case {
    name: String,
    tolerance: f32,
    ids: Vec<u32>,
    adapters: BTreeMap<String, f32>,
}

/// Gives each case's logits for each of the `placements`.
pub fn hold_against_llama_cpp(placements: &[&[&str]]) -> Vec<Vec<Vec<f32>>> {
    let check = |line: &str| {
        let case: Case = serde_json::from_str(line).unwrap();
        let ids = Vec::from_iter(case.ids.iter().map(u32::to_string)).join(",");
        let scaled = case.adapters.iter().map(|(name, scale)| format!("{}:{scale}", tiny(&format!("lora/{name}"))));
        let scaled = Vec::from_iter(scaled).join(",");
        let stem = case.name.rsplit('/').next().unwrap();
        let expected = read_npy(tiny(&format!("lora/{stem}")).replace(".gguf", ".npy").as_ref());
        let run = |flags: &&[&str]| {
            let got = logits(&tiny(&case.name), &ids, &[&["--lora-scaled", &scaled], *flags].concat());
            let error = error(&got, &expected, case.ids.len());
            assert!(error <= case.tolerance, "{} {flags:?} is off by {error}", case.name);
            got
        };
        placements.iter().map(run).collect()
    };
    include_str!("../../models/tiny/lora/cases.jsonl").lines().map(check).collect()
}

#[test]
fn the_cpu_has_the_logits_of_llama_cpp_and_the_same_bits_in_any_batch() {
    let placements: [&[&str]; 3] =
        [&["-ngl", "0", "-t", "1"], &["-ngl", "0", "-b", "1"], &["-ngl", "0", "-b", "7", "-t", "3"]];
    for runs in hold_against_llama_cpp(&placements) {
        assert!(runs.iter().all(|run| *run == runs[0]));
    }
}

#[test]
fn opencl_has_the_logits_of_llama_cpp() {
    hold_against_llama_cpp(&[&["-ngl", "99"], &["-ngl", "99", "-b", "1"], &["-ngl", "2", "-b", "7"]]);
}

/// Writes an adapter for every matrix and norm of a tiny model, and the model with that added to its weights.
fn adapter_and_merged(name: &str, scratch: &Scratch) -> [String; 2] {
    const RANK: usize = 2;
    let gguf = Gguf::open(tiny(name).as_ref(), true).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |count: usize, size: f32| Vec::from_iter((0..count).map(|_| size * (rng.f32() - 0.5)));
    let mut adapter = Tensors::new();
    let mut merged = Tensors::new();
    for tensor in gguf.tensors() {
        let mut values = vec![0.0; tensor.dims.iter().product()];
        tensor.kind.decode(&tensor.data, &mut values);
        merged.push((tensor.name.clone(), tensor.dims.clone(), values));
    }
    if gguf.tensor("output.weight").is_none() {
        let (_, dims, values) = merged.iter().find(|(name, ..)| name == "token_embd.weight").unwrap();
        merged.push(("output.weight".into(), dims.clone(), values.clone()));
    }
    for (name, dims, values) in &mut merged {
        if name.ends_with("norm.weight") {
            values.iter_mut().zip(random(dims[0], 0.2)).for_each(|(value, change)| *value += change);
            adapter.push((name.clone(), dims.clone(), values.clone()));
        }
        let &[columns, rows] = &dims[..] else { continue };
        if name.contains("conv.") || name.contains("conv1d") {
            continue;
        }
        let down = random(RANK * columns, 2.0 / (columns as f32).sqrt());
        let up = random(rows * RANK, 1.0);
        for (at, value) in values.iter_mut().enumerate() {
            *value += (0..RANK).map(|k| up[at / columns * RANK + k] * down[k * columns + at % columns]).sum::<f32>();
        }
        let halves = if name.ends_with("token_embd.weight") {
            let turned = (0..down.len()).map(|at| down[at % RANK * columns + at / RANK]).collect();
            [(vec![RANK, rows], up), (vec![RANK, columns], turned)]
        } else {
            [(vec![columns, RANK], down), (vec![RANK, rows], up)]
        };
        adapter.extend(
            ["a", "b"].iter().zip(halves).map(|(half, (dims, values))| (format!("{name}.lora_{half}"), dims, values)),
        );
    }
    let paths = ["adapter.gguf", "merged.gguf"].map(|name| scratch.path(name));
    write(&paths[0], &adapter_for(gguf.metadata.string("general.architecture").unwrap().unwrap()), &adapter);
    write(&paths[1], &gguf.metadata, &merged);
    paths
}

fn hold_against_merged_weights(families: &[&str], placement: &[&str]) {
    for family in families {
        let name = format!("arch/{family}");
        let scratch = Scratch::new();
        let [adapter, merged] = adapter_and_merged(&name, &scratch);
        let expected = logits(&merged, IDS, &["-ngl", "0", "-t", "1"]);
        let [plain, adapted] = [&["-ngl", "0"][..], &[placement, &["--lora", &adapter]].concat()[..]]
            .map(|flags| error(&logits(&tiny(&name), IDS, &[flags, &["-t", "1"]].concat()), &expected, 18));
        assert!(plain > 0.1 && adapted < 0.005, "{family}: {plain} without the adapter, and {adapted} with it");
    }
}

#[test]
fn on_the_cpu_every_kind_of_layer_acts_as_with_merged_weights() {
    hold_against_merged_weights(&["gpt2", "qwen2", "phi3", "lfm2", "qwen35", "gemma4"], &["-ngl", "0"]);
}

/// The last of the 18 tokens has a pass of its own, as in decoding.
#[test]
fn on_opencl_every_kind_of_layer_acts_as_with_merged_weights() {
    hold_against_merged_weights(&["gpt2", "qwen35", "gemma4"], &["-ngl", "99", "-b", "17"]);
}

#[test]
fn a_prompt_cache_serves_only_the_adapters_that_made_it() {
    let scratch = Scratch::new();
    let cache = scratch.path("cache");
    let adapter = tiny("lora/llama-all");
    let choices: [&[&str]; 4] =
        [&[], &["--lora", &adapter], &["--lora-scaled", &adapter, "1"], &["--lora-scaled", &adapter, "-1"]];
    let reused = choices.map(|flags| {
        let flags = [flags, &["-p", "a prompt that is worth keeping"]].concat();
        let cached = answer("arch/llama", &[&flags[..], &["--prompt-cache", &cache]].concat());
        assert_eq!(cached["text"], answer("arch/llama", &flags)["text"]);
        cached["cached_tokens"] != 0
    });
    assert_eq!(reused, [false, false, true, false]);
}

#[test]
fn a_draft_model_goes_without_the_adapters() {
    let flags = ["-p", "abc", "--lora", &tiny("lora/llama-all")];
    let drafted = answer("arch/llama", &[&flags[..], &["-md", &tiny("arch/qwen2")]].concat());
    assert_eq!(drafted["text"], answer("arch/llama", &flags)["text"]);
}

#[test]
fn what_cannot_be_applied_is_refused() {
    let scratch = Scratch::new();
    let path = scratch.path("adapter.gguf");
    let tensor = |name: &str, dims: &[usize]| (name.to_owned(), dims.to_vec(), vec![1.0; dims.iter().product()]);
    let pair = |name: &str, columns, rows| {
        vec![tensor(&format!("{name}.lora_a"), &[columns, 2]), tensor(&format!("{name}.lora_b"), &[2, rows])]
    };
    let query = pair("blk.1.attn_q.weight", 64, 64);
    let mut damaged = query.clone();
    damaged[1].2[5] = f32::NAN;
    let with = |key: &str, value: &str| {
        let mut metadata = adapter_for("lfm2");
        metadata.set(key, value);
        metadata
    };
    let mut wild = adapter_for("lfm2");
    wild.set("adapter.lora.alpha", 1e30f32);
    let usual = || adapter_for("lfm2");
    for (metadata, tensors, cause) in [
        (with("general.type", "model"), query.clone(), "this is not a LoRA adapter"),
        (with("adapter.type", "control"), query.clone(), "of type \"control\" is not supported"),
        (with("adapter.alora.invocation_tokens", ""), query.clone(), "aLoRA"),
        (wild, query.clone(), "adapter.lora.alpha is not a number up to"),
        (adapter_for("qwen2"), query.clone(), "for another model: a \"qwen2\", not a \"lfm2\""),
        (usual(), pair("blk.9.attn_q.weight", 64, 64), "this one has no tensor \"blk.9.attn_q.weight\""),
        (usual(), pair("blk.1.attn_q.weight", 32, 64), "has shape [32, 2], and this one needs [64, 2]"),
        (usual(), query[..1].to_vec(), "has only one of"),
        (usual(), damaged, "not finite"),
        (usual(), vec![tensor("blk.1.attn_q.weight", &[64, 64])], "replaces all of"),
        (usual(), pair("blk.0.shortconv.conv.weight", 3, 64), "\"blk.0.shortconv.conv.weight\" is not supported"),
        (usual(), Vec::new(), "has no tensors"),
    ] {
        write(&path, &metadata, &tensors);
        let run = Run::of(&mut generation("arch/lfm2", &["-p", "a", "--lora", &path]));
        run.fails_with(cause);
        assert!(run.stderr.contains("adapter.gguf"), "{run:?}");
    }
    Run::of(&mut generation("arch/lfm2", &["-p", "a", "--lora-scaled", &path, "1e30"])).fails_with("between -1000 and");
    let flags = ["-p", "a", "--lora-scaled", &format!("{path}:1"), "--prompt-cache", &path];
    Run::of(&mut generation("arch/lfm2", &flags)).fails_with("would replace the input");
}
