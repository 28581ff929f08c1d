//! Turns the tokenizer.json of a BERT into a GGUF's `tokenizer` keys.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::config::Config;
use super::input::Input;
use super::splitting::SPACE;
use super::table::Description;
use super::vocabulary::{AddedToken, Role};
use super::{EMBEDDING, sentence};
use crate::gguf::{Value, quoted};

pub fn add(input: &Input, model: &mut Description) -> Result<()> {
    let tokenizer = Config::read(input.folder, "tokenizer.json")?.context("it has no tokenizer.json")?;
    let section = |key| tokenizer.section(key).map(Option::unwrap_or_default);
    let pieces = section("model")?;
    pieces.only("type", &["WordPiece".into()])?;
    pieces.only("continuing_subword_prefix", &["##".into()])?;
    pieces.only("max_input_chars_per_word", &[100.into()])?;
    section("pre_tokenizer")?.only("type", &["BertPreTokenizer".into()])?;
    let normalizer = section("normalizer")?;
    ensure!(normalizer.has("type"), "tokenizer.json: cannot convert a WordPiece without BERT's normalizer");
    normalizer.only("type", &["BertNormalizer".into()])?;
    normalizer.only("clean_text", &[true.into()])?;
    normalizer.only("handle_chinese_chars", &[true.into()])?;

    let embedding = model.tensors.iter().find(|wanted| wanted.name == EMBEDDING);
    let size = embedding.context("the model has no embedding")?.dims[1];
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), Role::Unused)).collect();
    let vocabulary: BTreeMap<String, usize> = pieces.get("vocab")?.context("tokenizer.json has no vocabulary")?;
    for (text, id) in vocabulary {
        // A GGUF marks the pieces that start a word.
        let spelled = text.strip_prefix("##").map_or_else(|| format!("{SPACE}{text}"), String::from);
        let outside = || format!("tokenizer.json: token {} is outside the model's {size}", quoted(&text));
        *tokens.get_mut(id).with_context(outside)? = (spelled, Role::Normal);
    }
    for AddedToken { id, content, special, .. } in tokenizer.get::<Vec<_>>("added_tokens")?.unwrap_or_default() {
        let Some(token) = tokens.get_mut(id as usize) else { continue };
        *token = if special { (content, Role::Control) } else { (format!("{SPACE}{content}"), Role::UserDefined) };
    }

    let metadata = &mut model.metadata;
    let unknown = pieces.get::<String>("unk_token")?;
    let unknown = tokens.iter().position(|(text, _)| Some(text) == unknown.as_ref()).map(|id| id as u32);
    let [cls, sep] = sentence::frame(tokenizer.value("post_processor"))?;
    for (key, id) in [("unknown", unknown), ("bos", cls), ("cls", cls), ("seperator", sep)] {
        let id = id.with_context(|| format!("tokenizer.json has no {key} token"))?;
        metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id);
    }
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.token_type", tokens.iter().map(|&(_, role)| role as i32).collect::<Value>());
    metadata.set("tokenizer.ggml.tokens", tokens.into_iter().map(|(text, _)| text).collect::<Value>());

    // As in transformers, tokenizer_config.json wins. sentence-transformers may lower the case before either.
    let settings = input.file("tokenizer_config.json")?;
    settings.only("tokenize_chinese_chars", &[true.into()])?;
    let lowercase = settings.get("do_lower_case")?.or(normalizer.get("lowercase")?).unwrap_or(true);
    let strip_accents = settings.get("strip_accents")?.or(normalizer.get("strip_accents")?).unwrap_or(lowercase);
    let is_lowered_first = input.file(sentence::SETTINGS)?.flag("do_lower_case")?;
    metadata.set("tokenizer.ggml.normalizer.lowercase", lowercase || is_lowered_first);
    metadata.set("tokenizer.ggml.normalizer.strip_accents", strip_accents);
    Ok(())
}
