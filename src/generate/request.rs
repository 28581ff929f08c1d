//! What to generate, and what came of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Serialize;

use super::Sampling;
use crate::text::Message;

/// What the model reads before it answers.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// Continued as it is. Control tokens written in it count as such.
    Text(String),
    /// Put through the model's chat template. Whatever the messages spell stays text.
    Chat(Vec<Message>),
}

/// A form that the answer must take.
#[derive(Clone, Debug)]
pub enum Constraint {
    /// The text of a JSON schema. The JSON comes without free whitespace.
    JsonSchema(String),
    /// The text of a grammar in llama.cpp's GBNF.
    Grammar(String),
}

/// One answer's options. [`super::Session::request`] makes one with the model's defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What to answer.
    pub prompt: Prompt,
    /// The most tokens to generate.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Strings that end the answer and are left out of it.
    pub stop: Vec<String>,
    /// Never choose an end token.
    pub ignore_end: bool,
    /// A form that the answer must take.
    pub constraint: Option<Constraint>,
    /// Report each token's log-probability, and those of this many likeliest tokens.
    pub logprobs: Option<usize>,
    /// With `false`, the chat template sees `enable_thinking` as false.
    pub think: bool,
    /// Guess ahead from the prompt and the answer so far. On the CPU it changes only the speed.
    pub speculate: bool,
    /// A file that keeps the evaluated prompt from one process to the next.
    pub prompt_cache: Option<PathBuf>,
    /// Ends the answer early. Keep a clone.
    pub cancel: Cancel,
}

/// Ends an answer from the callback or from any thread, at the next token or batch of the prompt.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Asks for the end. This cannot be taken back.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether any clone has asked for the end.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// The model chose an end token, or the constraint was complete.
    #[default]
    End,
    /// A stop string came up.
    StopString,
    /// It reached [`Request::max_tokens`].
    Length,
    /// The context was full.
    Context,
    /// [`Request::cancel`] was used.
    Cancelled,
}

/// A finished answer.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Completion {
    /// All that the callback was given.
    pub text: String,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that an earlier request or the prompt cache had evaluated.
    pub cached_tokens: usize,
    /// Tokens in the answer, not counting an end token.
    pub generated_tokens: usize,
    /// Tokens that speculation guessed.
    pub drafted_tokens: usize,
    /// Those of them that were right.
    pub accepted_tokens: usize,
    /// The seed that gives this answer again.
    pub seed: u64,
    /// The time until the prompt was evaluated.
    pub prompt_time: Duration,
    /// The time from then on.
    pub decode_time: Duration,
    /// One for each generated token, if they were asked for.
    pub logprobs: Vec<TokenLogprobs>,
    /// What went wrong without harming the answer, such as a prompt cache that had to be rebuilt.
    pub notes: Vec<String>,
}

/// A token with its natural log-probability, as the model gave it: before any bias, penalty or temperature.
#[derive(Clone, Debug, Serialize)]
pub struct Logprob {
    /// Its number in the vocabulary.
    pub id: u32,
    /// Its text, with U+FFFD for a part of a character.
    pub token: String,
    /// At most 0.
    pub logprob: f32,
}

/// A generated token and its rivals.
#[derive(Clone, Debug, Serialize)]
pub struct TokenLogprobs {
    /// The token that was chosen.
    #[serde(flatten)]
    pub chosen: Logprob,
    /// The likeliest tokens, in order.
    pub top: Vec<Logprob>,
}
