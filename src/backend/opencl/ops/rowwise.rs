//! The operations that reduce each token's row: norms, and the greedy choice.

use std::sync::Arc;

use anyhow::Result;

use super::Step;
use crate::backend::opencl::buffer::{Buffer, Rows, UNIT};
use crate::backend::opencl::check;
use crate::backend::opencl::context::Context;
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::{Operation, Program, Shape, sources};
use crate::backend::opencl::tuning::{Tuning, Variant};
use crate::model::Norm;

pub fn norm(tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "include/reduce", "norm"];
    reducing(Operation::plain("norm", sources, tuning.group, Box::new(check::rowwise::norm)))
}

pub fn argmax(tuning: &Tuning) -> Operation {
    let sources = sources!["include/reduce", "argmax"];
    reducing(Operation::plain("argmax", sources, tuning.group, Box::new(check::rowwise::argmax)))
}

fn reducing(operation: Operation) -> Operation {
    let shape = Box::new(|group| Shape { defines: Vec::new(), local_bytes: 8 * group });
    Operation { optional: Variant { subgroups: true, ..Variant::BASELINE }, shape, ..operation }
}

/// In the form that `kernels/include/norms.cl` reads.
pub fn upload_norm(context: &Arc<Context>, norm: &Norm) -> Result<Buffer> {
    let padded = norm.weight.len().next_multiple_of(UNIT);
    let mut values = norm.weight.clone();
    values.resize(padded, 0.0);
    values.extend(norm.bias.iter().flatten());
    values.resize(2 * padded, 0.0);
    values.extend([norm.epsilon, norm.centred.into()]);
    Buffer::of(context, &values)
}

/// `out = norm(x)`.
pub fn bind_norm(program: &Arc<Program>, norm: &Buffer, x: &Rows, out: &Rows) -> Result<Step> {
    Ok(for_each_row(Kernel::new(program, &arguments![x.width, x, norm, out, None::<&Buffer>, 0.0f32, 0.0f32])?))
}

/// `sum = (base + scale * norm(term)) * after`: how a result joins the residual in a layer that norms it first.
pub struct Addition {
    pub base: Rows,
    pub term: Rows,
    pub norm: Buffer,
    pub scale: f32,
    pub after: f32,
    pub sum: Rows,
}

impl Addition {
    /// As a launch of its own, of the `norm` program.
    pub fn bind(&self, program: &Arc<Program>) -> Result<Step> {
        let Addition { base, term, norm, scale, after, sum } = self;
        Ok(for_each_row(Kernel::new(program, &arguments![term.width, term, norm, sum, base, *scale, *after])?))
    }
}

fn for_each_row(mut kernel: Kernel<1>) -> Step {
    Box::new(move |pass| kernel.launch([pass.rows.start], [pass.rows.len(), 1]))
}

/// Works on as many rows as the pass has, from row 0 on.
pub fn bind_argmax(program: &Arc<Program>, logits: &Rows, ids: &Buffer) -> Result<Step> {
    let mut kernel = Kernel::new(program, &arguments![logits.width, logits, ids])?;
    Ok(Box::new(move |pass| kernel.launch([], [pass.rows.len(), 1])))
}
