//! The phases of an attention layer between its projections.

use anyhow::Result;
use half::f16;

use super::buffer::Buffer;
use super::cache::{Cache, padded};
use super::kernel::{Curve, Kernels, MAX_QUERIES, vector};
use super::team::Grid;
use super::workspace::Workspace;
use crate::backend::Span;
use crate::model::{Attention, KeyValue, Model, Norm, Pairing};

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

/// The cosines and sines of one batch's positions, for one of the model's rotations.
pub struct Angles {
    pairing: Pairing,
    frequencies: Vec<f64>,
    magnitude: f32,
    first: usize,
    table: Buffer<f32>,
}

impl Angles {
    pub fn all(model: &Model, span: &Span) -> Result<Vec<Angles>> {
        let angles = |rope: &crate::model::Rope| {
            let frequencies = rope.frequencies_for(span.context).to_vec();
            let table = Buffer::new(span.batch * 2 * frequencies.len())?;
            Ok(Angles { pairing: rope.pairing, frequencies, magnitude: rope.magnitude, first: 0, table })
        };
        model.ropes.iter().map(angles).collect()
    }

    pub fn fill(&mut self, workspace: &mut Workspace, position: usize, tokens: usize) {
        let (frequencies, magnitude, pairs) = (&self.frequencies, self.magnitude, self.frequencies.len());
        self.first = position;
        workspace.each_row(&mut self.table[..tokens * 2 * pairs], (2 * pairs).max(1), |token, row, _| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = ((position + token) as f64 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = (cos as f32 * magnitude, sin as f32 * magnitude);
            }
        });
    }
}

/// An attention layer at work on consecutive tokens.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub attention: &'a Attention,
    pub angles: Option<&'a Angles>,
    pub position: usize,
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
        let (kernels, size, shape) = (workspace.kernels, self.attention.head_size, cache.shape);
        workspace.team.for_each(cache.heads(1), |mut tile, scratch| {
            let (head, (row, rest)) = (tile.rows().start, scratch.rows.split_at_mut(size));
            let (memory, key) = (tile.row(head), &mut bytemuck::cast_slice_mut::<f32, f16>(rest)[..size]);
            for token in 0..keys.tokens() {
                let position = self.position + token;
                prepare(kernels, keys.get(token, head * size, size), own.key_norm.as_ref(), row);
                self.rotate(position, row);
                kernels.narrow(row, key);
                shape.put_key(memory, position, key);
                prepare(kernels, values.get(token, head * size, size), own.value_norm.as_ref(), row);
                kernels.narrow(row, &mut memory[shape.value(position)]);
            }
        });
    }

    /// Writes a row of all heads' results for each token.
    pub fn attend(self, workspace: &mut Workspace, queries: Columns, cache: &Cache, out: &mut [f32]) {
        let Attention { heads, kv_heads, head_size: size, gated, window, scale, .. } = *self.attention;
        let (kernels, stride) = (workspace.kernels, if gated { 2 * size } else { size });
        let (tile_tokens, tile_heads) = self.tile(queries.tokens(), workspace.team.threads());
        workspace.team.for_each(Grid::new(out, heads * size, tile_tokens, tile_heads * size), |mut tile, scratch| {
            let (first_token, first_head) = (tile.rows().start, tile.columns().start / size);
            let count = tile.rows().len() * tile_heads;
            let (prepared, results) = scratch.rows[..2 * count * padded(size)].split_at_mut(count * padded(size));
            let place = |query: usize| (first_token + query / tile_heads, first_head + query % tile_heads);
            let mut visible = [const { 0..0 }; MAX_QUERIES];
            for (query, row) in prepared.chunks_exact_mut(padded(size)).enumerate() {
                let ((token, head), (row, padding)) = (place(query), row.split_at_mut(size));
                let end = self.position + token + 1;
                prepare(kernels, queries.get(token, head * stride, size), self.attention.query_norm.as_ref(), row);
                self.rotate(end - 1, row);
                vector::scale(row, scale);
                padding.fill(0.0);
                visible[query] = window.map_or(0, |window| end.saturating_sub(window))..end;
            }
            kernels.attend(cache.head(first_head / (heads / kv_heads)), prepared, &visible[..count], results);
            for (query, result) in results.chunks_exact(padded(size)).enumerate() {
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

    /// Tokens and heads in one part: as many queries as can share a cache while every thread has work.
    fn tile(self, tokens: usize, threads: usize) -> (usize, usize) {
        let (heads, group) = (self.attention.heads, self.attention.heads / self.attention.kv_heads);
        let shares = (1..=group.min(MAX_QUERIES)).rev().filter(|&share| group.is_multiple_of(share));
        let mut tiles = shares.map(|share| (MAX_QUERIES / share, share));
        tiles.find(|&(rows, share)| tokens.div_ceil(rows) * (heads / share) >= threads).unwrap_or((MAX_QUERIES, 1))
    }

    fn rotate(self, position: usize, head: &mut [f32]) {
        if let Some(angles) = self.angles {
            let len = 2 * angles.frequencies.len();
            vector::rotate(angles.pairing, &angles.table[(position - angles.first) * len..][..len], head);
        }
    }
}

fn prepare(kernels: &dyn Kernels, head: &[f32], norm: Option<&Norm>, out: &mut [f32]) {
    out.copy_from_slice(head);
    if let Some(norm) = norm {
        kernels.normalise(norm, out);
    }
}
