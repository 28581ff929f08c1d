//! The steps of a matrix product, with the norm before it and the addition after it.

use std::sync::Arc;

use anyhow::Result;

use super::{Builder, Input, Use};
use crate::backend::opencl::buffer::Rows;
use crate::backend::opencl::ops::prepare::{Addition, Format, Prepared, Source, upload_norm};
use crate::backend::opencl::ops::product::{self, Finish, Product};
use crate::backend::opencl::ops::{Pass, Step};
use crate::backend::opencl::program::Program;
use crate::backend::opencl::recipes;
use crate::backend::opencl::tuning::Size;
use crate::backend::opencl::weights::{self, Order, Part};
use crate::model::{Clamps, Layer, Linear, Norm};

/// From this many weights on, `matvec` in int8 gains more over `matvec_fused` than the launch of `prepare` costs.
const LARGE_MATRIX: usize = 100 << 20;

/// A matrix on the device, and where its results go.
#[derive(Clone, Copy)]
struct Target<'a> {
    parts: &'a [Part],
    finish: Finish<'a>,
    out: &'a Rows,
    /// The row for the first token of a pass.
    out_row: fn(&Pass) -> usize,
}

impl Target<'_> {
    fn step(self, mut product: Product) -> Step {
        let out_row = self.out_row;
        Box::new(move |pass| product(&pass.rows, out_row(pass)))
    }
}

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
        self.postpone(hidden, term, norm, [scale, after])
    }

    /// Has `norm` applied to the residual if it replaces that, and else leaves it for the block's input.
    pub(super) fn norm_for_input<'a>(&mut self, layer: &Layer, norm: &'a Norm) -> Result<Option<&'a Norm>> {
        if !layer.norms_replace {
            return Ok(Some(norm));
        }
        let zeros = self.rows(Use::Zeros, self.hidden.width)?;
        self.postpone(zeros, self.hidden.clone(), norm, [1.0, 1.0])?;
        Ok(None)
    }

    /// Leaves `hidden = (base + scale * norm(term)) * after` to the next product.
    fn postpone(&mut self, base: Rows, term: Rows, norm: &Norm, [scale, after]: [f32; 2]) -> Result<()> {
        // Every group of a fused product reads the old residual while one writes the new.
        self.moved = !self.moved;
        self.hidden = if self.moved { self.rows(Use::Residual, base.width)? } else { self.first_hidden.clone() };
        let folds = is_plain(norm);
        let norm = upload_norm(&self.device.context, norm)?;
        self.pending = Some((Addition { base, term, norm, scale, after, sum: self.hidden.clone() }, folds));
        Ok(())
    }

    /// The results of `linears`, side by side.
    pub(super) fn project(&mut self, linears: &[&Linear], input: Input) -> Result<Rows> {
        let out = self.rows(Use::Projected, linears.iter().map(|linear| linear.weight.rows()).sum())?;
        self.push_product(linears, input, Finish::PLAIN, &out)?;
        Ok(out)
    }

    pub(super) fn push_product(&mut self, linears: &[&Linear], input: Input, finish: Finish, out: &Rows) -> Result<()> {
        if linears.iter().any(|linear| linear.clamps != Clamps::NONE) {
            return self.push_clamped(linears, input, finish, out);
        }
        let step = self.product(&self.upload(linears, finish)?, input, finish, out, |pass| pass.rows.start)?;
        self.steps.push(step);
        Ok(())
    }

    pub(super) fn parts(&self, linears: &[&Linear], order: Order) -> Result<Vec<Part>> {
        let context = &self.device.context;
        let largest_image = if self.device.tuning.variant.images { context.info.largest_image } else { usize::MAX };
        weights::upload(context, linears, order, context.info.largest_buffer.min(largest_image))
    }

    /// As [`Builder::product`], without adapters.
    pub(super) fn plain_product(
        &mut self,
        parts: &[Part],
        (x, norm): Input,
        finish: Finish,
        out: &Rows,
        out_row: fn(&Pass) -> usize,
    ) -> Result<Step> {
        let context = &self.device.context;
        let tuning = &self.device.tuning;
        let target = Target { parts, finish, out, out_row };

        let pending = self.pending.take();
        let folds = norm.is_none_or(is_plain) && pending.as_ref().is_none_or(|(_, folds)| *folds);
        let norm = norm.map(|norm| upload_norm(context, norm)).transpose()?;
        let source = Source { x, addition: pending.as_ref().map(|(addition, _)| addition), norm: norm.as_ref() };
        let mut one = match self.fused_programs(source, parts, folds) {
            Some(programs) => fused_steps(&programs, source, target)?,
            None => self.prepared_steps(Size::One, source, target)?,
        };
        let few_tokens = tuning.few_tokens;
        let mut beyond = |limit, size| {
            if self.span.batch > limit { self.prepared_steps(size, source, target) } else { Ok(Vec::new()) }
        };
        let mut few = beyond(1, Size::Few)?;
        let mut many = beyond(few_tokens, Size::Many)?;
        Ok(Box::new(move |pass| {
            let steps = match pass.rows.len() {
                1 => &mut one,
                tokens if tokens <= few_tokens => &mut few,
                _ => &mut many,
            };
            steps.iter_mut().try_for_each(|step| step(pass))
        }))
    }

    /// One for each part, if the tuning asks for them, they can prepare `source`, and they work.
    fn fused_programs(&mut self, source: Source, parts: &[Part], folds: bool) -> Option<Vec<Arc<Program>>> {
        let coded_rows: usize = parts.iter().filter(|part| !part.kind.is_float()).map(|part| part.rows.len()).sum();
        let is_large = self.device.tuning.variant.integer_dot && coded_rows * source.x.width >= LARGE_MATRIX;
        let tile = self.fused.filter(|_| folds && !is_large)?;
        let programs = parts.iter().enumerate().map(|(index, part)| {
            self.program(recipes::fused_matvec(part.kind, index == 0 && source.addition.is_some(), tile))
        });
        let programs: Result<_> = programs.collect();
        if let Err(why) = &programs {
            self.notes.push(format!("matvec_fused gave way to matvec: {why:#}"));
            self.fused = None;
        }
        programs.ok()
    }

    /// The parts' products, each after the launch that prepares its input, unless the last such serves it too.
    fn prepared_steps(&mut self, size: Size, mut source: Source, target: Target) -> Result<Vec<Step>> {
        let tuning = &self.device.tuning;
        let mut steps = Vec::new();
        let mut ready = None;
        for part in target.parts {
            let program = self.program(recipes::product(part.kind, size, tuning))?;
            let format = Format::of(program.variant);
            let item_tokens = program.define("TOKENS");
            let prepared = self.prepared(format, source.x.width)?;
            if ready.replace((format, item_tokens)) != Some((format, item_tokens)) {
                steps.push(source.prepare(&self.program(recipes::prepare(format, tuning))?, &prepared, item_tokens)?);
                source.addition = None;
            }
            steps.push(target.step(product::bind(&program, part, &prepared, target.finish, target.out)?));
        }
        Ok(steps)
    }

    pub(super) fn prepared(&mut self, format: Format, width: usize) -> Result<Prepared> {
        if !self.prepared.contains_key(&(format, width)) {
            self.prepared.insert((format, width), Prepared::new(&self.device.context, format, self.span.batch, width)?);
        }
        Ok(self.prepared[&(format, width)].clone())
    }
}

fn fused_steps(programs: &[Arc<Program>], mut source: Source, target: Target) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for (program, part) in programs.iter().zip(target.parts) {
        steps.push(target.step(product::bind_fused(program, part, source, target.finish, target.out)?));
        source.addition = None;
    }
    Ok(steps)
}

/// Whether `matvec_fused` can apply the norm itself.
fn is_plain(norm: &Norm) -> bool {
    !norm.centred && norm.bias.is_none()
}
