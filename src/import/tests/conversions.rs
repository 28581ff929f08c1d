use std::fs;
use std::path::Path;

use anyhow::Result;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::checkpoint::{Files, Source, VOCABULARY, WIDTH, weight};
use super::{Tasks, assert_fails};
use crate::gguf::Gguf;
use crate::import::FileType;
use crate::quant::Type;
use crate::text::Tokenizer;
use crate::text::split::{LLAMA3, QWEN2, TEKKEN};

fn save(files: &Files) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, data)| fs::write(folder.path().join(name), data).unwrap());
    folder
}

fn convert_to(folder: &Path, kind: FileType, out: &Path) -> Result<()> {
    crate::import::convert(folder.to_str().unwrap(), kind, out, &mut Tasks::default())
}

/// The result always has to load, and a failure has to leave no file.
fn convert_files(files: &Files, kind: FileType) -> Result<Gguf> {
    let folder = save(files);
    let out = folder.path().join("out.gguf");
    convert_to(folder.path(), kind, &out)
        .inspect_err(|_| assert_eq!(fs::read_dir(&folder).unwrap().count(), files.len()))?;
    let gguf = Gguf::open(&out, false).unwrap();
    crate::arch::load(&gguf).unwrap();
    Ok(gguf)
}

fn convert(source: Source) -> Result<Gguf> {
    convert_files(&source.files(), FileType::F32)
}

fn llama_with(file: &'static str, changes: Value) -> Result<Gguf> {
    convert(Source::llama(WIDTH).with(file, changes))
}

fn values(gguf: &Gguf, name: &str) -> Vec<f32> {
    let tensor = gguf.tensor(name).unwrap();
    let mut values = vec![0.0; tensor.dims.iter().product()];
    tensor.kind.decode(&tensor.data, &mut values);
    values
}

fn shown(gguf: &Gguf, key: &str) -> String {
    gguf.metadata.get(key).unwrap_or_else(|| panic!("no {key}")).to_string()
}

#[test]
fn query_and_key_rows_are_paired_for_rope_in_every_float_type() {
    let paired = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];
    let rows =
        |order: &[usize]| order.iter().flat_map(|row| (row * WIDTH..).take(WIDTH)).map(weight).collect::<Vec<_>>();
    for (dtype, shards) in [(Dtype::BF16, 1), (Dtype::F16, 2), (Dtype::F32, 3)] {
        let mut source =
            Source { dtype, shards, ..Source::llama(WIDTH) }.with("config.json", json!({"attention_bias": true}));
        for (name, len) in [("q", 32), ("k", 16), ("v", 16), ("o", WIDTH)] {
            source.shapes.insert(format!("model.layers.0.self_attn.{name}_proj.bias"), vec![len]);
        }
        let gguf = convert(source).unwrap();
        assert_eq!(values(&gguf, "blk.0.attn_q.weight")[..16 * WIDTH], rows(&paired));
        assert_eq!(values(&gguf, "blk.0.attn_k.weight"), rows(&paired));
        assert_eq!(values(&gguf, "blk.0.attn_k.bias"), paired.map(weight));
        assert_eq!(values(&gguf, "blk.0.attn_v.weight"), rows(&Vec::from_iter(0..16)));
    }
}

#[test]
fn gpt2s_matrices_are_transposed_and_its_embeddings_are_not() {
    let gguf = convert(Source::gpt2()).unwrap();
    assert_eq!(values(&gguf, "blk.0.attn_qkv.weight")[WIDTH..][..3], [1, 97, 193].map(weight));
    assert_eq!(values(&gguf, "blk.0.attn_output.weight")[..3], [0, 32, 64].map(weight));
    assert_eq!(values(&gguf, "position_embd.weight")[..3], [0, 1, 2].map(weight));
}

