//! Memory on the device.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytemuck::Pod;
use opencl3::memory::*;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};

use super::context::Context;
use super::driver::{Handle, UNUSED};
use crate::error::{Classify, ErrorKind};

/// Clones share the memory.
#[derive(Clone)]
pub struct Buffer {
    context: Arc<Context>,
    pub(super) memory: Arc<Handle>,
    bytes: usize,
}

impl Buffer {
    /// Leaves the contents undefined, and the pages untouched.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Buffer> {
        // On a CPU a mapping is free. Without one, Oclgrind judges a buffer by the last that had its address.
        if context.info.is_cpu { Buffer::filled(context, bytes, |_| ()) } else { Buffer::allocate(context, bytes) }
    }

    fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Buffer> {
        let info = &context.info;
        Buffer::check_size(context, bytes)?;
        // Where the GPU's memory is the RAM, this lets a mapping reach it without a copy.
        let flags = CL_MEM_READ_WRITE | if info.shares_host_memory { CL_MEM_ALLOC_HOST_PTR } else { 0 };
        // SAFETY: no host pointer is passed.
        let created = unsafe { context.driver.clCreateBuffer(context.handle.raw, flags, bytes.max(1), UNUSED) }
            .with_context(|| format!("cannot allocate {} MiB of memory on {}", mib(bytes), info.name))
            .kind(ErrorKind::OutOfMemory)?;
        let memory = Handle::new(created, context.driver.clReleaseMemObject);
        Ok(Buffer { context: context.clone(), memory: Arc::new(memory), bytes })
    }

    pub fn check_size(context: &Context, bytes: usize) -> Result<(), crate::Error> {
        let cap = context.info.largest_buffer;
        if bytes <= cap {
            return Ok(());
        }
        let name = &context.info.name;
        Err(ErrorKind::OutOfMemory.error(format!(
            "{} MiB are over the {} MiB that {name} allows a buffer",
            mib(bytes),
            mib(cap)
        )))
    }

    /// A buffer that `fill` writes in place. It must not read.
    pub fn filled(context: &Arc<Context>, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<Buffer> {
        let buffer = Buffer::allocate(context, bytes)?;
        let Context { driver, queue, .. } = &**context;
        let memory = buffer.memory.raw;
        if bytes > 0 {
            // SAFETY: the blocking call maps `bytes` bytes, which nothing else can reach until they are unmapped.
            unsafe {
                let flags = CL_MAP_WRITE_INVALIDATE_REGION;
                let mapped =
                    driver.clEnqueueMapBuffer(queue.raw, memory, CL_BLOCKING, flags, 0, bytes, 0, UNUSED, UNUSED);
                let mapped = mapped.context("cannot map an OpenCL buffer")?;
                fill(std::slice::from_raw_parts_mut(mapped.cast(), bytes));
                let unmapped = driver.clEnqueueUnmapMemObject(queue.raw, memory, mapped, 0, UNUSED, UNUSED);
                unmapped.context("cannot unmap an OpenCL buffer")?;
            }
        }
        Ok(buffer)
    }

    pub fn zeroed(context: &Arc<Context>, bytes: usize) -> Result<Buffer> {
        Buffer::filled(context, bytes, |memory| memory.fill(0))
    }

    pub fn of<T: Pod>(context: &Arc<Context>, values: &[T]) -> Result<Buffer> {
        Buffer::filled(context, size_of_val(values), |memory| memory.copy_from_slice(bytemuck::cast_slice(values)))
    }

    /// The same memory as an image of 16-byte texels.
    pub fn image(&self) -> Result<Buffer> {
        let format = cl_image_format { image_channel_order: CL_RGBA, image_channel_data_type: CL_UNSIGNED_INT32 };
        // SAFETY: the description is integers and a pointer, for all of which 0 means "unused", and
        // it covers no more than the buffer, which the image keeps alive.
        let created = unsafe {
            let mut shape: cl_image_desc = std::mem::zeroed();
            (shape.image_type, shape.image_width) = (CL_MEM_OBJECT_IMAGE1D_BUFFER, self.bytes / 16);
            shape.buffer = self.memory.raw;
            self.context.driver.clCreateImage(self.context.handle.raw, CL_MEM_READ_ONLY, &format, &shape, UNUSED)
        };
        let image =
            Handle::new(created.context("cannot make an OpenCL image")?, self.context.driver.clReleaseMemObject);
        Ok(Buffer { memory: Arc::new(image), ..self.clone() })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Queues a copy of a buffer that is no larger.
    pub fn copy_from(&self, source: &Buffer) -> Result<()> {
        self.copy_part(0, source, 0..source.bytes)
    }

    /// Queues a copy of some bytes of another buffer, to those from `at` on.
    pub fn copy_part(&self, at: usize, source: &Buffer, bytes: Range<usize>) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let Context { driver, queue, .. } = &*self.context;
        let [from, to] = [source, self].map(|buffer| buffer.memory.raw);
        // SAFETY: no host memory is involved, and the driver checks the range.
        unsafe { driver.clEnqueueCopyBuffer(queue.raw, from, to, bytes.start, at, bytes.len(), 0, UNUSED, UNUSED) }
            .context("cannot copy an OpenCL buffer")
    }

    /// Waits for the queue, and gives the whole contents.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.bytes / size_of::<T>()];
        Transfers::run(&self.context, |transfers| transfers.read(self, 0, &mut values))?;
        Ok(values)
    }
}

