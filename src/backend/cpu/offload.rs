//! Has an accelerator multiply the matrices that it takes, ahead of the phase that uses the results.

use anyhow::{Error, Result};

use super::adapters::Reduced;
use super::kernel::{BAND, Input, Sums};
use crate::backend::Accelerator;
use crate::model::Linear;

#[derive(Default)]
pub struct Offload {
    pub accelerator: Option<Box<dyn Accelerator>>,
    /// Whether this pass is one for the accelerator.
    pub wanted: bool,
    results: Vec<Product>,
    /// A phase cannot fail, so this waits for the end of the pass.
    failure: Option<Error>,
}

#[derive(Default)]
struct Product {
    /// The address of the `Linear`.
    linear: usize,
    values: Vec<f32>,
}

/// The products that a phase need not compute.
#[derive(Clone, Copy)]
pub struct Ready<'a> {
    products: &'a [Product],
    pub reduced: &'a Reduced,
}

impl Offload {
    pub fn multiply<'a>(&mut self, linears: impl IntoIterator<Item = &'a Linear>, input: Input) -> Ready<'_> {
        let Some(accelerator) = self.accelerator.as_mut().filter(|_| self.wanted) else { return Ready::NONE };
        let mut count = 0;
        for linear @ Linear { weight, .. } in linears {
            if self.failure.is_none() && accelerator.takes(weight) {
                self.results.resize_with(self.results.len().max(count + 1), Product::default);
                let product = &mut self.results[count];
                product.linear = std::ptr::from_ref(linear).addr();
                product.values.resize(input.tokens * weight.rows(), 0.0);
                let floats = &input.floats[..input.tokens * weight.columns()];
                self.failure = accelerator.multiply(weight, floats, &mut product.values).err();
                count += 1;
            }
        }
        Ready { products: &self.results[..count], ..Ready::NONE }
    }

    /// What became of the pass.
    pub fn outcome(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl<'a> Ready<'a> {
    pub const NONE: Ready<'static> = Ready { products: &[], reduced: Reduced::NONE };

    pub fn with(self, reduced: &'a Reduced) -> Ready<'a> {
        Ready { reduced, ..self }
    }

    /// Fills `sums` with one band of `linear` for each token, if its product is here.
    pub fn fill(self, linear: &Linear, band: usize, sums: &mut [Sums]) -> bool {
        let address = std::ptr::from_ref(linear).addr();
        let Some(product) = self.products.iter().find(|product| product.linear == address) else { return false };
        for (sums, row) in sums.iter_mut().zip(product.values.chunks(linear.weight.rows())) {
            let row = &row[band * BAND..];
            *sums = std::array::from_fn(|index| row.get(index).copied().unwrap_or(0.0));
        }
        true
    }
}
