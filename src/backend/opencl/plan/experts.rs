//! The steps of a mixture of experts. The host never learns which are chosen: it launches enough for any choice.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::{Builder, Use};
use crate::backend::opencl::buffer::{Rows, Transfers};
use crate::backend::opencl::ops::experts::{End, Join, Operand, Routes, Stack, slots_read};
use crate::backend::opencl::ops::prepare::{Format, Prepared, Source, upload_norm};
use crate::backend::opencl::ops::product::Finish;
use crate::backend::opencl::ops::{Pass, Step};
use crate::backend::opencl::tuning::{MOST_ITEM_TOKENS, Size};
use crate::backend::opencl::weights;
use crate::backend::opencl::{expert_recipes, recipes};
use crate::backend::{ExpertHost, Span};
use crate::model::{Expert, Experts, Layer, Linear, Model};

/// A batch is taken in pieces, for which no buffer of slots is larger. OpenCL promises buffers of 128 MiB.
const SLOT_BYTES: usize = 32 << 20;
/// Tokens are sorted by expert once each expert has so many on average.
const WORTH_SORTING: usize = 2;

/// The layers that leave their routed experts to the host, and who runs them there.
#[derive(Clone)]
pub struct Hosted {
    /// Those before this one do. A companion's layers count on from its target's.
    pub before: usize,
    pub host: Arc<Mutex<dyn ExpertHost>>,
}

/// The scratch that layers with alike experts share.
#[derive(Clone)]
pub(super) struct Slots {
    /// The most tokens in a piece.
    tokens: usize,
    routes: Routes,
    inner: Rows,
    results: Rows,
}

/// A layer's experts on the device.
struct Uploaded {
    /// In the order of their launches.
    widening: Vec<(Stack, End)>,
    downs: Vec<Stack>,
}

fn inner_width(experts: &Experts) -> usize {
    experts.each[0].up.weight.rows()
}

fn piece_tokens(experts: &Experts, width: usize, batch: usize) -> usize {
    (SLOT_BYTES / Rows::bytes(experts.router.chosen, width.max(inner_width(experts)))).clamp(1, batch)
}

/// The bytes that the routed experts of `span` take on its device: weights and scratch.
pub fn memory_of_experts(model: &Model, span: &Span) -> u64 {
    let weights = span.experts(model).map(|experts| {
        let one: usize = experts.each[0].linears().iter().map(|linear| weights::device_bytes(&linear.weight)).sum();
        experts.each.len() * one
    });
    // Each of the two widths is held as rows, and once more as a product's input.
    let scratch = span.experts(model).map(|experts| {
        let slots = piece_tokens(experts, model.width, span.batch) * experts.router.chosen;
        2 * Rows::bytes(slots + 2 * MOST_ITEM_TOKENS, model.width + inner_width(experts))
    });
    weights.chain(scratch.max()).sum::<usize>() as u64
}