#[test]
fn the_head_is_finer_than_q4_0_and_odd_rows_stay_floats() {
    let kinds = |source: Source, kind, names: [&str; 3]| {
        let gguf = convert_files(&source.files(), kind).unwrap();
        names.map(|name| gguf.tensor(&format!("{name}.weight")).unwrap().kind)
    };
    let layers = ["token_embd", "blk.0.ffn_up", "blk.0.ffn_down"];
    assert_eq!(kinds(Source::llama(WIDTH), FileType::Q4_0, layers), [Type::Q8_0, Type::Q4_0, Type::F16]);
    assert_eq!(kinds(Source::llama(256), FileType::Q8_0, layers), [Type::Q8_0, Type::Q8_0, Type::F16]);
    let mut untied = Source::llama(256).with("config.json", json!({"tie_word_embeddings": false}));
    untied.shapes.insert("lm_head.weight".into(), vec![VOCABULARY, 256]);
    assert_eq!(
        kinds(untied, FileType::Q4_0, ["token_embd", "output", "output_norm"]),
        [Type::Q4_0, Type::Q6_K, Type::F32]
    );
    let embeddings = ["token_embd", "position_embd", "blk.0.ffn_up"];
    assert_eq!(kinds(Source::gpt2(), FileType::F16, embeddings), [Type::F16, Type::F32, Type::F16]);
}

/// The layers are those that llama-quantize picks.
#[test]
fn a_k_mix_gives_more_bits_to_the_values_of_some_layers() {
    let deep = |width| {
        let mut source = Source::llama(width).with("config.json", json!({"num_hidden_layers": 16}));
        for (name, shape) in source.shapes.clone() {
            source.shapes.extend((1..16).map(|layer| (name.replace(".0.", &format!(".{layer}.")), shape.clone())));
        }
        source.files()
    };
    for (width, file_type, usual, finer) in [
        (256, FileType::Q4_K_M, Type::Q4_K, Type::Q6_K),
        (256, FileType::Q5_K_M, Type::Q5_K, Type::Q6_K),
        (WIDTH, FileType::Q4_K_M, Type::Q5_0, Type::Q8_0),
        (WIDTH, FileType::Q5_K_M, Type::Q5_1, Type::Q8_0),
    ] {
        let gguf = convert_files(&deep(width), file_type).unwrap();
        let kind = |name: &str| gguf.tensor(&format!("{name}.weight")).unwrap().kind;
        let favoured: Vec<_> = (0..16).filter(|layer| kind(&format!("blk.{layer}.attn_v")) == finer).collect();
        assert_eq!(favoured, [0, 1, 4, 7, 10, 13, 14, 15]);
        assert_eq!(["token_embd", "blk.0.attn_q", "blk.2.attn_v"].map(kind), [finer, usual, usual]);
    }
}

#[test]
fn a_head_that_differs_from_the_embedding_is_kept_although_it_is_said_to_be_tied() {
    let mut source = Source::llama(WIDTH);
    source.shapes.insert("lm_head.weight".into(), vec![VOCABULARY, WIDTH]);
    let mut files = source.files();
    let weights = files.get_mut("model.safetensors").unwrap();
    // The head's name is the first, and so is its data.
    let start = 8 + u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize;
    weights[start..start + 2].copy_from_slice(&half::bf16::from_f32(9.0).to_le_bytes());
    let gguf = convert_files(&files, FileType::F32).unwrap();
    assert_eq!(["token_embd.weight", "output.weight"].map(|name| values(&gguf, name)[0]), [0.0, 9.0]);
}

#[test]
fn a_tied_head_may_be_saved_under_either_name() {
    for keep_embedding in [true, false] {
        let mut source = Source::llama(WIDTH);
        source.shapes.insert("lm_head.weight".into(), vec![VOCABULARY, WIDTH]);
        source.shapes.retain(|name, _| keep_embedding || !name.contains("embed_tokens"));
        assert!(convert(source).unwrap().tensor("output.weight").is_none());
    }
}

