//! The team with its buffers, and the phases that multiply matrices.

#[cfg(test)]
mod tests;

use anyhow::Result;

use super::activations::{Activations, Cut, Scalings};
use super::adapters::Reduced;
use super::clamped::{self, clamp};
use super::kernel::{self, BAND, Band, Curve, Input, Kernels, MAX_QUERIES, MAX_TILE, Quantised, Scaling, Sums, vector};
use super::offload::{Offload, Ready};
use super::team::{Grid, Team};
use super::topology::Topology;
use super::{buffer::Buffer, cache::padded};
use crate::backend::{Accelerator, Span};
use crate::model::{Companion, Layer, Linear, Mixer, Model, Norm};

/// The widest rows that a stage's buffers must hold.
pub struct Sizes {
    pub batch: usize,
    /// The input of any matrix, and what a mixer hands to its output projection.
    pub columns: usize,
    /// The outputs of one phase of projections, side by side.
    pub projected: usize,
    /// One thread's working rows.
    pub rows: usize,
    pub row_bytes: usize,
    pub scalings: Scalings,
}

impl Sizes {
    pub fn of(model: &Model, span: &Span) -> Sizes {
        let own = Sizes::without_companion(model, span);
        let Some(Companion { model, input, .. }) = span.companion(model) else { return own };
        let other =
            Sizes::without_companion(model, &Span { layers: 0..model.layers.len(), head: true, ..span.clone() });
        Sizes {
            batch: span.batch,
            columns: own.columns.max(other.columns).max(input.weight.columns()),
            projected: own.projected.max(other.projected),
            rows: own.rows.max(other.rows),
            row_bytes: own.row_bytes.max(other.row_bytes).max(input.weight.row_bytes()),
            scalings: own.scalings.and(other.scalings).and(Scalings::of([input])),
        }
    }

    fn without_companion(model: &Model, span: &Span) -> Sizes {
        let layers = &model.layers[span.layers.clone()];
        let mut linears: Vec<_> = layers.iter().flat_map(|layer| layer.linears()).collect();
        linears.extend(layers.iter().filter_map(Layer::experts).flat_map(|experts| experts.each[0].linears()));
        linears.extend(model.head.iter().filter(|_| span.head).map(|head| &head.output));
        linears.extend(model.embedding.per_layer.iter().map(|input| &input.projection));
        let columns = linears.iter().map(|linear| linear.weight.columns()).fold(model.width, usize::max);
        let (mut projected, mut rows) = (model.width, (MAX_TILE * columns).max(model.per_layer_width()));
        for layer in layers {
            projected = projected.max(SharedRow::width(&layer.mixer.inputs())).max(clamped::spare_width(layer));
            if let Mixer::Attention(attention) = &layer.mixer {
                // Queries, their results, and the queries again as Q8_0 keys need them.
                rows = rows.max(3 * MAX_QUERIES * padded(attention.head_size, span.cache));
            }
        }
        let row_bytes = linears.iter().map(|linear| linear.weight.row_bytes()).fold(0, usize::max);
        Sizes { batch: span.batch, columns, projected, rows, row_bytes, scalings: Scalings::of(linears) }
    }
}

/// One thread's own memory.
pub struct Scratch {
    pub product: kernel::Scratch,
    pub sums: [Buffer<Sums>; 2],
    pub rows: Buffer<f32>,
}

/// Where the outputs of several matrices lie in a shared row: each starts on a band.
pub struct SharedRow;

impl SharedRow {
    pub fn start(linears: &[&Linear], index: usize) -> usize {
        linears[..index].iter().map(|linear| linear.weight.rows().next_multiple_of(BAND)).sum()
    }

    pub fn width(linears: &[&Linear]) -> usize {
        SharedRow::start(linears, linears.len() - 1) + linears[linears.len() - 1].weight.rows()
    }
}

pub struct Workspace {
    pub kernels: &'static dyn Kernels,
    pub team: Team<Scratch>,
    /// What the next product multiplies.
    pub input: Activations,
    pub spare: Activations,
    pub offload: Offload,
    reduced: Reduced,
}

