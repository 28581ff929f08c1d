//! The tokenizer against llama.cpp's results, which `scripts/tokenizer_cases.py` records, and on bad vocabularies.

use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use unicode_normalization::is_nfc;

use super::{ChatTemplate, Tokenizer};
use crate::gguf::{Gguf, Value};

static RECORDED: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../tests/data/tokenizers.json")).unwrap());

fn read<T: DeserializeOwned>(json: &Json) -> T {
    serde_json::from_value(json.clone()).unwrap()
}

/// One of the recorded vocabularies, with some keys changed; null removes one.
pub fn vocabulary(name: &str, changes: &Json) -> Gguf {
    let mut keys: serde_json::Map<_, _> = read(&RECORDED["vocabularies"][name]);
    keys.extend(read::<serde_json::Map<_, _>>(changes));
    let mut gguf = Gguf::default();
    for (key, json) in &keys {
        let value: Value = match json {
            Json::Null => continue,
            Json::Bool(flag) => (*flag).into(),
            Json::Number(_) => read::<u32>(json).into(),
            Json::String(text) => text.as_str().into(),
            _ if json[0].is_f64() => read::<Vec<f32>>(json).into(),
            _ if json[0].is_number() => read::<Vec<i32>>(json).into(),
            _ => read::<Vec<String>>(json).into(),
        };
        gguf.metadata.set(&if key.contains('.') { key.clone() } else { format!("tokenizer.ggml.{key}") }, value);
    }
    gguf
}

/// llama.cpp takes the user-defined end texts for end tokens even where no template writes them.
fn tokenizer(name: &str, changes: Json) -> Tokenizer {
    Tokenizer::with_template(&vocabulary(name, &changes), Some("<|end|><|tool_response>")).unwrap()
}

/// One of the recorded vocabularies with more tokens, each with its type.
pub fn extended(name: &str, added: &[(&str, i32)], mut changes: Json) -> Gguf {
    let recorded = &RECORDED["vocabularies"][name];
    let mut append = |key: &str, more: Vec<Json>| {
        if let Some(items) = recorded[key].as_array() {
            changes[key] = [items.clone(), more].concat().into();
        }
    };
    append("tokens", added.iter().map(|&(text, _)| text.into()).collect());
    append("token_type", added.iter().map(|&(_, kind)| kind.into()).collect());
    append("scores", vec![0.5.into(); added.len()]);
    vocabulary(name, &changes)
}

pub fn id_of(tokenizer: &Tokenizer, text: &str) -> u32 {
    tokenizer.vocabulary.spelled.iter().position(|token| token == text).expect(text) as u32
}

/// A byte-level vocabulary of just these tokens.
fn bare(tokens: Json, merges: Json) -> Tokenizer {
    let unset = Json::Null;
    let keys = json!({"tokens": tokens, "merges": merges, "pre": "gpt-2",
        "token_type": unset, "bos_token_id": unset, "eos_token_id": unset});
    tokenizer("bytes", keys)
}

pub fn printed(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    String::from_utf8(ids.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect()).unwrap()
}

#[test]
fn ids_and_end_tokens_are_llama_cpps() {
    let texts: Vec<String> = read(&RECORDED["texts"]);
    for case in read::<Vec<Json>>(&RECORDED["cases"]) {
        let expected: Vec<Option<Vec<u32>>> = read(&case["ids"]);
        assert_eq!(expected.len(), texts.len());
        for keys in read::<Vec<Json>>(&case["variants"]) {
            let label = format!("{} {keys}", case["vocabulary"]);
            let tokenizer = tokenizer(case["vocabulary"].as_str().unwrap(), keys);
            assert_eq!(tokenizer.encode("", true).unwrap(), read::<Vec<u32>>(&case["start"]), "{label}");
            assert_eq!(tokenizer.end_tokens(), read::<Vec<u32>>(&case["ends"]), "{label}");
            for (text, ids) in texts.iter().zip(&expected).filter_map(|(text, ids)| Some((text, ids.as_ref()?))) {
                assert!(tokenizer.fewest_tokens(text) <= ids.len(), "{label} {text:?}");
                // llama.cpp does not normalise.
                if !tokenizer.splitter.composes || is_nfc(text) {
                    assert_eq!(&tokenizer.encode(text, false).unwrap(), ids, "{label} {text:?}");
                }
            }
        }
    }
}

