//! The mixers that keep a state of fixed size. `layer` counts from the stage's first.

use std::sync::Arc;

use anyhow::Result;

use super::Step;
use super::bundle::Bundle;
use super::prepare::upload_norm;
use super::table::Table;
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::kernel::{Argument, Kernel, arguments};
use crate::backend::opencl::program::Program;
use crate::model::DeltaNet;

/// What a value of a delta net's matrix costs for each row, in int8 multiply-adds.
const WORK_OF_A_VALUE: usize = 48;

/// Where a mixer finds its rows' places and its slots' state.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub table: &'a Table,
    pub layer: usize,
}

impl Recurrence<'_> {
    /// Has each slot keep what it takes to come back into the pass.
    pub fn record(self, projected: &Rows) -> Step {
        let layer = self.layer;
        let projected = projected.clone();
        Box::new(move |pass| {
            let mut segments = pass.segments.iter().filter_map(|segment| segment.within(&pass.rows));
            segments.try_for_each(|segment| pass.slots[segment.slot][layer].record(&segment, &projected))
        })
    }

    /// `gated` is a short convolution's `c * conv(b * v)`; otherwise it is a delta net's `silu(conv(x))`.
    pub fn conv(self, program: &Arc<Program>, weights: &[f32], gated: bool, x: &Rows, out: &Rows) -> Result<Step> {
        let channels = out.width;
        let taps = weights.len() / channels;
        let weights = Buffer::of(&program.context, weights)?;
        let fixed = arguments![x, x.stride(), channels, gated, &weights, taps, out];
        self.bind(program, &fixed, channels.div_ceil(program.group), 0)
    }

    /// The rows are the four projections, their convolved part, and the result before its norm and gate.
    pub fn delta_net(self, program: &Arc<Program>, net: &DeltaNet, [x, mixed, raw]: [&Rows; 3]) -> Result<Step> {
        let bias = Buffer::of(&program.context, &net.alpha_bias)?;
        let decay = Buffer::of(&program.context, &net.decay)?;
        let fixed = arguments![x, mixed, net.key_heads, net.value_heads, &bias, &decay, net.norm.epsilon, raw];
        let groups = net.value_heads * net.head_size.div_ceil(program.group / program.define("SLICES"));
        self.bind(program, &fixed, groups, raw.width * net.head_size * WORK_OF_A_VALUE)
    }

    /// `groups` take each segment, and do `work` for each of its rows.
    fn bind(self, program: &Arc<Program>, fixed: &[Argument], groups: usize, work: usize) -> Result<Step> {
        let mut kernel = Kernel::new(program, &[&Bundle::arguments(self.table), fixed].concat())?;
        let layer = self.layer;
        Ok(Box::new(move |pass| {
            pass.bundles(usize::MAX).try_for_each(|bundle| {
                bundle.lend(layer, &mut kernel)?;
                kernel.launch_work(bundle.bounds(), [groups, bundle.segments.len()], bundle.rows().len() * work)
            })
        }))
    }
}

/// The rows are the four projections, the delta rule's result, and the mixer's.
pub fn bind_delta_gate(program: &Arc<Program>, net: &DeltaNet, [x, raw, out]: [&Rows; 3]) -> Result<Step> {
    let norm = upload_norm(&program.context, &net.norm)?;
    let heads = net.value_heads;
    let gate_at = (2 * net.key_heads + heads) * net.head_size;
    let mut kernel = Kernel::new(program, &arguments![net.head_size, heads, raw, x, x.stride(), gate_at, &norm, out])?;
    Ok(Box::new(move |pass| kernel.launch([pass.rows.start], [heads, pass.rows.len()])))
}