impl Workspace {
    pub fn new(kernels: &'static dyn Kernels, sizes: &Sizes, threads: usize, topology: &Topology) -> Result<Workspace> {
        let sums = || Buffer::new(sizes.batch + MAX_TILE);
        let scratch = |_| {
            let product = kernel::Scratch::new(sizes.columns, sizes.row_bytes)?;
            Ok(Scratch { product, sums: [sums()?, sums()?], rows: Buffer::new(sizes.rows)? })
        };
        let team = Team::new((0..threads).map(scratch).collect::<Result<_>>()?, |thread| topology.cores_for(thread));
        let activations = || Activations::new(sizes.batch, sizes.columns);
        Ok(Workspace {
            kernels,
            team,
            input: activations()?,
            spare: activations()?,
            offload: Offload::default(),
            reduced: Reduced::default(),
        })
    }

    /// The most that one for `sizes` can come to hold.
    pub fn bytes(sizes: &Sizes, threads: usize) -> usize {
        // What a worker's stack comes to.
        const STACK: usize = 64 << 10;
        let sums = 2 * (sizes.batch + MAX_TILE) * size_of::<Sums>();
        let thread =
            STACK + kernel::Scratch::bytes(sizes.columns, sizes.row_bytes) + sums + sizes.rows * size_of::<f32>();
        threads * thread + 2 * Activations::bytes(sizes.batch, sizes.columns, sizes.scalings)
    }

    pub fn attach(&mut self, accelerator: Box<dyn Accelerator>) {
        self.offload.accelerator = Some(accelerator);
        (self.input.always_floats, self.spare.always_floats) = (true, true);
    }

    /// Makes `values`, a row for each token and normalised if there is a norm, the input of `readers`, which
    /// must clamp it alike.
    pub fn load(&mut self, values: &[f32], norm: Option<&Norm>, readers: &[&Linear]) {
        let (kernels, columns) = (self.kernels, readers[0].weight.columns());
        let bounds = readers[0].clamps.input;
        let (writer, grids) = self.input.prepare(kernels, values.len() / columns, readers, Cut::Tokens);
        self.team.for_each(grids, |part, scratch| {
            let values = &values[part.0.rows().start * columns..part.0.rows().end * columns];
            if norm.is_none() && bounds.is_none() {
                return writer.write(part, values, columns);
            }
            let rows = &mut scratch.rows[..values.len()];
            rows.copy_from_slice(values);
            if let Some(norm) = norm {
                rows.chunks_exact_mut(columns).for_each(|row| kernels.normalise(norm, row));
            }
            clamp(rows, bounds);
            writer.write(part, rows, columns);
        });
    }

