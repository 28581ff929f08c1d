//! From the events of a query's answers to OpenAI's chunks and its final object.

use serde_json::{Value, json};

use super::service::now;
use super::usage::{timings, usage};
use super::{Endpoint, Failure, Query, logprobs};
use crate::{Cancel, Completion, ErrorKind, Event, Prompt, StopReason, TokenLogprobs, ToolCall};

/// The reply to one [`Query`].
pub struct Reply {
    form: Form,
    stream: bool,
    streams_usage: bool,
    n: usize,
    choices: Vec<Choice>,
    cancel: Cancel,
    failure: Option<Failure>,
}

/// What the reply's objects have in common.
struct Form {
    endpoint: Endpoint,
    id: String,
    created: u64,
    model: String,
    has_logprobs: bool,
}

#[derive(Default)]
struct Choice {
    /// What `echo` puts before the answer.
    echo: String,
    has_begun: bool,
    is_over: bool,
    /// Those of tokens whose text has not been streamed yet.
    held_logprobs: Vec<TokenLogprobs>,
    text_offset: usize,
    completion: Option<Completion>,
}

impl Reply {
    /// A reply that waits for the events of the query's choices.
    pub fn new(query: &Query) -> Reply {
        let prefix = if query.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        let choice = |index: usize| match &query.prompts[index / query.n] {
            Prompt::Text(text) if query.echo => Choice { echo: text.clone(), ..Choice::default() },
            _ => Choice::default(),
        };
        Reply {
            form: Form {
                endpoint: query.endpoint,
                id: format!("{prefix}-{:032x}", fastrand::u128(..)),
                created: now(),
                model: query.service.model.clone(),
                has_logprobs: query.options.logprobs.is_some(),
            },
            stream: query.stream,
            streams_usage: query.streams_usage,
            n: query.n,
            choices: (0..query.choices()).map(choice).collect(),
            cancel: query.cancel.clone(),
            failure: None,
        }
    }

    /// Takes an event of the choice `index`. If the query streams, `on_chunk` gets the chunks that follow from it.
    /// A choice that fails cancels the others.
    pub fn accept(&mut self, index: usize, event: Event, mut on_chunk: impl FnMut(Value)) {
        let streams = self.stream && self.failure.is_none();
        let mut chunks = if streams { self.stream_event(index, &event) } else { Vec::new() };
        if let Event::Finished(outcome) = event {
            self.choices[index].is_over = true;
            match outcome {
                Ok(completion) => self.choices[index].completion = Some(completion),
                Err(error) => {
                    self.failure.get_or_insert(error.into());
                    self.cancel.cancel();
                }
            }
            if let Some(completions) = self.completions().filter(|_| streams && self.streams_usage) {
                chunks.push(self.with_costs(self.form.object(true, Vec::new()), &completions));
            }
        }
        chunks.into_iter().for_each(&mut on_chunk);
    }

    /// Whether every choice has had its last event.
    pub fn is_over(&self) -> bool {
        self.choices.iter().all(|choice| choice.is_over)
    }

    /// The failure of the first choice that failed.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Each choice's answer, once all have one.
    pub fn completions(&self) -> Option<Vec<&Completion>> {
        self.choices.iter().map(|choice| choice.completion.as_ref()).collect()
    }

    /// The object that a query gets if it does not stream. A cancelled choice has the finish reason `cancelled`.
    pub fn finish(&self) -> Result<Value, Failure> {
        let unfinished = || self.failure.clone().unwrap_or(ErrorKind::Other.error("the answer is not over").into());
        let completions = self.completions().ok_or_else(unfinished)?;
        let whole = |(index, completion): (usize, &&Completion)| {
            let content = match self.form.endpoint {
                Endpoint::Chat => ("message", message(completion)),
                Endpoint::Completion => ("text", format!("{}{}", self.choices[index].echo, completion.text).into()),
            };
            choice(index, content, self.form.logprobs(&completion.logprobs, &mut 0), Some(completion))
        };
        let object = self.form.object(false, completions.iter().enumerate().map(whole).collect());
        Ok(self.with_costs(object, &completions))
    }