#[test]
fn tokens_print_as_in_llama_cpp() {
    for name in ["bytes", "scored", "gemma"] {
        let tokenizer = tokenizer(name, json!({}));
        let hex = |id| tokenizer.bytes(id).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let all: Vec<String> = (0..tokenizer.len() as u32).map(hex).collect();
        assert_eq!(all, read::<Vec<String>>(&RECORDED["printed"][name]));
        assert_eq!(tokenizer.bytes(u32::MAX), b"");
    }
}

#[test]
fn only_an_added_space_is_dropped_from_an_answer() {
    for (add_space, opening) in [(true, ""), (false, " ")] {
        let space = tokenizer("scored", json!({"add_space_prefix": false})).encode(" ", false).unwrap()[0];
        let tokenizer = tokenizer("scored", json!({"add_space_prefix": add_space}));
        assert_eq!(tokenizer.opening_bytes(space), opening.as_bytes());
    }
}

#[test]
fn a_prompt_starts_with_one_bos() {
    let tokenizer = tokenizer("scored", json!({}));
    let text = tokenizer.encode("ab", false).unwrap();
    for prompt in ["ab", "<s>ab", "<s><s>ab"] {
        assert_eq!(tokenizer.encode(prompt, true).unwrap(), [&[1], &text[..]].concat());
    }
}

#[test]
fn long_runs_without_a_break_come_back_whole() {
    let patterns = ["default", "smollm", "llama-bpe", "qwen35", "gpt-4o"].map(|name| ("bytes", json!({"pre": name})));
    for (name, keys) in
        patterns.into_iter().chain([("scored", json!({"add_space_prefix": false})), ("gemma", json!({}))])
    {
        let tokenizer = tokenizer(name, keys);
        let text = [" ", "ab", "\n", "1", "!"].map(|run| run.repeat(50_000)).concat();
        assert!(printed(&tokenizer, &tokenizer.encode(&text, false).unwrap()) == text);
    }
}

#[test]
fn a_bad_vocabulary_is_refused_by_name() {
    let cases = [
        ("bytes", json!({"pre": "novel\n"}), r#"unsupported split pattern "novel\n""#),
        ("bytes", json!({"model": "t5"}), r#"unsupported tokenizer "t5""#),
        ("bytes", json!({"model": "bert"}), "the vocabulary has no [UNK]"),
        ("bytes", json!({"model": null}), "no tokenizer"),
        ("bytes", json!({"tokens": []}), "no vocabulary"),
        ("bytes", json!({"tokens": ["a".repeat(5000)]}), "token 0 is longer"),
        ("bytes", json!({"merges": null}), "no merges"),
        ("bytes", json!({"merges": ["a b", "ab"]}), "merge 1 of"),
        ("bytes", json!({"merges": [""]}), "merge 0 of"),
        ("bytes", json!({"token_type": [1]}), "token_type is shorter"),
        ("bytes", json!({"tokens": ["<0xZZ>"], "token_type": [6]}), "names no byte"),
        ("bytes", json!({"eos_token_id": 99999}), "eos_token_id is 99999"),
        ("bytes", json!({"bos_token_id": null, "add_bos_token": true}), "asks for a BOS"),
        ("scored", json!({"scores": [0.5]}), "scores is shorter"),
    ];
    for (name, changes, cause) in cases {
        let error = Tokenizer::new(&vocabulary(name, &changes)).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn duplicates_and_merges_of_unknown_tokens_do_no_harm() {
    let tokenizer = bare(json!(["a", "", "b", "a", "ab", "bb"]), json!(["b a", "x y", "a b", "b b", "a b", "a "]));
    assert_eq!(tokenizer.encode("abbba", false).unwrap(), [4, 5, 3]);
}

#[test]
fn text_without_a_token_is_an_error_and_not_dropped() {
    let error = bare(json!(["a"]), json!([])).encode("a\x04", false).unwrap_err();
    assert!(error.to_string().contains("byte 0x04"), "{error}");
    let characters = tokenizer("scored", json!({"tokens": ["<unk>", "<s>", "</s>"], "add_space_prefix": false}));
    assert!(characters.encode("é", false).unwrap_err().to_string().contains("byte 0xc3"));
}

#[test]
fn every_pair_of_a_large_alphabet_may_merge() {
    let alphabet = || ('\u{4e00}'..).take(260).map(String::from);
    let pairs = || alphabet().flat_map(|left| alphabet().map(move |right| [left.clone(), right]));
    let tokens: Vec<_> = alphabet().chain(pairs().map(|pair| pair.concat())).collect();
    let merges: Vec<_> = pairs().map(|pair| pair.join(" ")).collect();
    let text = tokens.concat();
    let tokenizer = tokenizer("gemma", json!({"tokens": tokens, "merges": merges, "token_type": null}));
    assert!(printed(&tokenizer, &tokenizer.encode(&text, false).unwrap()) == text);
}

#[test]
fn the_whole_merge_model_gives_the_ids_of_the_small_ones() {
    let texts: Vec<String> = read(&RECORDED["texts"]);
    for (name, pattern) in [("bytes", "gpt-2"), ("bytes", "llama-bpe"), ("scored", ""), ("gemma", "")] {
        let prepared = tokenizer(name, json!({"pre": pattern}));
        prepared.prepare().unwrap();
        for texts in texts.chunks(25) {
            let fresh = tokenizer(name, json!({"pre": pattern}));
            for text in texts {
                assert_eq!(prepared.encode(text, true).unwrap(), fresh.encode(text, true).unwrap(), "{name} {text:?}");
            }
        }
    }
    let narrow = bare(json!(["a"]), json!([]));
    narrow.prepare().unwrap();
    assert!(narrow.encode("ab", false).unwrap_err().to_string().contains("byte 0x62"));
}

#[test]
fn threads_can_share_a_tokenizer_and_a_template() {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<ChatTemplate>();
    let tokenizer = tokenizer("gemma", json!({}));
    let ids = tokenizer.encode("the ab", true).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!((0..30).all(|_| tokenizer.encode("the ab", true).unwrap() == ids)));
        }
    });
}

