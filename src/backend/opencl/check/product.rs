//! The matrix kernels, with each way of finishing.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{dot, logistic, lossless_row, normed, random, random_norm, rows_error, rowwise, upload};
use crate::backend::normal;
use crate::backend::opencl::buffer::{Buffer, Rows, UNIT};
use crate::backend::opencl::ops::prepare::{Format, Prepared, Source, upload_norm};
use crate::backend::opencl::ops::product::{self, Finish, Product};
use crate::backend::opencl::program::Program;
use crate::backend::opencl::weights::{self, Order, Part};
use crate::model::{Activation, Linear, Matrix, Norm};
use crate::quant::Type;

/// The kernels that take a prepared input.
pub fn prepared(kind: Type, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let [rows, item_tokens, row_lanes, token_lanes] =
        ["ROWS", "TOKENS", "ROW_LANES", "TOKEN_LANES"].map(|name| program.define(name));
    let slices = program.group / row_lanes / token_lanes;
    let tokens = item_tokens * token_lanes + rng.usize(1..=item_tokens);
    let format = Format::of(program.variant);
    let cases = Case::pair(kind, program, [rows * row_lanes, 2 * slices * UNIT, tokens], rng)?;
    cases.iter().try_fold(0.0, |worst: f32, case| {
        let width = case.linear.weight.columns();
        let bind = |inputs: &[f32], finish: Finish, out: &Rows| {
            let buffer = Buffer::of(&program.context, &rowwise::records(format, &inputs[width..], width, item_tokens))?;
            product::bind(program, &case.part, &Prepared { buffer, format, width }, finish, out)
        };
        Ok(worst.max(case.error(None, rng, bind)?))
    })
}

/// With `adds`, the program is one that works out an addition first.
pub fn fused(kind: Type, adds: bool, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let context = &program.context;
    let staged_at_once = program.group / program.define("LANES") * program.define("DEPTH") * UNIT;
    let [large, small] = Case::pair(kind, program, [program.define("TILE_ROWS"), staged_at_once, 2], rng)?;
    let columns = large.linear.weight.columns();
    let norm = random_norm(columns, false, rng);
    let uploaded = upload_norm(context, &norm)?;
    if adds {
        let inputs: Vec<_> = (0..3).map(|_| lossless_row(columns, Some(&norm), rng)).collect();
        let (addition, sums) = rowwise::addition(context, &inputs.concat(), &random_norm(columns, false, rng), rng)?;
        let source = Source { x: &addition.sum, addition: Some(&addition), norm: Some(&uploaded) };
        let out = Rows::new(context, 2, large.part.rows.len())?;
        product::bind_fused(program, &large.part, source, Finish::PLAIN, &out)?(&(1..3), 0)?;
        let error = rows_error(&out, &large.products(&inputs[1..], Some(&norm)))?;
        return Ok(error.max(rows_error(&addition.sum, &sums)?));
    }
    [(large, Some(&norm)), (small, None)].into_iter().try_fold(0.0, |worst: f32, (case, norm)| {
        let bind = |inputs: &[f32], finish: Finish, out: &Rows| {
            let x = upload(context, inputs, case.linear.weight.columns())?;
            let source = Source { x: &x, addition: None, norm: norm.and(Some(&uploaded)) };
            product::bind_fused(program, &case.part, source, finish, out)
        };
        Ok(worst.max(case.error(norm, rng, bind)?))
    })
}

struct Case<'a> {
    program: &'a Program,
    linear: Linear,
    part: Part,
    tokens: usize,
    /// How many of the ways of finishing to try.
    finishes: usize,
}

impl Case<'_> {
    /// A case of a little over so many rows and columns, and a small one for every way of finishing.
    fn pair<'a>(
        kind: Type,
        program: &'a Program,
        [rows, columns, tokens]: [usize; 3],
        rng: &mut Rng,
    ) -> Result<[Case<'a>; 2]> {
        let mut case = |rows: usize, columns: usize, tokens, finishes| -> Result<Case> {
            let rows = (rows + rng.usize(..8)) | 1;
            let columns = (columns + rng.usize(1..64)).next_multiple_of(kind.block_len());
            let plain = Linear::from(Matrix::random(kind, rows, columns, rng));
            let linear = Linear { bias: Some(random(rows, rng)), ..plain };
            let part = weights::upload(&program.context, &[&linear], Order::Stacked, usize::MAX)?.remove(0);
            Ok(Case { program, linear, part, tokens, finishes })
        };
        Ok([case(rows.max(32), columns.max(kind.block_len()), tokens, 1)?, case(8, 0, tokens / 2, usize::MAX)?])
    }

    fn products(&self, inputs: &[Vec<f32>], norm: Option<&Norm>) -> Vec<f32> {
        let (matrix, bias) = (&self.linear.weight, self.linear.bias.iter().flatten());
        let mut weights = vec![0.0; matrix.rows() * matrix.columns()];
        matrix.kind().decode(matrix.data(), &mut weights);
        let product =
            |x: Vec<f32>| weights.chunks(x.len()).zip(bias.clone()).map(move |(row, bias)| dot(row, &x) + bias);
        inputs.iter().map(|x| normed(norm, x)).flat_map(product).collect()
    }

    /// The worst error of what `bind` makes, over the ways of finishing. The input starts at row 1.
    fn error(
        &self,
        norm: Option<&Norm>,
        rng: &mut Rng,
        bind: impl Fn(&[f32], Finish, &Rows) -> Result<Product>,
    ) -> Result<f32> {
        let context = &self.program.context;
        let tokens = self.tokens;
        let rows = self.part.rows.len();
        let inputs: Vec<_> = (0..=tokens).map(|_| lossless_row(self.linear.weight.columns(), norm, rng)).collect();
        let y = self.products(&inputs[1..], norm);
        let before = random(y.len(), rng);
        let factors = upload(context, &before, rows)?;
        let gelu = |y: f32| 0.5 * y * (1.0 + ((2.0 / std::f32::consts::PI).sqrt() * (y + 0.044715 * y.powi(3))).tanh());
        let each =
            |value: &dyn Fn(f32, f32) -> f32| y.iter().zip(&before).map(|(&y, &other)| value(y, other)).collect();
        // The odd row at the end is gated with a row of zeros.
        let gated = y.chunks(rows).flat_map(|y| y.chunks(2)).map(|y| y[0] * logistic(y[0]) * y.get(1).unwrap_or(&0.0));
        let cases: [(Finish, Vec<f32>); _] = [
            (Finish::Store { scale: 0.5, soft_cap: None }, each(&|y, _| 0.5 * y)),
            (Finish::Store { scale: 0.5, soft_cap: Some(20.0) }, each(&|y, _| 20.0 * (0.5 * y / 20.0).tanh())),
            (Finish::Add { scale: 0.25, after: 3.0 }, each(&|y, out| (out + 0.25 * y) * 3.0)),
            (Finish::Activate(Activation::Gelu, Some((&factors, 0))), each(&|y, factor| gelu(y) * factor)),
            (Finish::Gate(Activation::Silu), gated.collect()),
            (Finish::Activate(Activation::GeluExact, None), each(&|y, _| y * normal::share(y.into()) as f32)),
        ];
        cases.into_iter().take(self.finishes).try_fold(0.0, |worst: f32, (finish, want)| {
            let out = upload(context, &before[..want.len()], want.len() / tokens)?;
            // Kept until the result is read: PoCL 5 frees an image that a queued kernel still needs.
            let mut product = bind(&inputs.concat(), finish, &out)?;
            product(&(1..1 + tokens), 0)?;
            Ok(worst.max(rows_error(&out, &want)?))
        })
    }
}
