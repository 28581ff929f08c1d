//! Follows an answer token by token: which part it is in, and which tokens may come next.

use std::sync::Arc;

use anyhow::Result;

use super::position::{Position, Spelling};
use super::scanner::{Phase, Scanner};
use super::thought::{Start, ThoughtFormat};
use super::{Part, Pieces};
use crate::generate::constraint::Guide;
use crate::generate::tools::{Draft, Offer, Translator};
use crate::text::Tokenizer;
use crate::{Constraint, Prompt, Request};

pub struct Reader {
    tokenizer: Arc<Tokenizer>,
    position: Position,
    /// Holds the text after the thought to the request's constraint.
    answer: Option<Guide>,
    /// Follows the translation of the calls.
    calls: Option<Guide>,
    is_single_call: bool,
    /// The next token is the first of a chat's answer.
    opens_chat: bool,
    /// How many more tokens a thought may have.
    budget: Option<usize>,
    /// What is left of the tokens that close a thought.
    closing: std::vec::IntoIter<u32>,
    pub thought_tokens: usize,
    /// Of the last token.
    pub(super) pieces: Pieces,
}

impl Reader {
    /// `template` is the source of a chat's template.
    pub fn new(
        request: &Request,
        prompt: &[u32],
        template: Option<&str>,
        offer: Option<&Offer>,
        tokenizer: Arc<Tokenizer>,
        compile: impl Fn(&Constraint) -> Result<Guide>,
    ) -> Result<Reader> {
        let offer = offer.filter(|offer| !offer.tools.is_empty());
        let is_required = offer.is_some_and(|offer| offer.is_required);
        let answer = request.constraint.as_ref().map(&compile).transpose()?.filter(|_| !is_required);
        let thought = template.and_then(|template| ThoughtFormat::of(template, &tokenizer));
        let continued = match &request.prompt {
            Prompt::Chat(messages) if request.continue_last => messages.last().map(|last| last.text()),
            _ => None,
        };
        let start = match (continued.filter(|text| !text.trim().is_empty()), thought) {
            (Some(text), Some(format)) if format.is_open_in(&text) => Start::MidThought,
            (Some(_), _) => Start::MidAnswer,
            (None, Some(format)) => format.start_after_prompt(prompt, &tokenizer),
            (None, None) => Start::Free,
        };

        let is_off = request.thinks() == Some(false);
        let mut scanner =
            Scanner::new(start, thought, offer.map(|offer| offer.format), is_required || answer.is_some());
        scanner.may_think &= !(is_off && scanner.is_strict);
        scanner.may_answer = !is_required;
        scanner.may_think_again &= request.reasoning_budget.is_none();
        Ok(Reader {
            position: Position { scanner, translator: None },
            calls: offer.map(|offer| offer.guide(&compile)).transpose()?,
            is_single_call: offer.is_some_and(|offer| offer.is_single),
            opens_chat: template.is_some() && !matches!(start, Start::MidThought | Start::MidAnswer),
            budget: if is_off { Some(0) } else { request.reasoning_budget },
            closing: Vec::new().into_iter(),
            thought_tokens: 0,
            pieces: Pieces::new(),
            answer,
            tokenizer,
        })
    }

    /// Whether it may ever refuse a token.
    pub fn restricts(&self) -> bool {
        let scanner = &self.position.scanner;
        let limits_thoughts = scanner.thought.is_some() && !scanner.may_think_again;
        scanner.is_strict || scanner.calls.is_some() || scanner.has_channels() || limits_thoughts
    }

    /// Whether it refuses most tokens now. In a thought or in free text it seldom refuses one.
    pub fn is_held(&self) -> bool {
        let scanner = &self.position.scanner;
        self.position.translator.is_some() || scanner.is_strict && !scanner.is_thinking()
    }

    pub(super) fn may_call(&self) -> bool {
        self.calls.is_some()
    }

    /// The token that has to come next, because the thought has used up its budget.
    pub fn forced(&mut self) -> Result<Option<u32>> {
        let scanner = &self.position.scanner;
        let is_due = self.budget == Some(0) && matches!(scanner.phase, Phase::Indent | Phase::Thought);
        if let Some(format) = scanner.thought.filter(|_| is_due && self.closing.len() == 0) {
            self.closing = self.tokenizer.encode(format.closing, false)?.into_iter();
        }
        Ok(self.closing.next())
    }

    /// Whether nothing more can follow.
    pub fn is_complete(&self) -> bool {
        match &self.position.translator {
            Some(translator) => translator.must_end() || self.is_single_call && translator.may_end(),
            None => self.is_guided() && self.answer.as_ref().is_some_and(Guide::is_complete),
        }
    }

    /// Fails unless `text` meets the constraint, where that applies.
    pub fn check(&self, text: &str) -> Result<()> {
        self.answer.as_ref().filter(|_| self.position.translator.is_none()).map_or(Ok(()), |guide| guide.check(text))
    }

