//! The steps that only images need: clamped matrices, and what an image adds after a layer.

use anyhow::Result;

use super::{Builder, Input, Use};
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::ops::clamp::Clamp;
use crate::backend::opencl::ops::prepare::{Format, Source, upload_norm};
use crate::backend::opencl::ops::product::Finish;
use crate::backend::opencl::recipes;
use crate::model::{Clamps, Linear};

impl Builder<'_> {
    /// As `push_product`, but for [`Finish::Gate`]. Each matrix has an input of its own.
    pub(super) fn push_clamped(&mut self, linears: &[&Linear], input: Input, finish: Finish, out: &Rows) -> Result<()> {
        let (x, norm) = input;
        let normed = self.rows(Use::Unclamped, x.width)?;
        let pending = self.pending.take();
        let norm = norm.map(|norm| upload_norm(&self.device.context, norm)).transpose()?;
        let source = Source { x, addition: pending.as_ref().map(|(addition, _)| addition), norm: norm.as_ref() };
        let prepare = self.program(recipes::prepare(Format::F32, &self.device.tuning))?;
        self.steps.push(source.copy(&prepare, &normed)?);

        let mut column = 0;
        for &linear in linears {
            let clamped = self.rows(Use::ClampedInput, x.width)?;
            let rows = linear.weight.rows();
            let raw = self.rows(Use::UnclampedOutput, rows)?;
            self.push_clamp(
                Clamp { first: |_| 0, ..Clamp::whole(&normed, linear.clamps.input) },
                Finish::PLAIN,
                &clamped,
            )?;
            let plain = Linear { clamps: Clamps::NONE, ..linear.clone() };
            self.push_product(&[&plain], (&clamped, None), Finish::PLAIN, &raw)?;
            self.push_clamp(
                Clamp { columns: [0, column, rows], ..Clamp::whole(&raw, linear.clamps.output) },
                finish,
                out,
            )?;
            column += rows;
        }
        Ok(())
    }

    /// Adds this layer's share of `inputs` to the residual.
    pub(super) fn add_deepstack(&mut self, index: usize, inputs: &Rows) -> Result<()> {
        self.settle()?;
        let hidden = self.hidden.clone();
        let share = Clamp { columns: [index * hidden.width, 0, hidden.width], ..Clamp::whole(inputs, None) };
        self.push_clamp(share, Finish::Add { scale: 1.0, after: 1.0 }, &hidden)
    }

    fn push_clamp(&mut self, clamp: Clamp, finish: Finish, out: &Rows) -> Result<()> {
        let program = self.program(recipes::clamp(&self.device.tuning))?;
        self.steps.push(clamp.bind(&program, finish, out)?);
        Ok(())
    }
}
