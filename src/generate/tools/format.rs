//! What has to be said of a family's calls.

use super::formats::FORMATS;
use crate::ToolCall;

/// A syntax for calls, as rules that rewrite it into `[{"name":"f","arguments":{…}},…`.
pub struct Format {
    /// A template has this format if its source holds all the texts of one of these lists.
    pub signs: &'static [&'static [&'static str]],
    pub rules: &'static [Rule],
    /// What a string may stand in.
    pub quotes: &'static [Quote],
    /// Other spellings of JSON's words.
    pub words: &'static [(&'static str, &'static str)],
    /// An argument that is a string has no quotes.
    pub bare_strings: bool,
    /// Nor has a key of a nested object.
    pub bare_keys: bool,
    /// The model has learnt to write keys in the alphabet's order.
    pub sorted_keys: bool,
    /// Writes past calls into a message, for the family's templates that have no place for them.
    pub past_calls: Option<fn(&[ToolCall]) -> String>,
    /// The templates print the text of a message with calls as its thought, which the model needs to go on from.
    pub text_is_thought: bool,
}

impl Format {
    pub fn of(template: &str) -> Option<&'static Format> {
        let is_shown = |signs: &&[&str]| signs.iter().all(|sign| template.contains(sign));
        FORMATS.iter().find(|format| format.signs.iter().any(is_shown))
    }

    pub fn rules_from(&self, place: Place) -> impl Iterator<Item = &'static Rule> + use<> {
        self.rules.iter().filter(move |rule| rule.from == place)
    }
}

/// Where the model stands among its calls. White space is skipped, except in names, keys and strings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// Before any text of the answer.
    Start,
    /// Anywhere in the answer.
    Text,
    Head,
    /// What no rule reads is a function's name.
    Name,
    Member,
    /// What no rule reads is an argument's name.
    Key,
    /// What no rule reads is a value. The rules apply once it is whole.
    Value,
    Next,
    Close,
    /// Another call may come, or the end.
    Between,
    End,
}

/// At `from`, the model's `reads` means the JSON `writes`. A rule that reads nothing applies where no other does,
/// or to a value as soon as its last brace has closed.
pub struct Rule {
    pub from: Place,
    pub reads: &'static str,
    pub writes: &'static str,
    pub to: Place,
}

/// What opens and closes a string.
pub struct Quote {
    pub mark: &'static str,
    /// Whether a backslash in the string is an escape.
    pub escapes: bool,
}
