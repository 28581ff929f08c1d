//! A message in OpenAI's JSON.

use anyhow::{Context, Error, Result, bail, ensure};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::message::{Message, Part, Role, ToolCall};
use crate::gguf::quoted;

/// Clients send an answer's message back whole, with these fields left empty.
const IDLE_FIELDS: [&str; 5] = ["refusal", "annotations", "audio", "function_call", "parsed"];

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a message with a role and content")]
pub struct WireMessage {
    role: String,
    content: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<WireCall>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(alias = "reasoning", skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a tool call")]
struct WireCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type")]
    kind: Option<CallKind>,
    function: WireFunction,
    /// Left over in a call that a client put together from a stream.
    #[serde(rename = "index", skip_serializing)]
    _index: Option<IgnoredAny>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum CallKind {
    Function,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a function with a name and arguments")]
struct WireFunction {
    name: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields, expecting = "a part with a type")]
enum WirePart {
    Text { text: String },
    ImageUrl { image_url: WireImage },
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "image_url must be an object with a url")]
enum WireImage {
    Bare(String),
    Whole {
        url: String,
        /// A hint that a server is free to ignore.
        #[serde(rename = "detail")]
        _detail: Option<IgnoredAny>,
    },
}

impl TryFrom<WireMessage> for Message {
    type Error = Error;

    fn try_from(wire: WireMessage) -> Result<Message> {
        for (field, value) in &wire.others {
            let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            ensure!(is_empty && IDLE_FIELDS.contains(&field.as_str()), "unknown field {} in a message", quoted(field));
        }
        let role = match wire.role.to_lowercase().as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            _ => bail!("unknown role {}: the roles are system, user, assistant and tool", quoted(&wire.role)),
        };
        let calls = wire.tool_calls.into_iter().flatten();
        let tool_calls: Vec<ToolCall> = calls.map(read_call).collect::<Result<_>>()?;
        let content = match wire.content {
            Some(Value::String(text)) => vec![Part::Text(text)],
            Some(Value::Array(parts)) => parts.into_iter().map(read_part).collect::<Result<_>>()?,
            Some(_) => bail!("a message's content must be a string or a list of parts"),
            None if !tool_calls.is_empty() || wire.reasoning_content.is_some() => Vec::new(),
            None => bail!("a message has no content"),
        };
        let WireMessage { tool_call_id, name, reasoning_content, .. } = wire;
        Ok(Message { role, content, tool_calls, tool_call_id, name, reasoning_content })
    }
}

fn read_part(part: Value) -> Result<Part> {
    match serde_json::from_value(part)? {
        WirePart::Text { text } => Ok(Part::Text(text)),
        WirePart::ImageUrl { image_url: WireImage::Bare(url) | WireImage::Whole { url, .. } } => {
            Ok(Part::Image(read_data_url(&url)?.into()))
        }
    }
}

/// Clients break base64 into lines, leave its padding out, or use its alphabet for URLs.
fn read_data_url(url: &str) -> Result<Vec<u8>> {
    let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let (_, data) = data.context("an image must be a data: URL in base64, since pudu fetches none")?;
    let usual = |digit| match digit {
        b'-' => b'+',
        b'_' => b'/',
        _ => digit,
    };
    let digits = data.trim_end().trim_end_matches('=').bytes().filter(|digit| !digit.is_ascii_whitespace());
    BASE64_STANDARD_NO_PAD.decode(Vec::from_iter(digits.map(usual))).ok().context("an image's URL is not valid base64")
}

/// OpenAI writes the arguments as a string of JSON, and `transformers` as an object.
fn read_call(WireCall { id, function, .. }: WireCall) -> Result<ToolCall> {
    let WireFunction { name, arguments } = function;
    let arguments = match arguments {
        Value::Null => Ok(Map::new()),
        Value::String(text) if text.trim().is_empty() => Ok(Map::new()),
        Value::String(text) => serde_json::from_str(&text),
        object => serde_json::from_value(object),
    };
    let arguments = arguments.with_context(|| format!("the arguments of {} are not a JSON object", quoted(&name)))?;
    Ok(ToolCall { id, name, arguments })
}

impl From<Message> for WireMessage {
    fn from(message: Message) -> WireMessage {
        let content = match &message.content[..] {
            [] if !message.tool_calls.is_empty() => None,
            [Part::Text(text)] => Some(text.as_str().into()),
            parts => Some(parts.iter().map(write_part).collect()),
        };
        let calls: Vec<WireCall> = message.tool_calls.into_iter().map(write_call).collect();
        WireMessage {
            role: message.role.name().into(),
            content,
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
            tool_call_id: message.tool_call_id,
            name: message.name,
            reasoning_content: message.reasoning_content,
            others: Map::new(),
        }
    }
}

fn write_part(part: &Part) -> Value {
    match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(bytes) => {
            let media_type = match bytes[..] {
                [0xff, 0xd8, ..] => "image/jpeg",
                [0x89, b'P', b'N', b'G', ..] => "image/png",
                [b'R', b'I', b'F', b'F', ..] => "image/webp",
                _ => "application/octet-stream",
            };
            let url = format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes));
            json!({"type": "image_url", "image_url": {"url": url}})
        }
    }
}

fn write_call(ToolCall { id, name, arguments }: ToolCall) -> WireCall {
    let function = WireFunction { name, arguments: Value::Object(arguments).to_string().into() };
    WireCall { id, kind: Some(CallKind::Function), function, _index: None }
}
