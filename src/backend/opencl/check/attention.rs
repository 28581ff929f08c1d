//! The attention kernels, each by itself, on a plain layer and on one with every extra.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;
use half::f16;

use super::{
    dot, logistic, normed, random, random_norm, relative_error, rows_error, segments, table, unused_linear, upload,
};
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::ops::Pass;
use crate::backend::opencl::ops::attention::{Attend, Heads};
use crate::backend::opencl::ops::bundle::Bundle;
use crate::backend::opencl::ops::state::State;
use crate::backend::opencl::ops::table::Table;
use crate::backend::opencl::program::Program;
use crate::backend::{CacheShape, CacheType, KEYS, Row, Segment, StateShape, VALUES};
use crate::model::{Attention, KeyValue, KeyValueSource, Norm, Pairing, Rope, Temperature, Tweaks};

const KV_HEADS: usize = 2;

pub fn store(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    both(|extras| {
        let mut case = Case::new(program, extras, 3, 6, &[2, 1, 1, 2], rng)?;
        case.fill_caches(false)?;
        case.launch(Attend::store)?;
        case.cache_error()
    })
}

pub fn batch(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    both(|extras| {
        let seen = program.define("KEYS") * program.define("LANES") + rng.usize(1..8);
        let mut case = Case::new(program, extras, 3, seen, &[program.define("QUERIES") / 3 + rng.usize(1..4)], rng)?;
        case.fill_caches(true)?;
        case.launch(Attend::batch)?;
        rows_error(&case.out, &case.expected())
    })
}

pub fn one(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    let alone = both(|extras| {
        let mut case = Case::new(program, extras, 3, program.group + rng.usize(2..20), &[1], rng)?;
        case.fill_caches(false)?;
        case.launch(|kernel, bundle| kernel.one(bundle, 1, true))?;
        Ok(case.cache_error()?.max(rows_error(&case.out, &case.expected())?))
    })?;
    // Several slots, in stretches, with more heads than share a load.
    let mut case = Case::new(program, true, 5, rng.usize(2..8), &[1, 2, 1, 1], rng)?;
    case.fill_caches(true)?;
    case.launch(|kernel, bundle| kernel.one(bundle, 3, false))?;
    Ok(alone.max(relative_error(&case.merged(&case.parts.read()?, 3), &case.expected())))
}

pub fn merge(program: &Arc<Program>, rng: &mut Rng) -> Result<f32> {
    both(|extras| {
        let stretches = rng.usize(2..6);
        let mut case = Case::new(program, extras, 2, 2, &[1, 2], rng)?;
        let floats = 3 * case.attention.heads * stretches * (case.attention.head_size + 2);
        let parts: Vec<_> = random(floats, rng).iter().map(|value| value + 1.5).collect();
        case.parts = Buffer::of(&program.context, &parts)?;
        case.launch(|kernel, bundle| kernel.merge(bundle, stretches))?;
        rows_error(&case.out, &case.merged(&parts, stretches))
    })
}

fn rounded(value: f32) -> f32 {
    f16::from_f32(value).into()
}

fn both(mut error: impl FnMut(bool) -> Result<f32>) -> Result<f32> {
    Ok(error(false)?.max(error(true)?))
}

/// A bundle whose rows start at 1. In each of its segments the first row has `seen` places up to its own.
struct Case<'a> {
    program: &'a Arc<Program>,
    attention: Attention,
    rope: Rope,
    /// The first is row 0's, and no part of the bundle.
    segments: Vec<Segment>,
    rows: Vec<Row>,
    inputs: Vec<f32>,
    /// For each slot, the keys and the values from place `oldest` to its last row's.
    cached: Vec<[Vec<f32>; 2]>,
    oldest: usize,
    capacity: usize,
    types: [CacheType; 2],
    slots: Vec<Vec<State>>,
    table: Table,
    qkv: Rows,
    parts: Buffer,
    out: Rows,
}

