//! Each sequence's state in the layers of a stage.

use std::ops::Range;

use anyhow::Result;

use super::buffer::Buffer;
use super::cache::{Cache, Placing};
use crate::backend::{Span, StateShape};
use crate::model::Model;

pub struct Slots {
    first_layer: usize,
    transient: bool,
    shapes: Vec<StateShape>,
    /// For each slot a buffer for each layer, or none while the slot is closed. Recurrent state is followed by
    /// its snapshot and its journal.
    buffers: Vec<Vec<Buffer<u8>>>,
    /// For each slot, the position of its snapshot.
    saved: Vec<Option<usize>>,
}

/// What a recurrent layer keeps of one slot.
pub struct Kept<'a> {
    /// The convolution's past inputs, which are `conv` floats, and then the matrices.
    pub state: &'a mut [f32],
    pub conv: usize,
    pub snapshot: &'a mut [f32],
    pub journal: &'a mut [f32],
    pub saved: Option<usize>,
}

impl Slots {
    pub fn new(model: &Model, span: &Span) -> Slots {
        Slots {
            first_layer: span.layers.start,
            transient: span.transient,
            shapes: span.shapes(model),
            buffers: Vec::new(),
            saved: Vec::new(),
        }
    }

    /// Reserves a slot's addresses, unless it has them.
    pub fn open(&mut self, slot: usize) -> Result<()> {
        if self.buffers.len() <= slot {
            self.buffers.resize_with(slot + 1, Vec::new);
            self.saved.resize(slot + 1, None);
        }
        if self.buffers[slot].is_empty() {
            let reserve = |&shape: &StateShape| match shape {
                StateShape::Attention(cache) => Buffer::new(Placing::of(cache).bytes()),
                _ => Buffer::new(2 * shape.bytes(0) + shape.journal_bytes()),
            };
            self.buffers[slot] = self.shapes.iter().map(reserve).collect::<Result<_>>()?;
        }
        Ok(())
    }

    pub fn close(&mut self, slot: usize) {
        if let Some(buffers) = self.buffers.get_mut(slot) {
            buffers.clear();
            self.saved[slot] = None;
        }
    }

    fn layer(&mut self, slot: usize, layer: usize) -> (StateShape, &mut [u8]) {
        let index = if self.transient { 0 } else { layer - self.first_layer };
        (self.shapes[index], &mut self.buffers[slot][index])
    }

    pub fn cache(&mut self, slot: usize, layer: usize) -> Cache<'_> {
        let (StateShape::Attention(shape), bytes) = self.layer(slot, layer) else {
            unreachable!("layer {layer} has no cache of its own")
        };
        Cache::new(Placing::of(shape), bytes)
    }

    pub fn recurrent(&mut self, slot: usize, layer: usize) -> Kept<'_> {
        let saved = self.saved[slot];
        let (StateShape::Recurrent { conv, matrices, .. }, bytes) = self.layer(slot, layer) else {
            unreachable!("layer {layer} is not recurrent")
        };
        let (state, rest) = bytemuck::cast_slice_mut(bytes).split_at_mut(conv + matrices);
        let (snapshot, journal) = rest.split_at_mut(conv + matrices);
        Kept { state, conv, snapshot, journal, saved }
    }

    pub fn start_anew(&mut self, slot: usize) {
        for (shape, buffer) in self.shapes.iter().zip(&mut self.buffers[slot]) {
            if shape.is_recurrent() {
                buffer[..shape.bytes(0)].fill(0);
            }
        }
    }

    /// Each layer takes its snapshot in the next pass, which has to read the state anyway.
    pub fn save(&mut self, slot: usize, position: usize) {
        self.saved[slot] = Some(position);
    }

    pub fn export(&mut self, slot: usize, layer: usize, positions: Range<usize>) -> Vec<u8> {
        match self.layer(slot, layer) {
            (shape @ StateShape::Attention(_), _) => {
                let mut state = vec![0; shape.bytes(positions.len())];
                self.cache(slot, layer).export(positions, &mut state);
                state
            }
            (shape, bytes) => bytes[..shape.bytes(0)].to_vec(),
        }
    }

    pub fn import(&mut self, slot: usize, layer: usize, positions: Range<usize>, state: &[u8]) {
        match self.layer(slot, layer) {
            (StateShape::Attention(_), _) => self.cache(slot, layer).import(positions, state),
            (shape, bytes) => bytes[..shape.bytes(0)].copy_from_slice(state),
        }
    }
}