    fn stream_event(&mut self, index: usize, event: &Event) -> Vec<Value> {
        let mut chunks = Vec::new();
        let state = &mut self.choices[index];
        if !std::mem::replace(&mut state.has_begun, true) {
            let opening = json!({"role": "assistant", "content": state.echo});
            if self.form.endpoint == Endpoint::Chat || !state.echo.is_empty() {
                chunks.push(self.chunk(index, opening, None));
            }
        }
        match event {
            Event::Token { logprobs, .. } => self.choices[index].held_logprobs.extend(logprobs.cloned()),
            Event::Thought(text) => chunks.push(self.chunk(index, json!({"reasoning_content": text}), None)),
            Event::Answer(text) => chunks.push(self.chunk(index, json!({"content": text}), None)),
            Event::CallStart { index: place, id, name } => {
                let mut call = call(Some(id), name, String::new());
                call["index"] = (*place).into();
                chunks.push(self.chunk(index, json!({"tool_calls": [call]}), None));
            }
            Event::CallArguments { index: place, json } => {
                let call = json!({"index": place, "function": {"arguments": json}});
                chunks.push(self.chunk(index, json!({"tool_calls": [call]}), None));
            }
            Event::Finished(Ok(completion)) => chunks.push(self.chunk(index, json!({}), Some(completion))),
            Event::Encoding { .. } | Event::Prefill { .. } | Event::Text(_) | Event::Finished(Err(_)) => {}
        }
        chunks
    }

    fn chunk(&mut self, index: usize, delta: Value, end: Option<&Completion>) -> Value {
        let state = &mut self.choices[index];
        let logprobs = match &std::mem::take(&mut state.held_logprobs)[..] {
            [] => Value::Null,
            held => self.form.logprobs(held, &mut state.text_offset),
        };
        let content = match self.form.endpoint {
            Endpoint::Chat => ("delta", delta),
            Endpoint::Completion => ("text", delta["content"].as_str().unwrap_or_default().into()),
        };
        let mut chunk = self.form.object(true, vec![choice(index, content, logprobs, end)]);
        if self.streams_usage {
            chunk["usage"] = Value::Null;
        }
        if let Some(completion) = end {
            chunk["timings"] = timings(completion);
        }
        chunk
    }

    fn with_costs(&self, mut object: Value, completions: &[&Completion]) -> Value {
        object["usage"] = usage(completions, self.n);
        object["timings"] = timings(completions[0]);
        object
    }
}

impl Form {
    fn object(&self, is_chunk: bool, choices: Vec<Value>) -> Value {
        let kind = match self.endpoint {
            Endpoint::Chat if is_chunk => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Completion => "text_completion",
        };
        let mut object = json!({"id": self.id, "object": kind, "created": self.created, "model": self.model});
        object["choices"] = choices.into();
        object
    }

    fn logprobs(&self, tokens: &[TokenLogprobs], text_offset: &mut usize) -> Value {
        match self.endpoint {
            _ if !self.has_logprobs => Value::Null,
            Endpoint::Chat => logprobs::of_chat(tokens),
            Endpoint::Completion => logprobs::of_completion(tokens, text_offset),
        }
    }
}

fn choice(index: usize, (name, content): (&str, Value), logprobs: Value, end: Option<&Completion>) -> Value {
    let mut choice = json!({"index": index, "finish_reason": end.map(finish_reason)});
    choice[name] = content;
    choice["logprobs"] = logprobs;
    choice
}

fn message(completion: &Completion) -> Value {
    let Completion { answer, reasoning, calls, .. } = completion;
    let content = Some(answer).filter(|answer| !answer.is_empty() || calls.is_empty());
    let mut message = json!({"role": "assistant", "content": content, "refusal": null});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.as_str().into();
    }
    if !calls.is_empty() {
        let write = |one: &ToolCall| call(one.id.as_deref(), &one.name, json!(one.arguments).to_string());
        message["tool_calls"] = calls.iter().map(write).collect();
    }
    message
}

fn call(id: Option<&str>, name: &str, arguments: String) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn finish_reason(completion: &Completion) -> &'static str {
    match completion.stop_reason {
        StopReason::End | StopReason::StopString => "stop",
        StopReason::ToolCalls => "tool_calls",
        StopReason::Length | StopReason::Context => "length",
        StopReason::Cancelled => "cancelled",
    }
}
