//! Operations that image models need, on f32 tensors of up to four dimensions, on the CPU or on OpenCL.
//!
//! They follow ggml's operations of the same names, and its order of axes: `[width, height, channels, batch]`,
//! the first varying fastest. Each gives a new [`Tensor`] on the [`Device`] of its input, and only
//! [`Tensor::to_vec`] brings values back. Shapes that do not fit are errors.
//!
//! ```
//! use pudu::image::{Device, Filter};
//!
//! let image = Device::cpu().tensor(&[2, 1], &[0.0, 4.0])?;
//! let larger = image.upscale(2, Filter::Bilinear)?;
//! assert_eq!(larger.shape(), [4, 2, 1, 1]);
//! assert_eq!(larger.to_vec()?, [0.0, 1.0, 3.0, 4.0, 0.0, 1.0, 3.0, 4.0]);
//! # anyhow::Ok(())
//! ```

pub(crate) mod check;
mod cpu;
mod opencl;
mod operation;
mod shape;
mod tables;

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::Settings;
use crate::backend::opencl::buffer::Buffer;
use opencl::Gpu;
use operation::Operation;
use shape::Shape;

/// How [`Tensor::upscale`] and [`Tensor::upscale_to`] find a value between pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// The pixel at the position divided by the scale, rounded down.
    Nearest,
    /// A blend of the four pixels around it. Pixels' centres are at halves, and the edges extend outwards.
    Bilinear,
}

/// Where tensors are kept and computed. It displays as its name.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Arc<Gpu>>,
}

impl Device {
    /// Computes on rayon's current pool.
    pub fn cpu() -> Device {
        Device { gpu: None }
    }

    /// Opens the device that [`Settings::device`] and [`Settings::opencl_library`] choose.
    /// Each call opens it anew, so clone the result to make tensors that can be combined.
    pub fn opencl(settings: &Settings) -> Result<Device> {
        Ok(Device { gpu: Some(Arc::new(Gpu::open(settings)?)) })
    }

    /// Copies `values` to the device. `sizes` has one to four entries; the axes left out have size 1.
    pub fn tensor(&self, sizes: &[usize], values: &[f32]) -> Result<Tensor> {
        let shape = Shape::new(sizes)?;
        ensure!(
            values.len() == shape.count(),
            "the shape {shape} takes {} values, not {}",
            shape.count(),
            values.len()
        );
        let values = match &self.gpu {
            None => Values::Cpu(Arc::new(cpu::collect(values.len(), values.iter().copied())?)),
            Some(gpu) => Values::OpenCl(gpu.clone(), gpu.upload(values)?),
        };
        Ok(Tensor { shape, values })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.gpu.as_ref().map_or("CPU".into(), |gpu| gpu.describe()))
    }
}

/// Values on a [`Device`]. They never change, and clones share them.
#[derive(Clone)]
pub struct Tensor {
    shape: Shape,
    values: Values,
}

#[derive(Clone)]
enum Values {
    Cpu(Arc<Vec<f32>>),
    OpenCl(Arc<Gpu>, Buffer),
}

impl Tensor {
    /// `[width, height, channels, batch]`.
    pub fn shape(&self) -> [usize; 4] {
        self.shape.sizes()
    }

    /// Waits for the device, and copies the values out.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        match &self.values {
            Values::Cpu(values) => cpu::collect(values.len(), values.iter().copied()),
            Values::OpenCl(_, buffer) => buffer.read(),
        }
    }

    /// This tensor and then `other` along `axis` (0 to 3). Their other sizes and their device must be the same.
    pub fn concat(&self, other: &Tensor, axis: usize) -> Result<Tensor> {
        self.apply(Operation::Concat { other: other.shape, axis }, other)
    }

    /// Adds so many zeros at the start and at the end of each axis.
    pub fn pad(&self, before: [usize; 4], after: [usize; 4]) -> Result<Tensor> {
        self.apply(Operation::Pad { before, after }, self)
    }

    /// Tiles a tensor of `sizes` with this one. Each must be a multiple of this tensor's size.
    pub fn repeat(&self, sizes: &[usize]) -> Result<Tensor> {
        self.apply(Operation::Repeat { to: Shape::new(sizes).context("repeat")? }, self)
    }

    /// Multiplies the width and the height by `factor`.
    pub fn upscale(&self, factor: usize, filter: Filter) -> Result<Tensor> {
        let [width, height, channels, batch] = self.shape();
        self.upscale_to(&[width.saturating_mul(factor), height.saturating_mul(factor), channels, batch], filter)
    }

    /// Scales to any `sizes`, as `ggml_interpolate` does. Channels and batch are always scaled by [`Filter::Nearest`].
    pub fn upscale_to(&self, sizes: &[usize], filter: Filter) -> Result<Tensor> {
        self.apply(Operation::Upscale { to: Shape::new(sizes).context("upscale")?, filter }, self)
    }

    /// The hyperbolic tangent of each value.
    pub fn tanh(&self) -> Result<Tensor> {
        self.apply(Operation::Tanh, self)
    }

    /// Turns `[n]` timesteps into `[dim, n]`. With `half = dim / 2`, a row holds `cos(t * max_period^(-j / half))`
    /// for each `j` below `half`, then the sines, then a zero if `dim` is odd.
    pub fn timestep_embedding(&self, dim: usize, max_period: u32) -> Result<Tensor> {
        self.apply(Operation::TimestepEmbedding { dim, max_period }, self)
    }

    /// `(x - mean) / sqrt(variance + epsilon)` within each group of channels of each image.
    /// A group has `channels / groups` channels, rounded up, and the last one has what is left.
    pub fn group_norm(&self, groups: usize, epsilon: f32) -> Result<Tensor> {
        self.apply(Operation::GroupNorm { groups, epsilon }, self)
    }

    /// Only concat reads `other`.
    fn apply(&self, operation: Operation, other: &Tensor) -> Result<Tensor> {
        let run = || {
            let job = operation.on(self.shape)?;
            let values = match (&self.values, &other.values) {
                (Values::Cpu(x), Values::Cpu(y)) => Values::Cpu(Arc::new(cpu::run(&job, x, y)?)),
                (Values::OpenCl(gpu, x), Values::OpenCl(others, y)) if Arc::ptr_eq(gpu, others) => {
                    Values::OpenCl(gpu.clone(), gpu.run(&job, x, y)?)
                }
                _ => bail!("the tensors are on different devices"),
            };
            Ok(Tensor { shape: job.to, values })
        };
        run().context(operation.kind().name())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tensor").field("shape", &self.shape()).finish_non_exhaustive()
    }
}
