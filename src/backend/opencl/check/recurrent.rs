//! The recurrent mixers, on a bundle whose slots start anew over stale state, or continue from it.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{
    dot, logistic, normed, random, random_norm, relative_error, rows_error, segments, table, unused_linear, upload,
};
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::context::Context;
use crate::backend::opencl::ops::recurrent::{Recurrence, bind_delta_gate};
use crate::backend::opencl::ops::state::State;
use crate::backend::opencl::ops::{Pass, Step};
use crate::backend::opencl::program::Program;
use crate::backend::{Row, StateShape};
use crate::model::DeltaNet;

/// The position and the length of each segment.
const SEGMENTS: [(usize, usize); 4] = [(0, 4), (5, 1), (9, 2), (0, 1)];
const ROWS: usize = 8;

/// The error of the step that `bind` makes, in `out` and in the slots' state. `advance` takes one state through one row.
fn error(
    context: &Arc<Context>,
    shape: StateShape,
    out: &Rows,
    rng: &mut Rng,
    bind: impl FnOnce(Recurrence) -> Result<Step>,
    advance: impl Fn(&mut Vec<f32>, usize) -> Vec<f32>,
) -> Result<f32> {
    let segments = segments(SEGMENTS, false);
    let table = table(context, &[], &segments, &[Row { token: None, rotary: [0; 3] }; ROWS])?;
    let mut states = SEGMENTS.map(|_| random(shape.bytes(0) / size_of::<f32>(), rng));
    let mut slots = SEGMENTS.map(|_| vec![State::new(shape)]);
    for (slot, state) in slots.iter_mut().zip(&states) {
        slot[0].import(context, 0..0, bytemuck::cast_slice(state))?;
    }
    bind(Recurrence { table: &table, layer: 0 })?(&Pass { rows: 0..ROWS, segments: &segments, slots: &slots })?;
    let mut want = Vec::new();
    let mut worst = 0f32;
    for ((segment, state), slot) in segments.iter().zip(&mut states).zip(&mut slots) {
        if segment.position == 0 {
            state.fill(0.0);
        }
        want.extend(segment.rows.clone().flat_map(|row| advance(state, row)));
        let got = slot[0].export(context, 0..0)?;
        let got: Vec<_> = got.as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw)).collect();
        worst = worst.max(relative_error(&got, state));
    }
    Ok(worst.max(rows_error(out, &want)?))
}

pub fn conv(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let context = &program.context;
    let channels = program.group + rng.usize(1..20);
    [false, true].into_iter().try_fold(0.0, |worst: f32, gated| {
        let taps = rng.usize(3..6);
        let weights = random(channels * taps, rng);
        let inputs = random(ROWS * 3 * channels, rng);
        let x = upload(context, &inputs, 3 * channels)?;
        let out = Rows::new(context, ROWS, channels)?;
        let advance = |history: &mut Vec<f32>, row: usize| {
            let x = &inputs[row * 3 * channels..];
            history.extend((0..channels).map(|c| if gated { x[c] * x[2 * channels + c] } else { x[c] }));
            let convolved = |c: usize| {
                let sum: f32 = (0..taps).map(|tap| weights[c * taps + tap] * history[tap * channels + c]).sum();
                sum * if gated { x[channels + c] } else { logistic(sum) }
            };
            let result = (0..channels).map(convolved).collect();
            history.drain(..channels);
            result
        };
        let shape = StateShape::Recurrent { conv: (taps - 1) * channels, matrices: 0, row: 0 };
        let bind = |recurrence: Recurrence| recurrence.conv(program, &weights, gated, &x, &out);
        Ok(worst.max(error(context, shape, &out, rng, bind, advance)?))
    })
}

/// A delta net with heads of `size`, and rows of its four projections.
struct Case {
    net: DeltaNet,
    values: usize,
    channels: usize,
    inputs: Vec<f32>,
    x: Rows,
}

