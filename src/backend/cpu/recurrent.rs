//! The mixers that keep a state of fixed size: the short convolution and the gated delta net.

use anyhow::Result;

use super::attention::Columns;
use super::buffer::Buffer;
use super::kernel::{Curve, DeltaStep, vector};
use super::team::{Grid, Tile};
use super::workspace::Workspace;
use crate::model::{DeltaNet, Mixer};

/// Channels of a convolution in one unit of work.
const CHANNELS: usize = 256;

pub struct Recurrent {
    /// The convolution's weights as `[tap][channel]`.
    kernel: Vec<f32>,
    channels: usize,
    conv_len: usize,
    /// The convolution's past inputs, then the matrices.
    state: Buffer<f32>,
    snapshot: Buffer<f32>,
}

impl Recurrent {
    pub fn new(mixer: &Mixer, kernel: &[f32], taps: usize) -> Result<Recurrent> {
        let ((conv_len, matrices_len), channels) = (mixer.recurrent_state(), kernel.len() / taps);
        let kernel = (0..kernel.len()).map(|i| kernel[i % channels * taps + i / channels]).collect();
        let state = || Buffer::new(conv_len + matrices_len);
        Ok(Recurrent { kernel, channels, conv_len, state: state()?, snapshot: state()? })
    }

    /// The convolution's past inputs, and the matrices.
    pub fn parts(&mut self) -> (&mut [f32], &mut [f32]) {
        self.state.split_at_mut(self.conv_len)
    }

    pub fn reset(&mut self) {
        self.state.fill(0.0);
    }

    pub fn save(&mut self) {
        self.snapshot.copy_from_slice(&self.state);
    }

    pub fn restore(&mut self) {
        self.state.copy_from_slice(&self.snapshot);
    }

    /// `projected` holds `b`, `c` and `v` side by side.
    pub fn short_conv(&mut self, workspace: &mut Workspace, projected: Columns, out: &mut [f32]) {
        let width = self.channels;
        let input = |token, at, row: &mut [f32]| {
            row.copy_from_slice(projected.get(token, at, row.len()));
            vector::multiply(row, projected.get(token, 2 * width + at, row.len()));
        };
        let finish = |token, at, row: &mut [f32]| vector::multiply(row, projected.get(token, width + at, row.len()));
        self.convolve(workspace, input, finish, out);
    }

    /// `projected` holds the results of `Mixer::inputs`; `convolved` is room for the first of them.
    pub fn delta_net(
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
        let heads = (Grid::rows(self.parts().1, size * size, 1), Grid::columns(out, net.value_heads * size, size));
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
        let (kernel, channels) = (&self.kernel, self.channels);
        let past = Grid::columns(&mut self.state[..self.conv_len], channels, CHANNELS);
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
