//! Turns tokenizer.json and the files beside it into a GGUF's `tokenizer` keys.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::EMBEDDING;
use super::config::{Config, read_json, read_text};
use super::input::Input;
use super::splitting::{self, SPACE};
use super::table::Description;
use crate::gguf::{self, Metadata, quoted};
use crate::text;

/// The marks of Gemma 4's thoughts and calls, which llama.cpp's parser finds only if they are printed.
const GEMMA4_SHOWN: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];

/// The numbers of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy)]
pub enum Role {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

#[derive(Deserialize)]
struct Tokenizer {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// A list in a Unigram model, which is refused by its name and not by a parsing error.
    vocab: Value,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    byte_fallback: bool,
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn halves(&self) -> (&str, &str) {
        match self {
            Merge::Joined(both) => both.split_once(' ').unwrap_or((both, "")),
            Merge::Pair(left, right) => (left, right),
        }
    }
}

#[derive(Deserialize)]
pub struct AddedToken {
    pub id: u64,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    rstrip: bool,
}

pub fn add(input: &Input, generation: &Config, model: &mut Description) -> Result<()> {
    let folder = input.folder;
    let embedding = model.tensors.iter().find(|wanted| wanted.name == EMBEDDING);
    let size = embedding.context("the model has no embedding")?.dims[1];
    let is_gemma4 = model.architecture.starts_with("gemma4");
    let metadata = &mut model.metadata;
    let mut tokenizer: Tokenizer = read_json(folder, "tokenizer.json")?.context("it has no tokenizer.json")?;
    let settings = input.file("tokenizer_config.json")?;
    // Tokens that were added in fine-tuning are at times listed only here.
    let listed: HashMap<String, Value> = settings.get("added_tokens_decoder")?.unwrap_or_default();
    let listed = listed.iter().filter_map(|(id, token)| {
        Some(AddedToken {
            id: id.parse().ok()?,
            content: token["content"].as_str()?.into(),
            special: token["special"] == true,
            rstrip: token["rstrip"] == true,
        })
    });
    tokenizer.added_tokens.splice(0..0, listed);
    let texts = add_tokens(&tokenizer, size, is_gemma4, metadata).context("tokenizer.json")?;
    let strips = tokenizer.model.byte_fallback && tokenizer.added_tokens.iter().any(|token| token.rstrip);
    model.name_needs = (strips && model.architecture == "phi3").then_some("phi-3");

    let older_settings = input.file("special_tokens_map.json")?;
    let id_of = |text: &str| texts.iter().position(|token| token == text).map(|id| id as u32);
    // The tokenizer's own choice, which is the one that its template means, and then the model's.
    let ids = |role: &str| -> Vec<u32> {
        let named = [&settings, &older_settings].into_iter().find_map(|place| place.value(&format!("{role}_token")));
        let named = named.and_then(|token| id_of(token.as_str().or(token["content"].as_str())?));
        let numbered = [generation, &input.whole, &input.text]
            .into_iter()
            .find_map(|place| place.value(&format!("{role}_token_id")));
        let numbered = numbered.map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let numbered = numbered.into_iter().flatten().filter_map(Value::as_u64).filter(|&id| id < texts.len() as u64);
        named.into_iter().chain(numbered.map(|id| id as u32).filter(|&id| Some(id) != named)).collect()
    };
    let leading = splitting::steps(&tokenizer.post_processor)
        .iter()
        .find_map(|step| id_of(step["single"][0]["SpecialToken"]["id"].as_str()?));
    let first = |role| ids(role).first().copied();
    let mut ends = ids("eos");
    // Those that every reader knows by their text need no key, and give way if the keys run out.
    let kinds = metadata.ints("tokenizer.ggml.token_type")?.unwrap_or_default();
    let is_known = |id: u32| kinds[id as usize] == Role::Control as i64 && text::ends_answer(&texts[id as usize]);
    while let Some(known) = (1..ends.len()).rfind(|&at| ends.len() > 3 && is_known(ends[at])) {
        ends.remove(known);
    }
    ensure!(ends.len() <= 3, "it has {} end tokens, and a GGUF holds three", ends.len());
    let others = [("bos", leading.or(first("bos"))), ("unknown", first("unk")), ("padding", first("pad"))];
    for (key, id) in
        ["eos", "eot", "eom"].into_iter().zip(ends).chain(others.into_iter().filter_map(|(key, id)| Some((key, id?))))
    {
        metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id);
    }
    // Gemma 4 needs one, which its early tokenizers leave to the template.
    let adds_bos = settings.get("add_bos_token")?.unwrap_or(leading.is_some()) || is_gemma4 && first("bos").is_some();
    metadata.set("tokenizer.ggml.add_bos_token", adds_bos);

