//! What comes of a request.

use std::time::Duration;

use serde::Serialize;

use crate::{Error, Message, ToolCall};

/// Tells a session's answers apart. Later ones have greater tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

/// What an answer is doing.
#[derive(Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "events are passed one at a time, and never stored")]
pub enum Event<'a> {
    /// Comes before the prompt's images are encoded, and after each step. Images that are known do not count.
    Encoding {
        /// Steps that have been taken, each a layer of the encoder on one tile.
        done: usize,
        /// Steps in all.
        total: usize,
    },
    /// Comes before each piece of the prompt, and once all of it is done. Reused tokens do not count.
    Prefill {
        /// Tokens that have been evaluated.
        done: usize,
        /// Tokens that need evaluating.
        total: usize,
    },
    /// Comes for each token but an end token, before its text. A control token has no text.
    Token {
        /// Its number in the vocabulary.
        id: u32,
        /// If the request asked for them.
        logprobs: Option<&'a TokenLogprobs>,
    },
    /// Whole characters of all that the model writes, thoughts and calls included; under a constraint, only of the
    /// answer. What could begin a stop string or a marker is held back until that is decided. The next four events
    /// give the same, taken apart.
    Text(&'a str),
    /// A piece of [`Completion::reasoning`].
    Thought(&'a str),
    /// A piece of [`Completion::answer`].
    Answer(&'a str),
    /// The model has begun a call.
    CallStart {
        /// The number of calls before it.
        index: usize,
        /// What the tool's result will refer to.
        id: &'a str,
        /// One of the request's tools.
        name: &'a str,
    },
    /// A piece of a call's arguments. Unless a limit cuts the call short, the pieces make a JSON object.
    CallArguments {
        /// As in its [`Event::CallStart`].
        index: usize,
        /// The next characters.
        json: &'a str,
    },
    /// The answer is over.
    Finished(Result<Completion, Error>),
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// The model chose an end token, or the constraint was complete.
    #[default]
    End,
    /// It ended by itself, and has [`Completion::calls`].
    ToolCalls,
    /// A stop string came up.
    StopString,
    /// It reached [`super::Request::max_tokens`].
    Length,
    /// The context was full.
    Context,
    /// [`super::Request::cancel`] was used.
    Cancelled,
}

/// A finished answer.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Completion {
    /// All that the callback was given.
    pub text: String,
    /// What the model thought first, without its markers.
    pub reasoning: String,
    /// The text without the thought and the calls.
    pub answer: String,
    /// The calls that are whole. Each has an id.
    pub calls: Vec<ToolCall>,
    /// A limit cut a call short. That call is not among [`Completion::calls`].
    pub has_cut_call: bool,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that an earlier request or the prompt cache had evaluated.
    pub cached_tokens: usize,
    /// The prompt's images that had to be encoded.
    pub encoded_images: usize,
    /// Tokens in the answer, not counting an end token.
    pub generated_tokens: usize,
    /// Those of them that went into the thought and its markers.
    pub reasoning_tokens: usize,
    /// Tokens that speculation guessed.
    pub drafted_tokens: usize,
    /// Those of them that were right.
    pub accepted_tokens: usize,
    /// The seed that gives this answer again.
    pub seed: u64,
    /// The time until the prompt was evaluated.
    pub prompt_time: Duration,
    /// The part of that which went into encoding images.
    pub image_time: Duration,
    /// The time from the prompt's end on.
    pub decode_time: Duration,
    /// One for each generated token, if they were asked for.
    pub logprobs: Vec<TokenLogprobs>,
    /// What went wrong without harming the answer, such as a prompt cache that had to be rebuilt.
    pub notes: Vec<String>,
}

impl Completion {
    /// The assistant's turn, for the chat to go on with.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant(&self.answer);
        if self.answer.is_empty() && !self.calls.is_empty() {
            message.content.clear();
        }
        message.tool_calls = self.calls.clone();
        message.reasoning_content = Some(self.reasoning.clone()).filter(|thought| !thought.is_empty());
        message
    }
}

/// A token with its natural log-probability, as the model gave it: before any bias, penalty or temperature.
#[derive(Clone, Debug, Serialize)]
pub struct Logprob {
    /// Its number in the vocabulary.
    pub id: u32,
    /// Its text, with U+FFFD for a part of a character.
    pub token: String,
    /// What it prints.
    pub bytes: Vec<u8>,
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
