//! Runs a computation that a stranger wrote in a child process, where it can neither hang nor crash this one.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The timer of processor time, which the `libc` crate does not name for Android.
const ITIMER_PROF: libc::c_int = 2;

/// The result of `work`, or `None` if it crashed, or used more than `cpu_time` or `memory` further bytes.
///
/// Only the calling thread lives on in the child, so `work` must take no lock that another thread might hold.
/// The allocator's locks are safe: the C library releases them in a child.
pub fn confined<T: Serialize + DeserializeOwned>(
    cpu_time: Duration,
    memory: u64,
    work: impl FnOnce() -> T,
) -> io::Result<Option<T>> {
    let address_space = mapped_bytes()? + memory;
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the child runs only `work` and system calls, and leaves by `_exit`, never returning to the caller.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error());
    }
    if child == 0 {
        drop(reader);
        let _ = catch_unwind(AssertUnwindSafe(|| {
            limit_this_process(cpu_time, address_space)?;
            writer.write_all(&serde_json::to_vec(&work())?)
        }));
        // SAFETY: ends the child without running the parent's exit handlers or flushing its buffers.
        unsafe { libc::_exit(0) }
    }
    drop(writer);
    let mut answer = Vec::new();
    let read = reader.read_to_end(&mut answer);
    drop(reader);
    // SAFETY: `child` is ours, and the status may be null.
    while unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) } < 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
    read.map(|_| serde_json::from_slice(&answer).ok())
}

fn mapped_bytes() -> io::Result<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = sizes.split(' ').next().unwrap_or_default().parse().map_err(io::Error::other)?;
    // SAFETY: sysconf only reads a setting.
    Ok(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64)
}

fn limit_this_process(cpu_time: Duration, address_space: u64) -> io::Result<()> {
    let timer = libc::itimerval {
        it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 },
        it_value: libc::timeval { tv_sec: cpu_time.as_secs() as _, tv_usec: cpu_time.subsec_micros().into() },
    };
    let at_most = |bytes| libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the pointers are to live values or may be null, and these calls change this process alone.
    let status = unsafe {
        // A crash leaves no message, core file or tombstone: the parent reports it.
        libc::close(libc::STDERR_FILENO);
        libc::setrlimit(libc::RLIMIT_CORE, &at_most(0));
        for signal in [libc::SIGPROF, libc::SIGSEGV, libc::SIGABRT] {
            libc::signal(signal, libc::SIG_DFL);
        }
        // This is refused only where a lower limit holds already.
        libc::setrlimit(libc::RLIMIT_AS, &at_most(address_space));
        libc::setitimer(ITIMER_PROF, &timer, std::ptr::null_mut())
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