    if let Some(template) = chat_template(input, &settings)? {
        metadata.set("tokenizer.chat_template", template);
    }
    Ok(())
}

/// Sets the tokens and how they are found, and gives their texts. There are `size`: one for each embedding.
fn add_tokens(tokenizer: &Tokenizer, size: usize, is_gemma4: bool, metadata: &mut Metadata) -> Result<Vec<String>> {
    let Tokenizer { model, normalizer, pre_tokenizer, .. } = tokenizer;
    let kind = model.kind.as_deref().unwrap_or("BPE");
    let Some(vocabulary) = model.vocab.as_object().filter(|_| kind == "BPE") else {
        bail!("cannot convert a {} tokenizer, only a BPE with its vocabulary", quoted(kind));
    };
    let affixed = [&model.continuing_subword_prefix, &model.end_of_word_suffix]
        .into_iter()
        .flatten()
        .any(|affix| !affix.is_empty());
    ensure!(!affixed, "cannot convert a BPE with a subword prefix or an end-of-word suffix");

    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), Role::Unused)).collect();
    let role = |text: &str, otherwise| match text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(digits) if model.byte_fallback && digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok() => {
            Role::Byte
        }
        _ if model.byte_fallback && model.unk_token.as_deref() == Some(text) => Role::Unknown,
        _ => otherwise,
    };
    for (text, id) in vocabulary {
        let token = id.as_u64().and_then(|id| tokens.get_mut(id as usize));
        *token.with_context(|| format!("token {} is outside the model's {size}", quoted(text)))? =
            (text.clone(), role(text, Role::Normal));
    }
    for AddedToken { id, content, special, .. } in &tokenizer.added_tokens {
        // A padding token is often added with no embedding; the model can neither read nor write it.
        let Some(token) = tokens.get_mut(*id as usize) else { continue };
        // Some models forget to mark their turn markers as special.
        *token = match *special || content.starts_with("<|") && content.ends_with("|>") {
            true if is_gemma4 && GEMMA4_SHOWN.contains(&content.as_str()) => (content.clone(), Role::UserDefined),
            true => (content.clone(), role(content, Role::Control)),
            false if model.byte_fallback && !is_gemma4 => {
                (content.replace(SPACE, " "), role(content, Role::UserDefined))
            }
            false => (content.clone(), Role::UserDefined),
        };
    }

    let merges = model.merges.iter().map(Merge::halves);
    let listed = || merges.clone().map(|(left, right)| format!("{left} {right}")).collect::<gguf::Value>();
    if model.byte_fallback && is_gemma4 {
        ensure!(!splitting::adds_space(normalizer, pre_tokenizer)?, "cannot convert a Gemma 4 that adds a space");
        metadata.set("tokenizer.ggml.model", "gemma4");
        metadata.set("tokenizer.ggml.add_space_prefix", false);
        metadata.set("tokenizer.ggml.merges", listed());
    } else if model.byte_fallback {
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.add_space_prefix", splitting::adds_space(normalizer, pre_tokenizer)?);
        // SentencePiece merges into the best-scoring token first, so a score is the rank of the first merge that makes it.
        let ranks: HashMap<_, _> =
            merges.enumerate().rev().map(|(rank, (left, right))| ([left, right].concat(), rank)).collect();
        let scores = tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&model.merges.len()) as f32));
        metadata.set("tokenizer.ggml.scores", scores.collect::<gguf::Value>());
    } else {
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", splitting::byte_level(normalizer, pre_tokenizer, model.ignore_merges)?);
        metadata.set("tokenizer.ggml.merges", listed());
    }
    metadata.set("tokenizer.ggml.token_type", tokens.iter().map(|&(_, role)| role as i32).collect::<gguf::Value>());
    let texts: Vec<_> = tokens.into_iter().map(|(text, _)| text).collect();
    metadata.set("tokenizer.ggml.tokens", texts.clone());
    Ok(texts)
}

/// As in transformers, a file of its own wins over the entry, and of several the one named "default".
fn chat_template(input: &Input, settings: &Config) -> Result<Option<String>> {
    let processor = input.file("chat_template.json")?;
    let entry = match processor.value("chat_template").or(settings.value("chat_template")) {
        Some(Value::Array(several)) => several.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
        single => single,
    };
    Ok(read_text(input.folder, "chat_template.jinja")?.or(entry.and_then(Value::as_str).map(str::to_owned)))
}
