//! The input of a matrix product, kept in the forms that its matrices need.

use anyhow::Result;
use arrayvec::ArrayVec;

use super::buffer::Buffer;
use super::kernel::{BAND, Input, Kernels, MAX_TILE, Quantised, Scaling};
use super::team::{Grid, MOST_IN_SERIES, Series, Team, Tile};
use crate::model::Linear;
use crate::quant::GROUP;

const FORMS: usize = Scaling::ALL.len();

pub struct Activations {
    floats: Buffer<f32>,
    /// One for each [`Scaling`]: matrices that share an input may differ in it.
    quantised: [Buffer<Quantised>; FORMS],
    tokens: usize,
    capacity: usize,
    /// Changes whenever the buffers are given out to be written.
    filling: u64,
    /// An accelerator reads floats, whatever the format of its matrices.
    pub always_floats: bool,
}

/// The forms that some matrices read, as a bit for each [`Scaling`].
#[derive(Clone, Copy, Default)]
pub struct Scalings(u8);

impl Scalings {
    pub fn of<'a>(readers: impl IntoIterator<Item = &'a Linear>) -> Scalings {
        Scalings(readers.into_iter().filter_map(scaling).fold(0, |bits, scaling| bits | 1 << scaling as u8))
    }

    pub fn and(self, others: Scalings) -> Scalings {
        Scalings(self.0 | others.0)
    }
}

/// Consecutive rows that are an input by themselves, as each expert's are.
#[derive(Clone, Copy)]
pub struct Run {
    pub first: usize,
    pub tokens: usize,
}

impl Run {
    /// It takes whole tiles.
    pub fn rows(self, kernels: &dyn Kernels) -> usize {
        self.tokens.next_multiple_of(kernels.tile(self.tokens))
    }
}

/// How threads share the filling.
#[derive(Clone, Copy)]
pub enum Cut {
    Tokens,
    /// A band is too short for a scale by block, so [`Activations::finish_bands`] must follow.
    Bands,
}

pub type Grids<'a> = (Grid<'a, f32>, [Grid<'a, Quantised>; FORMS]);
type Part<'a> = (Tile<'a, f32>, [Tile<'a, Quantised>; FORMS]);

impl Activations {
    pub fn new(batch: usize, columns: usize) -> Result<Activations> {
        let capacity = batch + MAX_TILE;
        let quantised = || Buffer::new(capacity * columns.div_ceil(GROUP));
        let quantised = [quantised()?, quantised()?, quantised()?];
        Ok(Activations {
            floats: Buffer::new(capacity * columns)?,
            quantised,
            tokens: 0,
            capacity,
            filling: 0,
            always_floats: false,
        })
    }

    /// A form that no matrix reads is never touched, so only the `scalings` in use count.
    pub fn bytes(batch: usize, columns: usize, scalings: Scalings) -> usize {
        let forms = scalings.0.count_ones() as usize;
        (batch + MAX_TILE) * (forms * columns.div_ceil(GROUP) * size_of::<Quantised>() + columns * size_of::<f32>())
    }

    pub fn input(&self) -> Input<'_> {
        self.input_of(Run { first: 0, tokens: self.tokens }, 0)
    }

    /// The most rows that runs can take together.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn input_of(&self, run: Run, columns: usize) -> Input<'_> {
        let quantised = self.quantised.each_ref().map(|all| &all[run.first * columns.div_ceil(GROUP)..]);
        Input { tokens: run.tokens, floats: &self.floats[run.first * columns..], quantised, filling: self.filling }
    }

    /// Makes room for `tokens` rows that `readers` will multiply. The writer fills one part of the grids.
    pub fn prepare(
        &mut self,
        kernels: &'static dyn Kernels,
        tokens: usize,
        readers: &[&Linear],
        cut: Cut,
    ) -> (Writer, Grids<'_>) {
        self.tokens = tokens;
        let writer = self.writer(kernels, tokens, readers, cut);
        (writer, self.room().take(kernels, tokens, readers[0].weight.columns(), cut))
    }

    /// As `prepare`, for runs that follow each other from row 0 on. All have readers like `readers`.
    pub fn prepare_runs(
        &mut self,
        kernels: &'static dyn Kernels,
        runs: &[Run],
        readers: &[&Linear],
        cut: Cut,
    ) -> (ArrayVec<Writer, MOST_IN_SERIES>, Series<Grids<'_>>) {
        let writers = runs.iter().map(|run| self.writer(kernels, run.tokens, readers, cut)).collect();
        let mut room = self.room();
        (writers, runs.iter().map(|run| room.take(kernels, run.tokens, readers[0].weight.columns(), cut)).collect())
    }

    fn room(&mut self) -> Room<'_> {
        self.filling += 1;
        Room { floats: &mut self.floats, quantised: self.quantised.each_mut().map(|all| &mut **all) }
    }

    fn writer(&self, kernels: &'static dyn Kernels, tokens: usize, readers: &[&Linear], cut: Cut) -> Writer {
        let wanted = |form| readers.iter().any(|reader| scaling(reader) == form);
        let adapted = readers.iter().any(|reader| reader.weight.low_rank().is_some());
        let is_late = |scaling: Scaling| matches!(cut, Cut::Bands) && scaling.groups() > 1;
        let postponed = readers.iter().filter_map(|reader| scaling(reader)).any(is_late);
        Writer {
            kernels,
            tokens,
            floats: self.always_floats || wanted(None) || adapted || postponed,
            quantised: Scaling::ALL.map(|scaling| wanted(Some(scaling)) && !is_late(scaling)),
        }
    }

    /// Quantises what was written by bands, if `reader` wants it scaled by block.
    pub fn finish_bands<S: Send>(&mut self, kernels: &dyn Kernels, reader: &Linear, team: &mut Team<S>) {
        self.finish_runs(kernels, &[Run { first: 0, tokens: self.tokens }], reader, team);
    }

    pub fn finish_runs<S: Send>(&mut self, kernels: &dyn Kernels, runs: &[Run], reader: &Linear, team: &mut Team<S>) {
        let Some(scaling) = scaling(reader).filter(|scaling| scaling.groups() > 1) else { return };
        let columns = reader.weight.columns();
        self.filling += 1;
        let mut rest = &mut self.quantised[scaling as usize][..];
        let tiles = runs.iter().map(|run| {
            let tiles = cut_off(&mut rest, run.rows(kernels) * columns / GROUP);
            Grid::rows(tiles, kernels.tile(run.tokens) * columns / GROUP, 1)
        });
        team.for_each(Series::from_iter(tiles), |(run, mut part), _| {
            let Run { first, tokens } = runs[run];
            let tile = kernels.tile(tokens);
            for (index, out) in part.each_row() {
                let rest = &self.floats[(first + index * tile) * columns..(first + tokens) * columns];
                kernels.quantise(&rest[..rest.len().min(tile * columns)], tokens, scaling, out);
            }
        });
    }
}

