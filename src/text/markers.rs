//! Which tokens structure a chat or end an answer. A token's type alone does not tell.

use std::collections::HashSet;

/// Longer than any marker.
const MAX_TAG_BYTES: usize = 64;

/// Tokens that end an answer without being named in the metadata, if they are control tokens or a template's markers.
const END_TEXTS: [&str; 23] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
    "</s>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
];

/// Gemma has user-defined tokens for these elements' tags, and knows HTML by them.
const HTML_ELEMENTS: [&str; 34] = [
    "a",
    "b",
    "blockquote",
    "body",
    "caption",
    "code",
    "div",
    "em",
    "footer",
    "h1",
    "h2",
    "h3",
    "h4",
    "h5",
    "h6",
    "html",
    "i",
    "iframe",
    "img",
    "li",
    "s",
    "span",
    "strong",
    "sub",
    "sup",
    "table",
    "tbody",
    "td",
    "tfoot",
    "th",
    "thead",
    "tr",
    "u",
    "ul",
];

pub fn ends_answer(text: &str) -> bool {
    text.ends_with('>') && END_TEXTS.contains(&text)
}

/// The markers that chat templates write.
pub struct Written<'a> {
    tags: HashSet<&'a str>,
    /// Whether one is put together, as in `'<|' + role + '|>'`.
    roles: bool,
}

impl<'a> Written<'a> {
    pub fn by(templates: &[&'a str]) -> Written<'a> {
        let tags = |source: &'a str| source.match_indices(['<', '[']).filter_map(|(start, _)| tag(&source[start..]));
        // Neither ordinary tokens such as `<>`, nor a template's own code such as `[i]`.
        let is_named = |tag: &&str| match tag.starts_with('<') {
            true => tag.contains(|c: char| c.is_alphabetic() || c == '|'),
            false => tag.contains(char::is_uppercase) && !tag.contains(char::is_lowercase),
        };
        let joins = |source: &&str| ["<|'", "<|\"", "<|{"].iter().any(|opening| source.contains(opening));
        Written {
            tags: templates.iter().copied().flat_map(tags).filter(is_named).collect(),
            roles: templates.iter().any(joins),
        }
    }

    pub fn contains(&self, token: &str) -> bool {
        token.ends_with(['>', ']'])
            && (self.tags.contains(token)
                || self.roles && matches!(token, "<|system|>" | "<|user|>" | "<|assistant|>" | "<|tool|>"))
    }
}

/// Whether a user-defined token is only a way to spell text: a word, a run of one character, or one of Gemma's tags.
pub fn spells_text(token: &str, has_html: bool) -> bool {
    let Some(first) = token.chars().next() else { return true };
    let element = token.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).filter(|_| has_html);
    first.is_alphanumeric()
        || first.is_whitespace()
        || first == '▁'
        || token.chars().all(|c| c == first)
        || element.is_some_and(|name| HTML_ELEMENTS.contains(&name.trim_start_matches('/')))
}

/// The `<...>` or `[...]` that `text` starts with.
pub fn tag(text: &str) -> Option<&str> {
    let closer = match text.as_bytes().first()? {
        b'<' => b'>',
        b'[' => b']',
        _ => return None,
    };
    let end = text.bytes().take(MAX_TAG_BYTES).position(|byte| byte == closer)?;
    Some(&text[..=end])
}
