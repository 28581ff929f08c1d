//! Chat templates: from messages to the tokens of a prompt.

mod disguise;
mod jinja;
mod json;
mod methods;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Tokenizer;
use super::special::Fragment;
use crate::gguf::Gguf;
use disguise::Disguise;
use jinja::Jinja;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
}

/// A model's Jinja template.
pub struct ChatTemplate {
    jinja: Jinja,
}

impl ChatTemplate {
    /// The template `source`, or else the file's own, if it has one.
    pub fn new(gguf: &Gguf, tokenizer: &Tokenizer, source: Option<&str>) -> Result<Option<ChatTemplate>> {
        let source = match source {
            Some(source) => source,
            None => match gguf.metadata.string("tokenizer.chat_template")? {
                Some(source) if !source.is_empty() => source,
                _ => return Ok(None),
            },
        };
        let text = |id: Option<u32>| id.map_or("", |id| tokenizer.vocabulary.text(id)).to_owned();
        let jinja = Jinja { source: source.to_owned(), bos: text(tokenizer.bos), eos: text(tokenizer.eos) };
        jinja.check_syntax()?;
        Ok(Some(ChatTemplate { jinja }))
    }

    /// The prompt for the assistant's next turn. Whatever the messages spell stays text.
    /// Without `think`, `enable_thinking` is false; with it, the template's own default holds.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], think: bool) -> Result<Vec<u32>> {
        let text = self.jinja.render(messages, think)?;
        // A template can cut and join messages, so looking for markers in them is not enough. Rendered again with
        // messages that cannot start a marker, it shows which markers are its own.
        let disguise = Disguise::new(tokenizer, &self.jinja.source, messages)?;
        let disguised: Vec<Message> = messages.iter().map(|message| disguise.apply(message)).collect();
        if disguised != messages {
            let (guarded, typed) = disguise.remove(&self.jinja.render(&disguised, think)?);
            if guarded == text || markers(tokenizer, &guarded, &typed) != markers(tokenizer, &text, &[]) {
                return tokenizer.encode_guarded(&guarded, &typed, true);
            }
        }
        tokenizer.encode(&text, true)
    }
}

fn markers(tokenizer: &Tokenizer, text: &str, typed: &[usize]) -> Vec<u32> {
    let fragments = tokenizer.specials.find(&tokenizer.vocabulary, text, typed).into_iter();
    let tokens = fragments.filter_map(|fragment| if let Fragment::Token(id) = fragment { Some(id) } else { None });
    tokens.filter(|&id| tokenizer.vocabulary.is_marker(id)).collect()
}
