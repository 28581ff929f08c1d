//! Turns a model's layers into steps, with their weights uploaded and their kernels bound.

mod adapters;
mod companion;
mod experts;
mod images;
mod mixers;
mod products;

pub use experts::{Hosted, memory_of_experts};

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use adapters::Uploaded;

use super::buffer::{Buffer, Rows};
use super::device::Device;
use super::ops::prepare::{Addition, Format, Prepared, Source, upload_norm};
use super::ops::product::Finish;
use super::ops::table::Table;
use super::ops::{self, Step};
use super::program::{Operation, Program};
use super::tuning::FusedTile;
use super::{recipes, weights};
use crate::backend::Span;
use crate::model::{Activation, Clamps, Companion, FeedForward, Ffn, Head, Model, Norm};

/// The head works through a batch in pieces whose logits take at most this much.
const LOGITS_BYTES: usize = 16 << 20;

pub struct Plan {
    pub table: Table,
    pub model: Course,
    pub companion: Option<Course>,
    /// For each layer of a transient stage.
    pub laps: Vec<Lap>,
    pub replays: Vec<Replay>,
    pub notes: Vec<String>,
}

/// The way of some rows through a model, or through its companion.
pub struct Course {
    /// Where `Batch::hidden` comes in.
    pub hidden: Rows,
    pub per_layer: Option<Rows>,
    pub steps: Vec<Step>,
    /// The steps from this one on only feed outputs.
    pub outputs_from: usize,
    /// Leaves the final norm of a pass's rows in `normed`, from row 0 on.
    pub norm: Step,
    pub normed: Rows,
    pub head: Option<HeadSteps>,
}

/// The steps that take a recurrent layer of the stage through the rows in `projected`.
pub struct Replay {
    pub layer: usize,
    pub projected: Rows,
    pub steps: Range<usize>,
}

/// The steps of one layer, and where the residual is before and after them.
pub struct Lap {
    pub steps: Range<usize>,
    pub input: Rows,
    pub output: Rows,
}

pub struct HeadSteps {
    pub project: Step,
    pub choose: Step,
    /// `rows` of each, for the tokens of one pass of `project`.
    pub logits: Rows,
    pub ids: Buffer,
    pub rows: usize,
}

impl Plan {
    pub fn new(
        device: &Device,
        model: &Model,
        span: &Span,
        hosted: Option<Hosted>,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Plan> {
        let rows = |width| Rows::new(&device.context, span.batch, width);
        let has_inputs = model.per_layer_width() > 0 && !span.layers.is_empty();
        let per_layer = has_inputs.then(|| rows(model.per_layer_width())).transpose()?;
        let hidden = rows(model.width)?;
        let mut table = Table::new(&device.context, &model.ropes, span.context, span.batch)?;
        table.packed = span.transient;
        let mut builder = Builder {
            device,
            model,
            span,
            table: &table,
            first_index: 0,
            first_hidden: hidden.clone(),
            hidden: hidden.clone(),
            moved: false,
            pending: None,
            fused: device.tuning.fused,
            steps: Vec::new(),
            outputs_from: if span.layers.start > model.last_stateful_layer() { 0 } else { usize::MAX },
            replays: Vec::new(),
            notes: Vec::new(),
            scratch: HashMap::new(),
            prepared: HashMap::new(),
            hosted,
            slots: HashMap::new(),
            prepared_slots: HashMap::new(),
        };
        let mut laps = Vec::new();
        for (done, index) in span.layers.clone().enumerate() {
            let first = builder.steps.len();
            let input = builder.hidden.clone();
            builder.layer(index, per_layer.as_ref())?;
            if span.transient {
                builder.settle()?;
                laps.push(Lap { steps: first..builder.steps.len(), input, output: builder.hidden.clone() });
            }
            progress((done + 1) as f32 / (span.layers.len() + 1) as f32);
        }
        let head = builder.upload_head()?;
        let course = builder.course(hidden, per_layer, &head)?;
        let companion = span.companion(model).map(|companion| builder.companion(companion, &head)).transpose()?;
        let Builder { replays, notes, .. } = builder;
        Ok(Plan { table, model: course, companion, laps, replays, notes })
    }
}

/// The bytes that a stage takes on its device apart from its slots and its routed experts: weights and scratch.
pub fn memory_needed(model: &Model, span: &Span) -> u64 {
    let layers = &model.layers[span.layers.clone()];
    let linears = layers.iter().flat_map(|layer| layer.linears()).chain(model.head.as_ref().map(|head| &head.output));
    let linears = linears.chain(span.companion(model).into_iter().flat_map(Companion::linears));
    let weights = linears.map(|linear| weights::device_bytes(&linear.weight));
    // Layers share their scratch, which is about a row for each projection.
    let widest = layers.iter().map(|layer| layer.linears().iter().map(|linear| linear.weight.rows()).sum()).max();
    // A matrix with clamps has its input and its output once more.
    let has_clamps = layers.iter().flat_map(|layer| layer.linears()).any(|linear| linear.clamps != Clamps::NONE);
    let widest = widest.map(|rows: usize| if has_clamps { 2 * rows } else { rows });
    let scratch = Rows::bytes(span.batch, widest.unwrap_or(0) + 3 * model.width + model.per_layer_width());
    let logits = model.head.as_ref().map(|_| Rows::bytes(head_rows(model, span), model.vocab()));
    let companion = span.companion(model).map(|companion| companion::scratch_bytes(companion, span));
    weights.chain([scratch]).chain(logits).chain(companion).fold(0, usize::saturating_add) as u64
}

fn head_rows(model: &Model, span: &Span) -> usize {
    (LOGITS_BYTES / Rows::bytes(1, model.vocab())).clamp(1, span.batch)
}

/// The uses of scratch rows. Layers share one buffer for each use and width.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Use {
    Projected,
    Convolved,
    Mixed,
    /// A result that is still to be normed.
    Raw,
    /// The residual, when it is not in the plan's own buffer.
    Residual,
    AttentionParts,
    /// Around a matrix with clamps.
    Unclamped,
    ClampedInput,
    UnclampedOutput,
    /// An input times the first half of the adapters, and that times the second.
    Reduced,
    Adapted,
    /// Never written.
    Zeros,
    /// A router's.
    Logits,
    /// What goes to the experts on the host, and what comes back.
    Exchange,
}

