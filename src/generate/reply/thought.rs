//! How the families mark a thought, and whether a prompt ends inside one.

use super::channels;
use crate::text::Tokenizer;

/// So many of a prompt's last tokens hold a marker and the white space after it, even byte by byte.
const TAIL_TOKENS: usize = 32;

pub struct ThoughtFormat {
    pub opener: &'static str,
    /// Follows the opener, and is no part of the thought.
    pub label: &'static str,
    pub closer: &'static str,
    /// The closer as the family's template writes it.
    pub closing: &'static str,
    /// Whether the rest of an answer is in [`channels`] too.
    pub has_channels: bool,
}

const TAGS: ThoughtFormat =
    ThoughtFormat { opener: "<think>", label: "", closer: "</think>", closing: "\n</think>\n\n", has_channels: false };

static FORMATS: [ThoughtFormat; 3] = [
    ThoughtFormat { opener: "<|channel>", label: "thought", closer: "<channel|>", closing: "\n<channel|>", ..TAGS },
    ThoughtFormat { opener: "[THINK]", closer: "[/THINK]", closing: "[/THINK]", ..TAGS },
    TAGS,
];

/// What a prompt leaves to the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// Whether to think.
    Free,
    /// The rest of an opener.
    Label,
    /// A thought that the template has opened.
    Opened,
    /// The rest of a continued message's thought.
    MidThought,
    /// An answer, since the template has closed the thought.
    Closed,
    /// The rest of a continued message, or of plain text.
    MidAnswer,
}

impl ThoughtFormat {
    /// The one that the template's source names, or else the vocabulary.
    pub fn of(template: &str, tokenizer: &Tokenizer) -> Option<&'static ThoughtFormat> {
        if channels::are_in(template) {
            return Some(&channels::THOUGHT);
        }
        let named = FORMATS.iter().find(|format| template.contains(format.opener) || template.contains(format.closer));
        named.or_else(|| FORMATS.iter().find(|format| tokenizer.marker(format.closer).is_some()))
    }

    pub fn start_after_prompt(&self, prompt: &[u32], tokenizer: &Tokenizer) -> Start {
        let spelled = |&id: &u32| tokenizer.control_text(id).map_or(tokenizer.bytes(id), str::as_bytes);
        let tail: Vec<u8> =
            prompt[prompt.len().saturating_sub(TAIL_TOKENS)..].iter().flat_map(spelled).copied().collect();
        let ends_with = |text: &str| tail.trim_ascii_end().ends_with(text.as_bytes());
        if ends_with(&[self.opener, self.label].concat()) {
            Start::Opened
        } else if ends_with(self.opener) {
            Start::Label
        } else if self.has_channels {
            if channels::TEXT.into_iter().any(ends_with) { Start::Closed } else { Start::Free }
        } else if ends_with(self.closer) {
            Start::Closed
        } else {
            Start::Free
        }
    }

    /// Whether a message's text stops in the middle of a thought.
    pub fn is_open_in(&self, text: &str) -> bool {
        text.trim_start().starts_with(self.opener) && !text.contains(self.closer)
    }
}
