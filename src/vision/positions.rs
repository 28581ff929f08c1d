//! The learned positions that are added to the patches.

use super::pixels::Size;
use super::resize::{Filter, Taps};
use crate::model::Matrix;

pub enum Positions {
    /// A square table, resized to the patches as an image would be.
    Resized(Matrix),
    /// A square table, stretched so that its corners meet those of the patches.
    Stretched(Matrix),
    /// A table for the column, and then one for the row.
    ByAxis(Matrix),
}

impl Positions {
    /// The most patches on a side.
    pub fn longest_side(&self) -> usize {
        if let Positions::ByAxis(table) = self { table.rows() / 2 } else { usize::MAX }
    }

    /// `hidden` has a row for each place of `grid`.
    pub fn add_to(&self, hidden: &mut [f32], grid: Size) {
        let (Positions::Resized(table) | Positions::Stretched(table) | Positions::ByAxis(table)) = self;
        let mut learned = vec![0.0; table.columns()];
        let mut add = |row: &mut [f32], index: usize, weight: f64| {
            if weight != 0.0 {
                table.decode_row(index, &mut learned);
                row.iter_mut().zip(&learned).for_each(|(value, learned)| *value += weight as f32 * learned);
            }
        };
        let rows = hidden.chunks_mut(table.columns()).zip(grid.places());
        let side = table.rows().isqrt();
        let [across, down] = match self {
            Positions::Resized(_) => [grid.width, grid.height].map(|to| Filter::Bilinear.taps(side, to)),
            Positions::Stretched(_) => [grid.width, grid.height].map(|to| stretch(side, to)),
            Positions::ByAxis(_) => {
                for (row, (x, y)) in rows {
                    add(row, x, 1.0);
                    add(row, table.rows() / 2 + y, 1.0);
                }
                return;
            }
        };
        for (row, (x, y)) in rows {
            for (line, line_weight) in (down[y].first..).zip(&down[y].weights) {
                for (column, weight) in (across[x].first..).zip(&across[x].weights) {
                    add(row, line * side + column, line_weight * weight);
                }
            }
        }
    }
}

fn stretch(from: usize, to: usize) -> Vec<Taps<f64>> {
    let of_output = |output: usize| {
        let place = (output * (from - 1)) as f64 / (to - 1).max(1) as f64;
        Taps { first: place as usize, weights: vec![1.0 - place.fract(), place.fract()] }
    };
    (0..to).map(of_output).collect()
}
