//! Norms and the greedy choice.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::{normed, random, random_norm, rows_error, upload};
use crate::backend::NOT_FINITE;
use crate::backend::opencl::buffer::Buffer;
use crate::backend::opencl::ops::Pass;
use crate::backend::opencl::ops::rowwise::{bind_argmax, bind_norm, upload_norm};
use crate::backend::opencl::program::Program;

pub fn norm(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let (context, size) = (&program.context, program.group + rng.usize(2..100));
    [(false, None), (true, Some([0.5, 3.0]))].into_iter().try_fold(0.0, |worst: f32, (centred, add)| {
        let (norm, mut want) = (random_norm(size, centred, rng), random(3 * size, rng));
        let x: Vec<_> = random(3 * size, rng).iter().map(|value| (value + 0.5) * 1e5).collect();
        let out = upload(context, &want, size)?;
        let mut step = bind_norm(program, &upload_norm(context, &norm)?, &upload(context, &x, size)?, add, &out)?;
        step(&Pass { position: 0, rows: 1..3 })?;
        for (out, y) in want[size..].iter_mut().zip(x[size..].chunks(size).flat_map(|x| normed(Some(&norm), x))) {
            *out = add.map_or(y, |[scale, after]| (*out + scale * y) * after);
        }
        Ok(worst.max(rows_error(&out, &want)?))
    })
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
