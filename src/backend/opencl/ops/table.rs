//! What the mixers need to know of each row, as `kernels/include/bundle.cl` reads it.

use std::f64::consts::TAU;
use std::sync::Arc;

use anyhow::Result;

use crate::backend::opencl::buffer::{Buffer, Transfers};
use crate::backend::opencl::context::Context;
use crate::backend::{FEW_ROWS, Row, Segment};
use crate::model::{Pairing, Rope};

/// A row's values before its rotations.
const PLACES: usize = 3;

pub struct Table {
    /// The segments lie side by side in one cache, each row in the place of its number.
    pub packed: bool,
    pub buffer: Buffer,
    /// Values for each row.
    pub stride: usize,
    /// For each of the model's ropes.
    pub rotations: Vec<Rotation>,
    /// Of all the ropes, one after another.
    pairs: Vec<Pair>,
    values: Vec<u32>,
}

/// Where a rope's cosines and sines start in a row, and what they turn.
#[derive(Clone, Copy, Default)]
pub struct Rotation {
    pub at: usize,
    pub pairs: usize,
    /// As `kernels/include/heads.cl` has it.
    pub halves: usize,
}

struct Pair {
    axis: usize,
    /// A 64-bit fraction of a turn, so that whole turns wrap away with no loss of precision.
    step: u64,
    magnitude: f32,
}

impl Table {
    /// For passes of up to `rows` rows, in a run of this `context_length`.
    pub fn new(context: &Arc<Context>, ropes: &[Rope], context_length: usize, rows: usize) -> Result<Table> {
        let mut rotations = Vec::new();
        let mut pairs = Vec::new();
        for rope in ropes {
            let frequencies = rope.frequencies_for(context_length);
            let halves = if rope.pairing == Pairing::Halves { rope.parts() } else { 0 };
            rotations.push(Rotation { at: PLACES + 2 * pairs.len(), pairs: frequencies.len(), halves });
            pairs.extend(frequencies.iter().enumerate().map(|(pair, radians)| Pair {
                axis: rope.axis(pair),
                step: ((radians / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64,
                magnitude: rope.magnitude,
            }));
        }
        let stride = PLACES + 2 * pairs.len();
        let buffer = Buffer::new(context, rows * stride * size_of::<u32>())?;
        Ok(Table { packed: false, buffer, stride, rotations, pairs, values: Vec::with_capacity(FEW_ROWS * stride) })
    }

    /// Queues the table for a batch.
    pub fn write<'a>(&'a mut self, transfers: &Transfers<'a>, segments: &[Segment], rows: &[Row]) -> Result<()> {
        self.values.clear();
        for segment in segments {
            let origin = if self.packed { segment.rows.start } else { 0 };
            for (place, row) in (origin + segment.position..).zip(&rows[segment.rows.clone()]) {
                let horizon = if segment.two_way { origin + segment.end() } else { place + 1 };
                self.values.extend([place, origin, horizon].map(|place| place as u32));
                for pair in &self.pairs {
                    let fraction = pair.step.wrapping_mul(row.rotary[pair.axis].into()) as i64;
                    let (sin, cos) = ((fraction as f64 * (TAU / 2f64.powi(64))) as f32).sin_cos();
                    self.values.extend([(cos * pair.magnitude).to_bits(), (sin * pair.magnitude).to_bits()]);
                }
            }
        }
        transfers.write(&self.buffer, 0, &self.values)
    }
}
