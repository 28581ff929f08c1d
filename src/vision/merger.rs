//! From the encoder's patches to the language model's embeddings.

use super::pixels::Size;
use crate::backend::cpu::Products;
use crate::model::{Activation, Linear, Norm};

/// The steps are in the order of the fields.
pub struct Merger {
    pub patch_norm: Option<Norm>,
    pub joining: Joining,
    /// A factor and a term for each value.
    pub rescaling: Option<Vec<(f32, f32)>>,
    pub norm: Option<Norm>,
    pub first: Linear,
    /// Comes after an exact GELU.
    pub second: Option<Linear>,
}

/// How a square of patches becomes one row.
#[derive(Clone, Copy, PartialEq)]
pub enum Joining {
    /// Line by line.
    SideBySide,
    Average,
}

impl Merger {
    /// Only joins and multiplies.
    pub fn plain(joining: Joining, first: Linear) -> Merger {
        Merger { patch_norm: None, joining, rescaling: None, norm: None, first, second: None }
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        [&self.first].into_iter().chain(&self.second)
    }

    /// The length of an embedding.
    pub fn width(&self) -> usize {
        self.second.as_ref().unwrap_or(&self.first).weight.rows()
    }

    /// `patches` has a row for each place of `grid`. The result has one for each square of `side` patches.
    pub fn apply(&self, products: &mut Products, mut patches: Vec<f32>, grid: Size, side: usize) -> Vec<f32> {
        if let Some(norm) = &self.patch_norm {
            products.normalise(norm, &mut patches);
        }
        let width = patches.len() / grid.area();
        let squares = grid.map(|length| length / side);
        let mut joined = vec![0.0; squares.area() * self.first.weight.columns()];
        for (row, (column, line)) in joined.chunks_mut(self.first.weight.columns()).zip(squares.places()) {
            for (index, (x, y)) in Size::square(side).places().enumerate() {
                let patch = &patches[((line * side + y) * grid.width + column * side + x) * width..][..width];
                match self.joining {
                    Joining::SideBySide => row[index * width..][..width].copy_from_slice(patch),
                    Joining::Average => {
                        row.iter_mut().zip(patch).for_each(|(sum, value)| *sum += value / (side * side) as f32);
                    }
                }
            }
            for (value, (factor, term)) in row.iter_mut().zip(self.rescaling.iter().flatten()) {
                *value = *value * factor + term;
            }
        }
        let second = self.second.as_ref().map(|second| (Activation::GeluExact, second));
        products.multiply(&joined, self.norm.as_ref(), &self.first, second)
    }
}
