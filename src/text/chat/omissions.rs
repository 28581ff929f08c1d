//! Notices what a template passes over in silence, such as a role that it does not know.

use std::collections::HashSet;

use anyhow::{Result, bail};
use serde_json::Value;

use super::variables::Variables;
use crate::error::{ErrorKind, Setting};

/// Brackets a label's number. No filter trims it, changes its case or escapes it.
const LABEL: &str = "70410962853";

/// Each takes a rendering of its own. Only a template that rewrites every message has more than one.
const MOST_SUSPECTS: usize = 16;

/// A string that has to reach the prompt.
struct Needed {
    /// A JSON pointer into the variables.
    place: String,
    description: String,
}

/// `text` is what `render` makes of `variables`.
pub fn check(variables: &Variables, text: &str, render: impl Fn(Variables) -> Result<String>) -> Result<()> {
    let needed = needed(variables);
    if needed.is_empty() {
        return Ok(());
    }
    // A template that fails on a label has read it.
    let Ok(labelled) = render(with_labels(variables, &needed)) else { return Ok(()) };
    let seen: HashSet<usize> = labelled.split(LABEL).skip(1).step_by(2).flat_map(str::parse).collect();
    let unseen = (0..).zip(&needed).filter(|(number, _)| !seen.contains(number));
    // A template may use a string without copying it whole. It leaves out only what makes no difference.
    for (_, item) in unseen.take(MOST_SUSPECTS) {
        if render(with_labels(variables, std::slice::from_ref(item))).is_ok_and(|changed| changed == text) {
            let message = format!("the chat template leaves out {}", item.description);
            bail!(ErrorKind::Template.error(message).see(&[Setting::ChatTemplate]));
        }
    }
    Ok(())
}

fn needed(variables: &Variables) -> Vec<Needed> {
    let list = |value: &Value| 0..value.as_array().map_or(0, Vec::len);
    let mut needed = Vec::new();
    for index in list(&variables["messages"]) {
        let message = &variables["messages"][index];
        let calls = list(&message["tool_calls"]);
        // Some templates write a turn's calls in place of its text.
        let parts = list(&message["content"]).map(|part| format!("/content/{part}/text"));
        let says = |place: &String| message.pointer(place).is_some_and(|text| text.is_string() && text != "");
        for place in parts.chain(["/content".into()]).filter(|place| calls.is_empty() && says(place)) {
            needed.push(Needed {
                place: format!("/messages/{index}{place}"),
                description: format!("message {}, whose role is {}", index + 1, message["role"]),
            });
        }
        needed.extend(calls.map(|call| Needed {
            place: format!("/messages/{index}/tool_calls/{call}/function/name"),
            description: format!("a tool call of message {}", index + 1),
        }));
    }
    for index in list(&variables["tools"]) {
        let name = if variables["tools"][index].get("function").is_some() { "function/name" } else { "name" };
        needed.push(Needed { place: format!("/tools/{index}/{name}"), description: "the tools".into() });
    }
    needed
}

fn with_labels(variables: &Variables, items: &[Needed]) -> Variables {
    let mut labelled = Value::Object(variables.clone());
    for (number, item) in items.iter().enumerate() {
        if let Some(value) = labelled.pointer_mut(&item.place) {
            *value = format!("{LABEL}{number}{LABEL}").into();
        }
    }
    labelled.as_object_mut().map(std::mem::take).unwrap_or_default()
}
