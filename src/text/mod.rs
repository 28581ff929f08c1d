//! Between text and tokens: the tokenizer, chat templates, streaming decode, text files.

mod chat;
mod markers;
mod merge;
mod plain;
mod sieve;
mod special;
pub mod split;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod tokenizer;
mod vocabulary;
mod wordpiece;

pub(crate) use chat::{ANSWER_TAGS, BLOCK, ImageText};
pub use chat::{ChatOptions, ChatTemplate, Message, Part, RenderJob, RenderLimits, Rendered, Role, Sandbox, ToolCall};
pub use markers::ends_answer;
pub use plain::{Lines, decode_file, printable};
pub use stream::Utf8Stream;
pub use tokenizer::Tokenizer;
