//! The tokenizer that a GGUF file describes.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::merge::{Merger, Merges};
use super::special::{Fragment, Specials};
use super::split::{self, Splitter, Whole};
use super::vocabulary::{Kind, Packed, Spelling, Vocabulary};
use super::wordpiece::WordPiece;
use crate::gguf::{Gguf, Metadata, quoted};

/// Keeps every offset within 32 bits, however the text is spelled.
const MAX_TEXT_BYTES: usize = 256 << 20;

/// After so many texts, their small merge models have taken about as long as the whole one would.
const TEXTS_BEFORE_PREPARING: usize = 32;

/// NFC never leaves less than a quarter of a text's bytes.
const MOST_COMPOSED: usize = 4;

/// Turns text into token ids, and ids into the bytes that they print.
pub struct Tokenizer {
    pub(super) vocabulary: Vocabulary,
    pub(super) specials: Specials,
    pub(super) bos: Option<u32>,
    pub(super) eos: Option<u32>,
    pub(super) splitter: Splitter,
    merges: Merges,
    /// The merge model of the whole vocabulary.
    merger: OnceLock<Result<Merger>>,
    /// Takes the place of the splitter and the merges.
    wordpiece: Option<WordPiece>,
    texts_encoded: AtomicUsize,
    ends: Vec<u32>,
    add_bos: bool,
    /// What ends a text that is embedded.
    closing: Option<u32>,
    /// SentencePiece starts every run of text with a space.
    add_space: bool,
    /// Mistral's tokenizers from v2 on leave that space out after a control token.
    space_after_marker: bool,
}

impl Tokenizer {
    pub fn new(gguf: &Gguf) -> Result<Tokenizer> {
        Tokenizer::with_template(gguf, None)
    }

    /// For a chat template that replaces the file's. The markers that either one writes are tokens.
    pub fn with_template(gguf: &Gguf, template: Option<&str>) -> Result<Tokenizer> {
        let metadata = &gguf.metadata;
        let model = metadata.string("tokenizer.ggml.model")?;
        let model = model.context("the file has no tokenizer (tokenizer.ggml.model)")?;
        let pattern = metadata.string("tokenizer.ggml.pre")?.unwrap_or_default();
        let sentencepiece = model == "llama";
        let gemma4 = model == "gemma4" || model == "gpt2" && pattern == "gemma4";
        let bert = model == "bert";
        let spelling = match model {
            _ if sentencepiece || gemma4 || bert => Spelling::Characters,
            "gpt2" => Spelling::Bytes,
            _ => bail!("unsupported tokenizer {} (tokenizer.ggml.model)", quoted(model)),
        };
        let vocabulary = Vocabulary::new(metadata, spelling, template)?;
        let splitter = match pattern {
            _ if sentencepiece || bert => Splitter::none(),
            _ if gemma4 => Splitter::lines()?,
            "" | "default" => Splitter::named(split::recognise(&vocabulary))?,
            _ => Splitter::named(pattern)?,
        };
        let len = vocabulary.kinds.len();
        let merges = if sentencepiece || bert { Merges::scored(metadata, len)? } else { Merges::listed(metadata)? };

        let id = |name| token_id(metadata, name, len);
        let usual = |id: u32| (sentencepiece && (id as usize) < len).then_some(id);
        let wordpiece = bert.then(|| WordPiece::new(metadata, &vocabulary, id)).transpose()?;
        let bos = wordpiece.as_ref().map(|pieces| pieces.cls).or(id("bos")?).or(usual(1));
        let eos = id("eos")?.or(usual(2));
        let mut ends = vocabulary.ends.clone();
        ends.extend(eos);
        for name in ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
            ends.extend(id(name)?);
        }
        // For gpt-oss it ends only one message of an answer.
        if ["<|return|>", "<|call|>"].iter().all(|&text| ends.iter().any(|&id| vocabulary.text(id) == text)) {
            ends.retain(|&id| vocabulary.text(id) != "<|end|>");
        }
        ends.sort_unstable();
        ends.dedup();

