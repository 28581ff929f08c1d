//! Matrix products.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::prepare::{Addition, Prepared, Source};
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::kernel::{Argument, Kernel, arguments};
use crate::backend::opencl::program::Program;
use crate::backend::opencl::weights::Part;
use crate::model::Activation;

/// What it costs to fetch a byte of weights, in int8 multiply-adds.
pub const WORK_OF_A_BYTE: usize = 10;

/// What becomes of a product `y`, as in `kernels/include/finish.cl`.
#[derive(Clone, Copy)]
pub enum Finish<'a> {
    Store {
        scale: f32,
        soft_cap: Option<f32>,
    },
    /// `out = (out + scale * y) * after`
    Add {
        scale: f32,
        after: f32,
    },
    /// Times the values of other rows from a column on, if they are given.
    Activate(Activation, Option<(&'a Rows, usize)>),
    /// Each even row, activated, times the next.
    Gate(Activation),
}

impl Finish<'_> {
    pub const PLAIN: Finish<'static> = Finish::Store { scale: 1.0, soft_cap: None };

    /// The kernel's `mode`, `a` and `b`. An activation is `y * logistic(y * (a + b * y²))`, or exact GELU if `a` is 0.
    fn parameters(self) -> (usize, [f32; 2]) {
        let curve = |activation| match activation {
            Activation::Silu => [1.0, 0.0],
            Activation::Gelu => [1.0, 0.044715].map(|term| term * (8.0 / std::f32::consts::PI).sqrt()),
            Activation::GeluExact => [0.0, 0.0],
        };
        match self {
            Finish::Store { scale, soft_cap } => (0, [scale, soft_cap.unwrap_or(0.0)]),
            Finish::Add { scale, after } => (1, [scale, after]),
            Finish::Activate(activation, _) => (2, curve(activation)),
            Finish::Gate(activation) => (3, curve(activation)),
        }
    }
}

/// The arguments that `kernels/include/finish.cl` takes.
fn finishing<'a>(part: &'a Part, finish: Finish<'a>, out: &'a Rows) -> Vec<Argument<'a>> {
    let bias = match &part.token_biases {
        Some(rows) => arguments![rows, rows.stride(), part.rows.start],
        None => arguments![part.bias.as_ref(), 0usize, 0usize],
    };
    finishing_of(&part.rows, bias, finish, out)
}

/// The same for these `rows` of a matrix. `bias` is a buffer, its stride from token to token, and where the rows start.
pub fn finishing_of<'a>(
    rows: &Range<usize>,
    bias: [Argument<'a>; 3],
    finish: Finish<'a>,
    out: &'a Rows,
) -> Vec<Argument<'a>> {
    let (mode, [a, b]) = finish.parameters();
    let first = if let Finish::Gate(_) = finish { rows.start / 2 } else { rows.start };
    let (factors, stride, offset) = match finish {
        Finish::Activate(_, Some((rows, offset))) => (Some(&rows.buffer), rows.stride(), offset + first),
        _ => (None, 0, 0),
    };
    let rest = arguments![mode, a, b, out, out.stride(), first, factors, stride, offset];
    [&arguments![rows.len()][..], &bias, &rest].concat()
}

/// One part of a matrix, bound to its input and output. It is given the rows to multiply, and the row of the output
/// that the first of them goes to.
pub type Product = Box<dyn FnMut(&Range<usize>, usize) -> Result<()> + Send>;

/// `x` has been prepared for the pass, and for the program's `TOKENS`.
pub fn bind(program: &Arc<Program>, part: &Part, x: &Prepared, finish: Finish, out: &Rows) -> Result<Product> {
    let image = program.variant.images.then(|| part.weights.image()).transpose()?;
    let mut fixed = arguments![&part.weights].to_vec();
    fixed.extend(image.iter().flat_map(|image| arguments![image]));
    fixed.extend(arguments![x.width, &x.buffer]);
    fixed.extend(finishing(part, finish, out));
    let mut kernel = Kernel::new(program, &fixed)?;

    let format = x.format;
    let item_tokens = program.define("TOKENS");
    let tile_tokens = item_tokens * program.define("TOKEN_LANES");
    let row_tiles = part.rows.len().div_ceil(program.define("ROWS") * program.define("ROW_LANES"));
    let slowness = if program.is_last_resort { 32 } else { format.slowness() };
    let work = part.rows.len() * x.width * slowness;
    let least_work = part.weights.bytes() * WORK_OF_A_BYTE;
    Ok(Box::new(move |rows, out_first| {
        let span_stride = Prepared::span_stride(format, rows.len(), item_tokens);
        kernel.program.context.pieces(0..rows.len(), work, tile_tokens).try_for_each(|tokens| {
            let groups = [tokens.len().div_ceil(tile_tokens), row_tiles];
            let work = least_work.max(tokens.len() * work);
            kernel.launch_work([tokens.start, tokens.end, out_first, span_stride], groups, work)
        })
    }))
}

/// For `matvec_fused`, which prepares its own input. The source's norms are RMS norms without a bias.
pub fn bind_fused(program: &Arc<Program>, part: &Part, source: Source, finish: Finish, out: &Rows) -> Result<Product> {
    let x = source.addition.map_or(source.x, |addition| &addition.base);
    let mut fixed = arguments![&part.weights, x.width, x].to_vec();
    fixed.extend(finishing(part, finish, out));
    fixed.extend(arguments![source.norm]);
    if let Some(Addition { term, norm, scale, after, sum, .. }) = source.addition {
        fixed.extend(arguments![term, norm, *scale, *after, sum]);
    }
    let mut kernel = Kernel::new(program, &fixed)?;
    let row_tiles = part.rows.len().div_ceil(program.define("TILE_ROWS"));
    let work = part.weights.bytes() * WORK_OF_A_BYTE;
    Ok(Box::new(move |rows, out_first| kernel.launch_work([rows.start, out_first], [row_tiles, rows.len()], work)))
}
