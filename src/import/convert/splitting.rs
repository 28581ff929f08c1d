//! Recognises how a tokenizer.json cuts text into words, since a GGUF can only name the method.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::gguf::quoted;
use crate::text::split::{GPT2, GPT4O, LLAMA3, QWEN2, QWEN35, TEKKEN};

const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";

/// What stands for a space in a SentencePiece vocabulary.
pub const SPACE: &str = "▁";

/// The `tokenizer.ggml.pre` of a byte-level tokenizer. With `whole_words`, a word that is a token is not merged up to.
pub fn byte_level(normalizer: &Value, pre_tokenizer: &Value, whole_words: bool) -> Result<&'static str> {
    let normalizers = steps(normalizer);
    let pattern = pattern_name(pre_tokenizer, whole_words)?;
    match (&normalizers[..], pattern) {
        // The name of Qwen's pattern stands for its normalizer too.
        ([step], "stablelm2") if step["type"] == "NFC" => Ok("qwen2"),
        ([step], "qwen35") if step["type"] == "NFC" => Ok("qwen35"),
        ([], "qwen35") => bail!("cannot convert Qwen3.5's split pattern without its NFC normalizer"),
        ([step, ..], _) => bail!("cannot convert the normalizer {}", name(step)),
        ([], _) => Ok(pattern),
    }
}

fn pattern_name(pre_tokenizer: &Value, whole_words: bool) -> Result<&'static str> {
    let steps = steps(pre_tokenizer);
    let Some((last, splits)) = steps.split_last().filter(|(last, _)| last["type"] == "ByteLevel") else {
        bail!("cannot convert a BPE that has neither byte-level tokens nor byte fallback");
    };
    if last["add_prefix_space"] == true {
        bail!("cannot convert a byte-level BPE with add_prefix_space");
    }
    let mut patterns = splits.iter().map(|step| pattern(step)).collect::<Result<Vec<_>>>()?;
    patterns.extend((last["use_regex"] != false).then_some(GPT2));
    Ok(match (&patterns[..], whole_words) {
        ([GPT2], false) => "gpt-2",
        ([DIGIT, GPT2], false) => "smollm",
        ([LLAMA3], true) => "llama-bpe",
        ([LLAMA3], false) => "smaug-bpe",
        // Once numbers are cut out, it is all one how many digits the second pattern takes.
        ([THREE_DIGITS, second], _) if second.replace(r"|\p{N}+|", &format!("|{THREE_DIGITS}|")) == LLAMA3 => {
            "minicpm5"
        }
        ([QWEN2], false) => "stablelm2",
        ([QWEN35], false) => "qwen35",
        ([TEKKEN], true) => "tekken",
        ([GPT4O], _) => "gpt-4o",
        _ => bail!(
            "cannot convert the split pattern {} with ignore_merges {whole_words}",
            quoted(&patterns.join(" then "))
        ),
    })
}

fn pattern(step: &Value) -> Result<&str> {
    let keeps_matches = step["behavior"] == "Isolated" || step["behavior"] == "Removed" && step["invert"] == true;
    match step["pattern"]["Regex"].as_str() {
        Some(regex) if step["type"] == "Split" && keeps_matches => Ok(regex),
        _ if step["type"] == "Digits" && step["individual_digits"] == true => Ok(DIGIT),
        _ => bail!("cannot convert the pre-tokenizer {}", name(step)),
    }
}

/// Whether a SentencePiece-style tokenizer puts a space before the text.
pub fn adds_space(normalizer: &Value, pre_tokenizer: &Value) -> Result<bool> {
    let (mut adds, mut marks) = (false, false);
    for step in steps(normalizer).into_iter().chain(steps(pre_tokenizer)) {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == SPACE => adds = true,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == SPACE => marks = true,
            // Gemma's, which finds nothing once the spaces are replaced.
            Some("Split") if marks && step["pattern"]["String"] == " " => {}
            Some("Metaspace") if step["replacement"] == SPACE && step["split"] == false => {
                adds |= step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
                marks = true;
            }
            _ => bail!("cannot convert the step {} of a SentencePiece tokenizer", name(step)),
        }
    }
    if !marks {
        bail!("cannot convert a BPE with byte fallback that does not write spaces as {SPACE}");
    }
    Ok(adds)
}

/// A normalizer or a pre-tokenizer as a flat list.
pub fn steps(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn name(step: &Value) -> String {
    quoted(step["type"].as_str().unwrap_or_default())
}