impl Builder<'_> {
    /// `hidden = (hidden + residual_scale * ffn_post_norm(experts(hidden))) * after`
    pub(super) fn experts(&mut self, index: usize, experts: &Experts, after: f32) -> Result<()> {
        let layer = &self.model.layers[index];
        if let Some(hosted) = self.hosted.clone().filter(|hosted| self.first_index + index < hosted.before) {
            return self.hosted_experts(index, experts, after, hosted.host);
        }
        let router = &experts.router;
        let logits = self.rows(Use::Logits, experts.each.len())?;
        let input = (&self.hidden.clone(), Some(router.norm.as_ref().unwrap_or(&layer.ffn_norm)));
        self.push_product(&[&router.projection], input, Finish::PLAIN, &logits)?;

        let slots = self.slots(experts)?;
        let mut join = self.shared_and_join(layer, experts, Some(&slots.routes), &slots.results, after)?;
        let scales: Vec<_> = experts.each.iter().map(|expert| expert.scale).collect();
        let program = self.program(expert_recipes::route(&self.device.tuning))?;
        let mut route = slots.routes.route(&program, router, &scales, &logits)?;
        let uploaded = self.upload_experts(experts)?;
        let sorts_from = (WORTH_SORTING * experts.each.len()).div_ceil(router.chosen);
        let mut unsorted = self.expert_products(Size::One, layer, experts, &uploaded, &slots)?;
        let mut sorted = match slots.tokens >= sorts_from {
            true => self.expert_products(Size::Many, layer, experts, &uploaded, &slots)?,
            false => Vec::new(),
        };
        self.steps.push(Box::new(move |pass| {
            let size = pass.rows.len().div_ceil(pass.rows.len().div_ceil(slots.tokens));
            pass.rows.clone().step_by(size).try_for_each(|start| {
                let piece = Pass::of(start..pass.rows.end.min(start + size));
                let products = if piece.rows.len() < sorts_from { &mut unsorted } else { &mut sorted };
                [&mut route].into_iter().chain(products).chain([&mut join]).try_for_each(|step| step(&piece))
            })
        }));
        Ok(())
    }

    /// The device takes the shared expert while the host is at work on the routed ones.
    fn hosted_experts(
        &mut self,
        index: usize,
        experts: &Experts,
        after: f32,
        host: Arc<Mutex<dyn ExpertHost>>,
    ) -> Result<()> {
        let exchange = self.rows(Use::Exchange, self.model.width)?;
        let program = self.program(recipes::prepare(Format::F32, &self.device.tuning))?;
        let pending = self.pending.take();
        let source = Source { x: &self.hidden, addition: pending.as_ref().map(|(addition, _)| addition), norm: None };
        self.steps.push(source.copy(&program, &exchange)?);

        let shared_from = self.steps.len();
        let join = self.shared_and_join(&self.model.layers[index], experts, None, &exchange, after)?;
        let mut shared = self.steps.split_off(shared_from);
        let context = self.device.context.clone();
        let index = self.first_index + index;
        self.steps.push(Box::new(move |pass| {
            let mut host = host.lock().unwrap_or_else(PoisonError::into_inner);
            let input = host.input(pass.rows.len());
            Transfers::run(&context, |transfers| transfers.read_rows(&exchange, input))?;
            shared.iter_mut().try_for_each(|step| step(pass))?;
            context.flush()?;
            let routed = host.run(index, pass.rows.len());
            Transfers::run(&context, |transfers| transfers.write_rows(&exchange, routed))
        }));
        self.steps.push(join);
        Ok(())
    }

    /// Pushes the steps of the shared expert, if there is one, and gives the step that ends the block.
    fn shared_and_join(
        &mut self,
        layer: &Layer,
        experts: &Experts,
        routes: Option<&Routes>,
        results: &Rows,
        after: f32,
    ) -> Result<Step> {
        let hidden = self.hidden.clone();
        let input = (&hidden, Some(&layer.ffn_norm));
        let mut shared_rows = None;
        let mut gates = None;
        if let Some(shared) = &experts.shared {
            if let Some(gate) = &shared.gate {
                let gates = gates.insert(self.rows(Use::Raw, 1)?);
                self.push_product(&[gate], input, Finish::PLAIN, gates)?;
            }
            let inner = self.feed_forward(&shared.block, input)?;
            let out = shared_rows.insert(self.rows(Use::Mixed, hidden.width)?);
            self.push_product(&[&shared.block.down], (&inner, None), Finish::PLAIN, out)?;
        }
        let shared_norm = experts.shared.as_ref().and_then(|shared| shared.post_norm.as_ref());
        let join = Join {
            routes,
            results,
            shared: shared_rows.as_ref(),
            gates: gates.as_ref(),
            norms: [experts.post_norm.as_ref(), shared_norm, layer.ffn_post_norm.as_ref()],
            scale: layer.residual_scale,
            after,
            change: &self.rows(Use::Raw, hidden.width)?,
            hidden: &hidden,
        };
        join.bind(&self.program(expert_recipes::join(&self.device.tuning))?)
    }

    fn slots(&mut self, experts: &Experts) -> Result<Slots> {
        let context = &self.device.context;
        let key @ [count, chosen, inner] = [experts.each.len(), experts.router.chosen, inner_width(experts)];
        if !self.slots.contains_key(&key) {
            let tokens = piece_tokens(experts, self.model.width, self.span.batch);
            let rows = |width| Rows::new(context, slots_read(tokens * chosen, MOST_ITEM_TOKENS), width);
            let routes = Routes::new(context, tokens, count, chosen)?;
            self.slots.insert(key, Slots { tokens, routes, inner: rows(inner)?, results: rows(self.model.width)? });
        }
        Ok(self.slots[&key].clone())
    }

    fn upload_experts(&self, experts: &Experts) -> Result<Uploaded> {
        let info = &self.device.context.info;
        let largest_image = if self.device.tuning.variant.images { info.largest_image } else { usize::MAX };
        // The kernels count a buffer's bytes in 32 bits.
        let cap = info.largest_buffer.min(largest_image).min(1 << 31);
        let upload = |of: fn(&Expert) -> Vec<&Linear>, end: End| {
            let stacks = Stack::upload(&self.device.context, &experts.each.iter().map(of).collect::<Vec<_>>(), cap)?;
            anyhow::Ok(stacks.into_iter().map(move |stack| (stack, end)))
        };
        let Expert { gate, up, .. } = &experts.each[0];
        let widening = if gate.weight.kind() == up.weight.kind() {
            upload(|expert| vec![&expert.gate, &expert.up], End::Paired(experts.gating))?.collect()
        } else {
            let ups = upload(|expert| vec![&expert.up], End::Store)?;
            ups.chain(upload(|expert| vec![&expert.gate], End::AfterUp(experts.gating))?).collect()
        };
        let downs = upload(|expert| vec![&expert.down], End::Store)?.map(|(stack, _)| stack).collect();
        Ok(Uploaded { widening, downs })
    }

    /// From the routes and the residual to a result in each slot.
    fn expert_products(
        &mut self,
        size: Size,
        layer: &Layer,
        experts: &Experts,
        uploaded: &Uploaded,
        slots: &Slots,
    ) -> Result<Vec<Step>> {
        let tuning = &self.device.tuning;
        let routes = &slots.routes;
        let job_size = if size == Size::One { 1 } else { tuning.gemm.tokens };
        let hidden = self.hidden.clone();
        let norm = upload_norm(&self.device.context, experts.norm.as_ref().unwrap_or(&layer.ffn_norm))?;
        let mut steps = Vec::new();
        if job_size > 1 {
            steps.push(routes.sort(&self.program(expert_recipes::sort(tuning))?, job_size)?);
        }

        let mut ready = None;
        for (stack, end) in &uploaded.widening {
            let program = self.program(expert_recipes::product(stack.part.kind, size, tuning))?;
            let format = Format::of(program.variant);
            let by_token = self.prepared(format, hidden.width)?;
            let by_slot = (job_size > 1).then(|| self.prepared_slots(slots, format, hidden.width)).transpose()?;
            if ready.replace(format) != Some(format) {
                let source = Source { x: &hidden, addition: None, norm: Some(&norm) };
                steps.push(source.prepare(&self.program(recipes::prepare(format, tuning))?, &by_token, 1)?);
                if let Some(by_slot) = &by_slot {
                    let program = self.program(expert_recipes::gather(tuning))?;
                    steps.push(routes.gather(&program, job_size, &by_token, by_slot)?);
                }
            }
            let x = by_slot.as_ref().map_or(Operand::ByToken(&by_token), Operand::BySlot);
            steps.push(routes.product(&program, stack, x, *end, &slots.inner)?);
        }

        let program = self.program(expert_recipes::product(uploaded.downs[0].part.kind, size, tuning))?;
        let format = Format::of(program.variant);
        let x = self.prepared_slots(slots, format, slots.inner.width)?;
        let source = Source { x: &slots.inner, addition: None, norm: None };
        let mut prepare = source.prepare(&self.program(recipes::prepare(format, tuning))?, &x, 1)?;
        let chosen = routes.chosen;
        steps.push(Box::new(move |pass| prepare(&Pass::of(0..slots_read(pass.rows.len() * chosen, job_size)))));
        for stack in &uploaded.downs {
            steps.push(routes.product(&program, stack, Operand::BySlot(&x), End::Store, &slots.results)?);
        }
        Ok(steps)
    }

    fn prepared_slots(&mut self, slots: &Slots, format: Format, width: usize) -> Result<Prepared> {
        let count = slots_read(slots.tokens * slots.routes.chosen, MOST_ITEM_TOKENS);
        let key = (format, width, count);
        if !self.prepared_slots.contains_key(&key) {
            self.prepared_slots.insert(key, Prepared::new(&self.device.context, format, count, width)?);
        }
        Ok(self.prepared_slots[&key].clone())
    }
}
