//! The steps of a matrix product, with the norm before it and the addition after it.

use anyhow::Result;

use super::{Builder, Input, Use, by_count};
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::ops::product::{self, Finish, MATVEC_TOKENS, Product};
use crate::backend::opencl::ops::rowwise::{self, Addition};
use crate::backend::opencl::ops::{Pass, Step};
use crate::backend::opencl::weights::{self, Order};
use crate::model::{Linear, Norm};

impl Builder<'_> {
    /// `hidden = (hidden + scale * norm(linear(x))) * after`
    pub(super) fn add(
        &mut self,
        linear: &Linear,
        x: &Rows,
        norm: Option<&Norm>,
        [scale, after]: [f32; 2],
    ) -> Result<()> {
        let hidden = self.hidden.clone();
        let Some(norm) = norm else {
            return self.push_product(&[linear], (x, None), Finish::Add { scale, after }, &hidden);
        };
        let term = self.rows(Use::Raw, hidden.width)?;
        self.push_product(&[linear], (x, None), Finish::PLAIN, &term)?;
        // Every group of the next product reads the old residual while one writes the new.
        self.moved = !self.moved;
        self.hidden = if self.moved { self.rows(Use::Residual, hidden.width)? } else { self.plan.hidden.clone() };
        let (folds, norm) = (is_plain(norm), rowwise::upload_norm(&self.device.context, norm)?);
        self.pending = Some((Addition { base: hidden, term, norm, scale, after, sum: self.hidden.clone() }, folds));
        Ok(())
    }

    /// The results of `linears`, side by side.
    pub(super) fn project(&mut self, linears: &[&Linear], input: Input) -> Result<Rows> {
        let out = self.rows(Use::Projected, linears.iter().map(|linear| linear.weight.rows()).sum())?;
        self.push_product(linears, input, Finish::PLAIN, &out)?;
        Ok(out)
    }

    pub(super) fn push_product(&mut self, linears: &[&Linear], input: Input, finish: Finish, out: &Rows) -> Result<()> {
        let step = self.product(linears, input, finish, out, |pass| pass.rows.start)?;
        self.plan.steps.push(step);
        Ok(())
    }

    /// `out_row` says where the result for the first token of a pass goes.
    pub(super) fn product(
        &mut self,
        linears: &[&Linear],
        (x, norm): Input,
        finish: Finish,
        out: &Rows,
        out_row: fn(&Pass) -> usize,
    ) -> Result<Step> {
        let (context, tuning, batches) = (&self.device.context, &self.device.tuning, self.plan.chunk > MATVEC_TOKENS);
        let order = if let Finish::Gate(_) = finish { Order::Interleaved } else { Order::Stacked };
        let largest_image = if tuning.variant.images { context.info.largest_image } else { usize::MAX };
        let parts = weights::upload(context, linears, order, context.info.largest_buffer.min(largest_image))?;

        // `matvec` applies a plain RMS norm itself. Any other takes a launch, as every norm does before `gemm`.
        let folds = norm.is_some_and(is_plain);
        let norm = norm.map(|norm| rowwise::upload_norm(context, norm)).transpose()?;
        let normed = if norm.is_some() { self.rows(Use::Normed, x.width)? } else { x.clone() };
        let (mut few, mut many) = (Vec::new(), Vec::new());
        let mut folded = None;
        if let Some((addition, plain)) = self.pending.take() {
            let program = self.program(rowwise::norm(tuning))?;
            many.push(addition.bind(&program)?);
            if plain && (folds || norm.is_none()) {
                folded = Some(addition);
            } else {
                few.push(addition.bind(&program)?);
            }
        }
        for (steps, needed) in [(&mut few, !folds), (&mut many, batches)] {
            if let Some(norm) = norm.as_ref().filter(|_| needed) {
                steps.push(rowwise::bind_norm(&self.program(rowwise::norm(tuning))?, norm, x, &normed)?);
            }
        }
        let step = |mut product: Product| -> Step { Box::new(move |pass| product.launch(&pass.rows, out_row(pass))) };
        for part in &parts {
            let (x, norm) = if folds { (x, norm.as_ref()) } else { (&normed, None) };
            let program = self.program(product::matvec(part.kind, folded.is_some(), tuning))?;
            few.push(step(match folded.take() {
                Some(addition) => Product::adding_matvec(&program, part, &addition, norm, finish, out)?,
                None => Product::matvec(&program, part, x, norm, finish, out)?,
            }));
            if batches {
                many.push(step(Product::gemm(
                    &self.program(product::gemm(part.kind, tuning))?,
                    part,
                    &normed,
                    finish,
                    out,
                )?));
            }
        }
        Ok(by_count(MATVEC_TOKENS, few, many))
    }
}

/// Whether `matvec` can apply the norm itself.
fn is_plain(norm: &Norm) -> bool {
    !norm.centred && norm.bias.is_none()
}
