//! Turns words into tokens with the BPE model of `tokenizers`.
//!
//! Building that model for a large vocabulary takes longer than loading all the rest. But only tokens that occur in
//! a text can take part in its merges, so each text gets a small model of just those, with the same result.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::pipeline::{Token, Tokenize};

use super::sieve::Sieve;
use super::split::Whole;
use super::vocabulary::{Packed, Spelling, Vocabulary};
use crate::gguf::Metadata;

/// The model panics if 65,535 merges pair up its first 512 symbols. This many idle symbols rule that out.
const IDLE_SYMBOLS: u32 = 257;

/// Which neighbours merge, and which first.
pub enum Merges {
    /// In order: what each pair makes, and the length of its left half.
    Listed { joined: Packed<String>, cuts: Vec<u32> },
    /// SentencePiece: any two that make a token, by that token's score.
    Scored(Vec<f32>),
}

impl Merges {
    pub fn listed(metadata: &Metadata) -> Result<Merges> {
        let merges = metadata.strings("tokenizer.ggml.merges")?;
        let merges = merges.context("the vocabulary has no merges (tokenizer.ggml.merges)")?;
        let (mut joined, mut cuts) = (Packed::<String>::default(), Vec::with_capacity(merges.len()));
        for (rank, merge) in merges.into_iter().enumerate() {
            // The left half may itself be a space.
            let space = merge.bytes().skip(1).position(|byte| byte == b' ');
            let cut = 1 + space.with_context(|| format!("merge {rank} of the vocabulary is not a pair"))?;
            joined.data.push_str(&merge[..cut]);
            joined.data.push_str(&merge[cut + 1..]);
            joined.close_item();
            cuts.push(cut as u32);
        }
        Ok(Merges::Listed { joined, cuts })
    }

    pub fn scored(metadata: &Metadata, tokens: usize) -> Result<Merges> {
        let scores = metadata.floats("tokenizer.ggml.scores")?.unwrap_or_else(|| vec![0.0; tokens]);
        ensure!(scores.len() >= tokens, "tokenizer.ggml.scores is shorter than the vocabulary");
        Ok(Merges::Scored(scores))
    }

    /// The pairs of `symbols` that make a token, the first to merge first.
    fn among(&self, symbols: &Symbols, sieve: &Sieve) -> Vec<(String, String)> {
        let pair = |text: &str, cut| {
            let (left, right) = text.split_at(cut);
            (symbols.contains_key(left) && symbols.contains_key(right)).then(|| (left.to_owned(), right.to_owned()))
        };
        match self {
            Merges::Listed { joined, cuts } => {
                let mut seen = HashSet::new();
                (joined.iter().zip(cuts))
                    .filter(|&(text, cut)| {
                        sieve.may_contain(text) && symbols.contains_key(text) && seen.insert((text, cut))
                    })
                    .filter_map(|(text, &cut)| pair(text, cut as usize))
                    .collect()
            }
            Merges::Scored(scores) => {
                let tokens = symbols.iter().filter_map(|(text, id)| Some((text, (*id)?)));
                let cuts = |(text, id): (&&str, u32)| -> Vec<_> {
                    text.char_indices().filter_map(|(cut, _)| Some((id, pair(text, cut)?))).collect()
                };
                let mut pairs: Vec<_> = tokens.flat_map(cuts).collect();
                // SentencePiece gives a tie to the leftmost pair. Ties are found among runs of spaces, and there
                // the leftmost pair is the one with the longest left half.
                let tie = |(id, (left, _)): &(u32, (String, String))| (Reverse(left.len()), *id);
                pairs.sort_unstable_by(|a, b| {
                    scores[b.0 as usize].total_cmp(&scores[a.0 as usize]).then(tie(a).cmp(&tie(b)))
                });
                pairs.into_iter().map(|(_, pair)| pair).collect()
            }
        }
    }
}

/// What a text can be cut into, with the token of each. Only a single character can be without one.
type Symbols<'a> = HashMap<&'a str, Option<u32>>;

/// The model for one text.
pub struct Merger<'a> {
    vocabulary: &'a Vocabulary,
    symbols: Symbols<'a>,
    /// The symbols by the model's own numbers, after the idle ones.
    numbered: Vec<(&'a str, Option<u32>)>,
    model: BPE,
    scratch: <BPE as Tokenize>::Scratch,
    merged: Vec<Token>,
}

impl<'a> Merger<'a> {
    /// `words` are spelled as the vocabulary spells.
    pub fn new(vocabulary: &'a Vocabulary, merges: &Merges, words: &'a Packed<String>) -> Result<Merger<'a>> {
        let sieve = Sieve::new(words.iter());
        let mut symbols = Symbols::new();
        for character in words.data.matches(|_| true) {
            symbols.insert(character, None);
        }
        let tokens = (0..).zip(vocabulary.spelled.iter());
        let present = tokens.filter(|&(id, text)| sieve.may_contain(text) && !vocabulary.is_marker(id));
        symbols.extend(present.map(|(id, text)| (text, Some(id))));

        let numbered: Vec<_> = symbols.iter().map(|(&text, &id)| (text, id)).collect();
        // No spelled word holds a space.
        let idle = (0..IDLE_SYMBOLS).map(|number| format!("idle symbol {number}"));
        let mut config = BpeConfig::default();
        config.vocab = idle.chain(numbered.iter().map(|(text, _)| text.to_string())).zip(0..).collect();
        config.merges = merges.among(&symbols, &sieve);
        config.cache_capacity = 0;
        let model = BPE::from_config(config).map_err(|error| anyhow!(error))?;
        Ok(Merger { vocabulary, symbols, numbered, scratch: model.init_scratch(), model, merged: Vec::new() })
    }

    pub fn append(&mut self, word: &str, whole: Whole, ids: &mut Vec<u32>) -> Result<()> {
        if (whole == Whole::All || whole == Whole::LineBreaks && word.starts_with('\n'))
            && let Some(&Some(id)) = self.symbols.get(word)
        {
            ids.push(id);
            return Ok(());
        }
        self.merged.clear();
        self.model.tokenize(word, &mut self.scratch, &mut self.merged).map_err(|error| anyhow!(error))?;
        for token in &self.merged {
            match self.numbered[(token.id() - IDLE_SYMBOLS) as usize] {
                (_, Some(id)) => ids.push(id),
                (character, None) => self.append_bytes(character, ids)?,
            }
        }
        Ok(())
    }

    fn append_bytes(&self, character: &str, ids: &mut Vec<u32>) -> Result<()> {
        let mut bytes = Vec::new();
        match self.vocabulary.spelling {
            Spelling::Bytes => Spelling::Bytes.read(character, &mut bytes),
            Spelling::Characters => bytes.extend(character.bytes()),
        }
        for byte in bytes {
            let id = self.vocabulary.byte_tokens[usize::from(byte)];
            ids.push(
                id.with_context(|| format!("the text holds the byte {byte:#04x}, which the model has no token for"))?,
            );
        }
        Ok(())
    }
}