/// The rows that are not given out yet.
struct Room<'a> {
    floats: &'a mut [f32],
    quantised: [&'a mut [Quantised]; FORMS],
}

impl<'a> Room<'a> {
    fn take(&mut self, kernels: &dyn Kernels, tokens: usize, columns: usize, cut: Cut) -> Grids<'a> {
        let tile = kernels.tile(tokens);
        let tile_len = columns.div_ceil(GROUP) * tile;
        let floats = &mut cut_off(&mut self.floats, tokens.next_multiple_of(tile) * columns)[..tokens * columns];
        let quantised = self.quantised.each_mut().map(|rest| {
            let tiles = cut_off(rest, tokens.div_ceil(tile) * tile_len);
            match cut {
                Cut::Tokens => Grid::rows(tiles, tile_len, 1),
                Cut::Bands => Grid::columns(tiles, tile_len, tile),
            }
        });
        let floats = match cut {
            Cut::Tokens => Grid::rows(floats, columns, tile),
            Cut::Bands => Grid::columns(floats, columns, BAND),
        };
        (floats, quantised)
    }
}

fn cut_off<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len).expect("the rows are within the capacity")
}

/// How `reader` wants its input quantised, if at all.
fn scaling(reader: &Linear) -> Option<Scaling> {
    let kind = reader.weight.kind();
    (!kind.is_float()).then(|| Scaling::of(kind))
}

pub struct Writer {
    kernels: &'static dyn Kernels,
    tokens: usize,
    floats: bool,
    quantised: [bool; FORMS],
}

impl Writer {
    /// `values` has a row of `stride` for each token of the part.
    pub fn write(&self, (mut floats, mut quantised): Part, values: &[f32], stride: usize) {
        if self.floats {
            for ((_, row), values) in floats.each_row().zip(values.chunks(stride)) {
                row.copy_from_slice(&values[..row.len()]);
            }
        }
        for scaling in Scaling::ALL.into_iter().filter(|&scaling| self.quantised[scaling as usize]) {
            let tiles = quantised[scaling as usize].each_row();
            for ((_, tile), values) in tiles.zip(values.chunks(self.kernels.tile(self.tokens) * stride)) {
                self.kernels.quantise(values, self.tokens, scaling, tile);
            }
        }
    }
}
