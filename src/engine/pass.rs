//! One pass: some rows of several sequences, through the stages together.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{Engine, Inputs, Layout, Phase};
use crate::backend::{Batch, Best, FEW_ROWS, NOT_FINITE, Output, Row, Segment};
use crate::error::Classify;
use crate::model::Model;
use crate::{Error, ErrorKind};

/// The most logits that [`Want::Best`] serves.
pub const MOST_BEST: usize = Best::MOST;
/// The most logits that [`Engine::score`] holds at once.
const SCORE_FLOATS: usize = 1 << 23;

/// One sequence's share of a pass.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    /// No two pieces of a pass have the same.
    pub slot: usize,
    /// Begins with what the slot holds.
    pub inputs: &'a Inputs,
    /// The rows up to here are evaluated.
    pub end: usize,
    /// How many of the last of them need an output.
    pub outputs: usize,
}

/// What a pass gives for the rows that need an output. They are numbered in the order of the pieces.
/// Of the first three, each serves those before it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    /// For [`Engine::choice`], which spares a GPU from sending logits back.
    Greedy,
    /// For [`Engine::best_logits`] of up to [`MOST_BEST`], which spares the CPU from reading most of the head.
    /// More logits then cost a second reading.
    Best,
    /// For [`Engine::logits`].
    Logits,
    /// For [`Engine::hidden`].
    Hidden,
}

/// Positions of a slot that are in the pass.
struct Booking {
    slot: usize,
    silent: Range<usize>,
    wanted: Range<usize>,
}

/// What passes fill, kept so that decoding allocates nothing.
pub(super) struct Tables {
    bookings: Vec<Booking>,
    pub segments: Vec<Segment>,
    pub rows: Vec<Row>,
    hidden: Vec<f32>,
    per_layer: Vec<f32>,
    /// What the last pass gave, and for how many rows.
    given: (Want, usize),
    phase: Phase,
    floats: Vec<f32>,
    choices: Vec<u32>,
}

impl Tables {
    pub fn new(model: &Model, layout: &Layout) -> Tables {
        // Zeroed vectors take no memory until they are written.
        Tables {
            bookings: Vec::with_capacity(layout.sequences),
            segments: Vec::with_capacity(2 * layout.sequences),
            rows: Vec::with_capacity(layout.batch),
            hidden: vec![0.0; layout.batch * model.width],
            per_layer: vec![0.0; layout.batch * model.per_layer_width()],
            given: (Want::Greedy, 0),
            phase: Phase::Prompt,
            floats: vec![0.0; Tables::usual_outputs(layout) * model.vocab()],
            choices: vec![0; layout.batch],
        }
    }

    pub fn bytes(model: &Model, layout: &Layout) -> usize {
        let rows = layout.batch * (model.width + model.per_layer_width());
        size_of::<f32>() * (rows + Tables::usual_outputs(layout) * model.vocab())
    }

    pub fn forget_outputs(&mut self) {
        self.given.1 = 0;
    }

    fn usual_outputs(layout: &Layout) -> usize {
        layout.sequences.max(FEW_ROWS).min(layout.batch)
    }

    /// Orders the rows so that those with an output come last: the stages can then drop the others without
    /// gathering.
    fn arrange<'a>(&mut self, inputs_of: impl Fn(usize) -> &'a Inputs, model: &Model) {
        let width = model.width;
        let deep_width = model.embedding.deepstack * width;
        self.segments.clear();
        self.rows.clear();
        let silent = self.bookings.iter().map(|booking| (booking.slot, booking.silent.clone()));
        let wanted = self.bookings.iter().map(|booking| (booking.slot, booking.wanted.clone()));
        for (slot, positions) in silent.chain(wanted) {
            let inputs = inputs_of(slot);
            for position in positions {
                let row = self.rows.len();
                self.rows.push(inputs.row(position));
                let embedding = inputs.embedding(position).map(|embedding| embedding.split_at(width));
                if let Some((first, _)) = embedding {
                    self.hidden[row * width..][..width].copy_from_slice(first);
                }
                let deep = &mut self.per_layer[row * deep_width..][..deep_width];
                match embedding.filter(|(_, rest)| rest.len() == deep_width) {
                    Some((_, rest)) => deep.copy_from_slice(rest),
                    None => deep.fill(0.0),
                }
                let block = inputs.two_way_blocks().find(|block| block.contains(&position));
                let two_way = block.is_some();
                let opens_block = block.is_some_and(|block| block.start == position);
                match self.segments.last_mut() {
                    Some(last) if last.slot == slot && last.two_way == two_way && !opens_block => last.rows.end += 1,
                    _ => self.segments.push(Segment { slot, rows: row..row + 1, position, two_way }),
                }
            }
        }
    }
}

