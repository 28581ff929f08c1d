//! Chat templates: from messages to the tokens of a prompt.

mod bounds;
mod disguise;
mod images;
mod jinja;
mod job;
mod json;
mod message;
mod methods;
mod omissions;
#[cfg(test)]
mod tests;
mod variables;
mod wire;

pub(crate) use disguise::ANSWER_TAGS;
pub(crate) use images::{BLOCK, ImageText};
pub use job::{RenderJob, RenderLimits, Rendered, Sandbox};
pub use message::{Message, Part, Role, ToolCall};
pub use variables::ChatOptions;

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail};

use super::Tokenizer;
use super::special::Fragment;
use crate::error::{Classify, ErrorKind};
use crate::gguf::Gguf;
use disguise::Disguise;
use variables::Variables;

/// Put after a message that is to be continued. Whether its space survives shows whether the template trims.
const CUT: &str = "58203917746 ";

/// A model's Jinja template.
pub struct ChatTemplate {
    source: String,
    bos: String,
    eos: String,
    sandbox: Arc<dyn Sandbox>,
}

impl ChatTemplate {
    /// The template `source`, or else the file's own, if it has one. Without a `sandbox` it runs in this process.
    pub fn new(
        gguf: &Gguf,
        tokenizer: &Tokenizer,
        source: Option<&str>,
        sandbox: Option<Arc<dyn Sandbox>>,
    ) -> Result<Option<ChatTemplate>> {
        let source = match source {
            Some(source) => source,
            None => match gguf.metadata.string("tokenizer.chat_template")? {
                Some(source) if !source.is_empty() => source,
                _ => return Ok(None),
            },
        };
        let text = |id: Option<u32>| id.map_or("", |id| tokenizer.vocabulary.text(id)).to_owned();
        let template = ChatTemplate {
            source: source.to_owned(),
            bos: text(tokenizer.bos),
            eos: text(tokenizer.eos),
            sandbox: sandbox.unwrap_or_else(|| Arc::new(job::OwnThread)),
        };
        template.run(None, 0)?;
        Ok(Some(template))
    }

    /// Its Jinja.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt for the assistant's next turn. Whatever the messages and options spell stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        if let Some(index) = messages.iter().position(Message::has_image) {
            let fault = format!("message {} holds an image, and this model reads only text", index + 1);
            bail!(ErrorKind::InvalidRequest.error(fault));
        }
        self.encode_with_images(tokenizer, messages, options, &[])
    }

    /// As [`ChatTemplate::encode`], with a text for each image of the messages, and [`BLOCK`] among the ids.
    pub(crate) fn encode_with_images(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        images: &[ImageText],
    ) -> Result<Vec<u32>> {
        self.encode_messages(tokenizer, messages, options, images).map_err(|fault| {
            let plain = ChatOptions { continue_last: false, ..options.clone() };
            let takes = |messages: &[Message]| self.encode_messages(tokenizer, messages, &plain, &[]).is_ok();
            let probe = [Message::system("Be brief."), Message::user("Hello")];
            let has_system = messages.iter().any(|message| message.role == Role::System);
            match has_system && takes(&probe[1..]) && !takes(&probe) {
                true => fault.context("the chat template cannot take a system prompt; put its text in the message"),
                false if !images.is_empty() && takes(&probe[1..]) => {
                    fault.context("the chat template cannot take this chat with its images")
                }
                false => fault,
            }
        })
    }

    fn encode_messages(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        images: &[ImageText],
    ) -> Result<Vec<u32>> {
        let variables = variables::of(messages, options).kind(ErrorKind::InvalidRequest)?;
        // Some templates for images read no content but a list of parts.
        let knows_parts = ["'image'", "\"image\""].iter().any(|word| self.source.contains(word));
        let in_parts = knows_parts.then(|| variables::in_parts(&variables));
        let (text, typed) = self.spell(tokenizer, variables, options).or_else(|fault| {
            in_parts.and_then(|variables| self.spell(tokenizer, variables, options).ok()).ok_or(fault)
        })?;
        images::encode(tokenizer, &text, &typed, images)
    }

    /// The prompt, and the offsets in it where a marker would be a message's text.
    fn spell(
        &self,
        tokenizer: &Tokenizer,
        variables: Variables,
        options: &ChatOptions,
    ) -> Result<(String, Vec<usize>)> {
        // One time for all the renderings, which are compared.
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let render = |variables| match options.continue_last {
            true => self.render_unfinished(variables, now),
            false => self.render(variables, now),
        };
        let text = render(variables.clone())?;
        omissions::check(&variables, &text, render)?;

        // A template can cut and join messages, so looking for markers in them is not enough. Rendered again with
        // messages that cannot start a marker, it shows which markers are its own.
        let disguise = Disguise::new(tokenizer, &self.source, &variables).kind(ErrorKind::InvalidRequest)?;
        let disguised = disguise.apply(&variables);
        if disguised != variables {
            let (guarded, typed) = disguise.remove(&render(disguised)?);
            if guarded == text || markers(tokenizer, &guarded, &typed) != markers(tokenizer, &text, &[]) {
                return Ok((guarded, typed));
            }
        }
        Ok((text, Vec::new()))
    }

    /// The prompt up to the end of the last message's text.
    fn render_unfinished(&self, mut variables: Variables, now: u64) -> Result<String> {
        let last = variables["messages"].as_array_mut().and_then(|messages| messages.last_mut());
        if let Some(content) = last.and_then(|message| variables::texts_of(message).pop()) {
            content.push_str(CUT);
        }
        let text = self.render(variables, now)?;
        let end = text.rfind(CUT.trim_end());
        let end =
            end.ok_or_else(|| ErrorKind::Template.error("the chat template leaves out the message to continue"))?;
        let (kept, rest) = text.split_at(end);
        Ok(if rest.starts_with(CUT) { kept } else { kept.trim_end() }.to_owned())
    }

    fn render(&self, mut variables: Variables, now: u64) -> Result<String> {
        variables.insert("bos_token".into(), self.bos.as_str().into());
        variables.insert("eos_token".into(), self.eos.as_str().into());
        self.run(Some(variables), now)
    }

    fn run(&self, variables: Option<Variables>, now: u64) -> Result<String> {
        let job = RenderJob { source: self.source.clone(), variables, now };
        let rendered = self.sandbox.run(job).context("cannot start the chat template")?;
        let rendered = rendered.unwrap_or_else(|| Err(format!("the chat template failed: {}", jinja::ENDLESS)));
        Ok(rendered.map_err(|message| ErrorKind::Template.error(message))?)
    }
}

fn markers(tokenizer: &Tokenizer, text: &str, typed: &[usize]) -> Vec<u32> {
    let fragments = tokenizer.specials.find(&tokenizer.vocabulary, text, typed).into_iter();
    let tokens = fragments.filter_map(|fragment| if let Fragment::Token(id) = fragment { Some(id) } else { None });
    tokens.filter(|&id| tokenizer.vocabulary.is_marker(id)).collect()
}
