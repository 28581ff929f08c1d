//! The rows of one pass, on their way through the stages.

use std::ops::Range;

use super::JOURNAL;

/// A pass of at most this many rows is bound by memory, as decoding is. Drafts and parallel sequences live here.
pub const FEW_ROWS: usize = 16;

/// Products run over all the rows at once. Only mixers look at the segments.
pub struct Batch<'a> {
    /// They cover the rows, in order. A slot may have several, each continuing the one before.
    pub segments: &'a [Segment],
    pub rows: &'a [Row],
    /// The model's width for each row: the stage's input, and its output unless it has the head.
    pub hidden: &'a mut [f32],
    /// `Model::per_layer_width` for each row, filled by the stage that embeds unless they are a deepstack's.
    pub per_layer: &'a mut [f32],
    /// How many of the last rows need an output. Past `Model::last_stateful_layer`, only they count.
    /// They may begin inside a segment, unless it is two-way.
    pub outputs: usize,
    pub result: Output<'a>,
    /// Gets the hidden state after the final norm of as many last rows as it has room for. Those count as outputs
    /// do, up to the head.
    pub normed: &'a mut [f32],
    /// The stage may give upper bounds in place of logits, until `Stage::sharpen` names those that matter.
    pub needs_only_best: bool,
    /// Only a prompt's products go to an accelerator.
    pub is_prompt: bool,
    /// The rows go through the model's companion instead, and `hidden` has what `Companion::input` multiplies.
    pub for_companion: bool,
}

impl Batch<'_> {
    /// How many of the last rows go through every layer of a model of this width.
    pub fn finished(&self, width: usize) -> usize {
        self.outputs.max(self.normed.len() / width)
    }
}

/// Consecutive positions of one slot.
#[derive(Clone, Debug)]
pub struct Segment {
    pub slot: usize,
    /// Of the batch. Never empty.
    pub rows: Range<usize>,
    /// The first row's place in the cache. Attention forgets what it held from here on; at 0, recurrent state
    /// starts anew.
    pub position: usize,
    /// In attention each row also sees the segment's later rows, as an image's do. A window still reaches back
    /// from the row itself.
    pub two_way: bool,
}

impl Segment {
    /// All of a batch of so many rows, which see each other both ways.
    pub fn whole(rows: usize) -> Segment {
        Segment { slot: 0, rows: 0..rows, position: 0, two_way: true }
    }

    /// The position after the last row.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The part that lies in `rows`, if any does.
    pub fn within(&self, rows: &Range<usize>) -> Option<Segment> {
        let rows = self.rows.start.max(rows.start)..self.rows.end.min(rows.end);
        (!rows.is_empty()).then(|| Segment { position: self.position + (rows.start - self.rows.start), rows, ..*self })
    }

    /// How many of its first rows go into the journal of a snapshot at `saved`.
    pub fn journalled(&self, saved: usize) -> usize {
        self.position.checked_sub(saved).map_or(0, |before| JOURNAL.saturating_sub(before).min(self.rows.len()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// `None` for a ready embedding, which lies in `Batch::hidden` already and is taken as it is.
    pub token: Option<u32>,
    /// What rotations go by, as `Rope::axis` picks: time, height and width. For text they are equal.
    pub rotary: [u32; 3],
}

/// Where the stage with the head puts its result, for each of `Batch::outputs` rows.
pub enum Output<'a> {
    Logits(&'a mut [f32]),
    /// The id of the largest logit (the first, in a tie), or [`NOT_FINITE`] if any logit is not finite.
    Greedy(&'a mut [u32]),
    /// The hidden state after the final norm. It is all that a model without a head gives.
    Hidden(&'a mut [f32]),
}

/// The logits of a row that must be exact.
pub struct Best<'a> {
    /// So many of the largest, not counting `also`. At least 1.
    pub count: usize,
    /// Tokens whose logits are about to be changed.
    pub also: &'a mut dyn Iterator<Item = u32>,
}

impl Best<'_> {
    /// For more, so many rows would be in doubt that all are worked out.
    pub const MOST: usize = 256;
}

pub const NOT_FINITE: u32 = u32::MAX;
