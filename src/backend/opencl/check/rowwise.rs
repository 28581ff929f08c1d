//! The preparing of a product's input, the greedy choice, and clamps.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;
use half::f16;

use super::{lossless_row, normed, padded, random, random_norm, relative_error, rows_error, upload};
use crate::backend::NOT_FINITE;
use crate::backend::opencl::buffer::{Buffer, Rows, UNIT};
use crate::backend::opencl::context::Context;
use crate::backend::opencl::ops::clamp::Clamp;
use crate::backend::opencl::ops::prepare::{Addition, Format, Prepared, Source, upload_norm};
use crate::backend::opencl::ops::product::Finish;
use crate::backend::opencl::ops::{Pass, bind_argmax};
use crate::backend::opencl::program::Program;
use crate::model::Norm;

/// Once after an addition and with a norm, and once as it is.
pub fn prepare(format: Format, program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    const ITEM_TOKENS: usize = 4;
    let context = &program.context;
    let mut worst = 0f32;
    for (size, extras) in
        [(UNIT * program.group + rng.usize(2..100), false), (4 * program.group + rng.usize(2..100), true)]
    {
        let norm = extras.then(|| random_norm(size, format == Format::F32, rng));
        let rows: Vec<_> = (0..3).flat_map(|_| lossless_row(size, norm.as_ref(), rng)).collect();
        let added = extras.then(|| addition(context, &rows, &random_norm(size, true, rng), rng)).transpose()?;
        let x = upload(context, &rows, size)?;
        let uploaded = norm.as_ref().map(|norm| upload_norm(context, norm)).transpose()?;
        let source = Source { x: &x, addition: added.as_ref().map(|(addition, _)| addition), norm: uploaded.as_ref() };

        let values: Vec<_> = rows[size..].chunks(size).flat_map(|row| normed(norm.as_ref(), row)).collect();
        let want = records(format, &values, size, ITEM_TOKENS);
        let out = Prepared { buffer: Buffer::zeroed(context, want.len())?, format, width: size };
        source.prepare(program, &out, ITEM_TOKENS)?(&Pass::of(1..3))?;
        worst = worst.max(relative_error(&meaning(format, &out.buffer.read()?), &meaning(format, &want)));
        if let Some((addition, sums)) = &added {
            worst = worst.max(rows_error(&addition.sum, sums)?);
        }
    }
    Ok(worst)
}

/// What `prepare` makes of `rows`, for a product whose items take `item_tokens` each.
pub fn records(format: Format, rows: &[f32], width: usize, item_tokens: usize) -> Vec<u8> {
    let spans = width.div_ceil(UNIT);
    let stride = Prepared::span_stride(format, rows.len() / width, item_tokens);
    let mut bytes = vec![0; 16 * spans * stride];
    for (index, span) in padded(rows, width).chunks(UNIT).enumerate() {
        let record = record(format, span);
        bytes[16 * (index % spans * stride + index / spans * format.record())..][..record.len()]
            .copy_from_slice(&record);
    }
    bytes
}

fn record(format: Format, span: &[f32]) -> Vec<u8> {
    let peak = span.iter().fold(1e-30f32, |peak, value| peak.max(value.abs()));
    let (step, values): (f32, Vec<u8>) = match format {
        Format::F32 => return bytemuck::cast_slice(span).into(),
        Format::Int8 => (peak / 127.0, span.iter().map(|value| (value / peak * 127.0).round() as i8 as u8).collect()),
        Format::Fp16 => {
            let evens_first = span.chunks(4).flat_map(|four| [four[0], four[2], four[1], four[3]]);
            (peak, evens_first.flat_map(|value| f16::from_f32(value / peak).to_le_bytes()).collect())
        }
    };
    let [early, late]: [f32; 2] = [&span[..UNIT / 2], &span[UNIT / 2..]].map(|run| run.iter().sum());
    [&values, bytemuck::cast_slice(&[step, early + late, early, late])].concat()
}

/// The values and the sums that some records stand for. A sum is taken at a quarter, which is about a value's size.
fn meaning(format: Format, records: &[u8]) -> Vec<f32> {
    let floats = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw)).collect::<Vec<_>>();
    let of_record = |record: &[u8]| {
        let (values, about) = record.split_at(record.len() - 16);
        let values: Vec<f32> = match format {
            Format::F32 => return floats(record),
            Format::Int8 => values.iter().map(|&code| f32::from(code as i8)).collect(),
            Format::Fp16 => values.as_chunks().0.iter().map(|&raw| f16::from_le_bytes(raw).into()).collect(),
        };
        let about = floats(about);
        values.iter().map(|value| value * about[0]).chain(about[1..].iter().map(|sum| sum / 4.0)).collect()
    };
    records.chunks(16 * format.record()).flat_map(of_record).collect()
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
    bind_argmax(program, &upload(&program.context, &logits, size)?, &ids)?(&Pass::of(0..cases.len()))?;
    let wrong = ids.read::<u32>()?.into_iter().zip(cases).filter(|(got, (_, want))| got != want).count();
    Ok(wrong as f32 / cases.len() as f32)
}

/// Some columns in the middle of wider rows, added to others.
pub fn clamp(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let count = (2 * program.group + rng.usize(2..100)) | 1;
    let width = count + 7;
    let [values, mut sums] = [(); 2].map(|()| random(3 * width, rng));
    let x = upload(&program.context, &values, width)?;
    let out = upload(&program.context, &sums, width)?;
    let clamp = Clamp { columns: [3, 5, count], ..Clamp::whole(&x, Some([-0.25, 0.125])) };
    clamp.bind(program, Finish::Add { scale: 1.0, after: 1.0 }, &out)?(&Pass::of(1..3))?;
    for (sums, values) in sums.chunks_mut(width).zip(values.chunks(width)).skip(1) {
        sums[5..][..count].iter_mut().zip(&values[3..]).for_each(|(sum, value)| *sum += value.clamp(-0.25, 0.125));
    }
    rows_error(&out, &sums)
}
