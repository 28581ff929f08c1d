//! Attention. `cache_store` puts keys and values into the caches. Then `attend_batch` takes each long segment, and
//! `attend_one` the rows of short ones, with `attend_merge` if their caches are long enough to be split.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use anyhow::Result;

use super::Step;
use super::bundle::Bundle;
use super::prepare::upload_norm;
use super::table::Table;
use crate::backend::FEW_ROWS;
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::context::Context;
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::Program;
use crate::model::{Attention, KeyValueSource, Tweaks};

/// The most stretches that the caches of one launch's rows are split into, all together.
const MOST_PARTS: usize = 64;
const MOST_STRETCHES: usize = 32;
/// The queries that share each load of a key or a value.
pub const SHARING_QUERIES: usize = 4;
/// What a query's meeting with one value of a key costs, and of a value, in int8 multiply-adds.
const WORK_OF_A_VALUE: usize = 16;

/// One layer's buffers and sizes. All the kernels take the same parameters.
pub struct Heads<'a> {
    pub attention: &'a Attention,
    /// The layer of the stage whose cache it reads, and the places in that cache.
    pub cache: usize,
    pub capacity: usize,
    pub table: &'a Table,
    pub qkv: &'a Rows,
    /// Scratch of [`Heads::parts_width`] floats.
    pub parts: &'a Buffer,
    pub out: &'a Rows,
}

/// `one` and `batch` may each be the last resort, which is launched as `attend_batch` is.
pub struct Programs {
    pub store: Arc<Program>,
    pub one: Arc<Program>,
    pub merge: Arc<Program>,
    pub batch: Arc<Program>,
}

impl Heads<'_> {
    pub fn parts_width(attention: &Attention) -> usize {
        attention.heads * MOST_PARTS * (attention.head_size + 2)
    }

    pub fn bind<const N: usize>(&self, programs: [&Arc<Program>; N]) -> Result<[Attend; N]> {
        let Heads { attention, cache, capacity, table, qkv, parts, out } = *self;
        let own = match &attention.source {
            KeyValueSource::Own(own) => Some(own),
            KeyValueSource::Shared(_) => None,
        };
        let upload = |norm: Option<_>| norm.map(|norm| upload_norm(&programs[0].context, norm)).transpose();
        let query_norm = upload(attention.query_norm.as_ref())?;
        let key_norm = upload(own.and_then(|own| own.key_norm.as_ref()))?;
        let value_norm = upload(own.and_then(|own| own.value_norm.as_ref()))?;
        let tweaks = upload_tweaks(&programs[0].context, attention)?;
        let rotation = attention.rope.map(|rope| table.rotations[rope]).unwrap_or_default();
        let window = attention.window.unwrap_or(usize::MAX).min(capacity);
        let ahead = match table.packed {
            true => window,
            false if attention.always_causal => 1,
            false => capacity,
        };
        let Attention { heads, kv_heads, head_size, gated, scale, .. } = *attention;
        let fixed = [
            &Bundle::arguments(table)[..],
            &arguments![qkv, qkv.stride(), heads, kv_heads, gated],
            &arguments![query_norm.as_ref(), key_norm.as_ref(), value_norm.as_ref()],
            &arguments![rotation.at, rotation.pairs, rotation.halves, scale, capacity, window, ahead, parts, out],
            &arguments![tweaks.as_ref()],
        ]
        .concat();
        let bind =
            |program| Ok(Attend { kernel: Kernel::new(program, &fixed)?, cache, heads, kv_heads, head_size, window });
        let bound = programs.into_iter().map(bind).collect::<Result<Vec<_>>>()?;
        Ok(bound.try_into().ok().expect("one kernel for each program"))
    }

    /// A cache is split once a row sees more than `stretch` places.
    pub fn step(&self, programs: &Programs, stretch: usize) -> Result<Step> {
        let [mut store, mut one, mut merge, mut batch] =
            self.bind([&programs.store, &programs.one, &programs.merge, &programs.batch])?;
        let owns = matches!(self.attention.source, KeyValueSource::Own(_));
        let few_rows = if programs.one.is_last_resort { 0 } else { FEW_ROWS };
        // Only then does the group that would store a key have all the queries that read it.
        let one_can_store = owns && few_rows > 0 && one.sharing() <= SHARING_QUERIES;
        Ok(Box::new(move |pass| {
            let one_stores = one_can_store && pass.rows.len() == 1;
            if owns && !one_stores {
                pass.bundles(usize::MAX).try_for_each(|bundle| store.store(&bundle))?;
            }
            pass.bundles(few_rows).try_for_each(|bundle| {
                let rows = bundle.rows().len();
                if rows > few_rows {
                    return batch.batch(&bundle);
                }
                let stretches = one.seen(&bundle).div_ceil(stretch).min(MOST_STRETCHES).min(MOST_PARTS / rows);
                one.one(&bundle, stretches, one_stores)?;
                if stretches > 1 { merge.merge(&bundle, stretches) } else { Ok(()) }
            })
        }))
    }
}

