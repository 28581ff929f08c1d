//! The phases of an attention layer between its projections.

use std::ops::Range;

use anyhow::Result;

use super::buffer::Buffer;
use super::cache::Cache;
use super::kernel::{Curve, Kernels, MAX_QUERIES, Queries, vector};
use super::packing::Spot;
use super::team::Grid;
use super::workspace::Workspace;
use crate::backend::{KEYS, Row, Segment, Span, VALUES};
use crate::model::{Attention, KeyValue, Model, Norm, Pairing, Rope};

/// Some columns of the projected rows.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub rows: &'a [f32],
    pub stride: usize,
    pub start: usize,
}

impl<'a> Columns<'a> {
    pub fn tokens(self) -> usize {
        self.rows.len() / self.stride
    }

    pub fn get(self, token: usize, at: usize, len: usize) -> &'a [f32] {
        &self.rows[token * self.stride + self.start + at..][..len]
    }
}

/// The cosines and sines of one batch's rows, for one of the model's rotations.
pub struct Angles {
    pairing: Pairing,
    /// Each pair's frequency, and which of a row's positions turns it.
    pairs: Vec<(f64, usize)>,
    magnitude: f32,
    /// The pairs of each part of a head, whose cosines and then sines lie together.
    part: usize,
    table: Buffer<f32>,
}

impl Angles {
    pub fn all(model: &Model, span: &Span) -> Result<Vec<Angles>> {
        let angles = |rope: &Rope| {
            let frequencies = rope.frequencies_for(span.context).iter().enumerate();
            let pairs: Vec<_> = frequencies.map(|(pair, &frequency)| (frequency, rope.axis(pair))).collect();
            let table = Buffer::new(span.batch * 2 * pairs.len())?;
            Ok(Angles {
                pairing: rope.pairing,
                part: pairs.len() / rope.parts(),
                pairs,
                magnitude: rope.magnitude,
                table,
            })
        };
        model.ropes.iter().map(angles).collect()
    }

    pub fn fill(&mut self, workspace: &mut Workspace, rows: &[Row]) {
        let Angles { pairs, magnitude, part, table, .. } = self;
        workspace.each_row(&mut table[..rows.len() * 2 * pairs.len()], (2 * pairs.len()).max(1), |index, row, _| {
            for (pair, &(frequency, axis)) in pairs.iter().enumerate() {
                let (sin, cos) = (f64::from(rows[index].rotary[axis]) * frequency).sin_cos();
                let at = pair + pair / *part * *part;
                row[at] = cos as f32 * *magnitude;
                row[at + *part] = sin as f32 * *magnitude;
            }
        });
    }
}

/// An attention layer at work on one segment.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub attention: &'a Attention,
    pub angles: Option<&'a Angles>,
    pub segment: &'a Segment,
    /// One for each row, if the segment stands for several that are packed into the cache.
    pub spots: Option<&'a [Spot]>,
}

