//! Turns a text into the tokens that an embedding model reads.

use std::sync::Arc;

use anyhow::ensure;

use crate::engine::{Settings, Weights};
use crate::error::Classify;
use crate::gguf::Watch;
use crate::text::Tokenizer;
use crate::{Error, ErrorKind, Setting};

/// A text is one pass, which nothing interrupts and whose scratch is kept.
const DEFAULT_MOST_TOKENS: usize = 4096;

/// What becomes of a text that has too many tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    /// It is an error.
    #[default]
    Refuse,
    /// Its end is left out. The model's closing token stays.
    Truncate,
}

/// A text that is ready for [`super::Embedder::pass`].
#[derive(Clone, Debug)]
pub struct Passage(Vec<u32>);

impl Passage {
    /// Its tokens, with those that the model wants around a text. Never empty.
    pub fn ids(&self) -> &[u32] {
        &self.0
    }
}

/// The part of an embedder that never changes. Clones share it.
#[derive(Clone)]
pub struct PassageReader {
    tokenizer: Arc<Tokenizer>,
    vocab: usize,
    most_tokens: usize,
    /// Whether a longer context could be set.
    may_grow: bool,
    /// The tokenizer reads the mapping too.
    watch: Watch,
}

impl PassageReader {
    pub(super) fn new(weights: &Weights, settings: &Settings) -> anyhow::Result<PassageReader> {
        let model = &weights.model;
        let tokenizer = Tokenizer::new(&weights.gguf)?;
        let vocab = model.vocab();
        ensure!(tokenizer.len() <= vocab, "the tokenizer has {} tokens, and the model only {vocab}", tokenizer.len());

        let longest = weights.longest_context();
        let usual = model.pooler.as_ref().and_then(|pooler| pooler.usual_length);
        let most_tokens = match settings.context {
            None => usual.unwrap_or(longest).min(longest).min(DEFAULT_MOST_TOKENS),
            Some(0) => longest,
            Some(context) => context,
        };
        let fewest = 1 + tokenizer.frame().iter().flatten().count();
        let fault = format!("this model's context can be {fewest} to {longest} tokens, not {most_tokens}");
        let fault = ErrorKind::InvalidSettings.error(fault).see(&[Setting::Context]);
        ensure!((fewest..=longest).contains(&most_tokens), fault);
        let may_grow = most_tokens < longest;
        Ok(PassageReader { tokenizer: Arc::new(tokenizer), vocab, most_tokens, may_grow, watch: weights.gguf.watch() })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens in a passage.
    pub fn most_tokens(&self) -> usize {
        self.most_tokens
    }

    /// As in the makers' tokenizers, control tokens written in `text` count as such.
    pub fn read(&self, text: &str, overflow: Overflow) -> Result<Passage, Error> {
        let fewest = self.tokenizer.fewest_tokens(text);
        if overflow == Overflow::Refuse && fewest > self.most_tokens {
            return Err(self.too_long(format!("at least {fewest}")));
        }
        self.read_ids(self.encode(text)?, overflow)
    }

    /// The tokens that the model would read, whether or not they fit.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.check_unchanged()?;
        let [opening, closing] = self.tokenizer.frame();
        let body = self.tokenizer.encode(text, false).kind(ErrorKind::InvalidRequest)?;
        Ok(opening.into_iter().chain(body).chain(closing).collect())
    }

    /// Takes tokens as they are, with nothing added.
    pub fn read_ids(&self, mut ids: Vec<u32>, overflow: Overflow) -> Result<Passage, Error> {
        if overflow == Overflow::Truncate && ids.len() > self.most_tokens {
            let [_, closing] = self.tokenizer.frame();
            let kept = usize::from(ids.last() == closing.as_ref());
            ids.drain(self.most_tokens - kept..ids.len() - kept);
            ids.shrink_to_fit();
        }
        self.check(&ids)?;
        Ok(Passage(ids))
    }

    pub(super) fn check(&self, ids: &[u32]) -> Result<(), Error> {
        if ids.len() > self.most_tokens {
            return Err(self.too_long(ids.len()));
        }
        let fault = match ids.iter().max() {
            None => "the text is empty".into(),
            Some(&id) if id as usize >= self.vocab => format!("token {id} is not in the vocabulary of {}", self.vocab),
            Some(_) => return Ok(()),
        };
        Err(ErrorKind::InvalidRequest.error(fault))
    }

    /// Fails once the model's file has changed.
    pub(crate) fn check_unchanged(&self) -> Result<(), Error> {
        Ok(self.watch.check()?)
    }

    fn too_long(&self, count: impl std::fmt::Display) -> Error {
        let fault = format!("the text has {count} tokens, more than the context of {}", self.most_tokens);
        let error = ErrorKind::PromptTooLong.error(fault).see(&[Setting::Truncate]);
        error.see(self.may_grow.then_some(Setting::Context).as_slice())
    }
}
