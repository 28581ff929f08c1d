//! The forward pass, the same for every family.

use std::ops::Range;

use super::attention::{Angles, Columns, Step};
use super::buffer::Buffer;
use super::clamped;
use super::experts::Routed;
use super::feed_forward;
use super::kernel::{Curve, vector};
use super::packing::Spot;
use super::recurrent::{self, Recurrent};
use super::slots::{Kept, Slots};
use super::workspace::{Factor, SharedRow, Workspace};
use crate::backend::{Batch, Segment};
use crate::model::{Ffn, KeyValueSource, Layer, Linear, Mixer, Model, Norm};

/// Consecutive rows of a batch.
pub struct Tokens<'a> {
    /// All of the batch's.
    pub segments: &'a [Segment],
    pub rows: Range<usize>,
    pub hidden: &'a mut [f32],
    pub per_layer: &'a [f32],
}

impl<'a> Tokens<'a> {
    /// The first `count` rows, and the rest.
    pub fn split(self, model: &Model, count: usize) -> (Tokens<'a>, Tokens<'a>) {
        let Tokens { segments, rows, .. } = self;
        let hidden = self.hidden.split_at_mut(count * model.width);
        let per_layer = self.per_layer.split_at(count * model.per_layer_width());
        (
            Tokens { segments, rows: rows.start..rows.start + count, hidden: hidden.0, per_layer: per_layer.0 },
            Tokens { segments, rows: rows.start + count..rows.end, hidden: hidden.1, per_layer: per_layer.1 },
        )
    }
}

pub struct Pass {
    pub workspace: Workspace,
    pub slots: Slots,
    /// What `slots` calls the first layer of the model at work: a companion's count on from its target's.
    pub first_index: usize,
    /// For each of the model's layers, its convolution's weights as `[tap][channel]`.
    pub taps: Vec<Vec<f32>>,
    pub angles: Vec<Angles>,
    /// For each row of a transient stage's batch.
    pub spots: Vec<Spot>,
    pub projected: Buffer<f32>,
    pub convolved: Buffer<f32>,
    pub mixed: Buffer<f32>,
    /// If any of the layers has experts.
    pub routed: Option<Routed>,
}

impl Pass {
    pub fn embed(&mut self, model: &Model, batch: &mut Batch) {
        let embedding = &model.embedding;
        let rows = batch.rows;
        let hidden = &mut *batch.hidden;
        self.workspace.each_row(hidden, model.width, |index, row, spare| {
            let Some(id) = rows[index].token else { return };
            embedding.tokens.decode_row(id as usize, row);
            vector::scale(row, embedding.scale);
            if let Some(bias) = &embedding.bias {
                vector::add(row, bias);
            }
            if let Some(positions) = &embedding.positions {
                positions.decode_row(rows[index].rotary[0] as usize, &mut spare[..row.len()]);
                vector::add(row, spare);
            }
        });
        let Some(input) = &embedding.per_layer else { return };
        let kernels = self.workspace.kernels;
        self.workspace.load(hidden, None, &[&input.projection]);
        let projected = self.workspace.project(&[&input.projection], batch.per_layer);
        self.workspace.each_row(projected, model.per_layer_width(), |index, row, spare| {
            let looked_up = &mut spare[..row.len()];
            // A ready embedding goes with the padding token.
            input.tokens.decode_row(rows[index].token.unwrap_or(0) as usize, looked_up);
            vector::scale(looked_up, (input.size as f32).sqrt());
            vector::scale(row, 1.0 / (model.width as f32).sqrt());
            row.chunks_exact_mut(input.size).for_each(|layer| kernels.normalise(&input.norm, layer));
            vector::add(row, looked_up);
            vector::scale(row, std::f32::consts::FRAC_1_SQRT_2);
        });
    }

    pub fn layer(&mut self, model: &Model, index: usize, tokens: &mut Tokens) {
        let layer = &model.layers[index];
        let output = layer.mixer.output();
        let count = self.mix(model, index, tokens, true);
        self.workspace.load(&self.mixed[..count], None, &[output]);
        self.add_residual(output, layer.mixer_post_norm.as_ref(), layer.residual_scale, tokens.hidden);

        match &layer.ffn {
            Ffn::Dense(block) => {
                let norm = self.norm_for_input(layer, &layer.ffn_norm, tokens.hidden);
                match block.gate.as_ref().filter(|&gate| clamped::inputs_differ(&[gate, &block.up])) {
                    Some(gate) => {
                        clamped::widen(&mut self.workspace, (tokens.hidden, norm), block, gate, &mut self.projected)
                    }
                    None => feed_forward::widen(&mut self.workspace, block, norm, tokens.hidden),
                }
                self.add_residual(&block.down, layer.ffn_post_norm.as_ref(), layer.residual_scale, tokens.hidden);
            }
            Ffn::Experts(experts) => self.add_experts(layer, experts, tokens.hidden),
        }

        if let Some(block) = &layer.per_layer {
            let values = &tokens.per_layer[index * block.gate.weight.rows()..];
            let factor = Factor::Rows { values, stride: model.per_layer_width() };
            self.workspace.load(tokens.hidden, None, &[&block.gate]);
            self.workspace.gate(&block.gate, Curve::Gelu, factor, &block.projection);
            self.add_residual(&block.projection, Some(&block.norm), 1.0, tokens.hidden);
        }
        vector::scale(tokens.hidden, layer.output_scale);
        if index < model.embedding.deepstack {
            let inputs = tokens.per_layer.chunks(model.per_layer_width());
            for (row, inputs) in tokens.hidden.chunks_mut(model.width).zip(inputs) {
                vector::add(row, &inputs[index * model.width..]);
            }
        }
    }

