//! Finds where a thought opens and closes, and where calls begin, however the markers are cut into tokens.

use arrayvec::ArrayVec;

use super::channels;
use super::thought::{Start, ThoughtFormat};
use super::{Part, Pieces};
use crate::generate::tools::{Format, Place, Rule};

/// The most white space between a thought and a constrained answer.
const MOST_BLANKS: u8 = 4;

#[derive(Clone, Copy)]
pub enum Phase {
    /// Before the answer, and outside a thought.
    Opening,
    Label,
    /// The white space that a thought starts with.
    Indent,
    Thought,
    Answer,
    /// Where an answer has channels: after a message, and in the header of the next. Only markers can come.
    Between,
    Header,
    /// After this opener. The rest is a translator's.
    Calls(&'static Rule),
}

#[derive(Clone)]
pub struct Scanner {
    pub phase: Phase,
    pub thought: Option<&'static ThoughtFormat>,
    pub calls: Option<&'static Format>,
    /// Free text is refused outside a thought.
    pub is_strict: bool,
    /// Whether a thought may open.
    pub may_think: bool,
    /// Whether one may open after another.
    pub may_think_again: bool,
    /// Whether a channel for text may open.
    pub may_answer: bool,
    /// Whether one has.
    has_answered: bool,
    /// How much white space a strict opening still takes.
    blanks: u8,
    /// The start of what may be a marker.
    waiting: ArrayVec<u8, 64>,
}

impl Scanner {
    pub fn new(
        start: Start,
        thought: Option<&'static ThoughtFormat>,
        calls: Option<&'static Format>,
        is_strict: bool,
    ) -> Scanner {
        let has_channels = thought.is_some_and(|format| format.has_channels);
        let phase = match start {
            Start::Label => Phase::Label,
            Start::Opened => Phase::Indent,
            Start::MidThought => Phase::Thought,
            Start::Free if has_channels => Phase::Header,
            _ if has_channels => Phase::Answer,
            _ if is_strict => Phase::Opening,
            Start::Free | Start::Closed if thought.is_some() || calls.is_some() => Phase::Opening,
            _ => Phase::Answer,
        };
        let may_think = !is_strict || start == Start::Free;
        Scanner {
            phase,
            thought,
            calls,
            is_strict,
            may_think,
            may_think_again: !is_strict,
            may_answer: true,
            has_answered: matches!(phase, Phase::Answer),
            blanks: 0,
            waiting: ArrayVec::new(),
        }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.phase, Phase::Label | Phase::Indent | Phase::Thought)
    }

    pub fn has_channels(&self) -> bool {
        self.thought.is_some_and(|format| format.has_channels)
    }

    fn is_between_texts(&self) -> bool {
        matches!(self.phase, Phase::Between | Phase::Header)
    }

