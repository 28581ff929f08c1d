//! The operations on the CPU, a row or a group for each task.

use std::array::from_fn;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::Filter;
use super::operation::{Job, Operation};
use super::tables::{self, Tap};

/// Gathers `count` values. A lack of memory is an error, where `Iterator::collect` would abort.
pub fn collect<T>(count: usize, values: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(count).with_context(|| format!("cannot allocate {} MiB", (count * size_of::<T>()) >> 20))?;
    all.extend(values);
    Ok(all)
}

/// Only concat reads `y`.
pub fn run(job: &Job, x: &[f32], y: &[f32]) -> Result<Vec<f32>> {
    let Job { operation, from, to } = *job;
    let mut out = collect(to.count(), std::iter::repeat_n(0.0, to.count()))?;
    let width = from.span(0);
    let row_at = |place| from.index(place).map(|start| &x[start..start + width]);
    let rows = out.par_chunks_mut(to.span(0)).enumerate().map(|(row, out)| (to.place(row * out.len()), out));
    match operation {
        Operation::Concat { other, axis } => {
            let runs = x.par_chunks(from.span(axis)).zip(y.par_chunks(other.span(axis)));
            out.par_chunks_mut(to.span(axis)).zip(runs).for_each(|(out, (x, y))| {
                out[..x.len()].copy_from_slice(x);
                out[x.len()..].copy_from_slice(y);
            });
        }
        Operation::Pad { before, .. } => rows.for_each(|(at, out)| {
            // A place before the start wraps around to one past the end.
            if let Some(row) = row_at(from_fn(|axis| if axis == 0 { 0 } else { at[axis].wrapping_sub(before[axis]) })) {
                out[before[0]..][..width].copy_from_slice(row);
            }
        }),
        Operation::Repeat { .. } => rows.for_each(|(at, out)| {
            let row = row_at(from_fn(|axis| at[axis] % from.sizes()[axis])).expect("a remainder is in range");
            out.chunks_mut(width).for_each(|out| out.copy_from_slice(row));
        }),
        Operation::Upscale { filter, .. } => {
            let (taps, [columns, height, channels, _]) = (tables::taps(from, to, filter)?, to.sizes());
            rows.for_each(|([_, row, channel, image], out)| {
                let [[upper, lower, weight], [channel, ..], [image, ..]] =
                    [row, height + channel, height + channels + image].map(|at| taps[columns + at]);
                let [upper, lower] = [upper, lower]
                    .map(|row| row_at([0, row, channel, image].map(|at| at as usize)).expect("a tap is in range"));
                for (out, &tap) in out.iter_mut().zip(&taps) {
                    *out = match filter {
                        Filter::Nearest => upper[tap[0] as usize],
                        Filter::Bilinear => blend(between(upper, tap), between(lower, tap), weight),
                    };
                }
            });
        }
        Operation::Tanh => out.par_iter_mut().zip(x).for_each(|(out, x)| *out = x.tanh()),
        Operation::TimestepEmbedding { dim, max_period } => {
            let frequencies = tables::frequencies(dim, max_period)?;
            rows.for_each(|([_, step, ..], out)| {
                for (j, frequency) in frequencies.iter().enumerate() {
                    (out[dim / 2 + j], out[j]) = (x[step] * frequency).sin_cos();
                }
            });
        }
        Operation::GroupNorm { groups, epsilon } => {
            let (image, group) = (from.span(2), from.group_span(groups));
            let images = out.par_chunks_mut(image).zip(x.par_chunks(image));
            let groups = images.flat_map(|(out, x)| out.par_chunks_mut(group).zip(x.par_chunks(group)));
            groups.for_each(|(out, x)| normalise(x, epsilon, out));
        }
    }
    Ok(out)
}

fn between(row: &[f32], [low, high, weight]: Tap) -> f32 {
    blend(row[low as usize], row[high as usize], weight)
}

fn blend(low: f32, high: f32, weight_bits: u32) -> f32 {
    let weight = f32::from_bits(weight_bits);
    low * (1.0 - weight) + high * weight
}

fn normalise(x: &[f32], epsilon: f32, out: &mut [f32]) {
    let values = || x.iter().map(|&value| f64::from(value));
    let mean = values().sum::<f64>() / x.len() as f64;
    let variance = values().map(|value| (value - mean).powi(2)).sum::<f64>() / x.len() as f64;
    let gain = (variance + f64::from(epsilon)).sqrt().recip();
    out.iter_mut().zip(values()).for_each(|(out, value)| *out = ((value - mean) * gain) as f32);
}
