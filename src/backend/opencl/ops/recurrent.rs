//! The mixers that keep a state of fixed size. They take every row of a pass, from row 0 on.

use std::sync::Arc;

use anyhow::Result;

use super::Step;
use super::rowwise::upload_norm;
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::check;
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::{Operation, Program, sources};
use crate::backend::opencl::tuning::Tuning;
use crate::model::DeltaNet;

pub fn conv(tuning: &Tuning) -> Operation {
    Operation::plain("conv", sources!["conv"], tuning.group.min(64), Box::new(check::recurrent::conv))
}

pub fn delta_net(tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "delta_net"];
    Operation::plain("delta_net", sources, tuning.group.min(128), Box::new(check::recurrent::delta_net))
}

/// `gated` is a short convolution's `c * conv(b * v)`; otherwise it is a delta net's `silu(conv(x))`.
pub fn bind_conv(
    program: &Arc<Program>,
    weights: &[f32],
    gated: bool,
    x: &Rows,
    past: &Buffer,
    out: &Rows,
) -> Result<Step> {
    let (channels, taps, weights) = (out.width, weights.len() / out.width, Buffer::of(&program.context, weights)?);
    let mut kernel = Kernel::new(program, &arguments![x, x.stride(), channels, gated, &weights, taps, past, out])?;
    let groups = channels.div_ceil(program.group);
    Ok(Box::new(move |pass| kernel.launch([pass.position, pass.rows.end], [groups, 1])))
}

/// The rows are the four projections, their convolved part, scratch as wide as the result, and the result.
pub fn bind_delta_net(
    program: &Arc<Program>,
    net: &DeltaNet,
    matrices: &Buffer,
    [x, mixed, raw, out]: [&Rows; 4],
) -> Result<Step> {
    let context = &program.context;
    let (bias, decay) = (Buffer::of(context, &net.alpha_bias)?, Buffer::of(context, &net.decay)?);
    let (norm, heads) = (upload_norm(context, &net.norm)?, net.value_heads);
    let fixed = arguments![x, mixed, net.key_heads, heads, net.head_size, &bias, &decay, &norm, matrices, raw, out];
    let mut kernel = Kernel::new(program, &fixed)?;
    Ok(Box::new(move |pass| kernel.launch([pass.position, pass.rows.end], [heads, 1])))
}
