//! The forward pass, the same for every family.

use super::attention::{Angles, Columns, Step};
use super::buffer::Buffer;
use super::cache::Cache;
use super::kernel::{Curve, MAX_TILE, vector};
use super::recurrent::Recurrent;
use super::workspace::{Factor, Layout, Workspace};
use crate::backend::{Batch, NOT_FINITE, Output};
use crate::model::{Attention, KeyValueSource, Linear, Mixer, Model, Norm};

/// What a layer remembers.
pub enum Memory {
    /// The layer shares another's cache, or belongs to another stage.
    None,
    Cache(Cache),
    Recurrent(Recurrent),
}

/// Consecutive tokens of a batch.
pub struct Tokens<'a> {
    pub position: usize,
    pub hidden: &'a mut [f32],
    pub per_layer: &'a [f32],
}

impl<'a> Tokens<'a> {
    pub fn split(self, model: &Model, at: usize) -> (Tokens<'a>, Tokens<'a>) {
        let (hidden, per_layer) =
            (self.hidden.split_at_mut(at * model.width), self.per_layer.split_at(at * model.per_layer_width()));
        (
            Tokens { position: self.position, hidden: hidden.0, per_layer: per_layer.0 },
            Tokens { position: self.position + at, hidden: hidden.1, per_layer: per_layer.1 },
        )
    }
}

pub struct Pass {
    pub workspace: Workspace,
    /// One for each of the model's layers.
    pub memories: Vec<Memory>,
    pub angles: Vec<Angles>,
    pub projected: Buffer<f32>,
    pub convolved: Buffer<f32>,
    pub mixed: Buffer<f32>,
    /// Room for `MAX_TILE` tokens' logits, when only the best id is asked for.
    pub logits: Buffer<f32>,
}

impl Pass {
    pub fn embed(&mut self, model: &Model, batch: &mut Batch) {
        let (embedding, ids, position) = (&model.embedding, batch.ids, batch.position);
        let hidden = &mut batch.hidden[..ids.len() * model.width];
        self.workspace.each_row(hidden, model.width, |token, row, spare| {
            embedding.tokens.decode_row(ids[token] as usize, row);
            vector::scale(row, embedding.scale);
            if let Some(positions) = &embedding.positions {
                positions.decode_row(position + token, &mut spare[..row.len()]);
                vector::add(row, spare);
            }
        });
        let (Some(input), kernels) = (&embedding.per_layer, self.workspace.kernels) else { return };
        self.workspace.load(hidden, None, &[&input.projection]);
        let projected = self.workspace.project(&[&input.projection], batch.per_layer);
        self.workspace.each_row(projected, model.per_layer_width(), |token, row, spare| {
            let looked_up = &mut spare[..row.len()];
            input.tokens.decode_row(ids[token] as usize, looked_up);
            vector::scale(looked_up, (input.size as f32).sqrt());
            vector::scale(row, 1.0 / (model.width as f32).sqrt());
            row.chunks_exact_mut(input.size).for_each(|layer| kernels.normalise(&input.norm, layer));
            vector::add(row, looked_up);
            vector::scale(row, std::f32::consts::FRAC_1_SQRT_2);
        });
    }

    pub fn layer(&mut self, model: &Model, index: usize, tokens: &mut Tokens) {
        let layer = &model.layers[index];
        let (output, ffn) = (layer.mixer.output(), &layer.ffn);
        let count = self.mix(model, index, tokens, true);
        self.workspace.load(&self.mixed[..count], None, &[output]);
        self.add_residual(output, layer.mixer_post_norm.as_ref(), layer.residual_scale, tokens.hidden);

        let first = ffn.gate.as_ref().unwrap_or(&ffn.up);
        let factor = if ffn.gate.is_some() { Factor::Product(&ffn.up) } else { Factor::One };
        self.workspace.load(tokens.hidden, Some(&layer.ffn_norm), &[first, &ffn.up]);
        self.workspace.gate(first, ffn.activation.into(), factor, &ffn.down);
        self.add_residual(&ffn.down, layer.ffn_post_norm.as_ref(), layer.residual_scale, tokens.hidden);

        if let Some(block) = &layer.per_layer {
            let values = &tokens.per_layer[index * block.gate.weight.rows()..];
            let factor = Factor::Rows { values, stride: model.per_layer_width() };
            self.workspace.load(tokens.hidden, None, &[&block.gate]);
            self.workspace.gate(&block.gate, Curve::Gelu, factor, &block.projection);
            self.add_residual(&block.projection, Some(&block.norm), 1.0, tokens.hidden);
        }
        vector::scale(tokens.hidden, layer.output_scale);
    }