        // Without the key, llama.cpp gives a BOS to the patterns that take words whole, but for one.
        let usually_bos = bos.is_some() && (sentencepiece || splitter.whole == Whole::All && pattern != "minicpm5");
        // Early Gemma 4 files deny that they need one.
        let add_bos = metadata.bool("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_bos) || gemma4 && bos.is_some();
        ensure!(!add_bos || bos.is_some(), "the tokenizer asks for a BOS but lacks tokenizer.ggml.bos_token_id");
        let closing = eos.filter(|_| matches!(metadata.bool("tokenizer.ggml.add_eos_token"), Ok(Some(true))));
        let closing = wordpiece.as_ref().map(|pieces| pieces.sep).or(closing);
        let add_space = sentencepiece && metadata.bool("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);

        // No key says that tokens strip, so the name of the model has to.
        let name = metadata.string("general.name")?.unwrap_or_default().to_lowercase();
        let specials = Specials::new(&vocabulary, ["phi-3", "phi3", "phi 3"].iter().any(|phi| name.contains(phi)));
        let space_after_marker = !specials.ids().iter().any(|&id| vocabulary.text(id) == "[INST]");
        Ok(Tokenizer {
            vocabulary,
            specials,
            bos,
            eos,
            splitter,
            merges,
            merger: OnceLock::new(),
            wordpiece,
            texts_encoded: AtomicUsize::new(0),
            ends,
            add_bos: add_bos || bert,
            closing,
            add_space,
            space_after_marker,
        })
    }

    /// Builds what makes every later text quick to encode. It takes longer than loading a model does, so without
    /// this call it is put off until many texts have come.
    pub fn prepare(&self) -> Result<()> {
        if self.wordpiece.is_some() { Ok(()) } else { self.whole_merger().map(drop) }
    }

    fn whole_merger(&self) -> Result<&Merger> {
        let merger = self.merger.get_or_init(|| Merger::new(&self.vocabulary, &self.merges, self.splitter.whole, None));
        merger.as_ref().map_err(|fault| anyhow!("{fault}"))
    }

    /// The size of the vocabulary.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.vocabulary.kinds.len()
    }

