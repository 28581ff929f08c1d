//! The mixers that keep a state of fixed size: the short convolution and the gated delta net.

use super::attention::Columns;
use super::kernel::{Curve, DeltaStep, vector};
use super::slots::Kept;
use super::team::{Grid, Tile};
use super::workspace::{SharedRow, Workspace};
use crate::backend::Segment;
use crate::model::{DeltaNet, Mixer, ShortConv};

/// Channels of a convolution in one unit of work.
const CHANNELS: usize = 256;
/// Floats of a copy in one.
const COPIED: usize = 1 << 14;

/// A mixer's convolution weights as `[tap][channel]`; none for attention.
pub fn by_tap(mixer: &Mixer) -> Vec<f32> {
    let (Mixer::ShortConv(ShortConv { kernel, taps, .. }) | Mixer::DeltaNet(DeltaNet { kernel, taps, .. })) = mixer
    else {
        return Vec::new();
    };
    let channels = kernel.len() / taps;
    (0..kernel.len()).map(|index| kernel[index % channels * taps + index / channels]).collect()
}

/// A recurrent layer at work on one slot's state.
pub struct Recurrent<'a> {
    mixer: &'a Mixer,
    kernel: &'a [f32],
    channels: usize,
    /// The convolution's past inputs.
    past: &'a mut [f32],
    matrices: &'a mut [f32],
}

impl Kept<'_> {
    /// Keeps what it takes to come back into `segment`, whose projections are `rows`.
    pub fn record(&mut self, workspace: &mut Workspace, segment: &Segment, rows: &[f32]) {
        let Some(saved) = self.saved.filter(|&saved| segment.journalled(saved) > 0) else { return };
        if segment.position == saved {
            copy(workspace, self.state, self.snapshot);
        }
        let stride = rows.len() / segment.rows.len();
        let rows = &rows[..segment.journalled(saved) * stride];
        self.journal[(segment.position - saved) * stride..][..rows.len()].copy_from_slice(rows);
    }
}

/// By the threads that work on the state next, so that each finds its heads in its own cache.
pub fn copy(workspace: &mut Workspace, from: &[f32], to: &mut [f32]) {
    if !to.is_empty() {
        workspace.team.for_each(Grid::columns(to, from.len(), COPIED), |mut tile, _| {
            let part = tile.columns();
            tile.row(0).copy_from_slice(&from[part]);
        });
    }
}

