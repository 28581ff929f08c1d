//! A request in OpenAI's JSON, which may ask for several answers.

use serde::Deserialize;
use serde_json::Value;

use super::fields::Fields;
use super::{Failure, Service, chat, options, unsupported};
use crate::{Cancel, ErrorKind, Generation, Message, Prompt, Request};

/// Of all the prompts of a request together.
const MOST_CHOICES: usize = 32;
const MOST_LOGPROBS: i64 = 20;

/// The two forms of a request and its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// `/v1/chat/completions`, with `messages`.
    Chat,
    /// `/v1/completions`, with `prompt`.
    Completion,
}

/// A request that has been read.
#[non_exhaustive]
pub struct Query<'a> {
    /// Whether its [`super::Reply`] gives chunks.
    pub stream: bool,
    /// Ends all its answers.
    pub cancel: Cancel,
    pub(super) service: &'a Service,
    pub(super) endpoint: Endpoint,
    pub(super) prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub(super) n: usize,
    /// All but the prompt.
    pub(super) options: Request,
    pub(super) echo: bool,
    pub(super) streams_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, a list of token ids, or a list of either")]
pub(super) enum WirePrompts {
    One(WirePrompt),
    Many(Vec<WirePrompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum WirePrompt {
    Text(String),
    Ids(Vec<u32>),
}

impl WirePrompts {
    /// Never empty, since `[]` is read as one list of ids.
    pub fn into_list(self) -> Vec<WirePrompt> {
        match self {
            WirePrompts::One(one) => vec![one],
            WirePrompts::Many(many) => many,
        }
    }
}

impl<'a> Query<'a> {
    /// Unknown fields pass, but for those that would change the answer in a way that pudu lacks.
    pub fn read(service: &'a Service, endpoint: Endpoint, json: &[u8]) -> Result<Query<'a>, Failure> {
        let mut fields = Fields::parse(json)?;
        unsupported::refuse(&fields)?;
        let mut options = service.defaults.clone();
        options::read(&mut fields, &mut options, service.preparer.tokenizer())?;
        options.logprobs = logprobs(&mut fields)?;
        let prompts = match endpoint {
            Endpoint::Chat => vec![chat::read(&mut fields, &mut options)?],
            Endpoint::Completion => prompts(&mut fields)?,
        };
        if service.sees == Some(false) && prompts.iter().any(has_image) {
            return Err(unsupported::failure("messages", "this server reads only text"));
        }
        let n = fields.integer(fields.spelling(&["n", "n_cmpl"]), 1..=MOST_CHOICES as i64)?.unwrap_or(1) as usize;
        if n * prompts.len() > MOST_CHOICES {
            return Err(Failure::in_field("prompt", format!("a request may ask for {MOST_CHOICES} choices in all")));
        }
        let echo = fields.take("echo")?.unwrap_or(false);
        if echo && (options.logprobs.is_some() || !prompts.iter().all(|prompt| matches!(prompt, Prompt::Text(_)))) {
            return Err(unsupported::failure("echo", "it needs a prompt of text, and cannot go with logprobs"));
        }
        let stream = fields.take("stream")?.unwrap_or(false);
        let streams_usage = fields.get("stream_options").is_some_and(|options| options["include_usage"] == true);
        Ok(Query { stream, cancel: Cancel::default(), service, endpoint, prompts, n, options, echo, streams_usage })
    }

    /// How many answers it asks for.
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    /// Whether its answers hold image files.
    pub fn has_image(&self) -> bool {
        self.prompts.iter().any(has_image)
    }

    /// One for each choice, in order. A prompt's choices count up from the seed, so that they differ.
    pub fn requests(&self) -> impl Iterator<Item = Request> {
        (0..self.choices()).map(|choice| {
            let mut request = self.options.clone();
            request.prompt = self.prompts[choice / self.n].clone();
            request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add((choice % self.n) as u64));
            request.cancel = self.cancel.clone();
            request
        })
    }

    /// Those requests, ready for [`crate::Session::submit`].
    pub fn prepare(&self) -> Result<Vec<Generation>, Failure> {
        let prepare = |(choice, request): (usize, Request)| match choice {
            // With a large grammar, each can take a second.
            1.. if self.cancel.is_cancelled() => Err(ErrorKind::Cancelled.error("the request was cancelled")),
            _ => self.service.preparer.prepare(&request),
        };
        Ok(self.requests().enumerate().map(prepare).collect::<Result<_, _>>()?)
    }
}

fn has_image(prompt: &Prompt) -> bool {
    matches!(prompt, Prompt::Chat(messages) if messages.iter().any(Message::has_image))
}

fn prompts(fields: &mut Fields) -> Result<Vec<Prompt>, Failure> {
    if let Some(name) = ["messages", "tools"].into_iter().find(|name| fields.get(name).is_some()) {
        return Err(unsupported::failure(name, "it belongs to a chat, and cannot go with a prompt"));
    }
    let prompt = |wire| match wire {
        WirePrompt::Text(text) => Prompt::Text(text),
        WirePrompt::Ids(ids) => Prompt::Inputs(ids.into()),
    };
    Ok(fields.require::<WirePrompts>("prompt")?.into_list().into_iter().map(prompt).collect())
}

/// A chat has a switch and `top_logprobs`, a completion has a count, and llama-server has `n_probs` for both.
fn logprobs(fields: &mut Fields) -> Result<Option<usize>, Failure> {
    let top = fields.integer("top_logprobs", 0..=MOST_LOGPROBS)?;
    let count = match fields.get("logprobs") {
        Some(Value::Bool(true)) => top.or(Some(0)),
        Some(Value::Bool(false)) | None if top > Some(0) => {
            return Err(Failure::in_field("top_logprobs", "it needs logprobs to be true"));
        }
        Some(Value::Bool(false)) | None => fields.integer("n_probs", 0..=MOST_LOGPROBS)?.filter(|&count| count > 0),
        Some(_) => fields.integer("logprobs", 0..=MOST_LOGPROBS)?,
    };
    Ok(count.map(|count| count as usize))
}
