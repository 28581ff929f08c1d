//! Rewrites calls from a family's syntax into compact JSON, and refuses the bytes that cannot become valid calls.
//!
//! Bytes whose meaning is still open wait, but only while the schema allows one of their meanings. So no byte that is
//! taken leads to a dead end.

use arrayvec::ArrayVec;

use super::Draft;
use super::format::{Format, Place, Quote, Rule};

/// The most white space in a row, which is enough to indent with and too little to wander in.
const MOST_BLANKS: u8 = 32;
/// A bare value that is longer than this is no number.
const LONGEST_SCALAR: usize = 32;
const DEEPEST: usize = 64;
/// What follows a backslash, and what that stands for.
const ESCAPES: [(u8, u8); 9] = [
    (b'"', b'"'),
    (b'\\', b'\\'),
    (b'n', b'\n'),
    (b'r', b'\r'),
    (b't', b'\t'),
    (b'b', 8),
    (b'f', 12),
    (b'/', b'/'),
    (b'\'', b'\''),
];

#[derive(Clone)]
pub struct Translator {
    format: &'static Format,
    place: Place,
    within: Within,
    /// Read and not yet translated.
    waiting: ArrayVec<u8, 64>,
    /// The brackets that are open in the value.
    open: ArrayVec<u8, DEEPEST>,
    /// The last byte of the JSON.
    last: u8,
    /// White space that was skipped since then.
    blanks: u8,
}

#[derive(Clone, Copy)]
enum Within {
    Structure,
    Quoted(&'static Quote),
    /// A value without quotes that may yet be a string or something else.
    Undecided,
    BareString,
    BareKey,
}

enum Step {
    /// So many waiting bytes are done with.
    Read(usize),
    Wait,
    Refuse,
}

impl Step {
    fn read_if(is_allowed: bool, bytes: usize) -> Step {
        if is_allowed { Step::Read(bytes) } else { Step::Refuse }
    }

    fn wait_if(is_allowed: bool) -> Step {
        if is_allowed { Step::Wait } else { Step::Refuse }
    }
}

impl Translator {
    /// Stands after the text of `opener`.
    pub fn new(format: &'static Format, opener: &Rule, json: &mut Draft) -> Translator {
        let mut translator = Translator {
            format,
            place: opener.from,
            within: Within::Structure,
            waiting: ArrayVec::new(),
            open: ArrayVec::new(),
            last: 0,
            blanks: 0,
        };
        translator.follow(opener, json);
        translator
    }

    /// Takes the next byte. After a refusal the translator is of no more use.
    pub fn push(&mut self, byte: u8, json: &mut Draft) -> bool {
        // No UTF-8 has the highest bytes, and the parser gives them meanings.
        if byte >= 0xf8 || self.waiting.try_push(byte).is_err() {
            return false;
        }
        while !self.waiting.is_empty() {
            let step = match self.within {
                Within::Structure => self.structure(json),
                Within::Quoted(quote) => self.quoted(quote, json),
                Within::Undecided => self.undecided(json),
                Within::BareString => self.bare_string(json),
                Within::BareKey => self.bare_key(json),
            };
            match step {
                Step::Read(bytes) => drop(self.waiting.drain(..bytes)),
                Step::Wait => break,
                Step::Refuse => return false,
            }
        }
        true
    }

    /// Whether a control token of this name has a meaning here. It is never part of a string.
    pub fn knows(&self, marker: &str) -> bool {
        match self.within {
            Within::Quoted(quote) => quote.mark == marker,
            Within::BareKey => false,
            _ => self.rules().any(|rule| rule.reads == marker) || self.quotes().any(|quote| quote.mark == marker),
        }
    }

    pub fn may_end(&self) -> bool {
        self.waiting.is_empty() && matches!(self.place, Place::Between | Place::End)
    }

    pub fn must_end(&self) -> bool {
        self.place == Place::End
    }

    fn rules(&self) -> impl Iterator<Item = &'static Rule> + use<> {
        let is_nested = !self.open.is_empty();
        self.format.rules_from(self.place).filter(move |_| !is_nested)
    }

