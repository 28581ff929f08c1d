//! One attention layer's keys and values: a ring of f16 positions for each head.

use std::ops::Range;

use anyhow::Result;
use half::f16;

use super::buffer::Buffer;
use super::kernel::{BLOCK, HeadCache, KEY_TILE, vector::MAX_LANES};
use super::team::Grid;
use crate::backend::Span;
use crate::model::Attention;

/// A head's length as the kernel takes it.
pub fn padded(head_size: usize) -> usize {
    head_size.next_multiple_of(MAX_LANES)
}

#[derive(Clone, Copy)]
pub struct Shape {
    heads: usize,
    size: usize,
    capacity: usize,
}

impl Shape {
    pub fn of(attention: &Attention, span: &Span) -> Shape {
        let capacity = span.cache_positions(attention.window).next_multiple_of(BLOCK);
        Shape { heads: attention.kv_heads, size: attention.head_size, capacity }
    }

    /// Keys and values together.
    pub fn len(self) -> usize {
        (2 * self.heads * padded(self.size)).saturating_mul(self.capacity)
    }

    fn head_len(self) -> usize {
        self.len() / self.heads
    }

    /// Where a position's key lies in a head's memory: every `KEY_TILE`th value from here.
    pub fn key(self, position: usize) -> usize {
        let slot = position % self.capacity;
        slot / KEY_TILE * KEY_TILE * padded(self.size) + slot % KEY_TILE
    }

    pub fn value(self, position: usize) -> Range<usize> {
        let start = (self.capacity + position % self.capacity) * padded(self.size);
        start..start + self.size
    }

    pub fn put_key(self, head: &mut [f16], position: usize, key: &[f16]) {
        head[self.key(position)..].iter_mut().step_by(KEY_TILE).zip(key).for_each(|(slot, &value)| *slot = value);
    }
}

pub struct Cache {
    pub shape: Shape,
    /// For each head its keys, then its values.
    data: Buffer<f16>,
}

impl Cache {
    pub fn new(shape: Shape) -> Result<Cache> {
        Ok(Cache { shape, data: Buffer::new(shape.len())? })
    }

    pub fn head(&self, head: usize) -> HeadCache<'_> {
        let len = self.shape.head_len();
        let (keys, values) = self.data[head * len..][..len].split_at(len / 2);
        HeadCache { keys, values, size: padded(self.shape.size) }
    }

    /// A row for each head, in tiles of `heads`.
    pub fn heads(&mut self, heads: usize) -> Grid<'_, f16> {
        Grid::rows(&mut self.data, self.shape.head_len(), heads)
    }

    /// Keys and values as `[position][head][index]`.
    pub fn export(&self, positions: Range<usize>) -> (Vec<f16>, Vec<f16>) {
        let (shape, mut keys, mut values) = (self.shape, Vec::new(), Vec::new());
        for position in positions {
            for head in self.data.chunks_exact(shape.head_len()) {
                keys.extend(head[shape.key(position)..].iter().step_by(KEY_TILE).take(shape.size));
                values.extend_from_slice(&head[shape.value(position)]);
            }
        }
        (keys, values)
    }

    pub fn import(&mut self, positions: Range<usize>, keys: &[f16], values: &[f16]) {
        let shape = self.shape;
        let mut rows = keys.chunks_exact(shape.size).zip(values.chunks_exact(shape.size));
        for position in positions {
            for (head, (key, value)) in self.data.chunks_exact_mut(shape.head_len()).zip(&mut rows) {
                shape.put_key(head, position, key);
                head[shape.value(position)].copy_from_slice(value);
            }
        }
    }
}