#[test]
fn only_qwen_composes_characters() {
    let decomposed = "\u{1112}\u{1161}\u{11ab} e\u{301}";
    for (pattern, expected) in
        [("qwen2", "한 é"), ("qwen35", "한 é"), ("llama-bpe", decomposed), ("stablelm2", decomposed)]
    {
        let tokenizer = tokenizer("bytes", json!({"pre": pattern}));
        assert_eq!(printed(&tokenizer, &tokenizer.encode(decomposed, false).unwrap()), expected);
    }
}

#[test]
fn mistral_puts_no_space_after_a_control_token() {
    let mistral = Tokenizer::new(&extended("scored", &[("[INST]", 3), ("[/INST]", 3)], json!({}))).unwrap();
    for (text, expected) in [("[INST] a[/INST] b</s>", " a b"), ("a[INST]b", " ab")] {
        assert_eq!(printed(&mistral, &mistral.encode(text, true).unwrap()), expected);
    }
    let llama = tokenizer("scored", json!({}));
    assert_eq!(printed(&llama, &llama.encode("a</s>b", true).unwrap()), " a b");
}

#[test]
fn llama_3_is_recognised_without_its_patterns_name() {
    let ids = |pattern: Json| {
        let gguf = extended("bytes", &[("<|begin_of_text|>", 3)], json!({"pre": pattern}));
        Tokenizer::new(&gguf).unwrap().encode(&read::<Vec<String>>(&RECORDED["texts"]).concat(), true).unwrap()
    };
    let expected = ids("llama-bpe".into());
    assert_eq!(expected[0], 1);
    assert_eq!(ids(Json::Null), expected);
    assert_eq!(ids("default".into()), expected);
}

#[test]
fn an_end_text_ends_an_answer_only_as_a_control_token_or_a_templates_marker() {
    for (kind, template, ends) in
        [(1, "", false), (4, "", false), (3, "", true), (1, "<eos>", true), (4, "<eos>", true)]
    {
        let gguf = extended("scored", &[("<eos>", kind)], json!({"tokenizer.chat_template": template}));
        let tokenizer = Tokenizer::new(&gguf).unwrap();
        let id = id_of(&tokenizer, "<eos>");
        assert_eq!(tokenizer.is_end(id), ends, "type {kind}, template {template:?}");
        assert_eq!(printed(&tokenizer, &[id]), if ends { "" } else { "<eos>" });
    }
}

#[test]
fn the_fewest_tokens_are_many_for_a_long_text_and_never_too_many() {
    assert!(tokenizer("bytes", json!({"pre": "qwen2"})).fewest_tokens(&"é ".repeat(1 << 20)) > 10_000);
    let phi = tokenizer("scored", json!({"general.name": "Phi-3"}));
    for text in ["<s>".repeat(999), format!("<|user|>{}", " ".repeat(999)), "<|endoftext|>".repeat(99)] {
        assert!(phi.fewest_tokens(&text) <= phi.encode(&text, true).unwrap().len());
    }
}
