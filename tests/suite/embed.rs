//! Embeddings, against the references that `scripts/embedding_models.py` records.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use pudu::gguf::Gguf;
use pudu::text::Tokenizer;
use pudu::{Embedder, ErrorKind, Overflow, Pooling, Session, Settings};
use serde_json::{Value, json};

use crate::support::{Run, Scratch, command, pudu, tiny};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/tiny/embed");
pub const BERT: &str = "embed/bert";
/// Between unit vectors. Keys and values are rounded to f16, and llama.cpp's GELU is an approximation.
const TOLERANCE: f32 = 0.003;

fn recorded(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("{FOLDER}/{name}.json")).unwrap()).unwrap()
}

pub fn read<T: serde::de::DeserializeOwned>(json: &Value) -> T {
    serde_json::from_value(json.clone()).unwrap()
}

fn convert(scratch: &Scratch, folder: &str) -> String {
    pudu(["convert", folder, "--type", "f32", "-o", &scratch.path("model.gguf")]).ok();
    scratch.path("model.gguf")
}

/// A copy of a family's checkpoint, with one of its JSON files changed.
fn changed(scratch: &Scratch, family: &str, file: &str, change: impl FnOnce(&mut Value)) -> String {
    let copy = scratch.path("checkpoint");
    assert!(
        std::process::Command::new("cp")
            .args(["-rT", &format!("{FOLDER}/{family}"), &copy])
            .status()
            .unwrap()
            .success()
    );
    let mut json = recorded(&format!("{family}/{file}"));
    change(&mut json);
    std::fs::write(format!("{copy}/{file}.json"), json.to_string()).unwrap();
    copy
}

fn embed(flags: &[&str]) -> Run {
    Run::of(command(["embed", "-m", &tiny(BERT), "-t", "1", "-q"]).args(flags))
}

pub fn vector(text: &str) -> Vec<f32> {
    read(&embed(&["-p", text]).json())
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

fn each_family_matches(flags: &[&str]) {
    let recorded = recorded("vectors");
    let scratch = Scratch::new();
    let lines = scratch.file("texts", read::<Vec<String>>(&recorded["texts"]).join("\n"));
    for family in ["bert", "nomic-bert", "gemma-embedding", "qwen3"] {
        let model = convert(&scratch, &format!("{FOLDER}/{family}"));
        let got = Run::of(command(["embed", "-m", &model, "--prompts", &lines]).args(flags)).ok().records();
        for reference in ["sentence-transformers", "llama.cpp"] {
            let expected: Vec<Vec<f32>> = read(&recorded["families"][family][reference]);
            assert_eq!(got.len(), expected.len());
            for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
                let distance = distance(&read::<Vec<f32>>(got), expected);
                assert!(distance <= TOLERANCE, "{family} {flags:?}: text {index} is {distance} from {reference}");
            }
        }
    }
}

#[test]
fn each_family_converts_and_matches_both_references() {
    each_family_matches(&["-t", "2"]);
}

#[test]
fn on_opencl_each_family_matches_both_references() {
    // With the small batch, short texts take the kernels for few rows, and a long one makes the scratch grow.
    each_family_matches(&["-ngl", "99"]);
    each_family_matches(&["-ngl", "2", "-b", "16"]);
}

#[test]
fn wordpiece_gives_the_makers_ids() {
    let recorded = recorded("wordpiece");
    for (case, lowercase) in [("uncased", true), ("cased", false)] {
        let scratch = Scratch::new();
        let folder = changed(&scratch, "bert", "tokenizer", |json| json["normalizer"]["lowercase"] = lowercase.into());
        let tokenizer = Tokenizer::new(&Gguf::open(convert(&scratch, &folder).as_ref(), true).unwrap()).unwrap();
        for (index, text) in read::<Vec<String>>(&recorded["texts"]).iter().enumerate() {
            assert_eq!(json!(tokenizer.encode(text, true).unwrap()), recorded[case][index], "{case}: {text:?}");
        }
    }
}

#[test]
fn a_text_that_is_too_long_is_an_error_unless_it_may_be_cut() {
    let words = |count| "the ".repeat(count);
    embed(&["-p", &words(95)]).fails_with("97 tokens, more than the context of 96: see --truncate, -c");
    assert_eq!(
        embed(&["-p", &(words(94) + "ferry"), "--truncate"]).json(),
        embed(&["-p", &words(94), "-b", "1"]).json()
    );
    assert_eq!(embed(&["-p", &words(126), "-c", "0", "--json"]).json()["tokens"], 128);
    embed(&["-p", "a", "-c", "129"]).fails_with("can be 3 to 128 tokens");
}

