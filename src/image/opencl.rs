//! The operations on OpenCL. Each is a program of its own, from `kernels/image/`, built and checked on first use.

use std::sync::Arc;

use anyhow::Result;

use super::operation::{Job, Kind, Operation};
use super::{Filter, check, tables};
use crate::Settings;
use crate::backend::opencl::Device;
use crate::backend::opencl::buffer::Buffer;
use crate::backend::opencl::kernel::{Argument, Kernel, arguments};
use crate::backend::opencl::program::{self, Program, sources};

pub struct Gpu(Arc<Device>);

impl Gpu {
    pub fn open(settings: &Settings) -> Result<Gpu> {
        Device::open(&settings.opencl()).map(Gpu)
    }

    pub fn describe(&self) -> String {
        self.0.describe()
    }

    pub fn upload(&self, values: &[f32]) -> Result<Buffer> {
        Buffer::of(&self.0.context, values)
    }

    /// Only concat reads `y`.
    pub fn run(&self, job: &Job, x: &Buffer, y: &Buffer) -> Result<Buffer> {
        // These kernels have no variants, so there is never a note about one.
        launch(&self.0.program(&recipe(job.operation.kind()), &mut Vec::new())?, job, x, y)
    }
}

impl Drop for Gpu {
    /// A result that nobody read may still be queued, and the driver must not be at work as the process ends.
    fn drop(&mut self) {
        let _ = self.0.context.finish();
    }
}

/// How to build a kernel and how to check it.
pub fn recipe(kind: Kind) -> program::Operation {
    let (kernel, sources, group): (_, &[_], _) = match kind {
        Kind::Concat => ("image_concat", sources!["image/concat"], 64),
        Kind::Pad => ("image_pad", sources!["include/places", "image/pad"], 64),
        Kind::Repeat => ("image_repeat", sources!["include/places", "image/repeat"], 64),
        Kind::Upscale => ("image_upscale", sources!["include/places", "image/upscale"], 64),
        Kind::Tanh => ("image_tanh", sources!["image/tanh"], 64),
        Kind::TimestepEmbedding => ("image_timestep_embedding", sources!["image/timestep_embedding"], 64),
        Kind::GroupNorm => ("image_group_norm", sources!["include/reduce", "image/group_norm"], 256),
    };
    let check: program::Check = Box::new(move |program, rng| {
        let upload = |values: &[f32]| Buffer::of(&program.context, values);
        check::error(kind, rng, |job, x, y| launch(program, job, &upload(x)?, &upload(y)?)?.read())
    });
    program::Operation::plain(kernel, sources, group, check)
}

fn launch(program: &Arc<Program>, job: &Job, x: &Buffer, y: &Buffer) -> Result<Buffer> {
    let (&Job { operation, from, to }, context) = (job, &program.context);
    let out = Buffer::new(context, to.count() * size_of::<f32>())?;
    let queue = |first: usize, rest: &[Argument], work_groups| {
        Kernel::new(program, &[&arguments![first, &out, x], rest].concat())?.launch([], [work_groups, 1])
    };
    let each_value = |rest: &[Argument]| queue(to.count(), rest, to.count().div_ceil(program.group));
    let shapes = [from.sizes(), to.sizes()].map(|sizes| sizes.map(Argument::from));
    let shapes = shapes.as_flattened();
    match operation {
        Operation::Concat { other, axis } => each_value(&arguments![y, from.span(axis), other.span(axis)]),
        Operation::Pad { before, .. } => each_value(&[shapes, &before.map(Argument::from)].concat()),
        Operation::Repeat { .. } => each_value(shapes),
        Operation::Upscale { filter, .. } => {
            let taps = Buffer::of(context, &tables::taps(from, to, filter)?)?;
            each_value(&[shapes, &arguments![&taps, filter == Filter::Bilinear]].concat())
        }
        Operation::Tanh => each_value(&[]),
        Operation::TimestepEmbedding { dim, max_period } => {
            each_value(&arguments![dim, &Buffer::of(context, &tables::frequencies(dim, max_period)?)?])
        }
        Operation::GroupNorm { groups, epsilon } => {
            let (image, group) = (from.span(2), from.group_span(groups));
            // Rounding the channels up can leave the last groups empty.
            let filled = image.div_ceil(group);
            queue(filled, &arguments![image, group, epsilon], filled * from.sizes()[3])
        }
    }?;
    Ok(out)
}
