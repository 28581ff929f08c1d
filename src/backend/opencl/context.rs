//! An open device: its context and its one in-order queue.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result};
use cl3::ext::{CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_LOW_KHR};
use opencl3::command_queue as queue;
use opencl3::context::context::{create_context, release_context};
use opencl3::error_codes::ClError;

use super::discovery::{self, Found};
use super::info::Info;

/// `CL_CONTEXT_PRIORITY_HINT_QCOM` set to `CL_PRIORITY_HINT_LOW_QCOM`.
const LOW_PRIORITY_ON_ADRENO: [isize; 3] = [0x40C9, 0x40CC, 0];

type Release = unsafe fn(*mut c_void) -> Result<(), i32>;

/// Owns an OpenCL object. `opencl3`'s own types panic if a release fails, as it does once a device is lost.
pub struct Handle {
    pub raw: *mut c_void,
    release: Release,
}

// SAFETY: OpenCL's functions are thread-safe, except for setting a kernel's arguments, which takes `&mut Kernel`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// Takes what a `clCreate*` function returned, with the `clRelease*` function that matches it.
    pub fn new(created: Result<*mut c_void, i32>, release: Release) -> Result<Handle, ClError> {
        Ok(Handle { raw: created?, release })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the reference that creating the object gave us.
        let _ = unsafe { (self.release)(self.raw) };
    }
}

pub struct Context {
    pub info: Info,
    pub device: Handle,
    pub queue: Handle,
    pub handle: Handle,
    launches: AtomicUsize,
    flush_every: usize,
}

impl Context {
    /// Asks for low priority where the driver offers it, so that the screen is drawn first.
    pub fn open(found: Found, flush_every: usize) -> Result<Context> {
        discovery::bind(&found.library)?;
        let Found { id, info, .. } = found;
        let hint = if info.has("cl_qcom_priority_hint") { LOW_PRIORITY_ON_ADRENO.as_ptr() } else { null() };
        let created =
            create_context(&[id], hint, None, null_mut()).or_else(|_| create_context(&[id], null(), None, null_mut()));
        let handle = Handle::new(created, release_context).with_context(|| format!("cannot open {}", info.name))?;
        let low = [CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_LOW_KHR.into(), 0];
        // SAFETY: the context was made for this device, and the list of properties ends with 0.
        let created = unsafe {
            let offered = info.has("cl_khr_priority_hints");
            let hinted = offered.then(|| queue::create_command_queue_with_properties(handle.raw, id, low.as_ptr()));
            hinted.filter(Result::is_ok).unwrap_or_else(|| queue::create_command_queue(handle.raw, id, 0))
        };
        let queue = Handle::new(created, queue::release_command_queue)
            .with_context(|| format!("cannot make a queue on {}", info.name))?;
        // A root device is not counted, so there is nothing to release.
        let device = Handle::new(Ok(id), |_| Ok(()))?;
        Ok(Context { info, device, queue, handle, launches: AtomicUsize::new(0), flush_every })
    }

    /// Queues a kernel whose arguments are set.
    pub fn enqueue(&self, kernel: &Handle, group: usize, [x, y]: [usize; 2]) -> Result<(), ClError> {
        let (global, local) = ([x * group, y], [group, 1]);
        // `opencl3` would make an event for every launch, which some drivers charge for.
        let status = cl3::load_library().as_ref().ok().and_then(|driver| {
            let (queue, global, local) = (self.queue.raw, global.as_ptr(), local.as_ptr());
            driver.clEnqueueNDRangeKernel(queue, kernel.raw, 2, null(), global, local, 0, null(), null_mut())
        });
        match status.unwrap_or(opencl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE) {
            // Some drivers start nothing until a flush, and the device would idle while the rest is queued.
            0 if (self.launches.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(self.flush_every) => {
                Ok(queue::flush(self.queue.raw)?)
            }
            0 => Ok(()),
            code => Err(ClError(code)),
        }
    }

    /// Waits for all that is queued.
    pub fn finish(&self) -> Result<(), ClError> {
        Ok(queue::finish(self.queue.raw)?)
    }
}