    fn quotes(&self) -> impl Iterator<Item = &'static Quote> + use<> {
        if self.place == Place::Value { self.format.quotes.iter() } else { [].iter() }
    }

    fn structure(&mut self, json: &mut Draft) -> Step {
        let in_value = self.place == Place::Value;
        let mut may_wait = false;
        for rule in self.rules().filter(|rule| !rule.reads.is_empty()) {
            if agree(&self.waiting, rule.reads)
                && (!in_value || json.ends_value(b""))
                && json.allows(rule.writes.as_bytes())
            {
                if self.has(rule.reads) {
                    return self.follow(rule, json);
                }
                may_wait = true;
            }
        }
        let strings = self.quotes().map(|quote| (quote.mark, "\"", Within::Quoted(quote)));
        let words = self.format.words.iter().filter(|_| in_value);
        for (reads, writes, within) in strings.chain(words.map(|&(reads, writes)| (reads, writes, Within::Structure))) {
            if agree(&self.waiting, reads) && json.allows(writes.as_bytes()) {
                if self.has(reads) {
                    self.within = within;
                    return Step::read_if(self.write(writes.as_bytes(), json), reads.len());
                }
                may_wait = true;
            }
        }
        match (self.place, self.waiting[0]) {
            _ if may_wait => Step::Wait,
            (Place::Name | Place::Key, _) => self.content(json),
            (_, b' ' | b'\n' | b'\t' | b'\r') => {
                self.blanks += 1;
                Step::read_if(self.blanks <= MOST_BLANKS && (!is_in_word(self.last) || json.ends_value(b"")), 1)
            }
            (Place::Value, byte) => self.value(byte, json),
            _ => self.rules().find(|rule| rule.reads.is_empty()).map_or(Step::Refuse, |rule| self.follow(rule, json)),
        }
    }

    /// A byte of a value, outside its strings.
    fn value(&mut self, byte: u8, json: &mut Draft) -> Step {
        let is_key_due = self.open.last() == Some(&b'{') && matches!(self.last, b'{' | b',');
        if self.format.bare_keys && is_key_due && byte != b'}' {
            self.within = Within::BareKey;
            return Step::read_if(self.write(b"\"", json), 0);
        }
        let is_in_place = match byte {
            b'{' | b'[' => self.open.try_push(byte).is_ok(),
            b'}' | b']' => self.open.pop().is_some(),
            b',' => !self.open.is_empty(),
            b'"' => false,
            // `1 2` is not 12.
            _ => self.blanks == 0 || !is_in_word(self.last),
        };
        let is_taken = is_in_place && self.write(&[byte], json);
        let closer = self.rules().find(|rule| rule.reads.is_empty()).filter(|_| is_taken && byte == b'}');
        Step::read_if(is_taken && closer.is_none_or(|rule| matches!(self.follow(rule, json), Step::Read(_))), 1)
    }

    fn quoted(&mut self, quote: &Quote, json: &mut Draft) -> Step {
        if self.has(quote.mark) {
            self.within = Within::Structure;
            Step::read_if(self.write(b"\"", json), quote.mark.len())
        } else if agree(&self.waiting, quote.mark) {
            self.maybe_closer(json)
        } else if quote.escapes && self.waiting[0] == b'\\' {
            self.escape(json)
        } else {
            self.content(json)
        }
    }

    /// The schema settles most types. Where it allows a string among others, what reads as one of those is one.
    fn undecided(&mut self, json: &mut Draft) -> Step {
        let first = self.waiting[0];
        if first == b'\n' && self.blanks == 0 {
            self.blanks = 1;
            return Step::Read(1);
        }
        let (word, rest) = self.waiting.split_at(self.waiting.iter().take_while(|&&byte| is_in_word(byte)).count());
        let mut words = self.format.words.iter().map(|(reads, writes)| (reads.as_bytes(), writes.as_bytes()));
        let mut is_typed = !json.allows(b"\"") || matches!(first, b'{' | b'[') && json.allows(&[first]);
        if !is_typed && rest.is_empty() {
            let may_be_scalar =
                json.allows(word) || words.any(|(reads, writes)| reads.starts_with(word) && json.allows(writes));
            if may_be_scalar && word.len() <= LONGEST_SCALAR {
                return Step::Wait;
            }
        } else if !is_typed && let Some(closer) = self.rules().find(|rule| agree(rest, rule.reads)) {
            is_typed = json.ends_value(words.find(|&(reads, _)| reads == word).map_or(word, |(_, writes)| writes));
            if is_typed && rest.len() < closer.reads.len() {
                return Step::Wait;
            }
        }
        self.within = if is_typed { Within::Structure } else { Within::BareString };
        Step::read_if(is_typed || self.write(b"\"", json), 0)
    }

    fn bare_string(&mut self, json: &mut Draft) -> Step {
        match self.rules().find(|rule| agree(&self.waiting, rule.reads)) {
            Some(closer) if !self.has(closer.reads) => self.maybe_closer(json),
            Some(closer) if self.write(b"\"", json) => self.follow(closer, json),
            Some(_) => Step::Refuse,
            None => self.content(json),
        }
    }

    fn bare_key(&mut self, json: &mut Draft) -> Step {
        if self.waiting[0] == b':' && self.write(b"\":", json) {
            self.within = Within::Structure;
            return Step::Read(1);
        }
        self.content(json)
    }

    /// What waits is the start of the string's closer, or more of the string.
    fn maybe_closer(&self, json: &mut Draft) -> Step {
        let as_content = || self.waiting.iter().flat_map(|&byte| escaped(byte)).collect::<Vec<_>>();
        Step::wait_if(json.allows(b"\"") || json.allows(&as_content()))
    }

    fn escape(&mut self, json: &mut Draft) -> Step {
        let Some(&letter) = self.waiting.get(1) else {
            return Step::wait_if(ESCAPES.iter().any(|&(_, meant)| json.allows(&escaped(meant))));
        };
        if let Some(&(_, meant)) = ESCAPES.iter().find(|(known, _)| *known == letter) {
            return Step::read_if(self.write(&escaped(meant), json), 2);
        }
        if letter != b'u' {
            // As in Python, which keeps the backslash of `\d`.
            return self.content(json);
        }
        // An unfinished escape waits if one way to finish it is allowed.
        let is_pair = matches!(self.waiting[2..], [b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..]);
        let example: &[u8] = if is_pair { br"\ud800\udc00" } else { br"\u00e9" };
        let known = self.waiting.len().min(example.len());
        let finished = [b"\"", &self.waiting[..known], &example[known..], b"\""].concat();
        let Ok(character) = serde_json::from_slice::<char>(&finished) else { return Step::Refuse };
        let meant: Vec<u8> = character.to_string().bytes().flat_map(escaped).collect();
        if known < example.len() {
            Step::wait_if(json.allows(&meant))
        } else {
            Step::read_if(self.write(&meant, json), known)
        }
    }

    /// The first waiting byte is part of a string.
    fn content(&mut self, json: &mut Draft) -> Step {
        Step::read_if(self.write(&escaped(self.waiting[0]), json), 1)
    }

    fn follow(&mut self, rule: &Rule, json: &mut Draft) -> Step {
        let is_bare = rule.to == Place::Value && self.format.bare_strings;
        self.within = if is_bare { Within::Undecided } else { Within::Structure };
        self.place = rule.to;
        Step::read_if(self.write(rule.writes.as_bytes(), json), rule.reads.len())
    }

    fn write(&mut self, bytes: &[u8], json: &mut Draft) -> bool {
        let is_allowed = json.write(bytes);
        if is_allowed {
            self.last = bytes.last().copied().unwrap_or(b' ');
            self.blanks = 0;
        }
        is_allowed
    }

    fn has(&self, text: &str) -> bool {
        self.waiting.starts_with(text.as_bytes())
    }
}

/// Whether one starts with the other.
fn agree(bytes: &[u8], text: &str) -> bool {
    bytes.iter().zip(text.bytes()).all(|(&one, other)| one == other)
}

/// Of a number, `true`, `false` or `null`.
fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)
}

/// A string's byte as the schema's grammar spells it.
fn escaped(byte: u8) -> ArrayVec<u8, 6> {
    match ESCAPES.iter().find(|&&(_, meant)| meant == byte && !b"/'".contains(&byte)) {
        Some(&(letter, _)) => [b'\\', letter].into_iter().collect(),
        None if byte.is_ascii_control() => format!("\\u{byte:04x}").bytes().collect(),
        None => [byte].into_iter().collect(),
    }
}