#[test]
fn each_line_gets_a_line_and_a_faulty_one_an_error() {
    let scratch = Scratch::new();
    let long = json!({"id": 7, "prompt": "a ".repeat(200)});
    let lines =
        format!("\u{feff}{{\"prompt\": \"a\", \"id\": \"x\"}}\r\n\r\n{long}\nrain\n\"the ferry\"\n{{\"text\": \"a\"}}");
    let file = scratch.file("lines", lines);
    let run = embed(&["--prompts", &file]);
    run.fails_with("3 of 5 texts failed");
    let records = run.records();
    assert_eq!([&records[0], &records[3]].map(read::<Vec<f32>>), ["a", "the ferry"].map(vector));
    assert_eq!([1, 2, 4].map(|index| records[index]["line"].clone()), [3, 4, 6]);
    assert!(records[1]["id"] == 7 && records[1]["error"].as_str().unwrap().contains("--truncate"));
    let first = &embed(&["--prompts", &file, "--json"]).records()[0];
    assert_eq!(first, &json!({"line": 1, "id": "x", "tokens": 3, "embedding": records[0]}));
}

#[test]
fn a_line_from_a_pipe_is_answered_as_it_arrives() {
    let mut child = command(["embed", "-m", &tiny(BERT), "--prompts", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for text in ["the ferry", "{not JSON}"] {
        writeln!(child.stdin.as_ref().unwrap(), "{text}").unwrap();
        assert_eq!(serde_json::from_str::<Vec<f32>>(&answers.next().unwrap().unwrap()).unwrap(), vector(text));
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_model_of_the_other_kind_is_refused() {
    for flags in [&["-p", "a"][..], &["bench"], &["tune"]] {
        Run::of(command(flags).args(["-m", &tiny(BERT), "-q"]))
            .fails_with("gives vectors and no text: see `pudu embed`");
    }
    pudu(["embed", "-m", &tiny("arch/llama"), "-p", "a"]).fails_with("this is no embedding model");
    assert_eq!(Session::load(tiny(BERT), &Settings::default()).err().unwrap().kind(), ErrorKind::InvalidModel);
}

#[test]
fn any_pooling_can_be_asked_for() {
    let vectors = |pooling| {
        let mut settings = Settings::default();
        settings.pooling = Some(pooling);
        let mut embedder = Embedder::load(tiny("arch/llama"), &settings).unwrap();
        assert!(embedder.reader().read("", Overflow::Refuse).is_err());
        embedder.release();
        embedder.embed(&["1", "12"]).unwrap()
    };
    let [first, last, mean] = [Pooling::Cls, Pooling::Last, Pooling::Mean].map(vectors);
    // The model is causal.
    assert!([&first[1], &last[0], &mean[0]].iter().all(|&vector| *vector == first[0]));
    assert!(last[1] != first[1] && mean[1] != first[1] && mean[1] != last[1]);
    assert!((distance(&mean[1], &vec![0.0; mean[1].len()]) - 1.0).abs() < 1e-6);
}

#[test]
fn a_checkpoint_that_would_embed_otherwise_is_refused() {
    for (family, file, key, value, cause) in [
        ("bert", "1_Pooling/config", "pooling_mode", json!("max"), "pooling"),
        ("bert", "config", "position_embedding_type", json!("relative_key"), "position_embedding_type"),
        ("qwen3", "config", "model_type", json!("llama"), "sentence model of the llama family"),
        ("bert", "config", "hidden_act", json!("relu"), "hidden_act"),
        ("gemma-embedding", "2_Dense/config", "activation_function", json!("torch.nn.Tanh"), "activation"),
    ] {
        let scratch = Scratch::new();
        let folder = changed(&scratch, family, file, |json| json[key] = value);
        pudu(["convert", &folder, "--type", "f32", "-o", &scratch.path("model.gguf"), "-q"]).fails_with(cause);
    }
}

#[test]
fn json_lines_under_a_comment_are_not_taken_for_plain_texts() {
    let scratch = Scratch::new();
    let file = scratch.path("lines.jsonl");
    std::fs::write(&file, "# exported\n{\"prompt\": \"a\"}\n{braces}\n").unwrap();
    let run = pudu(["embed", "-m", &tiny(BERT), "--prompts", &file]);
    let records = run.records();
    assert_eq!(run.status, Some(1), "{run:?}");
    assert!(records[1]["error"].as_str().unwrap().contains("the first line is plain text"), "{run:?}");
    assert!(records[2].is_array(), "{run:?}");
}
