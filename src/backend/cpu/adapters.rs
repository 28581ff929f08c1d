//! Adds to a product what LoRA adapters add to its matrix: first `down · x` in a phase of its own, then `up` times that
//! for each band. Both are products of floats, so they do not depend on the batch either.

use arrayvec::ArrayVec;

use super::kernel::{self, BAND, Band, Input, Kernels, Sums, vector};
use super::team::{Grid, MOST_IN_SERIES, Series, Team};
use super::workspace::Scratch;
use crate::backend::FEW_ROWS;
use crate::model::{Linear, LowRank};

/// Tokens that are multiplied at a time.
const TOKENS: usize = 12;
/// Rows of a `down` that a thread takes at a time: few, so that several threads have work for a single token.
const UNITS: usize = 8;

/// `down · x` for each adapted matrix of a phase.
#[derive(Default)]
pub struct Reduced {
    /// The address of each `down`, and where its rows start in `values`.
    starts: Vec<(usize, usize)>,
    values: Vec<f32>,
}

impl Reduced {
    pub const NONE: &Reduced = &Reduced { starts: Vec::new(), values: Vec::new() };

    /// `input` must have its floats.
    pub fn fill<'a>(
        &mut self,
        kernels: &dyn Kernels,
        team: &mut Team<Scratch>,
        linears: impl IntoIterator<Item = &'a Linear>,
        input: Input,
    ) -> &Reduced {
        self.starts.clear();
        let mut changes = ArrayVec::<&LowRank, MOST_IN_SERIES>::new();
        let mut width = 0;
        for change in linears.into_iter().filter_map(|linear| linear.weight.low_rank()) {
            if self.start_of(change).is_none() {
                self.starts.push((address(change), input.tokens * width));
                changes.push(change);
                width += change.up.columns();
            }
        }
        if changes.is_empty() {
            return self;
        }
        self.values.clear();
        // Room for any pass of decoding, which allocates nothing.
        self.values.reserve(FEW_ROWS * width);
        self.values.resize(input.tokens * width, 0.0);
        let mut rest = &mut self.values[..];
        let grids = changes.iter().map(|change| {
            let own = rest.split_off_mut(..input.tokens * change.up.columns()).expect("there is room for each");
            Grid::new(own, change.up.columns(), TOKENS, UNITS)
        });
        team.for_each(Series::from_iter(grids), |(index, mut tile), scratch| {
            let down = &changes[index].down;
            let units = tile.columns().start..tile.columns().end.min(down.rows());
            // The rest only fills the rank to whole vectors.
            if units.is_empty() {
                return;
            }
            let down = down.view(units).expect("they are its rows");
            let tokens = of(&input.floats[tile.rows().start * down.columns()..], tile.rows().len());
            let mut sums = [[0.0; BAND]; TOKENS];
            kernels.product(&down, Band::new(0), &tokens, &mut scratch.product, &mut sums);
            for ((_, row), sums) in tile.each_row().zip(&sums) {
                row[..down.rows()].copy_from_slice(&sums[..down.rows()]);
            }
        });
        self
    }

    fn start_of(&self, change: &LowRank) -> Option<usize> {
        self.starts.iter().find(|(own, _)| *own == address(change)).map(|&(_, start)| start)
    }

    /// Adds the adapters' part to each token's sums for one band of `linear`.
    pub fn add(
        &self,
        kernels: &dyn Kernels,
        linear: &Linear,
        band: usize,
        scratch: &mut kernel::Scratch,
        sums: &mut [Sums],
    ) {
        let Some(change) = linear.weight.low_rank() else { return };
        let start = self.start_of(change).expect("the phase has filled it");
        for (sums, floats) in sums.chunks_mut(TOKENS).zip(self.values[start..].chunks(TOKENS * change.up.columns())) {
            let mut added = [[0.0; BAND]; TOKENS];
            kernels.product(&change.up, Band::new(band), &of(floats, sums.len()), scratch, &mut added);
            vector::add(sums.as_flattened_mut(), added.as_flattened());
        }
    }
}

fn of(floats: &[f32], tokens: usize) -> Input<'_> {
    Input { tokens, floats, quantised: [&[]; _], filling: 0 }
}

/// The views of a fused tensor share it.
fn address(change: &LowRank) -> usize {
    change.down.data().as_ptr().addr()
}