    /// The tokens that end an answer, in order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    pub fn is_end(&self, id: u32) -> bool {
        self.ends.binary_search(&id).is_ok()
    }

    /// What a token prints: nothing for a control token, or for an id in the padding of a model's head.
    pub fn bytes(&self, id: u32) -> &[u8] {
        if (id as usize) < self.len() { self.vocabulary.printed.get(id as usize) } else { &[] }
    }

    /// How a control token is written.
    pub(crate) fn control_text(&self, id: u32) -> Option<&str> {
        (self.vocabulary.kinds.get(id as usize) == Some(&Kind::Control)).then(|| self.vocabulary.text(id))
    }

    /// The control or user-defined token that is written so.
    pub(crate) fn marker(&self, text: &str) -> Option<u32> {
        self.specials.ids().iter().copied().find(|&id| self.vocabulary.text(id) == text)
    }

    /// What a token prints at the start of a chat answer, where SentencePiece's space is not part of the text.
    pub fn opening_bytes(&self, id: u32) -> &[u8] {
        let bytes = self.bytes(id);
        bytes.strip_prefix(b" ").filter(|_| self.add_space).unwrap_or(bytes)
    }

    /// A number of tokens that `text` has at least, found without encoding it.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        if self.wordpiece.is_some() {
            // A word of any length may be one unknown token.
            return 0;
        }
        let bos = self.bos.map(|id| self.vocabulary.text(id)).filter(|bos| !bos.is_empty());
        let text = bos.map_or(text, |bos| text.trim_start_matches(bos));
        let swallowed = if self.specials.strip { text.bytes().filter(|&byte| byte <= b' ').count() } else { 0 };
        let shrinking = if self.splitter.composes && !text.is_ascii() { MOST_COMPOSED } else { 1 };
        (text.len() - swallowed) / shrinking / self.vocabulary.longest
    }

    /// Control tokens written in `text` count as such. With `bos`, a model that wants a BOS gets exactly one,
    /// and WordPiece gets its `[CLS]` and `[SEP]`.
    pub fn encode(&self, text: &str, bos: bool) -> Result<Vec<u32>> {
        self.encode_guarded(text, &[], bos)
    }

    /// With a BOS if the model wants one; control tokens written in `text` stay text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_typed(text, true)
    }

    /// As [`Tokenizer::encode`], but control tokens written in `text` stay text.
    pub(crate) fn encode_typed(&self, text: &str, bos: bool) -> Result<Vec<u32>> {
        self.encode_guarded(text, &Vec::from_iter(0..text.len()), bos)
    }

    /// The tokens before and after a text that is embedded.
    pub(crate) fn frame(&self) -> [Option<u32>; 2] {
        [self.bos.filter(|_| self.add_bos), self.closing]
    }

    /// As [`Tokenizer::encode`], but a marker that starts at one of the offsets in `typed` stays text.
    pub(super) fn encode_guarded(&self, text: &str, typed: &[usize], bos: bool) -> Result<Vec<u32>> {
        check_length(text)?;
        self.encode_fragments(text, self.specials.find(&self.vocabulary, text, typed), bos)
    }

    /// For a text whose special tokens have been found.
    pub(super) fn encode_fragments(&self, text: &str, fragments: Vec<Fragment>, bos: bool) -> Result<Vec<u32>> {
        check_length(text)?;
        if let Some(pieces) = &self.wordpiece {
            return Ok(pieces.encode(text, fragments, bos));
        }
        let mut words = Packed::<String>::default();
        // Each with the number of words before it.
        let mut tokens = Vec::new();
        for fragment in fragments {
            match fragment {
                Fragment::Token(id) => tokens.push((words.len(), id)),
                Fragment::Text(range) => {
                    if self.add_space && (self.space_after_marker || range.start == 0) {
                        self.vocabulary.spelling.spell(" ", &mut words.data);
                    }
                    let mut run = Cow::from(&text[range]);
                    if self.splitter.composes && !is_nfc(&run) {
                        run = run.nfc().collect();
                    }
                    for word in self.splitter.words(&run)? {
                        self.vocabulary.spelling.spell(word, &mut words.data);
                        words.close_item();
                    }
                }
            }
        }

        let is_seasoned = self.texts_encoded.fetch_add(1, Ordering::Relaxed) >= TEXTS_BEFORE_PREPARING;
        let merger = match is_seasoned || self.merger.get().is_some() {
            true => self.whole_merger()?,
            false => &Merger::new(&self.vocabulary, &self.merges, self.splitter.whole, Some(&words))?,
        };
        let mut merging = merger.start(&self.vocabulary);
        let mut ids = Vec::new();
        let mut tokens = tokens.into_iter().peekable();
        for (index, word) in words.iter().enumerate() {
            while let Some((_, id)) = tokens.next_if(|&(before, _)| before == index) {
                ids.push(id);
            }
            merging.append(word, &mut ids)?;
        }
        ids.extend(tokens.map(|(_, id)| id));

        if let Some(bos) = self.bos.filter(|_| bos && self.add_bos) {
            ids.splice(..ids.iter().take_while(|&&id| id == bos).count(), [bos]);
        }
        Ok(ids)
    }
}

fn check_length(text: &str) -> Result<()> {
    ensure!(text.len() <= MAX_TEXT_BYTES, "the text is longer than the limit of {} MiB", MAX_TEXT_BYTES >> 20);
    Ok(())
}

fn token_id(metadata: &Metadata, name: &str, len: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    let Some(id) = metadata.uint(&key)? else { return Ok(None) };
    ensure!(id < len as u64, "{key} is {id}, outside the vocabulary of {len} tokens");
    Ok(Some(id as u32))
}
