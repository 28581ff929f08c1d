//! Adds to a product what LoRA adapters add to its matrix: first `down · x` in a phase of its own, then `up` times that
//! for each band. Both are products of floats, so they do not depend on the batch either.

use super::kernel::{self, BAND, Input, Kernels, Sums, vector};
use super::team::{Grid, Team};
use super::workspace::Scratch;
use crate::backend::FEW_ROWS;
use crate::model::Linear;

/// Tokens that are multiplied at a time.
const TOKENS: usize = 12;

/// `down · x` for each adapted matrix of a phase.
#[derive(Default)]
pub struct Reduced {
    /// The address of each `Linear`, and where its rows start in `values`.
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
        self.values.clear();
        let mut room = 0;
        for linear in linears {
            let Some(change) = linear.weight.low_rank() else { continue };
            let start = self.values.len();
            self.starts.push((std::ptr::from_ref(linear).addr(), start));
            // Room for any pass of decoding, which allocates nothing.
            room += FEW_ROWS * change.up.columns();
            self.values.reserve(room.saturating_sub(start));
            self.values.resize(start + input.tokens * change.up.columns(), 0.0);
            let grid = Grid::new(&mut self.values[start..], change.up.columns(), TOKENS, BAND);
            team.for_each(grid, |mut tile, scratch| {
                let first = tile.columns().start;
                let floats = &input.floats[tile.rows().start * change.down.columns()..];
                let mut sums = [[0.0; BAND]; TOKENS];
                kernels.product(
                    &change.down,
                    first / BAND,
                    of(floats, tile.rows().len()),
                    &mut scratch.product,
                    &mut sums,
                );
                let count = BAND.min(change.down.rows() - first);
                for ((_, row), sums) in tile.each_row().zip(&sums) {
                    row[..count].copy_from_slice(&sums[..count]);
                }
            });
        }
        self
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
        let address = std::ptr::from_ref(linear).addr();
        let &(_, start) = self.starts.iter().find(|(linear, _)| *linear == address).expect("the phase has filled it");
        for (sums, floats) in sums.chunks_mut(TOKENS).zip(self.values[start..].chunks(TOKENS * change.up.columns())) {
            let mut added = [[0.0; BAND]; TOKENS];
            kernels.product(&change.up, band, of(floats, sums.len()), scratch, &mut added);
            vector::add(sums.as_flattened_mut(), added.as_flattened());
        }
    }
}

fn of(floats: &[f32], tokens: usize) -> Input<'_> {
    Input { tokens, floats, quantised: [&[]; 2] }
}