impl<'a> Recurrent<'a> {
    /// `kernel` is what [`by_tap`] made, and `state` begins with the `conv` floats of the convolution.
    pub fn new(kernel: &'a [f32], mixer: &'a Mixer, state: &'a mut [f32], conv: usize) -> Recurrent<'a> {
        let (Mixer::ShortConv(ShortConv { taps, .. }) | Mixer::DeltaNet(DeltaNet { taps, .. })) = mixer else {
            unreachable!("attention is not recurrent")
        };
        let (past, matrices) = state.split_at_mut(conv);
        Recurrent { mixer, kernel, channels: kernel.len() / taps, past, matrices }
    }

    /// `rows` has the results of `Mixer::inputs` for each token, and `convolved` is room for the first of them.
    pub fn run(&mut self, workspace: &mut Workspace, rows: &[f32], convolved: &mut [f32], out: &mut [f32]) {
        let inputs = &self.mixer.inputs();
        let result = |input| Columns { rows, stride: SharedRow::width(inputs), start: SharedRow::start(inputs, input) };
        match self.mixer {
            Mixer::DeltaNet(net) => self.delta_net(workspace, net, [0, 1, 2, 3].map(result), convolved, out),
            _ => self.short_conv(workspace, result(0), out),
        }
    }

    /// `projected` holds `b`, `c` and `v` side by side.
    fn short_conv(&mut self, workspace: &mut Workspace, projected: Columns, out: &mut [f32]) {
        let width = self.channels;
        let input = |token, at, row: &mut [f32]| {
            row.copy_from_slice(projected.get(token, at, row.len()));
            vector::multiply(row, projected.get(token, 2 * width + at, row.len()));
        };
        let finish = |token, at, row: &mut [f32]| vector::multiply(row, projected.get(token, width + at, row.len()));
        self.convolve(workspace, input, finish, out);
    }

    fn delta_net(
        &mut self,
        workspace: &mut Workspace,
        net: &DeltaNet,
        projected: [Columns; 4],
        convolved: &mut [f32],
        out: &mut [f32],
    ) {
        let ([qkv, gate, alpha, beta], kernels, size) = (projected, workspace.kernels, net.head_size);
        let convolved = &mut convolved[..qkv.tokens() * self.channels];
        let input = |token, at, row: &mut [f32]| row.copy_from_slice(qkv.get(token, at, row.len()));
        self.convolve(workspace, input, |_, _, row| kernels.activate(Curve::Silu, row), convolved);

        let qkv = Columns { rows: convolved, stride: self.channels, start: 0 };
        let heads = (Grid::rows(self.matrices, size * size, 1), Grid::columns(out, net.value_heads * size, size));
        workspace.team.for_each(heads, |(mut matrices, mut out), scratch| {
            let (head, (query, key)) = (matrices.rows().start, scratch.rows[..2 * size].split_at_mut(size));
            let unit = |token, index: usize, factor: f32, out: &mut [f32]| {
                out.copy_from_slice(qkv.get(token, index * size, size));
                vector::scale(out, factor / (vector::sum_of(out, |x| x * x) + net.norm.epsilon).sqrt());
            };
            for (token, out) in out.each_row() {
                unit(token, head % net.key_heads, 1.0 / (size as f32).sqrt(), query);
                unit(token, net.key_heads + head % net.key_heads, 1.0, key);
                let step = DeltaStep {
                    query,
                    key,
                    value: qkv.get(token, (2 * net.key_heads + head) * size, size),
                    decay: (net.decay[head] * softplus(alpha.get(token, head, 1)[0] + net.alpha_bias[head])).exp(),
                    beta: 1.0 / (1.0 + (-beta.get(token, head, 1)[0]).exp()),
                };
                kernels.delta_step(&step, matrices.row(head), out);
                kernels.normalise(&net.norm, out);
                key.copy_from_slice(gate.get(token, head * size, size));
                kernels.activate(Curve::Silu, key);
                vector::multiply(out, key);
            }
        });
    }

    /// The causal convolution. `input` and `finish` take a token, a first channel and some channels' values.
    fn convolve(
        &mut self,
        workspace: &mut Workspace,
        input: impl Fn(usize, usize, &mut [f32]) + Sync,
        finish: impl Fn(usize, usize, &mut [f32]) + Sync,
        out: &mut [f32],
    ) {
        let (kernel, channels) = (self.kernel, self.channels);
        let past = Grid::columns(self.past, channels, CHANNELS);
        workspace.team.for_each((past, Grid::columns(out, channels, CHANNELS)), |(mut past, mut out), _| {
            let at = out.columns().start;
            for (token, out) in out.each_row() {
                let newest = &mut [0.0; CHANNELS][..out.len()];
                input(token, at, newest);
                convolve_one(|tap| &kernel[tap * channels + at..], &mut past, newest, out);
                finish(token, at, out);
            }
        });
    }
}

/// One token's step, which also moves the past inputs up by one.
fn convolve_one<'a>(weights: impl Fn(usize) -> &'a [f32], past: &mut Tile<f32>, newest: &mut [f32], out: &mut [f32]) {
    out.copy_from_slice(newest);
    vector::multiply(out, weights(past.rows().len()));
    for tap in past.rows().rev() {
        past.row(tap).swap_with_slice(newest);
        out.iter_mut().zip(newest.iter().zip(weights(tap))).for_each(|(out, (x, weight))| *out += x * weight);
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
