//! Cuts text into the words that merges stay within.

use anyhow::{Result, anyhow, bail};
use tokenizers::SplitDelimiterBehavior::{Contiguous, Isolated};
use tokenizers::pipeline::{PreTokenize, PreTokenizer, PreTokenizerScratch};
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};

use super::vocabulary::Vocabulary;
use crate::gguf::quoted;

// The models' own patterns. `tokenizers` knows each by its exact text and runs a linear matcher in its place,
// so none of them can backtrack.
pub const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// Which words become one token without merging, if the vocabulary has them.
#[derive(Clone, Copy, PartialEq)]
pub enum Whole {
    None,
    LineBreaks,
    All,
}

pub struct Splitter {
    steps: PreTokenizer,
    pub whole: Whole,
    /// Whether text is brought to Unicode's NFC first, as Qwen's tokenizer does.
    pub composes: bool,
}

impl Splitter {
    /// SentencePiece merges across the whole text.
    pub fn none() -> Splitter {
        Splitter { steps: PreTokenizer::None, whole: Whole::None, composes: false }
    }

    /// Gemma 4 merges across a line.
    pub fn lines() -> Result<Splitter> {
        let steps = PreTokenizer::Split(Split::new("\n", Contiguous, false).map_err(|error| anyhow!(error))?);
        Ok(Splitter { steps, whole: Whole::LineBreaks, composes: false })
    }

    /// By `tokenizer.ggml.pre`, with llama.cpp's names.
    pub fn named(name: &str) -> Result<Splitter> {
        let digits = |one_by_one| Ok(PreTokenizer::Digits(Digits::new(one_by_one)));
        let (steps, whole) = match name {
            "default" => {
                (vec![regex(r"[\p{P}$+<=>^~|]+"), native(GPT2), digits(false), regex("[0-9]{3}")], Whole::None)
            }
            "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "trillion" | "granite-docling" | "exaone4" | "gigachat"
            | "a.x-4.0" | "mellum" => (vec![native(GPT2)], Whole::None),
            "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
                (vec![digits(true), native(GPT2)], Whole::None)
            }
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "lfm2" => {
                (vec![native(LLAMA3)], Whole::All)
            }
            "minicpm5" => (vec![regex(r"\p{N}{1,3}"), native(LLAMA3)], Whole::All),
            "dbrx" | "smaug-bpe" => (vec![native(LLAMA3)], Whole::None),
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" | "kormo" | "hunyuan" => {
                (vec![native(QWEN2)], Whole::None)
            }
            "qwen35" => (vec![native(QWEN35)], Whole::None),
            "gpt-4o" | "llama4" | "kanana2" => (vec![native(GPT4O)], Whole::None),
            "tekken" | "pixtral" => (vec![native(TEKKEN)], Whole::All),
            _ => bail!("unsupported split pattern {} (tokenizer.ggml.pre)", quoted(name)),
        };
        let steps = steps.into_iter().collect::<tokenizers::Result<_>>().map_err(|error| anyhow!(error))?;
        let composes = matches!(name, "qwen2" | "deepseek-r1-qwen" | "qwen35");
        Ok(Splitter { steps: PreTokenizer::Sequence(Sequence::new(steps)), whole, composes })
    }

    pub fn words<'a>(&self, text: &'a str) -> Result<impl Iterator<Item = &'a str> + use<'a>> {
        let mut spans = Vec::new();
        self.steps
            .pre_tokenize(text, &mut PreTokenizerScratch::default(), &mut spans)
            .map_err(|error| anyhow!(error))?;
        Ok(spans.into_iter().map(|span| &text[span.range()]))
    }
}

/// Files from before `tokenizer.ggml.pre` show their pattern only by their vocabulary.
pub(super) fn recognise(vocabulary: &Vocabulary) -> &'static str {
    const GPT2_LAST_TOKEN: u32 = 50256;
    const QWEN_FIRST_MARKER: u32 = 151_643;
    let ends_text = |id: u32| (id as usize) < vocabulary.kinds.len() && vocabulary.text(id) == "<|endoftext|>";
    let has = |text| vocabulary.spelled.iter().any(|token| token == text);
    if has("<|begin_of_text|>") {
        if has("<|header_start|>") { "llama4" } else { "llama-bpe" }
    } else if ends_text(QWEN_FIRST_MARKER) {
        "qwen2"
    } else if ends_text(GPT2_LAST_TOKEN) {
        "gpt-2"
    } else {
        "default"
    }
}

fn native(pattern: &str) -> tokenizers::Result<PreTokenizer> {
    Split::native(SplitPattern::Regex(pattern.into()), Isolated, false).map(PreTokenizer::Split)
}

fn regex(pattern: &str) -> tokenizers::Result<PreTokenizer> {
    Split::new(SplitPattern::Regex(pattern.into()), Isolated, false).map(PreTokenizer::Split)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minicpm5_cuts_numbers_out_first_so_that_the_blanks_before_one_stay_together() {
        let words = |name| Splitter::named(name).unwrap().words("It's  12345٦x").unwrap().collect::<Vec<_>>();
        assert_eq!(words("minicpm5"), ["It", "'s", "  ", "123", "45٦", "x"]);
        assert_eq!(words("llama3"), ["It", "'s", " ", " ", "123", "45٦", "x"]);
    }

    /// llama.cpp is no oracle here: it cuts marks off their letters, and knows only ASCII's capitals.
    #[test]
    fn case_and_marks_count_in_every_script() {
        for name in ["gpt-4o", "tekken"] {
            let words: Vec<_> = Splitter::named(name).unwrap().words("किताब приВет e\u{301}t").unwrap().collect();
            assert_eq!(words, ["किताब", " при", "Вет", " e\u{301}t"]);
        }
    }
}