#[test]
fn rope_scaling_is_carried_over() {
    // In 1,000 positions the four pairs turn 159, 15.9, 1.59 and 0.16 times.
    let rope = json!({
        "rope_type": "llama3", "rope_theta": 10000, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 1000,
    });
    let divisors = values(&llama_with("config.json", json!({"rope_parameters": rope})).unwrap(), "rope_freqs.weight");
    assert_eq!(
        divisors.iter().map(|divisor| format!("{divisor:.4}")).collect::<Vec<_>>(),
        ["1.0000", "1.0000", "3.3609", "8.0000"]
    );

    let rope = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 512});
    let gguf = llama_with("config.json", json!({"rope_scaling": rope, "rope_theta": 500000})).unwrap();
    let keys = ["scaling.type", "scaling.factor", "scaling.original_context_length", "freq_base"];
    assert_eq!(keys.map(|key| shown(&gguf, &format!("llama.rope.{key}"))), ["yarn", "4.0", "512", "500000.0"]);
}

#[test]
fn a_model_that_would_convert_wrong_is_refused_by_name() {
    for (changes, phrase) in [
        (json!({"model_type": "mixtral"}), "mixtral"),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"quantization_config": {}}), "quantised already"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}), "beta_fast"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_hidden_layers": 2}), "layers.1.input_layernorm"),
        (json!({"tie_word_embeddings": false}), "lm_head.weight"),
        (json!({"intermediate_size": 64}), "[48, 32]"),
        (json!({"vocab_size": 3}), "outside the model's 3"),
    ] {
        assert_fails(llama_with("config.json", changes), phrase);
    }
    let mut source = Source::llama(WIDTH);
    source.shapes.insert("model.layers.0.self_attn.q_norm.weight".into(), vec![8]);
    assert_fails(convert(source), "q_norm");
    assert_fails(convert(Source { dtype: Dtype::I32, ..Source::llama(WIDTH) }), "I32");
    assert_fails(convert(Source::gpt2().with("config.json", json!({"activation_function": "relu"}))), "relu");
}

#[test]
fn a_tokenizer_that_would_convert_wrong_is_refused_by_name() {
    for (changes, phrase) in [
        (json!({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}), "Unigram"),
        (json!({"normalizer": {"type": "Lowercase"}}), "Lowercase"),
        (json!({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true}}), "add_prefix_space"),
        (json!({"pre_tokenizer": {"type": "Whitespace"}}), "neither byte-level"),
        (json!({"pre_tokenizer": split_by("[a-z]+")}), "[a-z]+"),
    ] {
        assert_fails(llama_with("tokenizer.json", changes), phrase);
    }
}

fn split_by(pattern: &str) -> Value {
    json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
    ]})
}

#[test]
fn the_split_pattern_is_recognised() {
    let digits = json!({"pretokenizers": [{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}]});
    for (pre_tokenizer, ignore_merges, name) in [
        (json!({"type": "ByteLevel"}), false, "gpt-2"),
        (digits, false, "smollm"),
        (split_by(LLAMA3), true, "llama-bpe"),
        (split_by(LLAMA3), false, "smaug-bpe"),
        (split_by(QWEN2), false, "stablelm2"),
        (split_by(TEKKEN), true, "tekken"),
    ] {
        let mut source = Source::llama(WIDTH).with("tokenizer.json", json!({"pre_tokenizer": pre_tokenizer}));
        source.json.get_mut("tokenizer.json").unwrap()["model"]["ignore_merges"] = ignore_merges.into();
        let gguf = convert(source).unwrap();
        assert_eq!(shown(&gguf, "tokenizer.ggml.pre"), name);
        assert_eq!(Tokenizer::new(&gguf).unwrap().encode("ba ab<think>", true).unwrap(), [1, 0, 4, 7]);
    }
}

#[test]
fn qwens_pattern_comes_with_nfc() {
    let changes = json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": split_by(QWEN2)});
    assert_eq!(shown(&llama_with("tokenizer.json", changes).unwrap(), "tokenizer.ggml.pre"), "qwen2");
}