    /// Runs the layer's mixer up to its output projection and returns how many values that left in `mixed`.
    /// Unless they are `wanted`, the layer may do no more than remember the tokens.
    pub fn mix(&mut self, model: &Model, index: usize, tokens: &Tokens, wanted: bool) -> usize {
        let (layer, workspace) = (&model.layers[index], &mut self.workspace);
        let (all, count) = layer.mixer.inputs();
        let skipped = usize::from(!wanted && matches!(layer.mixer, Mixer::Attention(_)));
        let inputs = &all[skipped..count];
        workspace.load(tokens.hidden, Some(&layer.mixer_norm), inputs);
        let (rows, stride) = (&*workspace.project(inputs, &mut self.projected), Layout::width(inputs));
        let result = |input: usize| Columns { rows, stride, start: Layout::start(inputs, input - skipped) };
        let mixed = &mut self.mixed[..rows.len() / stride * layer.mixer.output().weight.columns()];
        match (&layer.mixer, &mut self.memories[index]) {
            (Mixer::ShortConv(_), Memory::Recurrent(state)) => state.short_conv(workspace, result(0), mixed),
            (Mixer::DeltaNet(net), Memory::Recurrent(state)) => {
                state.delta_net(workspace, net, [0, 1, 2, 3].map(result), &mut self.convolved, mixed);
            }
            (Mixer::Attention(attention @ Attention { source, rope, .. }), memory) => {
                let step = Step { attention, angles: rope.map(|rope| &self.angles[rope]), position: tokens.position };
                if let (KeyValueSource::Own(own), Memory::Cache(cache)) = (source, memory) {
                    step.remember(workspace, own, result(1), result(2), cache);
                }
                let Memory::Cache(cache) = &self.memories[layer.mixer.shared_cache().unwrap_or(index)] else {
                    unreachable!("a stage holds the caches that its layers read")
                };
                if wanted {
                    step.attend(workspace, result(0), cache, mixed);
                }
            }
            _ => unreachable!("a recurrent layer has its state"),
        }
        mixed.len()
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

    pub fn head(&mut self, model: &Model, hidden: &[f32], result: &mut Output) {
        match result {
            Output::Logits(out) => drop(logits(&mut self.workspace, model, hidden, out)),
            Output::Greedy(ids) => {
                for (hidden, ids) in hidden.chunks(MAX_TILE * model.width).zip(ids.chunks_mut(MAX_TILE)) {
                    let rows = logits(&mut self.workspace, model, hidden, &mut self.logits);
                    for (id, row) in ids.iter_mut().zip(rows.chunks_exact(model.vocab())) {
                        *id = self.workspace.kernels.argmax(row).map_or(NOT_FINITE, |best| best as u32);
                    }
                }
            }
        }
    }
}

fn logits<'a>(workspace: &mut Workspace, model: &Model, hidden: &[f32], out: &'a mut [f32]) -> &'a [f32] {
    let (head, kernels) = (&model.head, workspace.kernels);
    workspace.load(hidden, Some(&head.norm), &[&head.output]);
    let rows = workspace.project(&[&head.output], out);
    workspace.each_row(rows, model.vocab(), |_, row, _| {
        vector::scale(row, head.scale);
        if let Some(cap) = head.soft_cap {
            kernels.activate(Curve::SoftCap(cap), row);
        }
    });
    rows
}
