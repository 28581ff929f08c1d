//! An open device: its context and its one in-order queue.

use std::ops::Range;
use std::ptr::null;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result};
use cl3::ext::{CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_LOW_KHR};
use opencl3::error_codes::ClError;

use super::discovery::Found;
use super::driver::{Driver, Handle, UNUSED};
use super::info::Info;

/// `CL_CONTEXT_PRIORITY_HINT_QCOM` set to `CL_PRIORITY_HINT_LOW_QCOM`.
const LOW_PRIORITY_ON_ADRENO: [isize; 3] = [0x40C9, 0x40CC, 0];

/// Some drivers start nothing until a flush, and the device would idle while the rest is queued. So any launch counts
/// as this share of a submission.
const SMALLEST_SHARE: usize = 32;

pub struct Context {
    pub driver: Driver,
    pub info: Info,
    pub device: Handle,
    pub queue: Handle,
    pub handle: Handle,
    /// The work that is queued since the last flush, and the most that one flush may submit.
    queued: AtomicUsize,
    submission: usize,
}

impl Context {
    /// Asks for low priority where the driver offers it, so that the screen is drawn first.
    pub fn open(found: Found, submission: usize) -> Result<Context> {
        let Found { driver, id, info, .. } = found;
        let hint = if info.has("cl_qcom_priority_hint") { LOW_PRIORITY_ON_ADRENO.as_ptr() } else { null() };
        // SAFETY: the device is this driver's, and a list of properties ends with 0.
        let create = |properties| unsafe { driver.clCreateContext(properties, 1, &id, UNUSED, UNUSED) };
        let created = create(hint).or_else(|_| create(null())).with_context(|| format!("cannot open {}", info.name))?;
        let handle = Handle::new(created, driver.clReleaseContext);
        let low = [CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_LOW_KHR.into(), 0];
        // SAFETY: the context was made for this device, and the list of properties ends with 0.
        let created = unsafe {
            let offered = info.has("cl_khr_priority_hints");
            let hinted = offered.then(|| driver.clCreateCommandQueueWithProperties(handle.raw, id, low.as_ptr()));
            hinted.filter(Result::is_ok).unwrap_or_else(|| driver.clCreateCommandQueue(handle.raw, id, 0))
        };
        let created = created.with_context(|| format!("cannot make a queue on {}", info.name))?;
        let queue = Handle::new(created, driver.clReleaseCommandQueue);
        // A root device is not counted, so there is nothing to release.
        let device = Handle::new(id, None);
        Ok(Context { driver, info, device, queue, handle, queued: AtomicUsize::new(0), submission })
    }

    /// Cuts `rows`, each of which takes `work`, into even pieces of whole tiles that fit in a submission.
    pub fn pieces(&self, rows: Range<usize>, work: usize, tile: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let tiles = rows.len().div_ceil(tile);
        let count = tiles.div_ceil((self.submission / (work * tile).max(1)).max(1));
        let size = tiles.div_ceil(count) * tile;
        rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
    }

    /// Queues a kernel whose arguments are set.
    pub fn enqueue(&self, kernel: &Handle, group: usize, [x, y]: [usize; 2], work: usize) -> Result<(), ClError> {
        let queue = self.queue.raw;
        let work = work.max(self.submission / SMALLEST_SHARE);
        let queued = self.queued.fetch_add(work, Ordering::Relaxed);
        if queued > 0 && queued + work > self.submission {
            self.queued.store(work, Ordering::Relaxed);
            // SAFETY: the queue is alive.
            unsafe { self.driver.clFlush(queue)? };
        }
        let global = [x * group, y];
        let local = [group, 1];
        // SAFETY: the kernel is this context's, and both sizes have two axes.
        unsafe {
            self.driver.clEnqueueNDRangeKernel(
                queue,
                kernel.raw,
                2,
                null(),
                global.as_ptr(),
                local.as_ptr(),
                0,
                UNUSED,
                UNUSED,
            )
        }
    }

    /// Has the device start on all that is queued.
    pub fn flush(&self) -> Result<(), ClError> {
        self.queued.store(0, Ordering::Relaxed);
        // SAFETY: the queue is alive.
        unsafe { self.driver.clFlush(self.queue.raw) }
    }

    /// Waits for all that is queued.
    pub fn finish(&self) -> Result<(), ClError> {
        self.queued.store(0, Ordering::Relaxed);
        // SAFETY: the queue is alive.
        unsafe { self.driver.clFinish(self.queue.raw) }
    }
}
