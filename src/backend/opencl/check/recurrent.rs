//! The recurrent mixers: a batch at position 0 over stale state, then a token that continues it.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{dot, logistic, normed, random, random_norm, relative_error, rows_error, unused_linear, upload};
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::ops::Pass;
use crate::backend::opencl::ops::recurrent::{bind_conv, bind_delta_net};
use crate::backend::opencl::program::Program;
use crate::model::DeltaNet;

/// The position and the number of tokens of each pass.
const PASSES: [(usize, usize); 2] = [(0, 5), (5, 1)];

pub fn conv(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let (context, channels, mut worst) = (&program.context, program.group + rng.usize(1..20), 0f32);
    for gated in [false, true] {
        let taps = rng.usize(3..6);
        let (weights, past) = (random(channels * taps, rng), Buffer::of(context, &random((taps - 1) * channels, rng))?);
        let mut history = vec![0.0; (taps - 1) * channels];
        for (position, tokens) in PASSES {
            let (x, out) = (random(tokens * 3 * channels, rng), Rows::new(context, tokens, channels)?);
            let mut step = bind_conv(program, &weights, gated, &upload(context, &x, 3 * channels)?, &past, &out)?;
            step(&Pass { position, rows: 0..tokens })?;
            let mut want = Vec::new();
            for x in x.chunks(3 * channels) {
                history.extend((0..channels).map(|c| if gated { x[c] * x[2 * channels + c] } else { x[c] }));
                want.extend((0..channels).map(|c| {
                    let sum: f32 = (0..taps).map(|tap| weights[c * taps + tap] * history[tap * channels + c]).sum();
                    sum * if gated { x[channels + c] } else { logistic(sum) }
                }));
                history.drain(..channels);
            }
            worst = worst.max(rows_error(&out, &want)?).max(relative_error(&past.read()?, &history));
        }
    }
    Ok(worst)
}

pub fn delta_net(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let (context, size, key_heads, value_heads) = (&program.context, program.group + rng.usize(1..8), 2, 4);
    let net = DeltaNet {
        key_heads,
        value_heads,
        head_size: size,
        qkv: unused_linear(),
        gate: unused_linear(),
        alpha: unused_linear(),
        beta: unused_linear(),
        alpha_bias: random(value_heads, rng),
        decay: (0..value_heads).map(|_| -rng.f32()).collect(),
        kernel: Vec::new(),
        taps: 1,
        norm: random_norm(size, false, rng),
        output: unused_linear(),
    };
    let (values, channels) = (value_heads * size, (2 * key_heads + value_heads) * size);
    let width = channels + values + 2 * value_heads;
    let (matrices, mut state) = (Buffer::of(context, &random(values * size, rng))?, vec![0.0; values * size]);
    PASSES.into_iter().try_fold(0.0, |worst: f32, (position, tokens)| {
        let (x, mixed) = (random(tokens * width, rng), random(tokens * channels, rng));
        let (raw, out) = (Rows::new(context, tokens, values)?, Rows::new(context, tokens, values)?);
        let rows = [&upload(context, &x, width)?, &upload(context, &mixed, channels)?, &raw, &out];
        bind_delta_net(program, &net, &matrices, rows)?(&Pass { position, rows: 0..tokens })?;
        let mut want = Vec::new();
        for (x, mixed) in x.chunks(width).zip(mixed.chunks(channels)) {
            for (head, matrix) in state.chunks_mut(size * size).enumerate() {
                want.extend(delta_rule(&net, head, mixed, &x[channels..], matrix));
            }
        }
        Ok(worst.max(rows_error(&out, &want)?).max(relative_error(&matrices.read()?, &state)))
    })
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
    normed(Some(&net.norm), &y).iter().zip(&rest[head * size..]).map(|(y, &gate)| y * gate * logistic(gate)).collect()
}
