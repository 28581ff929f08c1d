//! Readies the input of a product, in the forms of `kernels/include/prepared.cl`.

use std::sync::Arc;

use anyhow::Result;

use super::Step;
use crate::backend::opencl::buffer::{Buffer, Rows, UNIT};
use crate::backend::opencl::context::Context;
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::Program;
use crate::backend::opencl::tuning::{MOST_ITEM_TOKENS, Variant};
use crate::model::Norm;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Int8,
    Fp16,
    F32,
}

impl Format {
    pub const ALL: [Format; 3] = [Format::Int8, Format::Fp16, Format::F32];

    /// What a product of this variant reads.
    pub fn of(variant: Variant) -> Format {
        match variant {
            Variant { fp16: true, .. } => Format::Fp16,
            Variant { integer_dot: true, .. } => Format::Int8,
            _ => Format::F32,
        }
    }

    /// What a multiply-add costs, where one in int8 costs 1.
    pub fn slowness(self) -> usize {
        match self {
            Format::Int8 => 1,
            Format::Fp16 => 2,
            Format::F32 => 3,
        }
    }

    /// The vectors of 16 bytes that hold 32 values.
    pub fn record(self) -> usize {
        match self {
            Format::Int8 => 3,
            Format::Fp16 => 5,
            Format::F32 => 8,
        }
    }
}

/// The rows of one pass, counted from its first.
#[derive(Clone)]
pub struct Prepared {
    pub buffer: Buffer,
    pub format: Format,
    pub width: usize,
}

impl Prepared {
    pub fn new(context: &Arc<Context>, format: Format, count: usize, width: usize) -> Result<Prepared> {
        let bytes = 16 * width.div_ceil(UNIT) * Prepared::span_stride(format, count, MOST_ITEM_TOKENS);
        Ok(Prepared { buffer: Buffer::new(context, bytes)?, format, width })
    }

    /// The vectors from one span to the next, in a pass of so many tokens. The records are odd in number, or else
    /// all of a token's would meet in one set of a cache.
    pub fn span_stride(format: Format, tokens: usize, item_tokens: usize) -> usize {
        format.record() * (tokens.next_multiple_of(item_tokens) | 1)
    }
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

/// What a product multiplies: `norm(x)`. If there is an addition, `x` is its sum, which is still to be worked out.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub x: &'a Rows,
    pub addition: Option<&'a Addition>,
    pub norm: Option<&'a Buffer>,
}

impl Source<'_> {
    /// For a product whose items take `item_tokens` tokens each.
    pub fn prepare(self, program: &Arc<Program>, out: &Prepared, item_tokens: usize) -> Result<Step> {
        let mut kernel = self.kernel(program, out.format.record(), &out.buffer)?;
        let format = out.format;
        Ok(Box::new(move |pass| {
            let tokens = pass.rows.len();
            let span_stride = Prepared::span_stride(format, tokens, item_tokens);
            kernel.launch([pass.rows.start, tokens, span_stride], [tokens.next_multiple_of(item_tokens), 1])
        }))
    }

    /// Into plain rows, from row 0 on. The program is that for [`Format::F32`].
    pub fn copy(self, program: &Arc<Program>, out: &Rows) -> Result<Step> {
        let mut kernel = self.kernel(program, out.stride() / 4, &out.buffer)?;
        Ok(Box::new(move |pass| kernel.launch([pass.rows.start, pass.rows.len(), UNIT / 4], [pass.rows.len(), 1])))
    }

    fn kernel(self, program: &Arc<Program>, token_stride: usize, out: &Buffer) -> Result<Kernel<3>> {
        let none = None::<&Buffer>;
        let adding = match self.addition {
            Some(Addition { term, norm, scale, after, sum, .. }) => arguments![term, norm, *scale, *after, sum],
            None => arguments![none, none, 0f32, 0f32, none],
        };
        let x = self.addition.map_or(self.x, |addition| &addition.base);
        Kernel::new(program, &[arguments![token_stride, x.width, x, self.norm, out], adding].concat())
    }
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
