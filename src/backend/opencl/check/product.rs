//! The matrix kernels, with each way of finishing.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{dot, logistic, normed, random, random_norm, rows_error, rowwise, upload};
use crate::backend::opencl::buffer::{Rows, UNIT};
use crate::backend::opencl::ops::product::{Finish, Product};
use crate::backend::opencl::ops::rowwise::upload_norm;
use crate::backend::opencl::program::Program;
use crate::backend::opencl::weights::{self, Order, Part};
use crate::model::{Activation, Linear, Matrix, Norm};
use crate::quant::Type;

pub fn matvec(kind: Type, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let [large, small] = Case::pair(kind, program, chunk(program), 2, rng)?;
    let norm = random_norm(large.linear.weight.columns(), false, rng);
    let uploaded = upload_norm(&program.context, &norm)?;
    let normed =
        |x: &Rows, finish: Finish, out: &Rows| Product::matvec(program, &large.part, x, Some(&uploaded), finish, out);
    let plain = |x: &Rows, finish: Finish, out: &Rows| Product::matvec(program, &small.part, x, None, finish, out);
    Ok(large.error(Some(&norm), rng, normed)?.max(small.error(None, rng, plain)?))
}

pub fn adding_matvec(kind: Type, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let ([case, _], context) = (Case::pair(kind, program, chunk(program), 2, rng)?, &program.context);
    let (columns, rows) = (case.linear.weight.columns(), case.part.rows.len());
    let norm = random_norm(columns, false, rng);
    let inputs: Vec<_> = (0..3).map(|_| input(columns, Some(&norm), rng)).collect();
    let (addition, sums) = rowwise::addition(context, &inputs.concat(), &random_norm(columns, false, rng), rng)?;
    let (uploaded, out) = (upload_norm(context, &norm)?, Rows::new(context, 2, rows)?);
    let mut product = Product::adding_matvec(program, &case.part, &addition, Some(&uploaded), Finish::PLAIN, &out)?;
    product.launch(&(1..3), 0)?;
    Ok(rows_error(&out, &case.products(&inputs[1..], Some(&norm)))?.max(rows_error(&addition.sum, &sums)?))
}

/// The columns that `matvec` stages at once.
fn chunk(program: &Program) -> usize {
    program.group / program.define("LANES") * program.define("DEPTH") * UNIT
}

pub fn gemm(kind: Type, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let tokens = program.define("TILE_TOKENS") + rng.usize(1..8);
    Case::pair(kind, program, UNIT, tokens, rng)?.iter().try_fold(0.0, |worst: f32, case| {
        Ok(worst.max(case.error(None, rng, |x, finish, out| Product::gemm(program, &case.part, x, finish, out))?))
    })
}

/// A row that loses nothing when, after the norm's weights, each run of sixteen is rounded to 8 bits.
/// So the integer variant is held to the same limit as the baseline.
fn input(columns: usize, norm: Option<&Norm>, rng: &mut Rng) -> Vec<f32> {
    let mut row = vec![0.0; columns];
    for run in row.chunks_mut(16) {
        let step = (0.5 + rng.f32()) / 127.0;
        run.fill_with(|| f32::from(rng.i8(-127..)) * step);
        run[rng.usize(..run.len())] = -127.0 * step;
    }
    norm.iter().for_each(|norm| row.iter_mut().zip(&norm.weight).for_each(|(value, weight)| *value /= weight));
    row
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
    /// A case of a little over one tile and `columns` columns, and a small one for every way of finishing.
    fn pair<'a>(
        kind: Type,
        program: &'a Program,
        columns: usize,
        tokens: usize,
        rng: &mut Rng,
    ) -> Result<[Case<'a>; 2]> {
        let mut case = |rows: usize, columns: usize, tokens, finishes| -> Result<Case> {
            let (rows, columns) =
                ((rows + rng.usize(..8)) | 1, (columns + rng.usize(1..64)).next_multiple_of(kind.block_len()));
            let linear = Linear { weight: Matrix::random(kind, rows, columns, rng), bias: Some(random(rows, rng)) };
            let part = weights::upload(&program.context, &[&linear], Order::Stacked, usize::MAX)?.remove(0);
            Ok(Case { program, linear, part, tokens, finishes })
        };
        let rows = program.define("TILE_ROWS").max(32);
        Ok([case(rows, columns.max(kind.block_len()), tokens, 1)?, case(8, 0, tokens / 2, usize::MAX)?])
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
        bind: impl Fn(&Rows, Finish, &Rows) -> Result<Product>,
    ) -> Result<f32> {
        let (context, tokens, rows) = (&self.program.context, self.tokens, self.part.rows.len());
        let inputs: Vec<_> = (0..=tokens).map(|_| input(self.linear.weight.columns(), norm, rng)).collect();
        let (x, y) = (upload(context, &inputs.concat(), inputs[0].len())?, self.products(&inputs[1..], norm));
        let before = random(y.len(), rng);
        let factors = upload(context, &before, rows)?;
        let gelu = |y: f32| 0.5 * y * (1.0 + ((2.0 / std::f32::consts::PI).sqrt() * (y + 0.044715 * y.powi(3))).tanh());
        let each =
            |value: &dyn Fn(f32, f32) -> f32| y.iter().zip(&before).map(|(&y, &other)| value(y, other)).collect();
        // The odd row at the end is gated with a row of zeros.
        let gated = y.chunks(rows).flat_map(|y| y.chunks(2)).map(|y| y[0] * logistic(y[0]) * y.get(1).unwrap_or(&0.0));
        let cases: [(Finish, Vec<f32>); 5] = [
            (Finish::Store { scale: 0.5, soft_cap: None }, each(&|y, _| 0.5 * y)),
            (Finish::Store { scale: 0.5, soft_cap: Some(20.0) }, each(&|y, _| 20.0 * (0.5 * y / 20.0).tanh())),
            (Finish::Add { scale: 0.25, after: 3.0 }, each(&|y, out| (out + 0.25 * y) * 3.0)),
            (Finish::Activate(Activation::Gelu, Some((&factors, 0))), each(&|y, factor| gelu(y) * factor)),
            (Finish::Gate(Activation::Silu), gated.collect()),
        ];
        cases.into_iter().take(self.finishes).try_fold(0.0, |worst: f32, (finish, want)| {
            let out = upload(context, &before[..want.len()], want.len() / tokens)?;
            // Kept until the result is read: PoCL 5 frees an image that a queued kernel still needs.
            let mut product = bind(&x, finish, &out)?;
            product.launch(&(1..1 + tokens), 0)?;
            Ok(worst.max(rows_error(&out, &want)?))
        })
    }
}