fn mib(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// Queues copies to and from host memory that is borrowed for `'host`, and waits once for all of them.
pub struct Transfers<'host> {
    context: &'host Context,
    /// Keeps `'host` from shrinking to less than the call of `run`.
    borrowed: std::marker::PhantomData<&'host mut &'host ()>,
}

impl<'host> Transfers<'host> {
    pub fn run(context: &'host Context, work: impl FnOnce(&Transfers<'host>) -> Result<()>) -> Result<()> {
        let outcome = work(&Transfers { context, borrowed: std::marker::PhantomData });
        // Also after a failure: the copies that were queued still hold the host's memory.
        let finished = context.finish();
        outcome?;
        finished.context("the OpenCL kernels that were queued did not finish (clFinish)")
    }

    /// `at` counts values of `T`.
    pub fn write<T: Pod>(&self, buffer: &Buffer, at: usize, values: &'host [T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let Context { driver, queue, .. } = self.context;
        let [at, size] = [at, values.len()].map(|count| count * size_of::<T>());
        let from = values.as_ptr().cast();
        // SAFETY: `run` waits for the copy before the borrow of `values` ends. The driver checks the range.
        unsafe {
            driver.clEnqueueWriteBuffer(
                queue.raw,
                buffer.memory.raw,
                CL_NON_BLOCKING,
                at,
                size,
                from,
                0,
                UNUSED,
                UNUSED,
            )
        }
        .context("cannot write an OpenCL buffer")
    }

    pub fn read<T: Pod>(&self, buffer: &Buffer, at: usize, values: &'host mut [T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let Context { driver, queue, .. } = self.context;
        let [at, size] = [at, values.len()].map(|count| count * size_of::<T>());
        let to = values.as_mut_ptr().cast();
        // SAFETY: as in `write`; any bytes are a valid `T`.
        unsafe {
            driver.clEnqueueReadBuffer(queue.raw, buffer.memory.raw, CL_NON_BLOCKING, at, size, to, 0, UNUSED, UNUSED)
        }
        .context("cannot read an OpenCL buffer")
    }

    /// Reads whole rows, from row 0 on.
    pub fn read_rows(&self, rows: &Rows, values: &'host mut [f32]) -> Result<()> {
        let mut pieces = values.chunks_mut(rows.contiguous()).enumerate();
        pieces.try_for_each(|(row, values)| self.read(&rows.buffer, row * rows.stride(), values))
    }

    pub fn write_rows(&self, rows: &Rows, values: &'host [f32]) -> Result<()> {
        let mut pieces = values.chunks(rows.contiguous()).enumerate();
        pieces.try_for_each(|(row, values)| self.write(&rows.buffer, row * rows.stride(), values))
    }
}

/// A row of floats for each token. Rows are padded with zeros to whole units, which kernels
/// read without a check and never write.
#[derive(Clone)]
pub struct Rows {
    pub buffer: Buffer,
    pub width: usize,
}

/// The columns that the matrix kernels take at once.
pub const UNIT: usize = 32;

impl Rows {
    pub fn new(context: &Arc<Context>, count: usize, width: usize) -> Result<Rows> {
        Ok(Rows { buffer: Buffer::zeroed(context, Rows::bytes(count, width))?, width })
    }

    pub fn bytes(count: usize, width: usize) -> usize {
        count * width.next_multiple_of(UNIT) * size_of::<f32>()
    }

    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(UNIT)
    }

    /// How many values follow each other without padding.
    fn contiguous(&self) -> usize {
        if self.stride() == self.width { usize::MAX } else { self.width }
    }
}
