//! BERT's tokenizer: text is cleaned and cut into words, and each word into the longest pieces from its left.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyhow::{Context, Result};
use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::special::Fragment;
use super::vocabulary::{Kind, Vocabulary};
use crate::gguf::Metadata;

/// A GGUF marks the pieces that start a word, where the makers mark the others.
const START: char = '\u{2581}';
/// A word of more characters is unknown.
const LONGEST_WORD: usize = 100;

pub struct WordPiece {
    pub cls: u32,
    pub sep: u32,
    unknown: u32,
    lowercase: bool,
    strip_accents: bool,
    starts: HashMap<Box<str>, u32>,
    continuations: HashMap<Box<str>, u32>,
    /// No piece has more bytes.
    longest: usize,
    /// Tokens that were added later are found anywhere in the normalised text. The longest first.
    added: Vec<(String, u32)>,
}

impl WordPiece {
    /// `id` reads the key of a special token.
    pub fn new(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        id: impl Fn(&'static str) -> Result<Option<u32>>,
    ) -> Result<WordPiece> {
        let mut starts = HashMap::new();
        let mut continuations = HashMap::new();
        let mut added = Vec::new();
        for ((id, text), kind) in (0..).zip(vocabulary.spelled.iter()).zip(&vocabulary.kinds) {
            match (kind, text.strip_prefix(START).filter(|rest| !rest.is_empty())) {
                (Kind::Normal, Some(rest)) => _ = starts.insert(rest.into(), id),
                (Kind::Normal, None) => _ = continuations.insert(text.into(), id),
                (Kind::Marker | Kind::UserDefined, Some(rest)) => added.push((rest, id)),
                _ => {}
            }
        }
        // Converters have named these in several ways.
        let special = |text: &str, names: &[&'static str]| {
            let named: Vec<_> = names.iter().map(|name| id(name)).collect::<Result<_>>()?;
            let spelled = vocabulary.spelled.iter().position(|token| token == text).map(|id| id as u32);
            let found = named[0].or(spelled).or(named.into_iter().flatten().next());
            found.with_context(|| format!("the vocabulary has no {text}"))
        };
        // Most files do not say. Only a cased vocabulary has every capital.
        let is_cased = ('A'..='Z').all(|capital| starts.contains_key(&*capital.to_string()));
        let lowercase = metadata.bool("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(!is_cased);
        let mut pieces = WordPiece {
            cls: special("[CLS]", &["cls", "bos"])?,
            sep: special("[SEP]", &["seperator", "eos"])?,
            unknown: special("[UNK]", &["unknown"])?,
            lowercase,
            strip_accents: metadata.bool("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercase),
            starts,
            continuations,
            longest: vocabulary.longest,
            added: Vec::new(),
        };
        pieces.added = added.into_iter().map(|(text, id)| (pieces.normalise(text), id)).collect();
        pieces.added.retain(|(text, _)| !text.is_empty());
        pieces.added.sort_by_key(|(text, _)| Reverse(text.len()));
        Ok(pieces)
    }

    pub fn encode(&self, text: &str, fragments: Vec<Fragment>, framed: bool) -> Vec<u32> {
        let mut ids = Vec::from_iter(framed.then_some(self.cls));
        for fragment in fragments {
            match fragment {
                Fragment::Token(id) => ids.push(id),
                Fragment::Text(range) => self.append_words(&self.normalise(&text[range]), &mut ids),
            }
        }
        ids.extend(framed.then_some(self.sep));
        ids
    }

    fn normalise(&self, text: &str) -> String {
        let mut clean = String::with_capacity(text.len());
        for c in text.chars() {
            match c {
                ' '..='~' => clean.push(c),
                '\t' | '\n' | '\r' => clean.push(' '),
                _ if c == char::REPLACEMENT_CHARACTER || c.is_other() => {}
                _ if c.is_whitespace() => clean.push(' '),
                _ if is_ideograph(c) => clean.extend([' ', c, ' ']),
                _ => clean.push(c),
            }
        }
        if self.strip_accents && !clean.is_ascii() {
            clean = clean.nfd().filter(|c| !c.is_mark_nonspacing()).collect();
        }
        // By character, so a sigma at a word's end gets no form of its own.
        if self.lowercase { clean.chars().flat_map(char::to_lowercase).collect() } else { clean }
    }

    fn append_words(&self, text: &str, ids: &mut Vec<u32>) {
        let mut start = 0;
        for (at, c) in text.char_indices() {
            if at < start {
                continue;
            }
            let added = self.added.iter().find(|(token, _)| text[at..].starts_with(token));
            let is_punctuation = if c.is_ascii() { c.is_ascii_punctuation() } else { c.is_punctuation() };
            if added.is_none() && !is_punctuation && c != ' ' {
                continue;
            }
            self.append_pieces(&text[start..at], ids);
            start = at + added.map_or(c.len_utf8(), |(token, _)| token.len());
            match added {
                Some(&(_, id)) => ids.push(id),
                None if is_punctuation => self.append_pieces(&text[at..start], ids),
                None => {}
            }
        }
        self.append_pieces(&text[start..], ids);
    }

    fn append_pieces(&self, word: &str, ids: &mut Vec<u32>) {
        if word.chars().nth(LONGEST_WORD).is_some() {
            return ids.push(self.unknown);
        }
        let before = ids.len();
        let mut rest = word;
        while !rest.is_empty() {
            let pieces = if ids.len() == before { &self.starts } else { &self.continuations };
            let mut ends = (1..=rest.len().min(self.longest)).rev();
            let Some((end, &id)) = ends.find_map(|end| Some((end, pieces.get(rest.get(..end)?)?))) else {
                ids.truncate(before);
                return ids.push(self.unknown);
            };
            ids.push(id);
            rest = &rest[end..];
        }
    }
}

/// Each is a word by itself. The sixth run starts 256 late, as it does in the makers' tokenizer.
fn is_ideograph(c: char) -> bool {
    matches!(
        u32::from(c),
        0x3400..=0x4dbf
            | 0x4e00..=0x9fff
            | 0xf900..=0xfaff
            | 0x20000..=0x2a6df
            | 0x2a700..=0x2b81f
            | 0x2b920..=0x2ceaf
            | 0x2f800..=0x2fa1f
    )
}
