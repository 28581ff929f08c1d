//! The steps of each mixer, up to its last projection.

use anyhow::{Context as _, Result, bail};

use super::{Builder, Input, Replay, Use};
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::ops::attention::{Heads, Programs};
use crate::backend::opencl::ops::recurrent::{self, Recurrence};
use crate::backend::opencl::ops::state::State;
use crate::backend::opencl::recipes;
use crate::backend::{CacheShape, FEW_ROWS, StateShape};
use crate::error::Setting;
use crate::model::{Attention, DeltaNet, Mixer, Tweaks};

impl Builder<'_> {
    pub(super) fn mixer(&mut self, index: usize, input: Input) -> Result<Rows> {
        let mixer = &self.model.layers[index].mixer;
        let projected = self.project(&mixer.inputs(), input)?;
        let index = self.first_index + index;
        let recurrence = Recurrence { table: self.table, layer: index - self.span.layers.start };
        let first = self.steps.len();
        let mixed = match mixer {
            Mixer::Attention(attention) => {
                return self.attention(mixer.shared_cache().unwrap_or(index), attention, &projected);
            }
            Mixer::ShortConv(conv) => self.conv(recurrence, &conv.kernel, true, &projected, self.model.width)?,
            Mixer::DeltaNet(net) => self.delta_net(recurrence, net, &projected)?,
        };
        let steps = first..self.steps.len();
        self.steps.push(recurrence.record(&projected));
        self.replays.push(Replay { layer: recurrence.layer, projected, steps });
        Ok(mixed)
    }

    /// `owner` is the layer whose cache it reads.
    fn attention(&mut self, owner: usize, attention: &Attention, qkv: &Rows) -> Result<Rows> {
        let held = CacheShape::of(attention, self.span);
        let Some(cache) = owner.checked_sub(self.span.layers.start) else {
            bail!("a layer is parted from the cache of layer {owner}")
        };
        let cache = if self.span.transient { 0 } else { cache };
        let [keys, values] = State::sizes(StateShape::Attention(held), held.capacity);
        Buffer::check_size(&self.device.context, keys.max(values))
            .map_err(|error| error.see(&[Setting::Context]))
            .context("a layer's cache does not fit")?;

        let tuning = &self.device.tuning;
        let size = attention.head_size;
        let tweaked = |plain| if attention.tweaks == Tweaks::default() { plain } else { recipes::with_tweaks(plain) };
        let one = self.program(recipes::with_cache(held.types, tweaked(recipes::attend_one(size, tuning))))?;
        let programs = Programs {
            store: self.program(recipes::with_cache(held.types, recipes::cache_store(size, tuning)))?,
            merge: self.program(tweaked(recipes::attend_merge(size, tuning)))?,
            batch: if self.span.batch > FEW_ROWS {
                self.program(recipes::with_cache(held.types, tweaked(recipes::attend_batch(size, tuning))))?
            } else {
                one.clone()
            },
            one,
        };
        let parts = self.rows(Use::AttentionParts, Heads::parts_width(attention))?.buffer;
        let out = self.rows(Use::Mixed, attention.heads * size)?;
        let heads =
            Heads { attention, cache, capacity: held.capacity, table: self.table, qkv, parts: &parts, out: &out };
        self.steps.push(heads.step(&programs, tuning.stretch)?);
        Ok(out)
    }

    fn conv(
        &mut self,
        recurrence: Recurrence,
        weights: &[f32],
        gated: bool,
        x: &Rows,
        channels: usize,
    ) -> Result<Rows> {
        let program = self.program(recipes::conv(&self.device.tuning))?;
        let out = self.rows(Use::Convolved, channels)?;
        self.steps.push(recurrence.conv(&program, weights, gated, x, &out)?);
        Ok(out)
    }

    fn delta_net(&mut self, recurrence: Recurrence, net: &DeltaNet, projected: &Rows) -> Result<Rows> {
        let convolved = self.conv(recurrence, &net.kernel, false, projected, net.qkv.weight.rows())?;
        let raw = self.rows(Use::Raw, net.gate.weight.rows())?;
        let out = self.rows(Use::Mixed, raw.width)?;
        let rule = self.program(recipes::delta_net(net.head_size, &self.device.tuning))?;
        let gate = self.program(recipes::delta_gate(&self.device.tuning))?;
        self.steps.push(recurrence.delta_net(&rule, net, [projected, &convolved, &raw])?);
        self.steps.push(recurrent::bind_delta_gate(&gate, net, [projected, &raw, &out])?);
        Ok(out)
    }
}
