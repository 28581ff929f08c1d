//! Attention: `cache_store` and `attend_batch` for several tokens; for one, `attend_one`, and
//! `attend_merge` if the cache is long enough to be split.

use std::sync::Arc;

use anyhow::Result;

use super::ring::Ring;
use super::rowwise::upload_norm;
use super::{Pass, Step};
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::check;
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::{Operation, Program, Shape, sources};
use crate::backend::opencl::tuning::Tuning;
use crate::model::{Attention, KeyValueSource, Pairing, Rope};

/// The most stretches that a cache is split into.
pub const MOST_PARTS: usize = 32;

pub fn store(tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "include/heads", "cache_store"];
    Operation::plain("cache_store", sources, tuning.group.min(64), Box::new(check::attention::store))
}

pub fn merge(tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "include/heads", "attend_merge"];
    Operation::plain("attend_merge", sources, tuning.group.min(64), Box::new(check::attention::merge))
}

pub fn batch(size: usize, tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "include/heads", "attend_batch"];
    let plain = Operation::plain("attend_batch", sources, tuning.group.min(128), Box::new(check::attention::batch));
    for_head(plain, size, |padded, lanes, slices| slices * 4 * (padded + 4 * lanes + 2))
}

pub fn one(size: usize, tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "include/heads", "attend_one"];
    let plain = Operation::plain("attend_one", sources, tuning.group, Box::new(check::attention::one));
    for_head(plain, size, |padded, lanes, slices| 3 * padded + slices * (padded + lanes + 2))
}

/// `local_floats` is given the padded head size, and the group's lanes and slices.
fn for_head(operation: Operation, size: usize, local_floats: fn(usize, usize, usize) -> usize) -> Operation {
    let shape = move |group: usize| {
        let lanes = size.div_ceil(8).next_power_of_two().min(group);
        let local_bytes = 4 * local_floats(size.next_multiple_of(8), lanes, group / lanes);
        Shape { defines: vec![("HEAD", size), ("LANES", lanes)], local_bytes }
    };
    Operation { subject: format!("head {size}"), shape: Box::new(shape), ..operation }
}

/// One layer's buffers and sizes. All four kernels take the same parameters.
pub struct Heads<'a> {
    pub attention: &'a Attention,
    pub rope: Option<&'a Rope>,
    /// The context of the run.
    pub positions: usize,
    pub qkv: &'a Rows,
    pub cache: &'a Ring,
    /// Scratch of [`Heads::parts_width`] floats.
    pub parts: &'a Buffer,
    pub out: &'a Rows,
}

impl Heads<'_> {
    pub fn parts_width(attention: &Attention) -> usize {
        attention.heads * MOST_PARTS * (attention.head_size + 2)
    }

    fn window(&self) -> usize {
        self.attention.window.unwrap_or(usize::MAX).min(self.positions)
    }

    /// A kernel of each of the programs, which takes the position of row 0, the first row, and a count.
    pub fn bind<const N: usize>(&self, programs: [&Arc<Program>; N]) -> Result<[Kernel<3>; N]> {
        let Heads { attention, rope, qkv, cache, parts, out, .. } = *self;
        let context = &programs[0].context;
        let own = match &attention.source {
            KeyValueSource::Own(own) => Some(own),
            KeyValueSource::Shared(_) => None,
        };
        let upload = |norm: Option<_>| norm.map(|norm| upload_norm(context, norm)).transpose();
        let query_norm = upload(attention.query_norm.as_ref())?;
        let key_norm = upload(own.and_then(|own| own.key_norm.as_ref()))?;
        let value_norm = upload(own.and_then(|own| own.value_norm.as_ref()))?;
        let frequencies = rope.map_or(&[][..], |rope| rope.frequencies_for(self.positions));
        let in_turns = |radians: &f64| (radians / std::f64::consts::TAU * 2f64.powi(32)).round() as i64 as u32;
        let turns = Buffer::of(context, &frequencies.iter().map(in_turns).collect::<Vec<_>>())?;
        let (halves, magnitude) = rope.map_or((false, 1.0), |rope| (rope.pairing == Pairing::Halves, rope.magnitude));
        let fixed = [
            &arguments![qkv, qkv.stride(), attention.heads, attention.kv_heads, attention.head_size][..],
            &arguments![attention.gated, own.is_some(), query_norm.as_ref(), key_norm.as_ref(), value_norm.as_ref()],
            &arguments![&turns, frequencies.len(), halves, magnitude, attention.scale],
            &arguments![&cache.keys, &cache.values, cache.capacity, self.window(), parts, out],
        ]
        .concat();
        let kernels = programs.iter().map(|program| Kernel::new(program, &fixed)).collect::<Result<Vec<_>>>()?;
        Ok(kernels.try_into().ok().expect("one kernel for each program"))
    }

    /// The step for one token. A cache is split once a token sees more than `stretch` positions.
    pub fn bind_one(&self, one: &Arc<Program>, merge: &Arc<Program>, stretch: usize) -> Result<Step> {
        let ([mut one, mut merge], heads, window) = (self.bind([one, merge])?, self.attention.heads, self.window());
        Ok(Box::new(move |Pass { position, rows }| {
            let parts = (position + rows.end).min(window).div_ceil(stretch).min(MOST_PARTS);
            one.launch([*position, rows.start, parts], [heads, parts])?;
            if parts > 1 { merge.launch([*position, rows.start, parts], [heads, 1]) } else { Ok(()) }
        }))
    }

    pub fn bind_store(&self, program: &Arc<Program>) -> Result<Step> {
        self.bind_tiled(program, self.attention.kv_heads, 1)
    }

    pub fn bind_batch(&self, program: &Arc<Program>) -> Result<Step> {
        self.bind_tiled(program, self.attention.heads, batch_queries(program))
    }

    fn bind_tiled(&self, program: &Arc<Program>, heads: usize, tile: usize) -> Result<Step> {
        let [mut kernel] = self.bind([program])?;
        Ok(Box::new(move |Pass { position, rows }| {
            kernel.launch([*position, rows.start, rows.len()], [heads, rows.len().div_ceil(tile)])
        }))
    }
}

/// The queries that a group of `attend_batch` takes.
pub fn batch_queries(program: &Program) -> usize {
    4 * program.group / program.define("LANES")
}