    /// Whether the answer can end here, unless a constraint or a call holds it.
    pub fn may_end(&self) -> bool {
        match self.phase {
            _ if self.is_strict => false,
            Phase::Header => false,
            Phase::Between => self.has_answered && !self.is_waiting(),
            _ => true,
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Takes a byte of text, unless that is refused.
    pub fn push(&mut self, byte: u8, pieces: &mut Pieces) -> bool {
        self.waiting.push(byte);
        while self.is_waiting() {
            match self.markers().find(|(marker, _)| marker.as_bytes().starts_with(&self.waiting)) {
                Some((marker, _)) if marker.len() > self.waiting.len() => break,
                Some((_, next)) => {
                    let marker = self.waiting.take();
                    if !self.has_channels() {
                        pieces.add(Part::Markup, &marker);
                    }
                    return self.enter(next, pieces);
                }
                None if self.release(pieces) => {}
                None => return false,
            }
        }
        true
    }

    /// Takes a control token, which prints nothing. It counts if it has the name of a marker.
    pub fn push_control(&mut self, name: &str, pieces: &mut Pieces) -> bool {
        if self.is_between_texts() {
            return !name.is_empty() && name.bytes().all(|byte| self.push(byte, pieces));
        }
        // Spelled out in an answer, it is only text.
        let end = self.has_channels().then_some((channels::END, Phase::Between));
        let marked = self.markers().chain(end).find(|&(marker, _)| marker == name);
        match marked {
            Some((_, next)) => self.flush(pieces) && self.enter(next, pieces),
            // Within a message, the start of another header would hide that it has ended.
            None => !self.has_channels() && (!self.is_strict || self.is_thinking()),
        }
    }

    /// What waits is no marker after all.
    pub fn flush(&mut self, pieces: &mut Pieces) -> bool {
        (0..self.waiting.len()).all(|_| self.release(pieces))
    }

    /// Those that can come now, each with what follows it.
    fn markers(&self) -> impl Iterator<Item = (&'static str, Phase)> + use<> {
        let channels = self.has_channels().then(|| self.channel_markers());
        let tags = (!self.has_channels()).then(|| self.tags());
        channels.into_iter().flatten().chain(tags.into_iter().flatten())
    }

    fn channel_markers(&self) -> impl Iterator<Item = (&'static str, Phase)> + use<> {
        let Scanner { may_think, may_answer, .. } = *self;
        let is_header = matches!(self.phase, Phase::Header);
        let only = match self.phase {
            Phase::Between => Some((channels::START, Phase::Header)),
            Phase::Header => may_think.then_some((channels::THOUGHT.opener, Phase::Indent)),
            _ => self.is_thinking().then_some((channels::END, Phase::Between)),
        };
        let texts = channels::TEXT.into_iter().filter(move |_| is_header && may_answer);
        let rules = self.calls.filter(|_| is_header).into_iter().flat_map(|format| format.rules_from(Place::Start));
        // A model that wants to think when it may not is not to be pushed into a call.
        let calls = rules.filter(move |rule| may_think || !rule.reads.starts_with(channels::ANALYSIS));
        only.into_iter()
            .chain(texts.map(|text| (text, Phase::Answer)))
            .chain(calls.map(|rule| (rule.reads, Phase::Calls(rule))))
    }

    fn tags(&self) -> impl Iterator<Item = (&'static str, Phase)> + use<> {
        let is_opening = matches!(self.phase, Phase::Opening);
        let opener = self.thought.filter(|_| is_opening && (self.may_think || !self.is_strict));
        let opener =
            opener.map(|format| (format.opener, if format.label.is_empty() { Phase::Indent } else { Phase::Label }));
        let label =
            self.thought.filter(|_| matches!(self.phase, Phase::Label)).map(|format| (format.label, Phase::Indent));
        let closer = self.thought.filter(|_| self.is_thinking()).map(|format| (format.closer, Phase::Opening));
        let rules = self.calls.filter(|_| !self.is_thinking()).map_or(&[][..], |format| format.rules);
        let calls =
            rules.iter().filter(move |rule| rule.from == Place::Text || is_opening && rule.from == Place::Start);
        [opener, label, closer].into_iter().flatten().chain(calls.map(|rule| (rule.reads, Phase::Calls(rule))))
    }

    fn enter(&mut self, phase: Phase, pieces: &mut Pieces) -> bool {
        let was_thinking = self.is_thinking();
        self.phase = phase;
        if self.has_channels() && was_thinking != self.is_thinking() {
            pieces.add(Part::Markup, channels::SHOWN[usize::from(was_thinking)].as_bytes());
        }
        if matches!(phase, Phase::Answer) && std::mem::replace(&mut self.has_answered, true) {
            pieces.add(Part::Answer, b"\n\n");
        }
        if was_thinking && !self.is_thinking() {
            self.may_think = self.may_think_again;
            self.blanks = MOST_BLANKS;
        }
        was_thinking || !self.is_thinking() || self.may_think
    }

    /// Lets the first waiting byte go as text.
    fn release(&mut self, pieces: &mut Pieces) -> bool {
        let byte = self.waiting.remove(0);
        let is_blank = byte.is_ascii_whitespace();
        let part;
        (self.phase, part) = match self.phase {
            Phase::Opening if is_blank && (self.blanks > 0 || !self.is_strict) => (Phase::Opening, Part::Markup),
            Phase::Label | Phase::Indent if is_blank => (Phase::Indent, Part::Markup),
            _ if self.is_thinking() => (Phase::Thought, Part::Thought),
            _ if self.is_strict || self.is_between_texts() => return false,
            _ => (Phase::Answer, Part::Answer),
        };
        self.blanks = self.blanks.saturating_sub(1);
        pieces.add(part, &[byte]);
        true
    }
}
