//! The fields that only a chat has.

use serde_json::{Map, Value};

use super::Failure;
use super::fields::{Fields, set};
use super::unsupported::{self, is_empty};
use crate::{Message, Part, Prompt, Reasoning, Request, Role, vision};

const MESSAGE_FIELDS: [&str; 6] = ["role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content"];
/// Dropping these would hide a part of the chat from the model.
const UNREADABLE_FIELDS: [&str; 3] = ["audio", "function_call", "images"];

pub fn read(fields: &mut Fields, request: &mut Request) -> Result<Prompt, Failure> {
    let given: Vec<Value> = fields.require("messages")?;
    let mut messages: Vec<Message> = given.into_iter().enumerate().map(message).collect::<Result<_, _>>()?;
    let first = messages.first().ok_or_else(|| Failure::in_field("messages", "there are none"))?;
    if let Prompt::Chat(opening) = &request.prompt
        && first.role != Role::System
    {
        messages.splice(..0, opening.iter().cloned());
    }
    let may_continue = messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    request.continue_last = continues(fields, may_continue)?;
    read_tools(fields, request)?;
    read_thinking(fields, request)?;
    Ok(Prompt::Chat(messages))
}

/// As in llama-server, a last message of the assistant's is continued. vLLM's two fields can say otherwise.
fn continues(fields: &mut Fields, may_continue: bool) -> Result<bool, Failure> {
    let opens_turn: Option<bool> = fields.take("add_generation_prompt")?;
    let continues = fields.take("continue_final_message")?.unwrap_or(may_continue && opens_turn != Some(true));
    if continues && !may_continue {
        return Err(Failure::in_field("continue_final_message", "the last message is not the assistant's text"));
    }
    if opens_turn == Some(continues) {
        return Err(unsupported::failure("add_generation_prompt", "a turn is opened unless a message is continued"));
    }
    Ok(continues)
}

fn read_tools(fields: &mut Fields, request: &mut Request) -> Result<(), Failure> {
    let tool = |(index, mut tool): (usize, Value)| {
        if let Some(function) = tool.get_mut("function") {
            keep(function, &["name", "description", "parameters"]);
        }
        serde_json::from_value(tool).map_err(|fault| Failure::in_field(&format!("tools[{index}]"), fault))
    };
    if let Some(tools) = fields.take::<Vec<Value>>("tools")? {
        request.tools = tools.into_iter().enumerate().map(tool).collect::<Result<_, _>>()?;
    }
    set(&mut request.tool_choice, fields.take("tool_choice")?);
    set(&mut request.parallel_tool_calls, fields.take("parallel_tool_calls")?);
    Ok(())
}

fn read_thinking(fields: &mut Fields, request: &mut Request) -> Result<(), Failure> {
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        request.template_variables.remove("enable_thinking");
        request.reasoning = if effort == "none" { Reasoning::Off } else { Reasoning::On };
        if request.reasoning == Reasoning::On {
            request.template_variables.insert("reasoning_effort".into(), effort.into());
        }
    }
    let budget = fields.spelling(&["reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"]);
    set(&mut request.reasoning_budget, fields.limit(budget)?);
    request.template_variables.extend(fields.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
    Ok(())
}

fn message((index, mut message): (usize, Value)) -> Result<Message, Failure> {
    let param = format!("messages[{index}]");
    if let Some(name) = UNREADABLE_FIELDS.iter().find(|&&name| !is_empty(&message[name])) {
        return Err(unsupported::failure(&format!("{param}.{name}"), "pudu does not support this"));
    }
    if message.is_object() {
        drop_additions(&mut message);
    }
    let message: Message = serde_json::from_value(message).map_err(|fault| Failure::in_field(&param, fault))?;
    for (index, part) in message.content.iter().enumerate() {
        if let Part::Image(file) = part {
            vision::check(file).map_err(|fault| Failure::in_field(&format!("{param}.content[{index}]"), fault))?;
        }
    }
    Ok(message)
}

/// Clients add fields of their own at every level, and send back those that other servers added.
fn drop_additions(message: &mut Value) {
    if message["reasoning_content"].is_null() && message["reasoning"].is_string() {
        message["reasoning_content"] = message["reasoning"].take();
    }
    if message["content"].is_null() && message["role"] == "assistant" {
        message["content"] = message["refusal"].as_str().unwrap_or_default().into();
    }
    keep(message, &MESSAGE_FIELDS);
    for part in items(message, "content") {
        if part["type"] == "refusal" {
            *part = serde_json::json!({"type": "text", "text": part["refusal"]});
        }
        keep(part, &["type", "text", "image_url"]);
        if let Some(image) = part.get_mut("image_url") {
            keep(image, &["url"]);
        }
    }
    for call in items(message, "tool_calls") {
        keep(call, &["id", "type", "function"]);
        if let Some(function) = call.get_mut("function") {
            keep(function, &["name", "arguments"]);
        }
    }
}

fn items<'a>(object: &'a mut Value, name: &str) -> impl Iterator<Item = &'a mut Value> {
    object.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten()
}

fn keep(object: &mut Value, names: &[&str]) {
    if let Value::Object(fields) = object {
        fields.retain(|name, value| names.contains(&name.as_str()) && !value.is_null());
    }
}
