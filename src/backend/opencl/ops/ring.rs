//! An attention layer's cache.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use half::f16;

use crate::backend::opencl::buffer::{Buffer, Transfers};
use crate::backend::opencl::context::Context;
use crate::model::Attention;

/// Holds `capacity` positions, laid out as `kernels/include/heads.cl` says.
#[derive(Clone)]
pub struct Ring {
    pub keys: Buffer,
    pub values: Buffer,
    pub capacity: usize,
    heads: usize,
    head_size: usize,
}

impl Ring {
    pub fn new(context: &Arc<Context>, attention: &Attention, capacity: usize) -> Result<Ring> {
        let half = || {
            Buffer::new(context, Ring::bytes(attention, capacity) / 2)
                .context("a layer's cache does not fit; try a smaller -c")
        };
        Ok(Ring { keys: half()?, values: half()?, capacity, heads: attention.kv_heads, head_size: attention.head_size })
    }

    pub fn bytes(attention: &Attention, capacity: usize) -> usize {
        capacity.saturating_mul(4 * attention.kv_heads * attention.head_size.next_multiple_of(8))
    }

    fn padded_head(&self) -> usize {
        self.head_size.next_multiple_of(8)
    }

    /// Where `position` lies in a buffer, and how many values the ring has from there to its end.
    fn place(&self, position: usize) -> (usize, usize) {
        let (slot, row) = (position % self.capacity, self.heads * self.padded_head());
        (slot * row, (self.capacity - slot) * row)
    }

    /// From `buffer`, the keys or the values, in the host's form: positions in order, and heads without padding.
    pub fn read(&self, context: &Context, buffer: &Buffer, positions: Range<usize>) -> Result<Vec<f16>> {
        let mut padded = vec![f16::ZERO; positions.len() * self.heads * self.padded_head()];
        let ((at, room), total) = (self.place(positions.start), padded.len());
        let (first, wrapped) = padded.split_at_mut(room.min(total));
        Transfers::run(context, |transfers| transfers.read(buffer, at, first).and(transfers.read(buffer, 0, wrapped)))?;
        Ok(padded.chunks(self.padded_head()).flat_map(|head| &head[..self.head_size]).copied().collect())
    }

    pub fn write(&self, context: &Context, buffer: &Buffer, position: usize, values: &[f16]) -> Result<()> {
        let padding = &[f16::ZERO; 8][..self.padded_head() - self.head_size];
        let padded = values.chunks(self.head_size).flat_map(|head| [head, padding]).collect::<Vec<_>>().concat();
        let (at, room) = self.place(position);
        let (first, wrapped) = padded.split_at(room.min(padded.len()));
        Transfers::run(context, |transfers| transfers.write(buffer, at, first).and(transfers.write(buffer, 0, wrapped)))
    }
}