impl Case {
    fn new(context: &Arc<Context>, size: usize, rng: &mut Rng) -> Result<Case> {
        let [key_heads, value_heads] = [2, 4];
        let net = DeltaNet {
            key_heads,
            value_heads,
            head_size: size,
            qkv: unused_linear(),
            gate: unused_linear(),
            alpha: unused_linear(),
            beta: unused_linear(),
            // One for each way to the softplus.
            alpha_bias: vec![0.0, -7.0, 25.0, 1.0],
            decay: vec![-rng.f32(), -100.0, -0.01, -rng.f32()],
            kernel: Vec::new(),
            taps: 1,
            norm: random_norm(size, false, rng),
            output: unused_linear(),
        };
        let values = value_heads * size;
        let channels = 2 * key_heads * size + values;
        let width = channels + values + 2 * value_heads;
        let inputs = random(ROWS * width, rng);
        Ok(Case { net, values, channels, x: upload(context, &inputs, width)?, inputs })
    }

    /// A row's gate, alpha and beta projections.
    fn gates(&self, row: usize) -> &[f32] {
        &self.inputs[row * self.x.width + self.channels..]
    }
}

pub fn delta_net(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let context = &program.context;
    let size = program.define("HEAD");
    let case = Case::new(context, size, rng)?;
    let convolved = random(ROWS * case.channels, rng);
    let mixed = upload(context, &convolved, case.channels)?;
    let raw = Rows::new(context, ROWS, case.values)?;
    let advance = |state: &mut Vec<f32>, row: usize| {
        let qkv = &convolved[row * case.channels..];
        let heads = state.chunks_mut(size * size).enumerate();
        heads.flat_map(|(head, matrix)| delta_rule(&case.net, head, qkv, case.gates(row), matrix)).collect()
    };
    let shape = StateShape::Recurrent { conv: 0, matrices: case.values * size, row: 0 };
    let bind = |recurrence: Recurrence| recurrence.delta_net(program, &case.net, [&case.x, &mixed, &raw]);
    error(context, shape, &raw, rng, bind, advance)
}

pub fn delta_gate(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let context = &program.context;
    let size = program.group + rng.usize(1..8);
    let case = Case::new(context, size, rng)?;
    let raw = random(ROWS * case.values, rng);
    let out = Rows::new(context, ROWS, case.values)?;
    bind_delta_gate(program, &case.net, [&case.x, &upload(context, &raw, case.values)?, &out])?(&Pass::of(1..ROWS))?;
    let mut want = vec![0.0; case.values];
    for (row, raw) in raw.chunks(case.values).enumerate().skip(1) {
        let heads = raw.chunks(size).flat_map(|head| normed(Some(&case.net.norm), head));
        want.extend(heads.zip(case.gates(row)).map(|(y, &gate)| y * gate * logistic(gate)));
    }
    rows_error(&out, &want)
}

/// One token through one head. `rest` is the gate, alpha and beta projections.
fn delta_rule(net: &DeltaNet, head: usize, qkv: &[f32], rest: &[f32], matrix: &mut [f32]) -> Vec<f32> {
    let DeltaNet { key_heads, value_heads, head_size: size, .. } = *net;
    let part = |index: usize| &qkv[index * size..][..size];
    let unit = |x: &[f32]| x.iter().map(|value| value / (dot(x, x) + net.norm.epsilon).sqrt()).collect::<Vec<_>>();
    let (q, k, v) =
        (unit(part(head % key_heads)), unit(part(key_heads + head % key_heads)), part(2 * key_heads + head));
    let (alpha, beta) = (rest[value_heads * size + head], rest[value_heads * (size + 1) + head]);
    let keep = (net.decay[head] * (alpha + net.alpha_bias[head]).exp().ln_1p()).exp();
    matrix.iter_mut().for_each(|value| *value *= keep);
    let mut y = vec![0.0; size];
    for j in 0..size {
        let change = (v[j] - (0..size).map(|i| k[i] * matrix[i * size + j]).sum::<f32>()) * logistic(beta);
        for i in 0..size {
            matrix[i * size + j] += k[i] * change;
            y[j] += q[i] * matrix[i * size + j] / (size as f32).sqrt();
        }
    }
    y
}
