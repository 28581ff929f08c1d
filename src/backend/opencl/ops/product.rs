//! Matrix products: `matvec` for a few tokens and `gemm` for many.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::rowwise::Addition;
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::check;
use crate::backend::opencl::kernel::{Argument, Kernel, arguments};
use crate::backend::opencl::program::{Operation, Program, Shape, sources};
use crate::backend::opencl::tuning::{GemmTile, MatvecTile, Tuning, Variant};
use crate::backend::opencl::weights::{Layout, Part};
use crate::model::Activation;
use crate::quant::Type;

/// The most tokens for which reading the weights once each is cheaper than a mostly empty tile.
pub const MATVEC_TOKENS: usize = 4;

/// With `adds`, the kernel first works out an [`Addition`], whose sum is its input.
pub fn matvec(kind: Type, adds: bool, tuning: &Tuning) -> Operation {
    let MatvecTile { group, rows, item_rows, depth } = tuning.matvec;
    let shape = move |group: usize| {
        let lanes = (rows / item_rows).min(group);
        let (rows, slices) = ((lanes * item_rows).max(2), group / lanes);
        // Floats fill the registers sooner. A chunk holds both runs of each unit, which can be four units apart.
        let depth = if kind.is_float() { 1 } else { depth.max(4usize.div_ceil(slices)) };
        let mut defines = vec![("TILE_ROWS", rows), ("LANES", lanes), ("DEPTH", depth)];
        defines.extend(adds.then_some(("ADDITION", 1)));
        let local_bytes = 4 * (36 * slices * depth + (slices + 2) * rows + group);
        Shape { defines: [&defines[..], &Layout::defines(kind)].concat(), local_bytes }
    };
    Operation {
        kernel: "matvec",
        subject: if adds { format!("{kind}, adding") } else { kind.to_string() },
        sources: sources!["include/norms", "include/weights", "include/finish", "matvec"],
        optional: Variant { integer_dot: !kind.is_float(), images: true, ..Variant::BASELINE },
        group,
        shape: Box::new(shape),
        check: Box::new(move |program, rng| {
            if adds {
                check::product::adding_matvec(kind, program, rng)
            } else {
                check::product::matvec(kind, program, rng)
            }
        }),
    }
}

pub fn gemm(kind: Type, tuning: &Tuning) -> Operation {
    let GemmTile { rows, tokens, item_rows, item_tokens } = tuning.gemm;
    let shape = move |group: usize| {
        let (mut row_lanes, mut token_lanes) = (rows / item_rows, tokens / item_tokens);
        while row_lanes * token_lanes > group {
            *if row_lanes >= token_lanes { &mut row_lanes } else { &mut token_lanes } /= 2;
        }
        let (rows, tokens) = (row_lanes * item_rows, token_lanes * item_tokens);
        let defines = [("TILE_ROWS", rows), ("TILE_TOKENS", tokens), ("ROWS", item_rows), ("TOKENS", item_tokens)];
        Shape { defines: [&defines[..], &Layout::defines(kind)].concat(), local_bytes: 128 * (rows + tokens) }
    };
    Operation {
        kernel: "gemm",
        subject: kind.to_string(),
        sources: sources!["include/weights", "include/finish", "gemm"],
        optional: Variant { fp16: kind != Type::F32, images: true, ..Variant::BASELINE },
        group: rows / item_rows * tokens / item_tokens,
        shape: Box::new(shape),
        check: Box::new(move |program, rng| check::product::gemm(kind, program, rng)),
    }
}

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

    /// The kernel's `mode`, `a` and `b`. An activation is `y * logistic(y * (a + b * y²))`.
    fn parameters(self) -> (usize, [f32; 2]) {
        let curve = |activation| match activation {
            Activation::Silu => [1.0, 0.0],
            Activation::Gelu => [1.0, 0.044715].map(|term| term * (8.0 / std::f32::consts::PI).sqrt()),
        };
        match self {
            Finish::Store { scale, soft_cap } => (0, [scale, soft_cap.unwrap_or(0.0)]),
            Finish::Add { scale, after } => (1, [scale, after]),
            Finish::Activate(activation, _) => (2, curve(activation)),
            Finish::Gate(activation) => (3, curve(activation)),
        }
    }
}

/// One part of a matrix, bound to its input and output.
pub struct Product {
    kernel: Kernel<3>,
    row_tiles: usize,
    /// `None` for `matvec`.
    tile_tokens: Option<usize>,
}

impl Product {
    /// `norm` is an RMS norm without a bias, to apply to `x` first.
    pub fn matvec(
        program: &Arc<Program>,
        part: &Part,
        x: &Rows,
        norm: Option<&Buffer>,
        finish: Finish,
        out: &Rows,
    ) -> Result<Product> {
        Product::bind(program, part, x, &arguments![norm], finish, out)
    }

    /// The same for a program that adds. The addition's norm is also an RMS norm without a bias.
    pub fn adding_matvec(
        program: &Arc<Program>,
        part: &Part,
        addition: &Addition,
        norm: Option<&Buffer>,
        finish: Finish,
        out: &Rows,
    ) -> Result<Product> {
        let Addition { base, term, scale, after, sum, .. } = addition;
        Product::bind(program, part, base, &arguments![norm, term, &addition.norm, *scale, *after, sum], finish, out)
    }

    pub fn gemm(program: &Arc<Program>, part: &Part, x: &Rows, finish: Finish, out: &Rows) -> Result<Product> {
        Ok(Product {
            tile_tokens: Some(program.define("TILE_TOKENS")),
            ..Product::bind(program, part, x, &[], finish, out)?
        })
    }

    fn bind(
        program: &Arc<Program>,
        part: &Part,
        x: &Rows,
        last: &[Argument],
        finish: Finish,
        out: &Rows,
    ) -> Result<Product> {
        let image = program.variant.images.then(|| part.weights.image()).transpose()?;
        let (mode, [a, b]) = finish.parameters();
        let first = if let Finish::Gate(_) = finish { part.rows.start / 2 } else { part.rows.start };
        let (factors, stride, offset) = match finish {
            Finish::Activate(_, Some((rows, offset))) => (Some(&rows.buffer), rows.stride(), offset + first),
            _ => (None, 0, 0),
        };
        let mut fixed = arguments![&part.weights].to_vec();
        fixed.extend(image.iter().flat_map(|image| arguments![image]));
        fixed.extend(arguments![x.width, x, part.rows.len(), part.bias.as_ref(), mode, a, b]);
        fixed.extend(arguments![out, out.stride(), first, factors, stride, offset]);
        fixed.extend_from_slice(last);
        let row_tiles = part.rows.len().div_ceil(program.define("TILE_ROWS"));
        Ok(Product { kernel: Kernel::new(program, &fixed)?, row_tiles, tile_tokens: None })
    }

    /// Multiplies `rows` of the input into the output's rows from `out_first` on.
    pub fn launch(&mut self, rows: &Range<usize>, out_first: usize) -> Result<()> {
        let groups = match self.tile_tokens {
            Some(tile) => [rows.len().div_ceil(tile), self.row_tiles],
            None => [self.row_tiles, rows.len()],
        };
        self.kernel.launch([rows.start, rows.len(), out_first], groups)
    }
}
