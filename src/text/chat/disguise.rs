//! Swaps the characters that start a marker, such as the `<` of `<|im_end|>`, for stand-ins, and back.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};

use super::Message;
use crate::text::Tokenizer;

/// Longer than any tag that a template looks for.
const MAX_TAG_BYTES: usize = 64;

pub struct Disguise<'a> {
    stand_ins: HashMap<char, char>,
    /// Tags such as `</think>`, which the template may look for in a message. They are left as they are.
    known_tags: HashSet<&'a str>,
}

impl<'a> Disguise<'a> {
    pub fn new(tokenizer: &Tokenizer, source: &'a str, messages: &[Message]) -> Result<Disguise<'a>> {
        let vocabulary = &tokenizer.vocabulary;
        let markers = tokenizer.specials.ids().iter().filter(|&&id| vocabulary.is_marker(id));
        let markers: HashSet<&str> = markers.map(|&id| vocabulary.text(id)).collect();
        let openers: BTreeSet<char> = markers.iter().filter_map(|marker| marker.chars().next()).collect();

        let mut used = HashSet::new();
        let texts = messages.iter().flat_map(|message| [message.role.as_str(), &message.content]);
        for text in texts.chain([source]).chain(markers.iter().copied()) {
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

    pub fn apply(&self, message: &Message) -> Message {
        let swap = |text: &str| {
            let is_known = |start| tag(&text[start..]).is_some_and(|tag| self.known_tags.contains(tag));
            let stand_in = |start, c| self.stand_ins.get(&c).copied().filter(|_| !is_known(start));
            text.char_indices().map(|(start, c)| stand_in(start, c).unwrap_or(c)).collect()
        };
        Message { role: swap(&message.role), content: swap(&message.content) }
    }

    /// The text with its own characters again, and the offsets of those.
    pub fn remove(&self, disguised: &str) -> (String, Vec<usize>) {
        let originals: HashMap<char, char> = self.stand_ins.iter().map(|(&c, &stand_in)| (stand_in, c)).collect();
        let (mut text, mut offsets) = (String::with_capacity(disguised.len()), Vec::new());
        for c in disguised.chars() {
            let original = originals.get(&c);
            offsets.extend(original.map(|_| text.len()));
            text.push(*original.unwrap_or(&c));
        }
        (text, offsets)
    }
}

/// The `<...>` that `text` starts with.
fn tag(text: &str) -> Option<&str> {
    let end = text.strip_prefix('<')?.bytes().take(MAX_TAG_BYTES).position(|byte| byte == b'>')?;
    Some(&text[..end + 2])
}
