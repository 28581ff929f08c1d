//! What a template is given, in the form that `transformers` gives it.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::message::{Message, Part, Role, ToolCall};
use crate::gguf::quoted;

pub type Variables = Map<String, Value>;

/// Variables that only pudu sets.
const RESERVED: [&str; 5] = ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];

/// What a chat template gets besides the messages. Every string in it stays text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The template's `enable_thinking`. Without it, the template's own default holds.
    pub think: Option<bool>,
    /// The functions that the model may call, each as in OpenAI's `tools`.
    pub tools: Vec<Value>,
    /// Further variables, as in `chat_template_kwargs`.
    pub variables: Map<String, Value>,
    /// Have the model go on with the last message, which is the assistant's, instead of starting another.
    pub continue_last: bool,
}

pub fn of(messages: &[Message], options: &ChatOptions) -> Result<Variables> {
    let mut variables = options.variables.clone();
    for name in RESERVED {
        ensure!(!variables.contains_key(name), "the template variable {} cannot be set", quoted(name));
    }
    for (number, message) in (1..).zip(messages) {
        let may_call = message.role == Role::Assistant;
        ensure!(may_call || message.tool_calls.is_empty(), "message {number} calls a tool, and is not the assistant's");
    }
    let may_continue = messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    ensure!(may_continue || !options.continue_last, "only a last message of the assistant's text can be continued");

    variables.insert("messages".into(), messages.iter().map(turn).collect());
    variables.insert("tools".into(), Some(options.tools.clone()).filter(|tools| !tools.is_empty()).into());
    variables.insert("add_generation_prompt".into(), (!options.continue_last).into());
    variables.entry("documents").or_insert(Value::Null);
    if let Some(think) = options.think {
        variables.insert("enable_thinking".into(), think.into());
    }
    Ok(variables)
}

fn turn(message: &Message) -> Value {
    let calls = Some(&message.tool_calls).filter(|calls| !calls.is_empty());
    without_nulls(json!({
        "role": message.role.name(),
        "content": if message.has_image() { message.content.iter().map(part).collect() } else { json!(message.text()) },
        "tool_calls": calls.map(|calls| calls.iter().map(call).collect::<Value>()),
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
    }))
}

fn part(part: &Part) -> Value {
    match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(_) => json!({"type": "image"}),
    }
}

/// The same, with every message's content as a list.
pub fn in_parts(variables: &Variables) -> Variables {
    let mut variables = variables.clone();
    for message in variables["messages"].as_array_mut().into_iter().flatten() {
        if let Value::String(text) = &mut message["content"] {
            message["content"] = json!([part(&Part::Text(std::mem::take(text)))]);
        }
    }
    variables
}

/// What a message says, in either form.
pub fn texts_of(message: &mut Value) -> Vec<&mut String> {
    let values = match &mut message["content"] {
        Value::Array(parts) => parts.iter_mut().filter_map(|part| part.get_mut("text")).collect(),
        content => vec![content],
    };
    values.into_iter().filter_map(|value| if let Value::String(text) = value { Some(text) } else { None }).collect()
}

fn call(ToolCall { id, name, arguments }: &ToolCall) -> Value {
    without_nulls(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// Templates ask whether a key is defined.
fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
