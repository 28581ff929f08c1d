//! What one layer remembers of one sequence.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result};

use crate::backend::opencl::buffer::{Buffer, Rows, Transfers};
use crate::backend::opencl::context::Context;
use crate::backend::{CacheShape, CacheType, KEYS, Segment, StateShape, VALUES};
use crate::quant::{GROUP, Type};

/// A cache grows by this many places at a time.
const GROWTH: usize = 256;
/// The bytes of a Q8_0 block's scale.
const SCALE: usize = 2;

pub struct State {
    shape: StateShape,
    /// The keys and the values, laid out as `kernels/include/heads.cl` says; or the convolution's past inputs and the
    /// delta net's matrices.
    pub buffers: Option<[Buffer; 2]>,
    snapshot: Option<[Buffer; 2]>,
    /// The snapshot's position, and the projections of the rows from there on.
    journal: Option<(usize, Buffer)>,
}

impl State {
    /// It takes no memory yet.
    pub fn new(shape: StateShape) -> State {
        State { shape, buffers: None, snapshot: None, journal: None }
    }

    /// The size of each buffer when it holds the places before `end`.
    pub fn sizes(shape: StateShape, end: usize) -> [usize; 2] {
        match shape {
            StateShape::Shared => [0; 2],
            StateShape::Attention(cache) => {
                let places = end.next_multiple_of(GROWTH).min(cache.capacity);
                [KEYS, VALUES].map(|side| places.saturating_mul(place_bytes(cache, side)))
            }
            StateShape::Recurrent { conv, matrices, .. } => [conv, matrices].map(|floats| floats * size_of::<f32>()),
        }
    }

    /// Makes room for the places before `end`. A ring goes round only at its full size, so growing moves no place.
    pub fn reserve(&mut self, context: &Arc<Context>, end: usize) -> Result<&[Buffer; 2]> {
        let sizes = State::sizes(self.shape, end);
        if self.buffers.as_ref().is_none_or(|[former, _]| former.bytes() < sizes[0]) {
            let new = if self.shape.is_recurrent() { Buffer::zeroed } else { Buffer::new };
            let grown = [new(context, sizes[0])?, new(context, sizes[1])?];
            if let Some(old) = &self.buffers {
                copy(old, &grown)?;
                // Or else every layer's old buffers would still be there when the last one grows.
                context.finish()?;
            }
            self.buffers = Some(grown);
        }
        Ok(self.buffers.as_ref().expect("they were just made"))
    }

    pub fn save(&mut self, context: &Arc<Context>, position: usize) -> Result<()> {
        if !self.shape.is_recurrent() {
            return Ok(());
        }
        let journal = match self.journal.take() {
            Some((_, journal)) => journal,
            None => Buffer::new(context, self.shape.journal_bytes())?,
        };
        self.journal = Some((position, journal));
        let Some(buffers) = &self.buffers else { return Ok(()) };
        let snapshot = match self.snapshot.take() {
            Some(snapshot) => snapshot,
            None => [Buffer::new(context, buffers[0].bytes())?, Buffer::new(context, buffers[1].bytes())?],
        };
        copy(buffers, self.snapshot.insert(snapshot))
    }

    pub fn restore(&self) -> Result<()> {
        self.snapshot.as_ref().zip(self.buffers.as_ref()).map_or(Ok(()), |(snapshot, buffers)| copy(snapshot, buffers))
    }

    /// Copies the segment's rows of `projected` into the journal, as far as that reaches.
    pub fn record(&self, segment: &Segment, projected: &Rows) -> Result<()> {
        let Some((saved, journal)) = &self.journal else { return Ok(()) };
        let bytes = |rows| Rows::bytes(rows, projected.width);
        let rows = bytes(segment.rows.start)..bytes(segment.rows.start + segment.journalled(*saved));
        journal.copy_part(bytes(segment.position.saturating_sub(*saved)), &projected.buffer, rows)
    }

    /// The reverse of `record`.
    pub fn recall(&self, segment: &Segment, projected: &Rows) -> Result<()> {
        let (saved, journal) = self.journal.as_ref().context("the layer has no snapshot")?;
        let bytes = |rows| Rows::bytes(rows, projected.width);
        let rows = bytes(segment.position - saved)..bytes(segment.end() - saved);
        projected.buffer.copy_part(bytes(segment.rows.start), journal, rows)
    }