impl Engine {
    /// Evaluates the pieces, which must fit in a batch together. After an error their slots are empty.
    pub fn forward<'a>(&mut self, phase: Phase, want: Want, pieces: impl IntoIterator<Item = Piece<'a>>) -> Result<()> {
        self.tables.bookings.clear();
        self.tables.given = (want, 0);
        let booked = pieces.into_iter().try_for_each(|piece| self.book(phase, piece));
        // A change is looked for first, since reading a file that has shrunk would end the process.
        let outcome = booked.and_then(|()| self.watch.check()).and_then(|()| self.run(phase, want));
        // A pass that broke off leaves some layers ahead of the others.
        outcome.and_then(|()| self.watch.check()).inspect_err(|_| {
            for booking in &self.tables.bookings {
                self.sequences[booking.slot].truncate(0);
            }
        })
    }

    fn book(&mut self, phase: Phase, Piece { slot, inputs, end, outputs }: Piece) -> Result<()> {
        let bounds = self.bounds();
        let start = self.sequences[slot].len();
        ensure!(start < end && end <= inputs.len() && outputs <= end - start, "slot {slot} has no such rows");
        ensure!(self.tables.bookings.iter().all(|booking| booking.slot != slot), "slot {slot} is in the pass twice");
        let parts_block = [start, end - outputs, end].into_iter().any(|cut| inputs.boundary(cut) != cut);
        ensure!(!parts_block, ErrorKind::InvalidRequest.error("a two-way block cannot be evaluated in parts"));
        ensure!(end <= bounds.context, bounds.too_long(end));

        self.tables.bookings.push(Booking { slot, silent: start..end - outputs, wanted: end - outputs..end });
        self.hand_over(slot, phase)?;
        let sequence = &mut self.sequences[slot];
        sequence.inputs.reserve(bounds.context);
        sequence.advance(inputs, end, &self.shapes, bounds.batch);
        ensure!(sequence.inputs.is_ready_from(start), "slot {slot} is to read an image that has not been encoded");
        Ok(sequence.inputs.check(start, bounds.vocab, bounds.width)?)
    }

    fn run(&mut self, phase: Phase, want: Want) -> Result<()> {
        self.stages()?;
        let Engine { model, tables, sequences, stages: Some(stages), layout, .. } = self else {
            unreachable!("just made")
        };
        let outputs: usize = tables.bookings.iter().map(|booking| booking.wanted.len()).sum();
        let rows = outputs + tables.bookings.iter().map(|booking| booking.silent.len()).sum::<usize>();
        ensure!((1..=layout.batch).contains(&rows), "a pass of {rows} rows does not fit the batch of {}", layout.batch);
        let headless = outputs > 0 && want != Want::Hidden && model.head.is_none();
        ensure!(!headless, ErrorKind::InvalidRequest.error("the model has no head, and gives only hidden states"));
        tables.arrange(|slot| &sequences[slot].inputs, model);

        let floats = match want {
            Want::Logits | Want::Best => outputs * model.vocab(),
            Want::Greedy => 0,
            Want::Hidden => outputs * model.width,
        };
        if tables.floats.len() < floats {
            tables.floats = vec![0.0; floats];
        }
        let (pipeline, desk) = stages.with_desk(phase);
        let mut batch = Batch {
            segments: &tables.segments,
            rows: &tables.rows,
            hidden: &mut tables.hidden[..rows * model.width],
            per_layer: &mut tables.per_layer[..rows * model.per_layer_width()],
            outputs,
            result: match want {
                Want::Logits | Want::Best => Output::Logits(&mut tables.floats[..floats]),
                Want::Greedy => Output::Greedy(&mut tables.choices[..outputs]),
                Want::Hidden => Output::Hidden(&mut tables.floats[..floats]),
            },
            normed: desk.map_or(&mut [], |desk| desk.targets(model, rows, outputs)),
            needs_only_best: matches!(want, Want::Best | Want::Greedy),
            is_prompt: phase == Phase::Prompt,
            for_companion: false,
        };
        for (span, stage) in &mut pipeline.0 {
            if batch.finished(model.width) > 0 || span.layers.start <= model.last_stateful_layer() {
                stage.forward(&mut batch).kind(ErrorKind::Device)?;
            }
        }
        tables.given = (want, outputs);
        tables.phase = phase;
        self.follow_pass(phase, outputs)
    }

    /// An output row of the last pass, which wanted logits.
    pub fn logits(&mut self, row: usize) -> Result<&mut [f32]> {
        self.best_logits(row, self.model.vocab(), usize::MAX, [])
    }

    /// The first `vocab` logits of an output row of the last pass. Those of `also` are exact, and of the others the
    /// `count` largest. After [`Want::Best`] the rest may be too high, though they are below those.
    pub fn best_logits(
        &mut self,
        row: usize,
        vocab: usize,
        count: usize,
        also: impl IntoIterator<Item = u32>,
    ) -> Result<&mut [f32]> {
        let width = self.model.vocab();
        let (given, rows) = self.tables.given;
        if given == Want::Best && row < rows {
            let last = self.stages.as_mut().and_then(|stages| stages.of(self.tables.phase).0.last_mut());
            if let Some((_, stage)) = last {
                let best = Best { count: count.max(1), also: &mut also.into_iter() };
                stage.sharpen(row, best, &mut self.tables.floats[row * width..][..vocab]);
            }
        }
        Ok(&mut self.floats(if given == Want::Best { given } else { Want::Logits }, row, width)?[..vocab])
    }

    /// An output row of the last pass, which wanted hidden states.
    pub fn hidden(&mut self, row: usize) -> Result<&[f32]> {
        Ok(self.floats(Want::Hidden, row, self.model.width)?)
    }

    /// The likeliest token (the first, in a tie) of an output row of the last pass.
    pub fn choice(&mut self, row: usize) -> Result<u32> {
        if matches!(self.tables.given, (Want::Greedy, rows) if row < rows) {
            let choice = self.tables.choices[row];
            ensure!(choice != NOT_FINITE, not_finite());
            return Ok(choice);
        }
        let logits = self.best_logits(row, self.model.vocab(), 1, [])?;
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        Ok(logits.iter().take_while(|&&logit| logit < best).count() as u32)
    }

    fn floats(&mut self, want: Want, row: usize, width: usize) -> Result<&mut [f32]> {
        let (given, rows) = self.tables.given;
        ensure!(given == want && row < rows, "the last pass gave no such row");
        let values = &mut self.tables.floats[row * width..][..width];
        // No early exit, so that it is vectorised.
        ensure!(values.iter().fold(true, |all, value| all & value.is_finite()), not_finite());
        Ok(values)
    }

    /// Evaluates `inputs` up to `end` in as many passes as that takes, with no output.
    pub fn fill(&mut self, slot: usize, inputs: &Inputs, end: usize) -> Result<()> {
        while self.sequences[slot].len() < end {
            let end = inputs.boundary(end.min(self.sequences[slot].len() + self.layout.batch));
            self.forward(Phase::Prompt, Want::Greedy, [Piece { slot, inputs, end, outputs: 0 }])?;
        }
        Ok(())
    }

    /// Evaluates `ids` from the start in slot 0, and shows `each` the index and logits of those from `first` on.
    pub fn score(
        &mut self,
        ids: &[u32],
        first: usize,
        mut each: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let inputs = &Inputs::from(ids.to_vec());
        self.bounds().admit(inputs)?;
        self.sequences[0].truncate(0);
        self.fill(0, inputs, first)?;
        let most = (SCORE_FLOATS / self.model.vocab()).clamp(1, self.layout.batch);
        for start in (first..ids.len()).step_by(most) {
            let outputs = most.min(ids.len() - start);
            self.forward(Phase::Prompt, Want::Logits, [Piece { slot: 0, inputs, end: start + outputs, outputs }])?;
            (0..outputs).try_for_each(|row| each(start + row, self.logits(row)?))?;
        }
        Ok(())
    }
}

fn not_finite() -> Error {
    ErrorKind::InvalidModel
        .error("the logits are not finite: the model's weights are damaged, or a device computes wrongly")
}
