//! The kernels of a mixture of experts. `kernels/include/jobs.cl` says what visits, slots and jobs are.
//!
//! Each step takes a pass of the tokens of one piece, and counts visits and slots from the first of them.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Step;
use super::prepare::{Prepared, upload_norm};
use super::product::WORK_OF_A_BYTE;
use crate::backend::opencl::buffer::{Buffer, Rows, UNIT};
use crate::backend::opencl::context::Context;
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::Program;
use crate::backend::opencl::weights::{self, Part, TILE};
use crate::model::{Activation, Gating, Linear, Norm, Router, Scoring};

const JOB_BYTES: usize = 4 * size_of::<i32>();

/// What the router leaves on the device for the kernels after it.
#[derive(Clone)]
pub struct Routes {
    pub experts: usize,
    pub chosen: usize,
    /// A job and a weight for each visit.
    pub visits: Buffer,
    pub weights: Buffer,
    /// Once they are sorted: each slot's token, and jobs of several slots.
    pub tokens: Buffer,
    pub jobs: Buffer,
}

impl Routes {
    pub fn new(context: &Arc<Context>, tokens: usize, experts: usize, chosen: usize) -> Result<Routes> {
        let visits = tokens * chosen;
        Ok(Routes {
            experts,
            chosen,
            visits: Buffer::zeroed(context, visits * JOB_BYTES)?,
            weights: Buffer::zeroed(context, visits * size_of::<f32>())?,
            tokens: Buffer::zeroed(context, visits * size_of::<i32>())?,
            jobs: Buffer::zeroed(context, (visits + experts) * JOB_BYTES)?,
        })
    }

    /// `scales` has each expert's.
    pub fn route(&self, program: &Arc<Program>, router: &Router, scales: &[f32], logits: &Rows) -> Result<Step> {
        let bias = router.bias.as_ref().map(|bias| Buffer::of(&program.context, bias)).transpose()?;
        let scales = Buffer::of(&program.context, scales)?;
        let sizes = arguments![self.experts, self.chosen, router.scoring == Scoring::Sigmoid, Router::LEAST_SUM];
        let buffers = arguments![logits, bias.as_ref(), &scales, &self.visits, &self.weights];
        let mut kernel = Kernel::new(program, &[&sizes[..], &buffers].concat())?;
        Ok(Box::new(move |pass| kernel.launch([pass.rows.start], [pass.rows.len(), 1])))
    }

    /// Into jobs of `size` slots.
    pub fn sort(&self, program: &Arc<Program>, size: usize) -> Result<Step> {
        let Routes { experts, chosen, .. } = *self;
        let mut kernel = Kernel::new(program, &arguments![size, &self.visits, &self.tokens, &self.jobs])?;
        Ok(Box::new(move |pass| kernel.launch([pass.rows.len() * chosen], [experts, 1])))
    }

    /// For jobs of `size` slots.
    pub fn gather(&self, program: &Arc<Program>, size: usize, from: &Prepared, to: &Prepared) -> Result<Step> {
        let Prepared { format, width, .. } = *from;
        let chosen = self.chosen;
        let fixed = arguments![width.div_ceil(UNIT), format.record(), &self.tokens, &from.buffer, &to.buffer];
        let mut kernel = Kernel::new(program, &fixed)?;
        Ok(Box::new(move |pass| {
            let tokens = pass.rows.len();
            let slots = slots_read(tokens * chosen, size);
            let [from, to] = [tokens, slots].map(|count| Prepared::span_stride(format, count, 1));
            kernel.launch([tokens * chosen, from, to], [slots, 1])
        }))
    }

    /// The visits are the jobs of a program whose items take one token. Any other needs them sorted.
    pub fn product(&self, program: &Arc<Program>, stack: &Stack, x: Operand, end: End, out: &Rows) -> Result<Step> {
        let Routes { experts, chosen, .. } = *self;
        let Stack { ref part, first, count, rows } = *stack;
        let size = program.define("TOKENS");
        let lanes = program.define("TOKEN_LANES");
        let (x, by_slot) = match x {
            Operand::ByToken(x) => (x, false),
            Operand::BySlot(x) => (x, true),
        };
        let (mode, [a, b, limit, offset]) = end.parameters();
        let image = program.variant.images.then(|| part.weights.image()).transpose()?;
        let mut fixed = arguments![&part.weights].to_vec();
        fixed.extend(image.iter().flat_map(|image| arguments![image]));
        let jobs = if size == 1 { &self.visits } else { &self.jobs };
        fixed.extend(arguments![first, count, x.width, &x.buffer, by_slot, jobs]);
        fixed.extend(arguments![rows, part.bias.as_ref(), mode, a, b, limit, offset, out, out.stride()]);
        let mut kernel = Kernel::new(program, &fixed)?;

        let format = x.format;
        let row_tiles = rows.div_ceil(program.define("ROWS") * program.define("ROW_LANES"));
        let work = (size * rows * x.width * format.slowness()).max(part.weights.bytes() / count * WORK_OF_A_BYTE);
        Ok(Box::new(move |pass| {
            let visits = pass.rows.len() * chosen;
            let jobs = if size == 1 { visits } else { visits / size + experts };
            let inputs = if by_slot { slots_read(visits, size) } else { pass.rows.len() };
            let span_stride = Prepared::span_stride(format, inputs, 1);
            kernel.program.context.pieces(0..jobs, work, lanes).try_for_each(|jobs| {
                let groups = [jobs.len().div_ceil(lanes), row_tiles];
                kernel.launch_work([jobs.start, jobs.end, span_stride], groups, jobs.len() * work)
            })
        }))
    }
}

