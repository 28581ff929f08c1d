//! The turns of a chat.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::wire::WireMessage;

/// One turn of a chat. With serde it reads and writes OpenAI's JSON, and an unknown role or field is an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "WireMessage", into = "WireMessage")]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What is said.
    pub content: Vec<Part>,
    /// The functions that the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
    /// The name of the speaker, or of the tool.
    pub name: Option<String>,
    /// What the assistant thought before it answered.
    pub reasoning_content: Option<String>,
}

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Whoever set the chat up. OpenAI also calls this `developer`.
    System,
    /// Whoever asks.
    User,
    /// The model.
    Assistant,
    /// A function that the model called.
    Tool,
}

/// A piece of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// It stays text, whatever tokens it spells.
    Text(String),
    /// The bytes of a JPEG, PNG or WebP file. A model that cannot see refuses it.
    Image(Arc<[u8]>),
}

/// A function that the assistant called.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What [`Message::tool_call_id`] refers to.
    pub id: Option<String>,
    /// The function's name.
    pub name: String,
    /// Its arguments, by name.
    pub arguments: Map<String, Value>,
}

impl Message {
    /// A message of any parts.
    pub fn new(role: Role, content: Vec<Part>) -> Message {
        Message { role, content, tool_calls: Vec::new(), tool_call_id: None, name: None, reasoning_content: None }
    }

    /// A system prompt.
    pub fn system(text: impl Into<String>) -> Message {
        Message::new(Role::System, vec![Part::Text(text.into())])
    }

    /// What the user wrote.
    pub fn user(text: impl Into<String>) -> Message {
        Message::new(Role::User, vec![Part::Text(text.into())])
    }

    /// What the model answered.
    pub fn assistant(text: impl Into<String>) -> Message {
        Message::new(Role::Assistant, vec![Part::Text(text.into())])
    }

    /// The result of the call with this id.
    pub fn tool(call_id: impl Into<String>, text: impl Into<String>) -> Message {
        Message { tool_call_id: Some(call_id.into()), ..Message::new(Role::Tool, vec![Part::Text(text.into())]) }
    }

    /// The parts that are text.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.content.iter().filter_map(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::Image(_) => None,
        })
    }

    /// Whether any part is an image.
    pub fn has_image(&self) -> bool {
        self.content.iter().any(|part| matches!(part, Part::Image(_)))
    }

    /// The texts with a line break between them, which is what a template gets unless there is an image.
    pub fn text(&self) -> String {
        self.texts().collect::<Vec<_>>().join("\n")
    }
}

impl Role {
    /// What templates and OpenAI's JSON call it.
    pub fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

impl ToolCall {
    /// A call of the function `name`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Map<String, Value>) -> ToolCall {
        ToolCall { id: Some(id.into()), name: name.into(), arguments }
    }
}