    /// Runs the layer's mixer up to its output projection and returns how many values that left in `mixed`.
    /// Unless they are `wanted`, the layer may do no more than remember the tokens.
    pub fn mix(&mut self, model: &Model, index: usize, tokens: &mut Tokens, wanted: bool) -> usize {
        let layer = &model.layers[index];
        let norm = self.norm_for_input(layer, &layer.mixer_norm, tokens.hidden);
        let workspace = &mut self.workspace;
        let skipped = usize::from(!wanted && matches!(layer.mixer, Mixer::Attention(_)));
        let inputs = &layer.mixer.inputs()[skipped..];
        let projected = &*if clamped::inputs_differ(inputs) {
            clamped::project(workspace, (tokens.hidden, norm), inputs, &mut self.convolved, &mut self.projected)
        } else {
            workspace.load(tokens.hidden, norm, inputs);
            workspace.project(inputs, &mut self.projected)
        };
        let stride = SharedRow::width(inputs);
        let width = layer.mixer.output().weight.columns();
        for segment in tokens.segments.iter().filter_map(|segment| segment.within(&tokens.rows)) {
            let first = segment.rows.start - tokens.rows.start;
            let rows = &projected[first * stride..][..segment.rows.len() * stride];
            let result = |input: usize| Columns { rows, stride, start: SharedRow::start(inputs, input - skipped) };
            let mixed = &mut self.mixed[first * width..][..segment.rows.len() * width];
            match &layer.mixer {
                mixer @ (Mixer::ShortConv(_) | Mixer::DeltaNet(_)) => {
                    let mut kept = self.slots.recurrent(segment.slot, index);
                    kept.record(workspace, &segment, rows);
                    let mut recurrent = Recurrent::new(&self.taps[index], mixer, kept.state, kept.conv);
                    recurrent.run(workspace, rows, &mut self.convolved, mixed);
                }
                Mixer::Attention(attention) => {
                    let angles = attention.rope.map(|rope| &self.angles[rope]);
                    let step =
                        Step { attention, angles, segment: &segment, spots: self.spots.get(segment.rows.clone()) };
                    let owner = layer.mixer.shared_cache().unwrap_or(self.first_index + index);
                    let mut cache = self.slots.cache(segment.slot, owner);
                    if let KeyValueSource::Own(own) = &attention.source {
                        step.remember(workspace, own, result(1), result(2), &mut cache);
                    }
                    if wanted {
                        step.attend(workspace, result(0), &cache, mixed);
                    }
                }
            }
        }
        tokens.rows.len() * width
    }

    /// Takes a recurrent layer from its snapshot through `count` rows of its journal, `batch` at a time. That reads
    /// no weights, and gives the bits of the pass.
    pub fn replay(&mut self, mixer: &Mixer, slot: usize, layer: usize, count: usize, batch: usize) {
        let Kept { state, conv, snapshot, journal, .. } = self.slots.recurrent(slot, layer);
        recurrent::copy(&mut self.workspace, snapshot, state);
        let stride = SharedRow::width(&mixer.inputs());
        let mut recurrent = Recurrent::new(&self.taps[layer], mixer, state, conv);
        for rows in journal[..count * stride].chunks(batch * stride) {
            let unused = &mut self.mixed[..rows.len() / stride * mixer.output().weight.columns()];
            recurrent.run(&mut self.workspace, rows, &mut self.convolved, unused);
        }
    }

    /// Applies `norm` to `hidden` if it replaces that, and else leaves it for the block's input.
    fn norm_for_input<'a>(&mut self, layer: &Layer, norm: &'a Norm, hidden: &mut [f32]) -> Option<&'a Norm> {
        if !layer.norms_replace {
            return Some(norm);
        }
        let kernels = self.workspace.kernels;
        self.workspace.each_row(hidden, norm.weight.len(), |_, row, _| kernels.normalise(norm, row));
        None
    }

    /// `hidden += scale * norm(linear(input))`.
    fn add_residual(&mut self, linear: &Linear, norm: Option<&Norm>, scale: f32, hidden: &mut [f32]) {
        let (kernels, width) = (self.workspace.kernels, linear.weight.rows());
        let projected = &*self.workspace.project(&[linear], &mut self.projected);
        self.workspace.each_row(hidden, width, |token, row, spare| {
            let mut change = &projected[token * width..][..width];
            if let Some(norm) = norm {
                spare[..width].copy_from_slice(change);
                kernels.normalise(norm, &mut spare[..width]);
                change = &spare[..width];
            }
            row.iter_mut().zip(change).for_each(|(value, change)| *value += scale * change);
        });
    }
}
