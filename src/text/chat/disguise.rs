//! Swaps the characters that start a marker, such as the `<` of `<|im_end|>`, for stand-ins, and back.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::variables::{Variables, texts_of};
use crate::text::Tokenizer;
use crate::text::markers::tag;

/// What a model writes around its thoughts and calls. In its own messages they are tokens again, as it wrote them.
pub const ANSWER_TAGS: [&str; 11] = [
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<|channel>",
    "<channel|>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
];

pub struct Disguise<'a> {
    stand_ins: HashMap<char, char>,
    /// Tags that the template may look for in a message, and that are no markers. They are left as they are.
    known_tags: HashSet<&'a str>,
}

impl<'a> Disguise<'a> {
    pub fn new(tokenizer: &Tokenizer, source: &'a str, variables: &Variables) -> Result<Disguise<'a>> {
        let vocabulary = &tokenizer.vocabulary;
        let markers = tokenizer.specials.ids().iter().filter(|&&id| vocabulary.is_marker(id));
        let markers: HashSet<&str> = markers.map(|&id| vocabulary.text(id)).collect();
        let openers: BTreeSet<char> = markers.iter().filter_map(|marker| marker.chars().next()).collect();

        let mut used = HashSet::new();
        let given = serde_json::to_string(variables)?;
        for text in [&given, source].into_iter().chain(markers.iter().copied()) {
            used.extend(text.chars().filter(|c| !c.is_ascii()));
        }
        // Rare ideographs: no filter trims them, changes their case or escapes them.
        let free = ('\u{20000}'..='\u{2a6d6}').filter(|c| !used.contains(c));
        let stand_ins: HashMap<char, char> = openers.iter().copied().zip(free).collect();
        ensure!(stand_ins.len() == openers.len(), "the chat cannot be told apart from the model's control tokens");

        let marker_tags: HashSet<&str> = markers.iter().filter_map(|marker| tag(marker)).collect();
        let starts_marker = |tag: &str| {
            marker_tags.contains(tag) || tag.char_indices().skip(1).any(|(end, _)| markers.contains(&tag[..end]))
        };
        let tags: HashSet<&str> = source.match_indices('<').filter_map(|(start, _)| tag(&source[start..])).collect();
        Ok(Disguise { stand_ins, known_tags: tags.into_iter().filter(|tag| !starts_marker(tag)).collect() })
    }

    pub fn apply(&self, variables: &Variables) -> Variables {
        let mut disguised = self.fields(variables);
        let messages = variables["messages"].as_array().into_iter().flatten();
        for (index, message) in messages.enumerate().filter(|(_, message)| message["role"] == "assistant") {
            for (text, own) in
                texts_of(&mut disguised["messages"][index]).into_iter().zip(texts_of(&mut message.clone()))
            {
                *text = self.text(own, &ANSWER_TAGS);
            }
        }
        disguised
    }

    fn fields(&self, fields: &Variables) -> Variables {
        // A key that is a plain name is one that the template may look up.
        let is_name = |key: &str| key.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        let key = |key: &String| if is_name(key) { key.clone() } else { self.text(key, &[]) };
        fields.iter().map(|(name, value)| (key(name), self.value(value))).collect()
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text, &[]).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(fields) => self.fields(fields).into(),
            _ => value.clone(),
        }
    }

    fn text(&self, text: &str, kept: &[&str]) -> String {
        let is_kept =
            |start| tag(&text[start..]).is_some_and(|tag| self.known_tags.contains(tag) || kept.contains(&tag));
        let stand_in = |start, c| self.stand_ins.get(&c).copied().filter(|_| !is_kept(start));
        text.char_indices().map(|(start, c)| stand_in(start, c).unwrap_or(c)).collect()
    }

    /// The text with its own characters again, and the offsets of those.
    pub fn remove(&self, disguised: &str) -> (String, Vec<usize>) {
        let originals: HashMap<char, char> = self.stand_ins.iter().map(|(&c, &stand_in)| (stand_in, c)).collect();
        let mut disguised = disguised.to_owned();
        // `tojson(ensure_ascii=true)` escapes a stand-in, where it leaves the original alone.
        for (&stand_in, _) in originals.iter().filter(|(_, original)| original.is_ascii()) {
            let escaped: String =
                stand_in.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
            disguised = disguised.replace(&escaped, &stand_in.to_string());
        }
        let mut text = String::with_capacity(disguised.len());
        let mut offsets = Vec::new();
        for c in disguised.chars() {
            let original = originals.get(&c);
            offsets.extend(original.map(|_| text.len()));
            text.push(*original.unwrap_or(&c));
        }
        (text, offsets)
    }
}
