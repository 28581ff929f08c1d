//! The system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

pub(super) fn user_id() -> u32 {
    // SAFETY: geteuid takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// How often this process has had to wait for a page from storage.
pub fn major_faults() -> u64 {
    // SAFETY: zeros are a valid `rusage`, which getrusage only fills.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_majflt as u64
    }
}

/// Whether `file` is served by a FUSE file system, as Android's shared storage is.
pub fn is_on_fuse(file: &File) -> bool {
    const FUSE_SUPER_MAGIC: u32 = 0x6573_5546;
    let mut facts = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the descriptor is open, and `facts` is read only after fstatfs has filled it.
    unsafe {
        libc::fstatfs(file.as_raw_fd(), facts.as_mut_ptr()) == 0
            && facts.assume_init().f_type as u32 == FUSE_SUPER_MAGIC
    }
}

/// The bytes that this user can still write on the file system of `file`, if that says.
#[allow(clippy::unnecessary_cast, reason = "the fields are narrower on 32-bit systems")]
pub fn free_space(file: &File) -> Option<u64> {
    let mut facts = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the descriptor is open, and `facts` is read only after fstatvfs has filled it.
    let facts = unsafe { (libc::fstatvfs(file.as_raw_fd(), facts.as_mut_ptr()) == 0).then(|| facts.assume_init()) }?;
    (facts.f_blocks > 0).then(|| (facts.f_bavail as u64).saturating_mul(facts.f_frsize as u64))
}

/// The local date and time so many seconds after 1970, as C's `strftime` writes it; empty if that takes over a kilobyte.
pub fn local_time(format: &str, seconds: u64) -> String {
    let Ok(format) = CString::new(format) else { return String::new() };
    let mut text = [0u8; 1024];
    // SAFETY: zeros are a valid `tm`, the format ends in a NUL, and strftime writes within the length it is given.
    let len = unsafe {
        let mut parts: libc::tm = std::mem::zeroed();
        libc::localtime_r(&(seconds as _), &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &parts)
    };
    String::from_utf8_lossy(&text[..len]).into_owned()
}

/// Another descriptor for what `descriptor` has open, which shares its offset.
pub(super) fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: fcntl refuses a descriptor that is not open, and nobody else owns the new one.
    unsafe {
        match libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) {
            -1 => Err(io::Error::last_os_error()),
            new => Ok(File::from_raw_fd(new)),
        }
    }
}

/// Waits until nobody else holds `file`, which is open for writing, and holds it until it is closed.
/// Where the file system has no locks, nobody ever holds a file.
pub fn lock(file: &File) -> io::Result<()> {
    let Err(error) = lock_call(file, libc::F_OFD_SETLKW) else { return Ok(()) };
    match error.raw_os_error() {
        Some(libc::EINTR) => lock(file),
        Some(libc::ENOSYS | libc::EOPNOTSUPP | libc::ENOLCK | libc::EINVAL) => Ok(()),
        _ => Err(error),
    }
}

/// As [`lock`], but gives `false` instead of waiting.
pub fn try_lock(file: &File) -> bool {
    !lock_call(file, libc::F_OFD_SETLK).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Whether the file system has locks, and says that nobody holds `file`.
pub(super) fn is_unlocked(file: &File) -> bool {
    lock_call(file, libc::F_OFD_GETLK).is_ok_and(|found| found.l_type == libc::F_UNLCK as libc::c_short)
}

// Android's shared storage claims `flock` and then fails it, but leaves these locks to the kernel.
fn lock_call(file: &File, command: libc::c_int) -> io::Result<libc::flock> {
    // SAFETY: zeros are a valid range, the whole file. The descriptor stays open while `file` is borrowed.
    unsafe {
        let mut range = libc::flock { l_type: libc::F_WRLCK as libc::c_short, ..std::mem::zeroed() };
        match libc::fcntl(file.as_raw_fd(), command, &raw mut range) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(range),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_lasts_until_its_file_is_closed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (first, second) = (file.reopen().unwrap(), file.reopen().unwrap());
        lock(&first).unwrap();
        assert!(!try_lock(&second) && !is_unlocked(&second));
        drop(first);
        lock(&second).unwrap();
    }

    #[test]
    fn other_file_systems_are_not_fuse() {
        assert!(!is_on_fuse(&File::open("/proc").unwrap()));
    }
}
