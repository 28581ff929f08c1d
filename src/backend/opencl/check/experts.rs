//! The kernels of a mixture of experts, each by itself. Their pieces start at row 1.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{dot, logistic, lossless_row, normed, random, random_norm, relative_error, rows_error, rowwise};
use super::{unused_linear, upload};
use crate::backend::opencl::buffer::{Buffer, UNIT};
use crate::backend::opencl::ops::Pass;
use crate::backend::opencl::ops::experts::{End, Join, Operand, Routes, Stack, slots_read};
use crate::backend::opencl::ops::prepare::{Format, Prepared};
use crate::backend::opencl::program::Program;
use crate::backend::opencl::weights;
use crate::model::{Activation, Gating, Linear, Matrix, Router, Scoring};
use crate::quant::Type;

const CHOSEN: usize = 3;

/// As in `kernels/include/jobs.cl`: the expert, the token, the slot and the count.
type Job = [u32; 4];

fn wrong_unless(right: bool) -> f32 {
    if right { 0.0 } else { f32::INFINITY }
}

fn job(fields: [usize; 4]) -> Job {
    fields.map(|field| field as u32)
}

/// Of which the second expert gets none.
fn random_visits(tokens: usize, experts: usize, rng: &mut Rng) -> Vec<Job> {
    let mut expert = || Some(rng.usize(..experts)).filter(|&expert| expert != 1).unwrap_or(0);
    (0..tokens * CHOSEN).map(|visit| job([expert(), visit / CHOSEN, visit, 1])).collect()
}

/// Gives the visits their slots, and returns each slot's token, and the jobs of `size`.
fn sorted(visits: &mut [Job], experts: usize, size: usize) -> (Vec<u32>, Vec<Job>) {
    let mut tokens = Vec::new();
    let mut jobs = Vec::new();
    for expert in 0..experts {
        let start = tokens.len();
        for visit in visits.iter_mut().filter(|visit| visit[0] == expert as u32) {
            visit[2] = tokens.len() as u32;
            tokens.push(visit[1]);
        }
        let end = tokens.len();
        let slots = (start..).step_by(size).take(end / size - start / size + 1);
        jobs.extend(slots.map(|slot| job([expert, slot, slot, end.saturating_sub(slot).min(size)])));
    }
    (tokens, jobs)
}

pub fn route(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let experts = program.group.min(500) + rng.usize(3..9);
    [Scoring::Softmax, Scoring::Sigmoid].into_iter().try_fold(0.0, |worst: f32, scoring| {
        // Whole steps apart, so that rounding decides nothing and ties are many.
        let logits: Vec<_> = (0..3 * experts).map(|_| f32::from(rng.i8(-9..9)) / 4.0).collect();
        let bias = (scoring == Scoring::Sigmoid).then(|| (0..experts).map(|_| f32::from(rng.u8(..2))).collect());
        let router = Router { norm: None, projection: unused_linear(), scoring, bias, chosen: CHOSEN };
        let scales = random(experts, rng);
        let routes = Routes::new(&program.context, 2, experts, CHOSEN)?;
        routes.route(program, &router, &scales, &upload(&program.context, &logits, experts)?)?(&Pass::of(1..3))?;

        let mut visits = Vec::new();
        let mut weights = Vec::new();
        for (token, logits) in logits.chunks(experts).skip(1).enumerate() {
            let score = |e: usize| if scoring == Scoring::Sigmoid { logistic(logits[e]) } else { logits[e].exp() };
            let rank = |e: usize| score(e) + router.bias.as_ref().map_or(0.0, |bias| bias[e]);
            let mut order: Vec<_> = (0..experts).collect();
            order.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
            let sum: f32 = order[..CHOSEN].iter().map(|&expert| score(expert)).sum();
            for &expert in &order[..CHOSEN] {
                visits.push(job([expert, token, visits.len(), 1]));
                weights.push(score(expert) / sum * scales[expert]);
            }
        }
        let error = relative_error(&routes.weights.read()?, &weights);
        Ok(worst.max(error).max(wrong_unless(routes.visits.read::<Job>()? == visits)))
    })
}