/// A job reads `size` slots however few are its own, so the last one reaches beyond the visits.
pub fn slots_read(visits: usize, size: usize) -> usize {
    visits + size - 1
}

/// A product's input, prepared for items of one token.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    ByToken(&'a Prepared),
    BySlot(&'a Prepared),
}

/// What becomes of a product, as in `kernels/expert_product.cl`.
#[derive(Clone, Copy)]
pub enum End {
    Store,
    /// The even rows are gates, and the odd ones ups.
    Paired(Gating),
    /// The rows are gates, and the output holds the ups.
    AfterUp(Gating),
}

impl End {
    fn parameters(self) -> (usize, [f32; 4]) {
        let (mode, gating) = match self {
            End::Store => return (0, [0.0; 4]),
            End::Paired(gating) => (1, gating),
            End::AfterUp(gating) => (2, gating),
        };
        let gelu = (8.0 / std::f32::consts::PI).sqrt();
        let curve = match gating {
            Gating::Clamped { slope, limit } => [slope, 0.0, limit, 1.0],
            Gating::Plain(Activation::Silu) => [1.0, 0.0, f32::INFINITY, 0.0],
            Gating::Plain(Activation::Gelu) => [gelu, 0.044715 * gelu, f32::INFINITY, 0.0],
            Gating::Plain(Activation::GeluExact) => unreachable!("validation refuses it"),
        };
        (mode, curve)
    }
}

/// The same matrix of `count` experts from `first` on, in one buffer.
pub struct Stack {
    pub part: Part,
    pub first: usize,
    pub count: usize,
    /// Of one expert, without its padding.
    pub rows: usize,
}

impl Stack {
    /// `each` has an expert's matrices, whose rows take turns. No buffer is larger than `cap`, if one expert fits.
    pub fn upload(context: &Arc<Context>, each: &[Vec<&Linear>], cap: usize) -> Result<Vec<Stack>> {
        let sides = each[0].len();
        let rows = sides * each[0][0].weight.rows();
        let room = (cap / (sides * weights::device_bytes(&each[0][0].weight))).max(1);
        let stack = |(index, some): (usize, &[Vec<&Linear>])| {
            // The padding repeats the last row, whose results are dropped.
            let padded = (0..rows.next_multiple_of(TILE)).map(|row| row.min(rows - 1));
            let list = some.iter().flat_map(|own| padded.clone().map(move |row| (own[row % sides], row / sides)));
            let part = weights::upload_rows(context, &some.concat(), &list.collect::<Vec<_>>(), usize::MAX)?.remove(0);
            Ok(Stack { part, first: index * room, count: some.len(), rows })
        };
        each.chunks(room).enumerate().map(stack).collect()
    }
}

/// What `kernels/expert_join.cl` takes.
pub struct Join<'a> {
    /// Without them, `results` has each token's sum rather than a row for each slot.
    pub routes: Option<&'a Routes>,
    pub results: &'a Rows,
    pub shared: Option<&'a Rows>,
    pub gates: Option<&'a Rows>,
    /// Of the routed experts, of the shared one, and of their sum.
    pub norms: [Option<&'a Norm>; 3],
    pub scale: f32,
    pub after: f32,
    /// Scratch.
    pub change: &'a Rows,
    pub hidden: &'a Rows,
}

impl Join<'_> {
    pub fn bind(&self, program: &Arc<Program>) -> Result<Step> {
        let Join { routes, results, scale, after, change, hidden, .. } = *self;
        let plain = self.norms.iter().flatten().all(|norm| !norm.centred && norm.bias.is_none());
        ensure!(plain, "a layer norm after experts does not run on OpenCL");
        let [routed_norm, shared_norm, norm] =
            self.norms.map(|norm| norm.map(|norm| upload_norm(&program.context, norm)).transpose());
        let [routed_norm, shared_norm, norm] = [routed_norm?, shared_norm?, norm?];
        let [shared, gates] = [self.shared, self.gates].map(|rows| rows.map(|rows| &rows.buffer));
        let fixed = [
            &arguments![hidden.width, routes.map_or(0, |routes| routes.chosen)][..],
            &arguments![routes.map(|routes| &routes.visits), routes.map(|routes| &routes.weights), results],
            &arguments![routed_norm.as_ref(), shared, shared_norm.as_ref(), gates, norm.as_ref()],
            &arguments![scale, after, change, hidden],
        ];
        let mut kernel = Kernel::new(program, &fixed.concat())?;
        Ok(Box::new(move |pass| kernel.launch([pass.rows.start], [pass.rows.len(), 1])))
    }
}