    /// Makes pieces of what still waits at the end.
    pub fn flush(&mut self) {
        self.pieces.clear();
        self.position.scanner.flush(&mut self.pieces);
    }

    /// Whether the constraint may take the next token.
    fn is_guided(&self) -> bool {
        let scanner = &self.position.scanner;
        self.answer.is_some() && !scanner.is_waiting() && matches!(scanner.phase, Phase::Opening | Phase::Answer)
    }

    fn may_end_unguided(&self) -> bool {
        self.position.translator.as_ref().map_or(self.position.scanner.may_end(), Translator::may_end)
    }

    /// Takes a token as anything but a constrained answer, if it fits and the position after it is `wanted`.
    fn take_unguided(&mut self, id: u32, wanted: impl Fn(&Position) -> bool) -> Result<bool> {
        let spelling = Spelling::of(id, &self.tokenizer, self.opens_chat);
        let mut position = self.position.clone();
        let pieces = &mut self.pieces;
        pieces.clear();
        let fits = match &mut self.calls {
            None => position.take(spelling, pieces, None) && wanted(&position),
            Some(guide) => {
                let mut json = std::mem::take(&mut pieces.json);
                let fits =
                    guide.explore(|walk| position.take(spelling, pieces, Some(&mut Draft::new(walk, &mut json))))?;
                pieces.json = json;
                fits && wanted(&position) && (pieces.json.is_empty() || guide.take_text(&pieces.json)?)
            }
        };
        if fits {
            let before = std::mem::replace(&mut self.position, position).scanner;
            self.thought_tokens += usize::from(before.is_thinking() || self.position.scanner.is_thinking());
            if let (Some(budget), Phase::Indent | Phase::Thought) = (&mut self.budget, before.phase) {
                *budget = budget.saturating_sub(1);
            }
        }
        Ok(fits)
    }

    fn take_guided(&mut self, id: u32) -> Result<bool> {
        let fits = self.is_guided() && self.answer.as_mut().map_or(Ok(false), |guide| guide.take(id))?;
        if fits {
            self.position.scanner.phase = Phase::Answer;
            self.pieces.clear();
            self.pieces.add(Part::Answer, self.tokenizer.bytes(id));
        }
        Ok(fits)
    }

    fn is_in_guided_answer(&self) -> bool {
        self.answer.is_some() && matches!(self.position.scanner.phase, Phase::Answer)
    }

    /// Renews the guides' allowance of work.
    pub fn start_token(&mut self) {
        for guide in self.answer.iter_mut().chain(&mut self.calls) {
            guide.start_token();
        }
    }

    /// Moves past a token, if it is allowed.
    pub fn take(&mut self, id: u32) -> Result<bool> {
        let fits = if self.tokenizer.is_end(id) {
            self.may_end_unguided() || self.take_guided(id)?
        } else if self.is_in_guided_answer() {
            self.take_guided(id)?
        } else if self.is_guided() {
            // A whole marker goes before the constraint, and the mere start of one after it.
            self.take_unguided(id, |after| !after.scanner.is_waiting())?
                || self.take_guided(id)?
                || self.take_unguided(id, |_| true)?
        } else {
            self.take_unguided(id, |_| true)?
        };
        self.opens_chat &= !fits;
        Ok(fits)
    }

    /// For each token, whether it can come next.
    pub fn allowed(&mut self) -> Result<Vec<bool>> {
        let is_guided = self.is_guided();
        let mut allowed = match self.answer.as_mut().filter(|_| is_guided) {
            Some(guide) => guide.allowed()?,
            None => vec![false; self.tokenizer.len()],
        };
        if self.is_in_guided_answer() {
            return Ok(allowed);
        }
        let may_end = self.may_end_unguided();
        let mut allow = |mut json: Option<&mut Draft>| {
            let mut fits = |spelling: Spelling| {
                self.pieces.clear();
                let fits = self.position.clone().take(spelling, &mut self.pieces, json.as_deref_mut());
                if let Some(json) = &mut json {
                    json.clear();
                }
                fits
            };
            let may_start: [bool; 256] = std::array::from_fn(|byte| fits(Spelling::Text(&[byte as u8])));
            for (id, allowed) in (0..).zip(&mut allowed) {
                *allowed |= match Spelling::of(id, &self.tokenizer, self.opens_chat) {
                    _ if self.tokenizer.is_end(id) => may_end,
                    Spelling::Text(&[first, ..]) if !may_start[usize::from(first)] => false,
                    spelling => fits(spelling),
                };
            }
        };
        match &mut self.calls {
            Some(guide) => guide.explore(|walk| allow(Some(&mut Draft::new(walk, &mut Vec::new()))))?,
            None => allow(None),
        }
        Ok(allowed)
    }
}