pub fn sort(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let [experts, size, tokens] = [5, 4, program.group / 2 + rng.usize(1..9)];
    let mut visits = random_visits(tokens, experts, rng);
    let empty = Routes::new(&program.context, tokens, experts, CHOSEN)?;
    let routes = Routes { visits: Buffer::of(&program.context, &visits)?, ..empty };
    routes.sort(program, size)?(&Pass::of(1..1 + tokens))?;
    let (slot_tokens, jobs) = sorted(&mut visits, experts, size);
    let moved = routes.visits.read::<Job>()? == visits && routes.tokens.read::<u32>()? == slot_tokens;
    Ok(wrong_unless(moved && routes.jobs.read::<Job>()?.starts_with(&jobs)))
}

pub fn gather(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let context = &program.context;
    let [size, tokens, width] = [4, 4, (program.group + rng.usize(1..4)) * UNIT];
    let format = Format::Int8;
    let rows: Vec<_> = (0..tokens).map(|_| lossless_row(width, None, rng)).collect();
    let slot_tokens: Vec<_> = (0..tokens * CHOSEN).map(|_| rng.u32(..tokens as u32)).collect();
    let slots = (0..slots_read(slot_tokens.len(), size)).map(|slot| slot_tokens[slot.min(slot_tokens.len() - 1)]);
    let gathered: Vec<_> = slots.flat_map(|token| rows[token as usize].clone()).collect();
    let want = rowwise::records(format, &gathered, width, 1);
    let want: &[u32] = bytemuck::cast_slice(&want);

    let from =
        Prepared { buffer: Buffer::of(context, &rowwise::records(format, &rows.concat(), width, 1))?, format, width };
    let to = Prepared { buffer: Buffer::zeroed(context, size_of_val(want))?, format, width };
    let routes = Routes { tokens: Buffer::of(context, &slot_tokens)?, ..Routes::new(context, tokens, 1, CHOSEN)? };
    routes.gather(program, size, &from, &to)?(&Pass::of(1..1 + tokens))?;
    Ok(wrong_unless(to.buffer.read::<u32>()? == want))
}

/// The experts lie in two buffers.
pub fn product(kind: Type, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    const EXPERTS: usize = 3;
    let context = &program.context;
    let [item_rows, size, row_lanes, token_lanes] =
        ["ROWS", "TOKENS", "ROW_LANES", "TOKEN_LANES"].map(|name| program.define(name));
    let slices = program.group / row_lanes / token_lanes;
    let format = Format::of(program.variant);
    let clamped = Gating::Clamped { slope: 1.7, limit: 4.0 };
    let cases = [
        (End::Store, item_rows * row_lanes, slices * UNIT),
        (End::Paired(clamped), 8, 0),
        (End::AfterUp(Gating::Plain(Activation::Gelu)), 8, 0),
    ];
    cases.into_iter().try_fold(0.0, |worst: f32, (end, rows, columns)| {
        let rows = (rows + rng.usize(..8)) | 1;
        let width = (columns + rng.usize(1..64)).next_multiple_of(kind.block_len());
        let tokens = size + rng.usize(..2);
        let sides = if let End::Paired(_) = end { 2 } else { 1 };
        let linear = |_| Linear { bias: Some(random(rows, rng)), ..Matrix::random(kind, rows, width, rng).into() };
        let linears: Vec<_> = (0..EXPERTS * sides).map(linear).collect();
        let each: Vec<_> = linears.chunks(sides).map(|own| own.iter().collect()).collect();
        let stacks = Stack::upload(context, &each, 2 * sides * weights::device_bytes(&linears[0].weight))?;

        let mut visits = random_visits(tokens, EXPERTS, rng);
        let jobs = if size > 1 { sorted(&mut visits, EXPERTS, size).1 } else { visits.clone() };
        let by_slot = size > 1 || sides == 1;
        let count = if by_slot { slots_read(visits.len(), size) } else { tokens };
        let inputs: Vec<_> = (0..count).map(|_| lossless_row(width, None, rng)).collect();
        let before = random(visits.len() * rows, rng);
        let mut want = before.clone();
        for [expert, token, slot, _] in visits.iter().map(|visit| visit.map(|field| field as usize)) {
            let x = &inputs[if by_slot { slot } else { token }];
            for (row, out) in want[slot * rows..][..rows].iter_mut().enumerate() {
                let [first, last] = [0, sides - 1].map(|side| row_product(&linears[expert * sides + side], row, x));
                *out = ended(end, first, last, *out);
            }
        }

        let buffer = Buffer::of(context, &rowwise::records(format, &inputs.concat(), width, 1))?;
        let x = Prepared { buffer, format, width };
        let x = if by_slot { Operand::BySlot(&x) } else { Operand::ByToken(&x) };
        let empty = Routes::new(context, tokens, EXPERTS, CHOSEN)?;
        let routes = Routes { visits: Buffer::of(context, &visits)?, jobs: Buffer::of(context, &jobs)?, ..empty };
        let out = upload(context, &before, rows)?;
        // Kept until the result is read: PoCL 5 frees an image that a queued kernel still needs.
        let mut steps =
            stacks.iter().map(|stack| routes.product(program, stack, x, end, &out)).collect::<Result<Vec<_>>>()?;
        steps.iter_mut().try_for_each(|step| step(&Pass::of(1..1 + tokens)))?;
        Ok(worst.max(rows_error(&out, &want)?))
    })
}