struct Builder<'a> {
    device: &'a Device,
    model: &'a Model,
    span: &'a Span,
    table: &'a Table,
    /// What the slots call the model's first layer: a companion's count on from its target's.
    first_index: usize,
    /// The plan's own buffer for the residual, where the residual is, and whether that is another.
    first_hidden: Rows,
    hidden: Rows,
    moved: bool,
    /// What the next product must work out first, and whether `matvec_fused` can.
    pending: Option<(Addition, bool)>,
    /// The tuning's, until such a kernel fails.
    fused: Option<FusedTile>,
    steps: Vec<Step>,
    outputs_from: usize,
    replays: Vec<Replay>,
    notes: Vec<String>,
    scratch: HashMap<(Use, usize), Rows>,
    prepared: HashMap<(Format, usize), Prepared>,
    hosted: Option<Hosted>,
    /// By the experts' number, how many are chosen, and their width.
    slots: HashMap<[usize; 3], experts::Slots>,
    /// By format, width and length.
    prepared_slots: HashMap<(Format, usize, usize), Prepared>,
}

/// A product's input: some rows, after a norm if there is one.
type Input<'a> = (&'a Rows, Option<&'a Norm>);

impl Builder<'_> {
    fn rows(&mut self, purpose: Use, width: usize) -> Result<Rows> {
        if !self.scratch.contains_key(&(purpose, width)) {
            let count = if purpose == Use::AttentionParts { 1 } else { self.span.batch };
            self.scratch.insert((purpose, width), Rows::new(&self.device.context, count, width)?);
        }
        Ok(self.scratch[&(purpose, width)].clone())
    }

    fn program(&mut self, operation: Operation) -> Result<Arc<Program>> {
        self.device.program(&operation, &mut self.notes)
    }

    fn layer(&mut self, index: usize, per_layer: Option<&Rows>) -> Result<()> {
        let layer = &self.model.layers[index];
        let norm = self.norm_for_input(layer, &layer.mixer_norm)?;
        let mixed = self.mixer(index, (&self.hidden.clone(), norm))?;
        if index == self.model.last_stateful_layer() {
            self.outputs_from = self.outputs_from.min(self.steps.len());
        }
        self.add(layer.mixer.output(), &mixed, layer.mixer_post_norm.as_ref(), [layer.residual_scale, 1.0])?;

        let after = if layer.per_layer.is_some() { 1.0 } else { layer.output_scale };
        match &layer.ffn {
            Ffn::Dense(block) => {
                let norm = self.norm_for_input(layer, &layer.ffn_norm)?;
                let inner = self.feed_forward(block, (&self.hidden.clone(), norm))?;
                self.add(&block.down, &inner, layer.ffn_post_norm.as_ref(), [layer.residual_scale, after])?;
            }
            Ffn::Experts(experts) => self.experts(index, experts, after)?,
        }

        if let (Some(block), Some(inputs)) = (&layer.per_layer, per_layer) {
            let gated = self.rows(Use::Projected, block.gate.weight.rows())?;
            let finish = Finish::Activate(Activation::Gelu, Some((inputs, index * gated.width)));
            self.push_product(&[&block.gate], (&self.hidden.clone(), None), finish, &gated)?;
            self.add(&block.projection, &gated, Some(&block.norm), [1.0, layer.output_scale])?;
        }
        match per_layer.filter(|_| index < self.model.embedding.deepstack) {
            Some(inputs) => self.add_deepstack(index, inputs),
            None => Ok(()),
        }
    }

    /// All of the block but its last projection.
    fn feed_forward(&mut self, ffn: &FeedForward, input: Input) -> Result<Rows> {
        let inner = self.rows(Use::Projected, ffn.up.weight.rows())?;
        match &ffn.gate {
            None => self.push_product(&[&ffn.up], input, Finish::Activate(ffn.activation, None), &inner)?,
            Some(gate)
                if gate.weight.kind() == ffn.up.weight.kind() && [gate.clamps, ffn.up.clamps] == [Clamps::NONE; 2] =>
            {
                self.push_product(&[gate, &ffn.up], input, Finish::Gate(ffn.activation), &inner)?;
            }
            Some(gate) => {
                self.push_product(&[&ffn.up], input, Finish::PLAIN, &inner)?;
                self.push_product(&[gate], input, Finish::Activate(ffn.activation, Some((&inner, 0))), &inner)?;
            }
        }
        Ok(inner)
    }

    fn upload_head(&self) -> Result<Uploaded> {
        self.model.head.as_ref().map_or(Ok(Uploaded::default()), |head| self.upload(&[&head.output], Finish::PLAIN))
    }

    /// Takes the steps so far, and ends them with the final norm and the head, whose weights are `parts`.
    fn course(&mut self, hidden: Rows, per_layer: Option<Rows>, parts: &Uploaded) -> Result<Course> {
        let (norm, normed) = self.final_norm()?;
        let head = self.model.head.as_ref().map(|head| self.head(head, parts)).transpose()?;
        let steps = std::mem::take(&mut self.steps);
        let outputs_from = self.outputs_from.min(steps.len());
        Ok(Course { hidden, per_layer, steps, outputs_from, norm, normed, head })
    }

    /// Works out the addition that was left to the next product, if any was.
    fn settle(&mut self) -> Result<()> {
        let Some((addition, _)) = self.pending.take() else { return Ok(()) };
        let program = self.program(recipes::prepare(Format::F32, &self.device.tuning))?;
        let unused = self.rows(Use::Mixed, self.model.width)?;
        self.steps.push(Source { x: &self.hidden, addition: Some(&addition), norm: None }.copy(&program, &unused)?);
        Ok(())
    }

    /// Completes the residual, and gives the step that norms it, with the rows that it fills.
    fn final_norm(&mut self) -> Result<(Step, Rows)> {
        let program = self.program(recipes::prepare(Format::F32, &self.device.tuning))?;
        let normed = self.rows(Use::Mixed, self.model.width)?;
        // The head has so many groups that a launch costs less than each of them adding.
        self.settle()?;
        let norm = upload_norm(&self.device.context, &self.model.final_norm)?;
        Ok((Source { x: &self.hidden, addition: None, norm: Some(&norm) }.copy(&program, &normed)?, normed))
    }

    fn head(&mut self, head: &Head, parts: &Uploaded) -> Result<HeadSteps> {
        let context = &self.device.context;
        // A companion guesses one row at a time.
        let rows = if self.first_index == 0 { head_rows(self.model, self.span) } else { 1 };
        let logits = Rows::new(context, rows, self.model.vocab())?;
        let ids = Buffer::new(context, rows * size_of::<u32>())?;
        let finish = Finish::Store { scale: head.scale, soft_cap: head.soft_cap };
        let input = (&self.hidden.clone(), Some(&self.model.final_norm));
        let project = self.product(parts, input, finish, &logits, |_| 0)?;
        let choose = ops::bind_argmax(&self.program(recipes::argmax(&self.device.tuning))?, &logits, &ids)?;
        Ok(HeadSteps { project, choose, logits, ids, rows })
    }
}