impl Step<'_> {
    /// Normalises and rotates the keys, and puts them and the values in the cache.
    pub fn remember(
        self,
        workspace: &mut Workspace,
        own: &KeyValue,
        keys: Columns,
        values: Columns,
        cache: &mut Cache,
    ) {
        let kernels = workspace.kernels;
        let size = self.attention.head_size;
        let placing = cache.placing;
        workspace.team.for_each(cache.heads(), |mut tile, scratch| {
            let head = tile.rows().start;
            let memory = tile.row(head);
            let (row, rest) = scratch.rows.split_at_mut(placing.size);
            let encoded = bytemuck::cast_slice_mut(rest);
            for token in 0..keys.tokens() {
                for (side, columns, norm) in [(KEYS, keys, &own.key_norm), (VALUES, values, &own.value_norm)] {
                    let row = &mut row[..size];
                    prepare(kernels, columns.get(token, head * size, size), norm.as_ref(), row);
                    if side == KEYS {
                        self.rotate(token, row);
                    }
                    kernels.encode(placing.shape.types[side], row, &mut encoded[..placing.shape.head_bytes(side)]);
                    placing.put(memory, side, self.place(token), encoded);
                }
            }
        });
    }

    /// Writes a row of all heads' results for each token.
    pub fn attend(self, workspace: &mut Workspace, queries: Columns, cache: &Cache, out: &mut [f32]) {
        let Attention { heads, kv_heads, head_size: size, gated, scale, ref tweaks, .. } = *self.attention;
        let (kernels, stride) = (workspace.kernels, if gated { 2 * size } else { size });
        let padded = cache.placing.size;
        let (tile_tokens, tile_heads) = self.tile(queries.tokens(), workspace.team.threads());
        workspace.team.for_each(Grid::new(out, heads * size, tile_tokens, tile_heads * size), |mut tile, scratch| {
            let (first_token, first_head) = (tile.rows().start, tile.columns().start / size);
            let count = tile.rows().len() * tile_heads;
            let (prepared, rest) = scratch.rows.split_at_mut(count * padded);
            let (results, spare) = rest.split_at_mut(count * padded);
            let place = |query: usize| (first_token + query / tile_heads, first_head + query % tile_heads);
            let mut visible = [const { 0..0 }; MAX_QUERIES];
            let mut sinks = [0.0; MAX_QUERIES];
            for (query, row) in prepared.chunks_exact_mut(padded).enumerate() {
                let ((token, head), (row, padding)) = (place(query), row.split_at_mut(size));
                prepare(kernels, queries.get(token, head * stride, size), self.attention.query_norm.as_ref(), row);
                self.rotate(token, row);
                let temperature = tweaks.temperature.map_or(1.0, |temperature| temperature.at(self.position(token)));
                vector::scale(row, scale * temperature);
                sinks[query] = tweaks.sinks.as_ref().map_or(0.0, |sinks| sinks[head]);
                padding.fill(0.0);
                visible[query] = self.visible(token);
            }
            let mut floats = 0..0;
            // What lies between packed segments is stale, and must not be read.
            for visible in visible[..count].chunk_by(|earlier, later| later.start < earlier.end) {
                floats = floats.end..floats.end + visible.len() * padded;
                let sinks = tweaks.sinks.as_ref().map(|_| &sinks[floats.start / padded..floats.end / padded]);
                let ready = Queries { floats: &prepared[floats.clone()], visible, sinks, soft_cap: tweaks.soft_cap };
                kernels.attend(cache.head(first_head / (heads / kv_heads)), ready, spare, &mut results[floats.clone()]);
            }
            for (query, result) in results.chunks_exact(padded).enumerate() {
                let (token, head) = place(query);
                let out = &mut tile.row(token)[(head - first_head) * size..][..size];
                if gated {
                    out.copy_from_slice(queries.get(token, head * stride + size, size));
                    kernels.activate(Curve::Sigmoid, out);
                    vector::multiply(out, result);
                } else {
                    out.copy_from_slice(&result[..size]);
                }
            }
        });
    }

    fn place(self, token: usize) -> usize {
        self.spots.map_or(self.segment.position + token, |spots| spots[token].place)
    }

    /// In its own sequence.
    fn position(self, token: usize) -> usize {
        self.place(token) - self.spots.map_or(0, |spots| spots[token].sight.start)
    }

    fn visible(self, token: usize) -> Range<usize> {
        let place = self.place(token);
        let reach = self.attention.window.map_or(usize::MAX, |window| window - 1);
        let oldest = place.saturating_sub(reach);
        match self.spots.map(|spots| &spots[token].sight) {
            Some(sight) => sight.start.max(oldest)..sight.end.min((place + 1).saturating_add(reach)),
            None if self.segment.two_way && !self.attention.always_causal => oldest..self.segment.end(),
            None => oldest..place + 1,
        }
    }

    /// Tokens and heads in one part: as many queries as can share a cache while every thread has work.
    fn tile(self, tokens: usize, threads: usize) -> (usize, usize) {
        let (heads, group) = (self.attention.heads, self.attention.heads / self.attention.kv_heads);
        let shares = (1..=group.min(MAX_QUERIES)).rev().filter(|&share| group.is_multiple_of(share));
        let mut tiles = shares.map(|share| (MAX_QUERIES / share, share));
        tiles.find(|&(rows, share)| tokens.div_ceil(rows) * (heads / share) >= threads).unwrap_or((MAX_QUERIES, 1))
    }

    fn rotate(self, token: usize, head: &mut [f32]) {
        if let Some(angles) = self.angles {
            let len = 2 * angles.pairs.len();
            let row = &angles.table[(self.segment.rows.start + token) * len..][..len];
            for (turns, part) in row.chunks(2 * angles.part).zip(head.chunks_mut(2 * angles.part)) {
                vector::rotate(angles.pairing, turns, part);
            }
        }
    }
}

fn prepare(kernels: &dyn Kernels, head: &[f32], norm: Option<&Norm>, out: &mut [f32]) {
    out.copy_from_slice(head);
    if let Some(norm) = norm {
        kernels.normalise(norm, out);
    }
}