fn row_product(linear: &Linear, row: usize, x: &[f32]) -> f32 {
    let mut weights = vec![0.0; x.len()];
    linear.weight.decode_row(row, &mut weights);
    dot(&weights, x) + linear.bias.as_ref().map_or(0.0, |bias| bias[row])
}

/// What becomes of the products with an expert's `first` and `last` matrix, where the output was `before`.
fn ended(end: End, first: f32, last: f32, before: f32) -> f32 {
    match end {
        End::Paired(Gating::Clamped { slope, limit }) => {
            first.min(limit) * logistic(slope * first.min(limit)) * (last.clamp(-limit, limit) + 1.0)
        }
        End::AfterUp(_) => {
            0.5 * first
                * (1.0 + ((2.0 / std::f32::consts::PI).sqrt() * (first + 0.044715 * first.powi(3))).tanh())
                * before
        }
        _ => first,
    }
}

/// Once with routes and every extra, and once with neither.
pub fn join(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let context = &program.context;
    [true, false].into_iter().try_fold(0.0, |worst: f32, extras| {
        let width = 4 * program.group + rng.usize(1..64);
        let mut visits = random_visits(2, 4, rng);
        sorted(&mut visits, 4, 1);
        let weights = random(visits.len(), rng);
        let [results, shared, hidden] = [visits.len(), 3, 3].map(|rows| random(rows * width, rng));
        let gates = random(3, rng);
        let norms = [(); 3].map(|()| extras.then(|| random_norm(width, false, rng)));

        let row = |values: &[f32], row: usize| values[row * width..][..width].to_vec();
        let mut want = row(&hidden, 0);
        for token in 0..2 {
            let mut change = row(&results, token);
            if extras {
                let term = |visit: usize, i: usize| weights[visit] * results[visits[visit][2] as usize * width + i];
                let sum = |i| (token * CHOSEN..(token + 1) * CHOSEN).map(|visit| term(visit, i)).sum();
                let routed = normed(norms[0].as_ref(), &(0..width).map(sum).collect::<Vec<f32>>());
                let shared = normed(norms[1].as_ref(), &row(&shared, token + 1));
                change = routed
                    .iter()
                    .zip(shared)
                    .map(|(routed, shared)| routed + logistic(gates[token + 1]) * shared)
                    .collect();
            }
            let change = normed(norms[2].as_ref(), &change);
            want.extend(row(&hidden, token + 1).iter().zip(change).map(|(value, change)| (value + 0.5 * change) * 3.0));
        }

        let empty = Routes::new(context, 2, 4, CHOSEN)?;
        let routes = Routes { visits: Buffer::of(context, &visits)?, weights: Buffer::of(context, &weights)?, ..empty };
        let gates = upload(context, &gates, 1)?;
        let change = upload(context, &hidden, width)?;
        let shared = upload(context, &shared, width)?;
        let hidden = upload(context, &hidden, width)?;
        let join = Join {
            routes: extras.then_some(&routes),
            results: &upload(context, &results, width)?,
            shared: extras.then_some(&shared),
            gates: extras.then_some(&gates),
            norms: norms.each_ref().map(Option::as_ref),
            scale: 0.5,
            after: 3.0,
            change: &change,
            hidden: &hidden,
        };
        join.bind(program)?(&Pass::of(1..3))?;
        Ok(worst.max(rows_error(&hidden, &want)?))
    })
}
