//! What it takes to live in one process with other makers' libraries.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::Result;

/// Runs `work`, and discards what C code writes to stdout meanwhile. Rust code that writes there waits.
pub fn without_stdout<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Restore(OwnedFd);
    impl Drop for Restore {
        fn drop(&mut self) {
            point_stdout_at(&self.0);
        }
    }
    let mut stdout = std::io::stdout().lock();
    stdout.flush()?;
    let _restore = Restore(stdout.as_fd().try_clone_to_owned()?);
    point_stdout_at(&File::options().write(true).open("/dev/null")?.into());
    work()
}

fn point_stdout_at(file: &OwnedFd) {
    // SAFETY: a null stream flushes all of C's buffers, and `file` is open. Stdout stays open throughout.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::dup2(file.as_raw_fd(), libc::STDOUT_FILENO);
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
