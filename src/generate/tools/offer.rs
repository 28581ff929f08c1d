//! A request's tools as the template shows them, and as a schema for the calls.

use std::borrow::Cow;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Format, Place, Tool, ToolChoice};
use crate::generate::constraint::Guide;
use crate::gguf::quoted;
use crate::text::{ChatOptions, Message, Part, Role, Tokenizer};
use crate::{Constraint, ErrorKind, Request, Setting};

/// The calls that an answer may have.
pub struct Offer<'a> {
    pub format: &'static Format,
    /// None under [`ToolChoice::None`].
    pub tools: Vec<&'a Tool>,
    pub is_required: bool,
    pub is_single: bool,
}

impl<'a> Offer<'a> {
    /// `None` for a request without tools. `template` is the source of a chat's template.
    pub fn of(request: &'a Request, template: Option<&str>) -> Result<Option<Offer<'a>>> {
        let is_named = matches!(request.tool_choice, ToolChoice::Function(_));
        let is_required = is_named || request.tool_choice == ToolChoice::Required;
        if request.tools.is_empty() {
            ensure!(!is_required, "the tool choice demands a call, and there are no tools");
            return Ok(None);
        }
        let Some(format) = Format::of(template.context("tools need a chat, and this prompt is plain text")?) else {
            let unknown = ErrorKind::InvalidRequest.error("the chat template has no known format for calling tools");
            bail!(unknown.see(&[Setting::ChatTemplate]));
        };
        check_declarations(&request.tools)?;
        let tools = match &request.tool_choice {
            ToolChoice::None => Vec::new(),
            ToolChoice::Function(name) => {
                let chosen = request.tools.iter().find(|tool| tool.name == *name);
                vec![chosen.with_context(|| format!("the tool choice {} is not among the tools", quoted(name)))?]
            }
            ToolChoice::Auto | ToolChoice::Required => request.tools.iter().collect(),
        };
        Ok(Some(Offer { format, tools, is_required, is_single: is_named || !request.parallel_tool_calls }))
    }

    /// The tokens that open a call, if there may be none.
    pub fn forbidden_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let openers = self.format.rules_from(Place::Start).chain(self.format.rules_from(Place::Text));
        openers.filter(|_| self.tools.is_empty()).filter_map(|rule| tokenizer.marker(rule.reads)).collect()
    }

    /// A guide through the list of calls.
    pub fn guide(&self, compile: impl Fn(&Constraint) -> Result<Guide>) -> Result<Guide> {
        let compile = |schema: Value| compile(&Constraint::JsonSchema(schema.to_string()));
        let call = |tool: &&Tool| {
            let members = json!({"name": {"const": tool.name}, "arguments": self.arguments(tool)});
            json!({"type": "object", "properties": members, "required": ["name", "arguments"]})
        };
        let calls: Value = self.tools.iter().map(call).collect();
        let mut list = json!({"type": "array", "items": {"anyOf": calls}, "minItems": 1});
        if self.is_single {
            list["maxItems"] = 1.into();
        }
        // Alone, a schema's fault gets its tool's name, and one that nothing satisfies shows.
        for tool in &self.tools {
            compile(self.arguments(tool)).with_context(|| format!("the parameters of {}", quoted(&tool.name)))?;
        }
        compile(list).context("the tools")
    }

    fn arguments(&self, tool: &Tool) -> Value {
        let mut schema = tool.parameters.clone();
        // With an id, its references still mean what they did once it stands in the list's schema.
        schema["$id"] = "arguments".into();
        schema["type"] = "object".into();
        if tool.parameters == json!({}) {
            schema["properties"] = json!({});
        }
        if self.format.sorted_keys {
            sort_properties(&mut schema);
        }
        schema
    }
}

fn check_declarations(tools: &[Tool]) -> Result<()> {
    let mut names = HashSet::new();
    for Tool { name, parameters, .. } in tools {
        let is_plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        ensure!(is_plain, "a tool's name takes letters, digits, _, - and ., and {} does not", quoted(name));
        ensure!(names.insert(name), "two tools are named {}", quoted(name));
        let is_of_object = parameters.is_object() && parameters.get("type").is_none_or(|kind| kind == "object");
        ensure!(is_of_object, "the parameters of {} are not the JSON schema of an object", quoted(name));
    }
    Ok(())
}

/// As Jinja's `dictsort` does.
fn sort_properties(schema: &mut Value) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        let mut sorted = Vec::from_iter(std::mem::take(properties));
        sorted.sort_by_cached_key(|(name, _)| name.to_lowercase());
        properties.extend(sorted);
    }
    match schema {
        Value::Object(members) => members.values_mut().for_each(sort_properties),
        Value::Array(items) => items.iter_mut().for_each(sort_properties),
        _ => {}
    }
}

/// Gives `options` the request's tools, and puts past calls where the template with this source will print them.
pub fn for_template<'a>(
    template: &str,
    request: &Request,
    messages: &'a [Message],
    options: &mut ChatOptions,
) -> Cow<'a, [Message]> {
    // A model that sees tools and may not call them writes its calls as prose.
    if !request.tools.is_empty() && request.tool_choice != ToolChoice::None {
        let functions = request.tools.iter().map(|Tool { name, description, parameters }| {
            json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
        });
        if template.contains("xml_tools") {
            options.variables.insert("xml_tools".into(), functions.collect());
        } else {
            options.tools = functions.collect();
        }
    }
    let mut messages = Cow::from(messages);
    let needs_writer =
        messages.iter().any(|message| !message.tool_calls.is_empty()) && !template.contains("tool_calls");
    if needs_writer && let Some(write) = Format::of(template).and_then(|format| format.past_calls) {
        let callers = messages.to_mut().iter_mut().filter(|message| message.role == Role::Assistant);
        for message in callers.filter(|message| !message.tool_calls.is_empty()) {
            message.content.retain(|part| *part != Part::Text(String::new()));
            message.content.push(Part::Text(write(&std::mem::take(&mut message.tool_calls))));
        }
    }
    if Format::of(template).is_some_and(|format| format.text_is_thought) {
        for message in messages.to_mut().iter_mut().filter(|message| !message.tool_calls.is_empty()) {
            message.content.retain(|part| *part != Part::Text(String::new()));
            message.content.splice(..0, message.reasoning_content.take().map(Part::Text));
        }
    }
    messages
}
