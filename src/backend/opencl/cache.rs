//! What is remembered about each program on each driver: its binary, its verdict, or that building it
//! ended the process. Trouble with these files only costs time, so it is never an error.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering};

use sha2::{Digest, Sha256};

use crate::system;

/// The file of the build that is under way, or -1.
static BUILDING: AtomicI32 = AtomicI32::new(-1);

/// Says that the process is about to end for a reason of its own, so that a build under way is not
/// taken for a crash of the compiler. A signal handler may call it.
pub fn abandon_build() {
    // SAFETY: `ftruncate` is async-signal-safe, and fails harmlessly on -1.
    unsafe { libc::ftruncate(BUILDING.load(Ordering::SeqCst), 0) };
}

pub enum Record {
    /// It passed its check. The binary is empty if the driver gave none.
    Passed(Vec<u8>),
    /// The kernel's own limits rule out this group size.
    TooLarge,
    Failed(String),
}

pub struct Entry {
    key: [u8; 32],
    path: Option<PathBuf>,
}

impl Entry {
    /// `identity` is everything that the outcome depends on.
    pub fn new(identity: &[&str]) -> Entry {
        let key: [u8; 32] = Sha256::digest([env!("CARGO_PKG_VERSION"), &identity.join("\0")].concat()).into();
        let name: String = key[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        let folder = system::cache_dir().ok().map(|cache| cache.join("opencl"));
        Entry { key, path: folder.filter(|folder| fs::create_dir_all(folder).is_ok()).map(|folder| folder.join(name)) }
    }

    /// A driver may crash on a damaged binary, so a file starts with a digest of its key and its body.
    fn seal(&self, body: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.key).chain_update(body).finalize().into()
    }

    pub fn read(&self) -> Option<Record> {
        let file = fs::read(self.path.as_ref()?).ok()?;
        let (_, body) = file.split_first_chunk().filter(|(seal, body)| **seal == self.seal(body))?;
        match body.split_first()? {
            (b'P', binary) => Some(Record::Passed(binary.into())),
            (b'L', _) => Some(Record::TooLarge),
            (_, why) => Some(Record::Failed(String::from_utf8_lossy(why).into())),
        }
    }

    pub fn write(&self, record: &Record) {
        let body = match record {
            Record::Passed(binary) => [b"P", &binary[..]].concat(),
            Record::TooLarge => b"L".into(),
            Record::Failed(why) => [b"F", why.as_bytes()].concat(),
        };
        if let Some(path) = &self.path {
            let _ = system::write_atomically(path, true, |file| {
                Ok(file.write_all(&[&self.seal(&body), &body[..]].concat())?)
            });
        }
    }

    /// Waits for any other process that is building this program.
    pub fn attempt(&self) -> Attempt {
        let path = self.path.as_ref().map(|path| path.with_extension("attempts"));
        let file = path.as_ref().and_then(|path| File::options().create(true).append(true).open(path).ok());
        let file = file.filter(|file| system::lock(file).is_ok());
        let marks = path.and_then(|path| fs::read(path).ok()).unwrap_or_default();
        let mark = self.seal(b"attempt");
        Attempt { file, mark, crashes: marks.chunks(mark.len()).filter(|found| **found == mark).count() }
    }
}

/// Leaves a mark in a locked file for as long as a build lasts. Marks that are found there belong
/// to builds that their process did not survive.
pub struct Attempt {
    file: Option<File>,
    mark: [u8; 32],
    pub crashes: usize,
}

impl Attempt {
    pub fn begin(&self) {
        if let Some(mut file) = self.file.as_ref() {
            BUILDING.store(file.as_raw_fd(), Ordering::SeqCst);
            let _ = file.set_len(0).and_then(|()| file.write_all(&self.mark.repeat(self.crashes + 1)));
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = file.set_len(0);
            let _ = BUILDING.compare_exchange(file.as_raw_fd(), -1, Ordering::SeqCst, Ordering::SeqCst);
        }
    }
}
