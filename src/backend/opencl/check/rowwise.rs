//! Norms and the greedy choice.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{normed, random, random_norm, rows_error, upload};
use crate::backend::NOT_FINITE;
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::context::Context;
use crate::backend::opencl::ops::Pass;
use crate::backend::opencl::ops::rowwise::{Addition, bind_argmax, bind_norm, upload_norm};
use crate::backend::opencl::program::Program;
use crate::model::Norm;

pub fn norm(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let (context, size, pass) = (&program.context, program.group + rng.usize(2..100), Pass { position: 0, rows: 1..3 });
    let (norm, x) = (random_norm(size, false, rng), large_rows(size, rng));
    let out = Rows::new(context, 3, size)?;
    bind_norm(program, &upload_norm(context, &norm)?, &upload(context, &x, size)?, &out)?(&pass)?;
    let rows = x[size..].chunks(size).flat_map(|x| normed(Some(&norm), x));
    let want: Vec<_> = std::iter::repeat_n(0.0, size).chain(rows).collect();

    let (addition, sums) = addition(context, &random(3 * size, rng), &random_norm(size, true, rng), rng)?;
    addition.bind(program)?(&pass)?;
    Ok(rows_error(&out, &want)?.max(rows_error(&addition.sum, &sums)?))
}

fn large_rows(size: usize, rng: &mut Rng) -> Vec<f32> {
    random(3 * size, rng).iter().map(|value| (value + 0.5) * 1e5).collect()
}

/// An addition over three rows that comes to `sums`, and what its result holds once all rows but the first are done.
pub fn addition(context: &Arc<Context>, sums: &[f32], norm: &Norm, rng: &mut Rng) -> Result<(Addition, Vec<f32>)> {
    let (size, scale, after) = (norm.weight.len(), 0.5, 3.0);
    let term = large_rows(size, rng);
    let terms = term.chunks(size).flat_map(|row| normed(Some(norm), row));
    let base: Vec<_> = sums.iter().zip(terms).map(|(sum, term)| sum / after - scale * term).collect();
    let (base, term, norm) =
        (upload(context, &base, size)?, upload(context, &term, size)?, upload_norm(context, norm)?);
    let addition = Addition { base, term, norm, scale, after, sum: Rows::new(context, 3, size)? };
    Ok((addition, [&vec![0.0; size], &sums[size..]].concat()))
}

/// The error is the share of rows with a wrong id.
pub fn argmax(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let size = (32 * program.group + rng.usize(4..100)) | 1;
    let (early, late) = (rng.usize(..size / 2), rng.usize(size / 2..size));
    let cases: [(&[(usize, f32)], u32); 5] = [
        (&[(size - 1, -0.5)], size as u32 - 1),
        (&[(early, 7.0), (late, 7.0)], early as u32),
        (&[(early, 7.0), (late, f32::NAN)], NOT_FINITE),
        (&[(late, f32::INFINITY)], NOT_FINITE),
        (&[(early, f32::NEG_INFINITY)], NOT_FINITE),
    ];
    // Below the zeros of the padding, which must not win.
    let mut logits: Vec<_> = random(cases.len() * size, rng).iter().map(|value| value - 2.0).collect();
    for (row, (changes, _)) in logits.chunks_mut(size).zip(cases) {
        changes.iter().for_each(|&(at, value)| row[at] = value);
    }
    let ids = Buffer::zeroed(&program.context, cases.len() * size_of::<u32>())?;
    bind_argmax(program, &upload(&program.context, &logits, size)?, &ids)?(&Pass {
        position: 0,
        rows: 0..cases.len(),
    })?;
    let wrong = ids.read::<u32>()?.into_iter().zip(cases).filter(|(got, (_, want))| got != want).count();
    Ok(wrong as f32 / cases.len() as f32)
}