    /// In the form that [`StateShape::bytes`] describes.
    pub fn export(&mut self, context: &Arc<Context>, positions: Range<usize>) -> Result<Vec<u8>> {
        let pieces = self.pieces(&positions);
        let mut bytes = vec![0; pieces.iter().map(|(_, range)| range.len()).sum()];
        let buffers = self.reserve(context, positions.end)?;
        let mut rest = &mut bytes[..];
        Transfers::run(context, |transfers| {
            pieces.into_iter().try_for_each(|(which, range)| {
                transfers.read(&buffers[which], range.start, rest.split_off_mut(..range.len()).unwrap_or_default())
            })
        })?;
        let Some(cache) = self.rearranged() else { return Ok(bytes) };
        let mut state = vec![0; self.shape.bytes(positions.len())];
        each_run(cache, positions.len(), |exported, held| state[exported].copy_from_slice(&bytes[held]));
        Ok(state)
    }

    pub fn import(&mut self, context: &Arc<Context>, positions: Range<usize>, state: &[u8]) -> Result<()> {
        let rearranged = self.rearranged().map(|cache| {
            let mut bytes = vec![0; positions.len() * (place_bytes(cache, KEYS) + place_bytes(cache, VALUES))];
            each_run(cache, positions.len(), |exported, held| bytes[held].copy_from_slice(&state[exported]));
            bytes
        });
        let mut rest = rearranged.as_deref().unwrap_or(state);
        let pieces = self.pieces(&positions);
        let buffers = self.reserve(context, positions.end)?;
        Transfers::run(context, |transfers| {
            pieces.into_iter().try_for_each(|(which, range)| {
                transfers.write(&buffers[which], range.start, rest.split_off(..range.len()).unwrap_or_default())
            })
        })
    }

    /// Which bytes of which buffer make up the exported form, in order.
    fn pieces(&self, positions: &Range<usize>) -> Vec<(usize, Range<usize>)> {
        let StateShape::Attention(cache) = self.shape else {
            return State::sizes(self.shape, 0).into_iter().map(|size| 0..size).enumerate().collect();
        };
        let start = positions.start % cache.capacity;
        let before_the_turn = positions.len().min(cache.capacity - start);
        let places = [start..start + before_the_turn, 0..positions.len() - before_the_turn];
        let of_side = |side| {
            let bytes = place_bytes(cache, side);
            places.clone().map(|places| (side, places.start * bytes..places.end * bytes))
        };
        [KEYS, VALUES].map(of_side).concat()
    }

    /// The cache, if its heads have another form on the device than when exported.
    fn rearranged(&self) -> Option<CacheShape> {
        let StateShape::Attention(cache) = self.shape else { return None };
        (cache.types != [CacheType::F16; 2] || padded(cache) > cache.head_size).then_some(cache)
    }
}

/// A head's length on the device.
fn padded(cache: CacheShape) -> usize {
    cache.head_size.next_multiple_of(8)
}

fn held_head_bytes(cache: CacheShape, side: usize) -> usize {
    match cache.types[side] {
        CacheType::F16 => CacheType::F16.bytes(padded(cache)),
        CacheType::Q8_0 => (padded(cache) + SCALE * cache.head_size.div_ceil(GROUP)).next_multiple_of(4),
    }
}

fn place_bytes(cache: CacheShape, side: usize) -> usize {
    cache.heads * held_head_bytes(cache, side)
}

/// Shows `run` where each run of bytes lies in the exported state of so many positions, and where in the device's.
fn each_run(cache: CacheShape, positions: usize, mut run: impl FnMut(Range<usize>, Range<usize>)) {
    let mut exported = 0;
    let mut held = 0;
    for side in [KEYS, VALUES].into_iter().flat_map(|side| std::iter::repeat_n(side, positions * cache.heads)) {
        let mut within_head = |from, to, len| run(exported + from..exported + from + len, held + to..held + to + len);
        match cache.types[side] {
            CacheType::F16 => within_head(0, 0, cache.head_bytes(side)),
            CacheType::Q8_0 => {
                for g in 0..cache.head_size.div_ceil(GROUP) {
                    let block = g * Type::Q8_0.block_bytes();
                    within_head(block, padded(cache) + g * SCALE, SCALE);
                    within_head(block + SCALE, g * GROUP, GROUP.min(cache.head_size - g * GROUP));
                }
            }
        }
        exported += cache.head_bytes(side);
        held += held_head_bytes(cache, side);
    }
}

fn copy(from: &[Buffer; 2], to: &[Buffer; 2]) -> Result<()> {
    to.iter().zip(from).try_for_each(|(to, from)| to.copy_from(from))
}