    /// Multiplies the input by each of `linears`, in one phase. Returns the rows written, laid out as [`SharedRow`] says.
    pub fn project<'a>(&mut self, linears: &[&Linear], out: &'a mut [f32]) -> &'a mut [f32] {
        let (kernels, input, width) = (self.kernels, self.input.input(), SharedRow::width(linears));
        let out = &mut out[..input.tokens * width];
        let ready = self.offload.multiply(linears.iter().copied(), input);
        let ready = ready.with(self.reduced.fill(kernels, &mut self.team, linears.iter().copied(), input));
        self.team.for_each(Grid::columns(out, width, BAND), |mut tile, Scratch { product, sums, .. }| {
            let (mut index, mut band) = (0, tile.columns().start / BAND);
            while let Some(later) = band.checked_sub(linears[index].weight.rows().div_ceil(BAND)) {
                (index, band) = (index + 1, later);
            }
            let sums = multiply(kernels, linears[index], Band::new(band), &input, ready, product, &mut sums[0]);
            for ((_, row), sums) in tile.each_row().zip(sums) {
                match <&mut Sums>::try_from(&mut *row) {
                    Ok(whole) => *whole = *sums,
                    Err(_) => row.copy_from_slice(&sums[..row.len()]),
                }
            }
        });
        out
    }

    /// The input's one row, as `reader` multiplies it.
    pub fn loaded(&self, reader: &Linear) -> impl Iterator<Item = f32> {
        let input = self.input.input();
        let kind = reader.weight.kind();
        let columns = reader.weight.columns();
        let (floats, groups) = if kind.is_float() { (columns, 0) } else { (0, columns / BAND) };
        let rounded = input.quantised[Scaling::of(kind) as usize][..groups].iter().flat_map(Quantised::values);
        input.floats[..floats].iter().copied().chain(rounded)
    }

    /// Multiplies the input's one row by some rows of `linear`, to the bits that `project` gives.
    pub fn project_rows(&mut self, linear: &Linear, rows: &[u32], out: &mut [f32]) {
        if rows.is_empty() {
            return;
        }
        let kernels = self.kernels;
        let input = self.input.input();
        self.team.for_each(Grid::columns(out, rows.len(), BAND), |mut tile, Scratch { product, sums, .. }| {
            let rows = &rows[tile.columns()];
            kernels.product_of_rows(&linear.weight, rows, &input, product, &mut sums[0]);
            for ((out, sum), &row) in tile.row(0).iter_mut().zip(sums[0][0]).zip(rows) {
                *out = linear.bias.as_ref().map_or(sum, |bias| sum + bias[row as usize]);
            }
        });
    }

    /// Replaces the input `x` by `curve(first(x)) * factor`, as the input of `reader`. The wide
    /// rows in between never leave the cache as floats.
    pub fn gate(&mut self, first: &Linear, curve: Curve, factor: Factor, reader: &Linear) {
        let (kernels, input) = (self.kernels, self.input.input());
        let second = if let Factor::Product(second) = factor { Some(second) } else { None };
        let linears = [first].into_iter().chain(second);
        let ready = self.offload.multiply(linears.clone(), input);
        let ready = ready.with(self.reduced.fill(kernels, &mut self.team, linears, input));
        let (writer, grids) = self.spare.prepare(kernels, input.tokens, &[reader], Cut::Bands);
        self.team.for_each(grids, |part, Scratch { product, sums: [sums, factors], .. }| {
            let (columns, band) = (part.0.columns(), part.0.columns().start / BAND);
            let first_band = second.map_or(Band::new(band), |second| Band::new(band).followed_by(&second.weight, band));
            let sums = multiply(kernels, first, first_band, &input, ready, product, sums);
            kernels.activate(curve, sums.as_flattened_mut());
            match factor {
                Factor::One => {}
                Factor::Product(second) => {
                    let second_band = Band::new(band).followed_by(&first.weight, band + 1);
                    let factors = multiply(kernels, second, second_band, &input, ready, product, factors);
                    vector::multiply(sums.as_flattened_mut(), factors.as_flattened());
                }
                Factor::Rows { values, stride } => {
                    for (sums, row) in sums.iter_mut().zip(values.chunks(stride)) {
                        vector::multiply(sums, &row[columns.clone()]);
                    }
                }
            }
            clamp(sums.as_flattened_mut(), reader.clamps.input);
            writer.write(part, sums.as_flattened(), BAND);
        });
        self.spare.finish_bands(kernels, reader, &mut self.team);
        std::mem::swap(&mut self.input, &mut self.spare);
    }

    /// Runs `work` on each row of `table`, with the row's number and a thread's working rows.
    pub fn each_row(&mut self, table: &mut [f32], columns: usize, work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync) {
        self.team.for_each(Grid::rows(table, columns, MAX_TILE), |mut tile, scratch| {
            tile.each_row().for_each(|(index, row)| work(index, row, &mut scratch.rows));
        });
    }
}

#[derive(Clone, Copy)]
pub enum Factor<'a> {
    One,
    /// Another matrix times the same input.
    Product(&'a Linear),
    /// A row for each token.
    Rows {
        values: &'a [f32],
        stride: usize,
    },
}

/// One band of `linear`, bias included, for each token.
pub fn multiply<'a>(
    kernels: &dyn Kernels,
    linear: &Linear,
    band: Band,
    input: &Input,
    ready: Ready,
    scratch: &mut kernel::Scratch,
    sums: &'a mut [Sums],
) -> &'a mut [Sums] {
    if !ready.fill(linear, band.index, sums) {
        kernels.product(&linear.weight, band, input, scratch, sums);
    }
    let sums = &mut sums[..input.tokens];
    ready.reduced.add(kernels, linear, band.index, scratch, sums);
    if let Some(bias) = &linear.bias {
        sums.iter_mut().for_each(|sums| vector::add(sums, &bias[band.index * BAND..]));
    }
    clamp(sums.as_flattened_mut(), linear.clamps.output);
    sums
}
