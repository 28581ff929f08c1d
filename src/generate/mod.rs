//! From requests to streamed answers.
//!
//! A [`Preparer`] turns a request into a [`Generation`], which owns one answer: it says which rows it wants
//! evaluated, and accepts the result. A [`Session`]'s scheduler steps all of them in shared passes.

mod chooser;
mod constraint;
mod draft;
mod event;
mod generation;
mod growth;
mod logits;
mod perplexity;
mod pictures;
mod preparer;
mod reply;
mod request;
mod sampler;
mod sampling;
mod scheduler;
mod session;
mod stop;
mod tools;

pub use event::{Completion, Event, Logprob, StopReason, Ticket, TokenLogprobs};
pub use generation::Generation;
pub use perplexity::Perplexity;
pub use preparer::Preparer;
pub use request::{Cancel, Constraint, Prompt, Reasoning, Request};
pub use sampling::Sampling;
pub use session::Session;
pub use tools::{Tool, ToolChoice};