#[test]
fn a_sentencepiece_tokenizer_merges_in_the_order_of_its_merges() {
    let vocab = json!({"<unk>": 0, "<s>": 1, "<0x0A>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6, "ab": 7});
    let gguf = llama_with("tokenizer.json", json!({
        "added_tokens": [{"id": 0, "content": "<unk>", "special": true}, {"id": 1, "content": "<s>", "special": true}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab, "merges": ["a b", "▁ a"]},
    }))
    .unwrap();
    assert_eq!(gguf.metadata.ints("tokenizer.ggml.token_type").unwrap().unwrap(), [2, 3, 6, 1, 1, 1, 1, 1, 5, 5, 5, 5]);
    assert_eq!(Tokenizer::new(&gguf).unwrap().encode("ab a\n", true).unwrap(), [1, 3, 7, 6, 2]);
}

#[test]
fn end_tokens_the_template_and_sampling_come_from_the_files_beside_the_tokenizer() {
    let added = json!({"8": {"content": "<|im_end|>", "special": true}, "99": {"content": "<pad>", "special": true}});
    let templates = json!([{"name": "tools", "template": "other"}, {"name": "default", "template": "listed"}]);
    let settings =
        json!({"eos_token": {"content": "<|turn|>"}, "chat_template": templates, "added_tokens_decoder": added});
    let generation = json!({"eos_token_id": [8, 5, 6, 7], "temperature": 0.5});
    let mut files =
        Source::llama(WIDTH).with("tokenizer_config.json", settings).with("generation_config.json", generation).files();
    let gguf = convert_files(&files, FileType::F32).unwrap();
    let tokenizer = Tokenizer::new(&gguf).unwrap();
    assert_eq!(Vec::from_iter((0..12).filter(|&id| tokenizer.is_end(id))), [5, 6, 7, 8]);
    let keys = ["tokenizer.ggml.eos_token_id", "tokenizer.chat_template", "general.sampling.temp"];
    assert_eq!(keys.map(|key| shown(&gguf, key)), ["6", "listed", "0.5"]);

    files.insert("chat_template.json".into(), json!({"chat_template": "the processor's"}).to_string().into());
    assert_eq!(shown(&convert_files(&files, FileType::F32).unwrap(), "tokenizer.chat_template"), "the processor's");

    files.insert("chat_template.jinja".into(), "\u{feff}of its own".into());
    files.get_mut("config.json").unwrap().splice(0..0, "\u{feff}".bytes());
    assert_eq!(shown(&convert_files(&files, FileType::F32).unwrap(), "tokenizer.chat_template"), "of its own");
}

#[test]
fn damaged_weights_are_named() {
    let files = Source::llama(WIDTH).files();
    let whole = &files["model.safetensors"];
    for (damaged, phrase) in [
        (whole[..whole.len() - 1].to_vec(), format!("{} of {} bytes", whole.len() - 1, whole.len())),
        (whole[..20].to_vec(), "cut short".into()),
        (Vec::new(), "not a safetensors file".into()),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS".into()),
        ([&whole[..whole.len() - 2], &half::bf16::NAN.to_le_bytes()].concat(), "NaN".into()),
    ] {
        let mut files = files.clone();
        files.insert("model.safetensors".into(), damaged);
        assert_fails(convert_files(&files, FileType::Q8_0), &phrase);
    }
}

#[test]
fn the_input_is_never_overwritten() {
    let files = Source::llama(WIDTH).files();
    let (folder, elsewhere) = (save(&files), tempfile::tempdir().unwrap());
    let link = elsewhere.path().join("link.gguf");
    std::os::unix::fs::symlink(folder.path().join("model.safetensors"), &link).unwrap();
    for out in [folder.path().join("model.safetensors"), folder.path().join("./config.json"), link] {
        assert_fails(convert_to(folder.path(), FileType::F16, &out), "one of the model's own files");
    }
    assert!(files.iter().all(|(name, data)| fs::read(folder.path().join(name)).unwrap() == *data));
}