impl Case<'_> {
    /// The extras are a gate, norms, a partial rotation in halves and on three axes, rows that see each other both
    /// ways, and a window whose ring wraps. `sharing` heads read each kv head.
    fn new<'a>(
        program: &'a Arc<Program>,
        extras: bool,
        sharing: usize,
        seen: usize,
        lengths: &[usize],
        rng: &mut Rng,
    ) -> Result<Case<'a>> {
        let context = &program.context;
        let size = program.define("HEAD");
        let heads = sharing * KV_HEADS;
        let tweaks = Tweaks {
            temperature: Some(Temperature { scale: 0.2, period: 3 }),
            soft_cap: extras.then_some(1.5),
            sinks: (!extras).then(|| (0..heads).map(|head| head as f32).collect()),
        };
        let mut norm = |centred| extras.then(|| random_norm(size, centred, rng));
        let own =
            KeyValue { key: unused_linear(), value: unused_linear(), key_norm: norm(false), value_norm: norm(true) };
        let attention = Attention {
            tweaks: program.defined("TWEAKS").map_or_else(Tweaks::default, |_| tweaks),
            heads,
            kv_heads: KV_HEADS,
            head_size: size,
            query: unused_linear(),
            gated: extras,
            query_norm: norm(false),
            source: KeyValueSource::Own(own),
            rope: Some(0),
            scale: if extras { 1.0 } else { 3.0 } / (size as f32).sqrt(),
            window: extras.then_some(seen),
            always_causal: false,
            output: unused_linear(),
        };
        let (pairing, pairs) = if extras { (Pairing::Halves, size / 3) } else { (Pairing::Adjacent, size / 2) };
        let frequencies = (0..pairs).map(|_| rng.f64()).collect();
        let rope = Rope {
            pairing,
            frequencies,
            long: None,
            magnitude: 1.1,
            sections: [2 * usize::from(extras); 3],
            axial: None,
        };

        let capacity = seen + lengths.iter().max().unwrap_or(&0);
        let oldest = if extras { 100 * capacity - seen / 2 } else { 0 };
        let segments = segments([&[1], lengths].concat().into_iter().map(|length| (oldest + seen - 1, length)), extras);
        let count = 1 + lengths.iter().sum::<usize>();
        let rows: Vec<_> =
            (0..count).map(|_| Row { token: None, rotary: [(); 3].map(|()| rng.u32(..1 << 20)) }).collect();
        let width = (heads * (1 + usize::from(extras)) + 2 * KV_HEADS) * size;
        let inputs = random(count * width, rng);
        let coded = program.defined("CODED_SIDES").unwrap_or(0);
        let types = [KEYS, VALUES].map(|side| if coded >> side & 1 == 1 { CacheType::Q8_0 } else { CacheType::F16 });
        let cache = CacheShape { heads: KV_HEADS, head_size: size, types, capacity, ring: attention.window };
        let mut earlier = || random((seen - 1) * KV_HEADS * size, rng).into_iter().map(rounded).collect();
        let mut case = Case {
            program,
            cached: segments.iter().map(|_| [earlier(), earlier()]).collect(),
            oldest,
            capacity,
            types,
            slots: segments.iter().map(|_| vec![State::new(StateShape::Attention(cache))]).collect(),
            table: table(context, std::slice::from_ref(&rope), &segments, &rows)?,
            qkv: upload(context, &inputs, width)?,
            parts: Buffer::zeroed(context, 3 * count * heads * (size + 2) * size_of::<f32>())?,
            out: Rows::new(context, count, heads * size)?,
            attention,
            rope,
            segments,
            rows,
            inputs,
        };
        case.append_rows();
        Ok(case)
    }

    fn launch(&self, launch: impl FnOnce(&mut Attend, &Bundle) -> Result<()>) -> Result<()> {
        let Case { attention, capacity, table, qkv, parts, out, .. } = self;
        let [mut kernel] =
            Heads { attention, cache: 0, capacity: *capacity, table, qkv, parts, out }.bind([self.program])?;
        let pass = Pass { rows: 1..self.rows.len(), segments: &self.segments, slots: &self.slots };
        launch(&mut kernel, &pass.bundles(usize::MAX).next().expect("the pass has rows"))
    }

    /// The `index`th head-sized piece of a row of the input.
    fn input(&self, row: usize, index: usize) -> &[f32] {
        &self.inputs[row * self.qkv.width + index * self.attention.head_size..][..self.attention.head_size]
    }

    fn rotated(&self, norm: Option<&Norm>, row: usize, index: usize) -> Vec<f32> {
        let mut x = normed(norm, self.input(row, index));
        let pairs = self.rope.frequencies.len();
        for (pair, frequency) in self.rope.frequencies.iter().enumerate() {
            let (a, b) =
                if self.rope.pairing == Pairing::Halves { (pair, pair + pairs) } else { (2 * pair, 2 * pair + 1) };
            let (sin, cos) = (frequency * f64::from(self.rows[row].rotary[self.rope.axis(pair)])).sin_cos();
            let [sin, cos] = [sin, cos].map(|part| part as f32 * self.rope.magnitude);
            (x[a], x[b]) = (x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos);
        }
        x
    }

    /// Each row of the bundle with its segment, once for each of `heads`.
    fn each_head(&self, heads: usize) -> Vec<(Segment, usize, usize)> {
        let rows = self.segments[1..].iter().flat_map(|segment| segment.rows.clone().map(move |row| (segment, row)));
        rows.flat_map(|(segment, row)| (0..heads).map(move |head| (segment.clone(), row, head))).collect()
    }

    fn append_rows(&mut self) {
        let KeyValueSource::Own(own) = &self.attention.source else { return };
        let keys = self.attention.heads * (1 + usize::from(self.attention.gated));
        for (segment, row, head) in self.each_head(KV_HEADS) {
            let key = self.rotated(own.key_norm.as_ref(), row, keys + head);
            let value = normed(own.value_norm.as_ref(), self.input(row, keys + KV_HEADS + head));
            self.cached[segment.slot][0].extend(key.into_iter().map(rounded));
            self.cached[segment.slot][1].extend(value.into_iter().map(rounded));
        }
    }

    fn cached(&self, slot: usize, which: usize, places: Range<usize>) -> &[f32] {
        let width = KV_HEADS * self.attention.head_size;
        &self.cached[slot][which][(places.start - self.oldest) * width..][..places.len() * width]
    }

    /// Expects from here on what `state`, which starts at place `first`, stands for.
    fn adopt(&mut self, slot: usize, side: usize, first: usize, state: &[u8]) {
        let size = self.attention.head_size;
        let values = self.types[side].decode(state, size);
        self.cached[slot][side][(first - self.oldest) * KV_HEADS * size..][..values.len()].copy_from_slice(&values);
    }

    /// Fills the device's caches up to the bundle's rows, or `with_rows` too. The rest must not be read, and is NaN.
    fn fill_caches(&mut self, with_rows: bool) -> Result<()> {
        let size = self.attention.head_size;
        for segment in self.segments.clone().into_iter().skip(1) {
            let end = if with_rows { segment.end() } else { segment.position };
            let state = [KEYS, VALUES].map(|side| {
                let mut state = self.types[side].encode(self.cached(segment.slot, side, self.oldest..end), size);
                self.adopt(segment.slot, side, self.oldest, &state);
                let place = KV_HEADS * self.types[side].bytes(size);
                state.resize(self.capacity * place, 0xff);
                state.rotate_right(self.oldest % self.capacity * place);
                state
            });
            // In one write for each side, since Oclgrind forgets the rest of a buffer when a part is written.
            self.slots[segment.slot][0].import(&self.program.context, 0..self.capacity, &state.concat())?;
        }
        Ok(())
    }

    /// The error of what the device's caches hold for the rows, beyond the half step that Q8_0 rounds by. A near tie
    /// may go either way, so the rest of the check takes the device's word for it.
    fn cache_error(&mut self) -> Result<f32> {
        let size = self.attention.head_size;
        let mut worst = 0f32;
        for segment in self.segments.clone().into_iter().skip(1) {
            let places = segment.position..segment.end();
            let state = self.slots[segment.slot][0].export(&self.program.context, places.clone())?;
            let (keys, values) = state.split_at(places.len() * KV_HEADS * self.types[KEYS].bytes(size));
            for (side, got) in [(KEYS, keys), (VALUES, values)] {
                let kind = self.types[side];
                let error = relative_error(&kind.decode(got, size), self.cached(segment.slot, side, places.clone()));
                worst = worst.max(error - if kind == CacheType::Q8_0 { 0.5 / 127.0 } else { 0.0 });
                self.adopt(segment.slot, side, places.start, got);
            }
        }
        Ok(worst)
    }

    /// The output's rows, from each row's and head's weighted values and the sum of their weights.
    fn output(&self, attend: impl Fn(&Segment, usize, usize) -> (Vec<f32>, f32)) -> Vec<f32> {
        let mut out = vec![0.0; self.out.width];
        for (segment, row, head) in self.each_head(self.attention.heads) {
            let gate = |i: usize| if self.attention.gated { logistic(self.input(row, 2 * head + 1)[i]) } else { 1.0 };
            let (sums, total) = attend(&segment, row, head);
            let total = total + self.attention.tweaks.sinks.as_ref().map_or(0.0, |sinks| sinks[head].exp());
            out.extend(sums.iter().enumerate().map(|(i, sum)| sum / total * gate(i)));
        }
        out
    }

    fn expected(&self) -> Vec<f32> {
        let attention = &self.attention;
        let size = attention.head_size;
        self.output(|segment, row, head| {
            let query = self.rotated(attention.query_norm.as_ref(), row, head * (1 + usize::from(attention.gated)));
            let next = segment.position + row - segment.rows.start + 1;
            let seen =
                attention.window.map_or(0, |window| next - window)..if segment.two_way { segment.end() } else { next };
            let kv_head = head / (attention.heads / KV_HEADS);
            let of_head =
                |which| self.cached(segment.slot, which, seen.clone()).chunks(size).skip(kv_head).step_by(KV_HEADS);
            let Tweaks { temperature, soft_cap, .. } = attention.tweaks;
            let scale = attention.scale * temperature.map_or(1.0, |temperature| temperature.at(next - 1));
            let scores = of_head(0).map(|key| scale * dot(&query, key));
            let weights = scores.map(|score| soft_cap.map_or(score, |cap| cap * (score / cap).tanh()).exp());
            weighted(weights.zip(of_head(1)).map(|(weight, value)| (weight, value, 1.0)), size)
        })
    }

    /// What so many stretches for each head come to. A stretch is its sums, its peak and its total.
    fn merged(&self, parts: &[f32], stretches: usize) -> Vec<f32> {
        let size = self.attention.head_size;
        self.output(|_, row, head| {
            let parts =
                parts.chunks(size + 2).skip(((row - 1) * self.attention.heads + head) * stretches).take(stretches);
            weighted(parts.map(|part| (part[size].exp2(), &part[..size], part[size + 1])), size)
        })
    }
}

/// The weighted sums of the terms' vectors and of their numbers.
fn weighted<'a>(terms: impl Iterator<Item = (f32, &'a [f32], f32)>, size: usize) -> (Vec<f32>, f32) {
    terms.fold((vec![0.0; size], 0.0), |(mut sums, total), (weight, vector, number)| {
        sums.iter_mut().zip(vector).for_each(|(sum, value)| *sum += weight * value);
        (sums, total + weight * number)
    })
}