/// In the form that `kernels/include/heads.cl` reads, if there are any.
fn upload_tweaks(context: &Arc<Context>, attention: &Attention) -> Result<Option<Buffer>> {
    let Tweaks { temperature, soft_cap, sinks } = &attention.tweaks;
    let [growth, period] = temperature.map_or([0.0, 1.0], |temperature| [temperature.scale, temperature.period as f32]);
    let mut values = vec![growth, period, soft_cap.unwrap_or(0.0) * LOG2_E];
    values.extend(
        (0..attention.heads).map(|head| sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head] * LOG2_E)),
    );
    (attention.tweaks != Tweaks::default()).then(|| Buffer::of(context, &values)).transpose()
}

/// One of the kernels, bound to a layer. It is launched by the method of its name.
pub struct Attend {
    kernel: Kernel<7>,
    cache: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    window: usize,
}

impl Attend {
    pub fn store(&mut self, bundle: &Bundle) -> Result<()> {
        bundle.lend(self.cache, &mut self.kernel)?;
        self.kernel.launch(varying(1, true, bundle.bounds()), [self.kv_heads, bundle.rows().len()])
    }

    pub fn one(&mut self, bundle: &Bundle, stretches: usize, stores: bool) -> Result<()> {
        let rows = bundle.rows().len();
        let groups = [self.kv_heads * self.sharing().div_ceil(SHARING_QUERIES), rows * stretches];
        bundle.lend(self.cache, &mut self.kernel)?;
        self.kernel.launch_work(varying(stretches, stores, bundle.bounds()), groups, rows * self.work_of_a_row(bundle))
    }

    pub fn merge(&mut self, bundle: &Bundle, stretches: usize) -> Result<()> {
        self.kernel.launch(varying(stretches, false, bundle.bounds()), [self.heads, bundle.rows().len()])
    }

    /// The bundle has one segment.
    pub fn batch(&mut self, bundle: &Bundle) -> Result<()> {
        let queries = self.kernel.program.define("QUERIES");
        let work = self.work_of_a_row(bundle);
        bundle.lend(self.cache, &mut self.kernel)?;
        self.kernel.program.context.pieces(bundle.rows(), work, queries.div_ceil(self.sharing())).try_for_each(|rows| {
            let groups = [self.kv_heads, (rows.len() * self.sharing()).div_ceil(queries)];
            let bounds = [rows.start, rows.end, rows.end, rows.end, rows.end];
            self.kernel.launch_work(varying(1, false, bounds), groups, rows.len() * work)
        })
    }

    fn sharing(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// About the most places that a row sees.
    fn seen(&self, bundle: &Bundle) -> usize {
        bundle.segments.iter().map(|segment| segment.end().min(self.window)).max().unwrap_or(1)
    }

    fn work_of_a_row(&self, bundle: &Bundle) -> usize {
        self.seen(bundle) * self.heads * self.head_size * WORK_OF_A_VALUE
    }
}

fn varying(stretches: usize, stores: bool, [a, b, c, d, e]: [usize; 5]) -> [usize; 7] {
    [stretches, stores.into(), a, b, c, d, e]
}
