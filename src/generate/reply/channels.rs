//! gpt-oss's "harmony" format, in which an answer is a run of messages, each with a header that names its channel.
//!
//! The analysis channel is a thought, a message to a function is a call, and the others are text. The model is held to
//! these headers, so no part of one ever shows as text.

use super::thought::ThoughtFormat;

pub static THOUGHT: ThoughtFormat = ThoughtFormat {
    opener: "<|channel|>analysis<|message|>",
    label: "",
    closer: END,
    closing: "<|end|><|start|>assistant",
    has_channels: true,
};

/// Ends a message, where the answer goes on with another.
pub const END: &str = "<|end|>";
/// Comes before each header. The prompt has the first.
pub const START: &str = "<|start|>assistant";
/// What a header on the thought's channel starts with.
pub const ANALYSIS: &str = "<|channel|>analysis";
/// The headers of text. Commentary is what the model tells the user before a call.
pub const TEXT: [&str; 3] = [
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",
];

/// What a plain run prints around a thought. A header's own letters would only run into the text.
pub const SHOWN: [&str; 2] = ["<think>\n", "\n</think>\n\n"];

pub fn are_in(template: &str) -> bool {
    template.contains("<|channel|>") && template.contains("<|message|>")
}
