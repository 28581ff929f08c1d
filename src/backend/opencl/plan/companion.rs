//! The steps of a companion. It has its target's table of rows and scratch, and maybe its head.

use anyhow::Result;

use super::adapters::Uploaded;
use super::{Builder, Course};
use crate::backend::Span;
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::ops::product::Finish;
use crate::model::Companion;

impl<'a> Builder<'a> {
    /// Follows the target's course. `targets_head` is on the device already.
    pub(super) fn companion(&mut self, companion: &'a Companion, targets_head: &Uploaded) -> Result<Course> {
        let joined = Rows::new(&self.device.context, self.span.batch, companion.input.weight.columns())?;
        self.hidden = Rows::new(&self.device.context, self.span.batch, companion.model.width)?;
        self.first_hidden = self.hidden.clone();
        self.moved = false;
        self.outputs_from = usize::MAX;
        self.first_index = self.model.layers.len();
        self.model = &companion.model;

        self.push_product(&[&companion.input], (&joined, None), Finish::PLAIN, &self.hidden.clone())?;
        for index in 0..self.model.layers.len() {
            self.layer(index, None)?;
        }
        let own_head = (!companion.shares_head).then(|| self.upload_head()).transpose()?;
        self.course(joined, None, own_head.as_ref().unwrap_or(targets_head))
    }
}

/// The most that it adds to the target's scratch.
pub fn scratch_bytes(companion: &Companion, span: &Span) -> usize {
    let Companion { model, input, .. } = companion;
    let widest = model.layers.iter().map(|layer| layer.linears().iter().map(|linear| linear.weight.rows()).sum()).max();
    Rows::bytes(span.batch, widest.unwrap_or(0) + input.weight.columns() + model.width) + Rows::bytes(1, model.vocab())
}
