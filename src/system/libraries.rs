//! What it takes to live in one process with other makers' libraries.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::Result;

/// Runs `work`, and discards what C code writes to stdout and stderr meanwhile. Rust code that writes there waits.
pub fn silenced<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Restore([OwnedFd; 2]);
    impl Drop for Restore {
        fn drop(&mut self) {
            redirect(self.0.each_ref());
        }
    }
    let (out, errors) = (std::io::stdout().lock(), std::io::stderr().lock());
    let _restore = Restore([out.as_fd().try_clone_to_owned()?, errors.as_fd().try_clone_to_owned()?]);
    redirect([&File::options().write(true).open("/dev/null")?.into(); 2]);
    work()
}

fn redirect([out, errors]: [&OwnedFd; 2]) {
    // SAFETY: a null stream flushes all of C's buffers. Both files are open, and so both streams stay open.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::dup2(out.as_raw_fd(), libc::STDOUT_FILENO);
        libc::dup2(errors.as_raw_fd(), libc::STDERR_FILENO);
    }
}

/// Loads a library that the user named, and never unloads it.
#[cfg(feature = "qnn")]
pub fn load_for_good(path: &std::path::Path) -> Result<()> {
    // SAFETY: this runs the library's initialisers, which the user trusts by naming it.
    let library = unsafe { libloading::Library::new(path) };
    library.map(std::mem::forget).map_err(|cause| anyhow::Error::new(cause).context("cannot load a library"))
}

/// For libraries that can be configured in no other way.
#[cfg(feature = "qnn")]
pub fn set_variable(name: &str, value: &std::ffi::OsStr) {
    if std::env::var_os(name).is_none_or(|old| old != value) {
        // SAFETY: Rust's own readers take a lock. No thread of pudu's runs C code that reads the environment
        // before a model is loaded, and `Settings::qnn` asks the same of a program that embeds it.
        unsafe { std::env::set_var(name, value) };
    }
}
