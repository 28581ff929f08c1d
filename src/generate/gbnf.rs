//! Translates llama.cpp's GBNF into the Lark dialect that llguidance reads.
//!
//! Lark's lexer is greedy, and GBNF has no lexer. So every character becomes a lexeme of its own,
//! which leaves the lexer nothing to decide: `[a-z]+ "ing"` means what it says.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use crate::gguf::quoted;

const DEEPEST: usize = 24;
const NOTHING: &str = "\"\"";

/// `token` gives the id of a token that the grammar names by its text.
pub fn to_lark(source: &str, token: &dyn Fn(&str) -> Option<u32>) -> Result<String> {
    let mut parser = Parser { rest: source, token, names: BTreeMap::from([("root", 0)]) };
    let (mut lark, mut defined) = (String::from("start: r0\n"), BTreeSet::new());
    loop {
        parser.skip(true);
        if parser.rest.is_empty() {
            break;
        }
        let rule = parser.rule().and_then(|(name, text)| {
            ensure!(defined.insert(name), "rule {name} is defined twice");
            Ok(text)
        });
        let line = || 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        lark += &rule.with_context(|| format!("line {}", line()))?;
    }
    match parser.names.keys().find(|name| !defined.contains(*name)) {
        Some(name) => bail!("rule {name} is not defined"),
        None => Ok(lark),
    }
}

struct Parser<'a> {
    rest: &'a str,
    token: &'a dyn Fn(&str) -> Option<u32>,
    /// Rules are numbered, since Lark gives a meaning to the case of a name.
    names: BTreeMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    fn rule(&mut self) -> Result<(&'a str, String)> {
        let (name, lark_name) = self.name()?;
        self.skip(false);
        self.expect("::=")?;
        self.skip(true);
        let body = self.alternatives(0)?;
        if !self.rest.is_empty() && !self.rest.starts_with(['\r', '\n']) {
            return Err(self.expected("the end of the rule"));
        }
        Ok((name, format!("{lark_name}: {body}\n")))
    }

    fn name(&mut self) -> Result<(&'a str, String)> {
        let name = self.take_while(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        if name.is_empty() {
            return Err(self.expected("a rule's name"));
        }
        let next = self.names.len();
        Ok((name, format!("r{}", self.names.entry(name).or_insert(next))))
    }

    fn alternatives(&mut self, depth: usize) -> Result<String> {
        ensure!(depth <= DEEPEST, "groups are nested more than {DEEPEST} deep");
        let mut all = vec![self.sequence(depth)?];
        while self.eat("|") {
            self.skip(true);
            all.push(self.sequence(depth)?);
        }
        Ok(all.join(" | "))
    }

    fn sequence(&mut self, depth: usize) -> Result<String> {
        let mut items = Vec::new();
        while !self.rest.is_empty() && !self.rest.starts_with(['|', ')', '\r', '\n']) {
            let mut item = self.atom(depth)?;
            self.skip(depth > 0);
            while let Some(repetition) = self.repetition()? {
                item = match &*repetition {
                    "{0,0}" => NOTHING.into(),
                    _ if item.ends_with(['*', '+', '?', '}']) => format!("({item}){repetition}"),
                    _ => item + &repetition,
                };
                self.skip(depth > 0);
            }
            items.push(item);
        }
        Ok(if items.is_empty() { NOTHING.into() } else { items.join(" ") })
    }

    fn atom(&mut self, depth: usize) -> Result<String> {
        if self.eat("\"") {
            let mut characters = Vec::new();
            while !self.eat("\"") {
                characters.push(format!("/{}/", pattern(self.character()?)));
            }
            Ok(if characters.is_empty() { NOTHING.into() } else { format!("({})", characters.join(" ")) })
        } else if self.eat("[") {
            let mut class = String::from(if self.eat("^") { "^" } else { "" });
            ensure!(!self.rest.starts_with(']'), "a character class is empty");
            while !self.eat("]") {
                let first = self.character()?;
                let last = if !self.rest.starts_with("-]") && self.eat("-") { self.character()? } else { first };
                ensure!(first <= last, "the range from {first:?} to {last:?} runs backwards");
                class += &format!("{}-{}", pattern(first), pattern(last));
            }
            Ok(format!("/[{class}]/"))
        } else if self.eat("(") {
            self.skip(true);
            let inner = self.alternatives(depth + 1)?;
            self.expect(")")?;
            Ok(format!("({inner})"))
        } else if self.eat(".") {
            Ok("/(?s:.)/".into())
        } else if self.rest.starts_with(['<', '!']) {
            self.tokens()
        } else {
            Ok(self.name()?.1)
        }
    }

    /// `<[5,7-9]>` or `<text>`, after `!` for all other tokens.
    fn tokens(&mut self) -> Result<String> {
        let negation = if self.eat("!") { "^" } else { "" };
        if self.eat("<[") {
            let ids = self.take_while(|c| c.is_ascii_digit() || ",-".contains(c));
            self.expect("]>")?;
            return Ok(format!("<[{negation}{ids}]>"));
        }
        self.expect("<")?;
        let text = format!("<{}>", self.take_while(|c| !">\n".contains(c)));
        self.expect(">")?;
        let id = (self.token)(&text).with_context(|| format!("{} is not one token of this model", quoted(&text)))?;
        Ok(format!("<[{negation}{id}]>"))
    }

    fn repetition(&mut self) -> Result<Option<String>> {
        if !self.eat("{") {
            return Ok(["*", "+", "?"].into_iter().find(|sign| self.eat(sign)).map(String::from));
        }
        let bounds = self.take_while(|c| c.is_ascii_digit() || ", ".contains(c)).replace(' ', "");
        self.expect("}")?;
        let (least, most) = bounds.split_once(',').unwrap_or((&bounds, &bounds));
        let in_order = |least: u32| most.is_empty() || most.parse().is_ok_and(|most| least <= most);
        ensure!(least.parse().is_ok_and(in_order), "{{{bounds}}} is not a number of repetitions");
        Ok(Some(format!("{{{least},{most}}}")))
    }

    /// One character of a string or class.
    fn character(&mut self) -> Result<char> {
        let mut character = self.next()?;
        if character == '\\' {
            character = match self.next()? {
                'x' => self.code_point(2)?,
                'u' => self.code_point(4)?,
                'U' => self.code_point(8)?,
                't' => '\t',
                'r' => '\r',
                'n' => '\n',
                sign if sign.is_ascii_punctuation() => sign,
                other => bail!("\\{} is not an escape of GBNF", other.escape_default()),
            };
        }
        Ok(character)
    }

    fn code_point(&mut self, digits: usize) -> Result<char> {
        let number = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let character =
            number.and_then(char::from_u32).ok_or_else(|| self.expected("a character's hexadecimal code"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    fn next(&mut self) -> Result<char> {
        let character = self.rest.chars().next().context("a string or a character class is not closed")?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    /// Skips spaces and comments. Outside a group, a line's end is the rule's end.
    fn skip(&mut self, newlines: bool) {
        loop {
            self.take_while(|c| c.is_whitespace() && (newlines || !"\r\n".contains(c)));
            if !self.eat("#") {
                return;
            }
            self.take_while(|c| !"\r\n".contains(c));
        }
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(text)) }
    }

    fn expected(&self, what: &str) -> anyhow::Error {
        anyhow::anyhow!("expected {what} at {}", self.rest.lines().next().map_or("the end".into(), quoted))
    }
}

/// A regular expression for just this character.
fn pattern(character: char) -> String {
    format!("\\x{{{:x}}}", u32::from(character))
}
