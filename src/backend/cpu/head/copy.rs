//! The coarse copy as a file in the cache, checked or made on a thread of its own.
//!
//! The file is sections of bands, each with its checksum. A short run makes some, and the next goes on. Its name
//! covers all that its bytes depend on, so writers need no lock, and whoever has it mapped sees no change.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use sha2::Digest;

use super::super::kernel::BAND;
use super::coarse::{Basis, band_bytes};
use crate::mapping::Bytes;
use crate::model::{Matrix, Norm};
use crate::system;

const SECTION_BANDS: usize = 32;
/// Room for the checksum that keeps bands on cache lines.
const TRAILER: usize = 64;
/// The cache keeps the copies that were used last.
const KEPT: usize = 4;

fn section_bytes(head: &Matrix) -> usize {
    SECTION_BANDS * band_bytes(head.columns()) + TRAILER
}

pub fn file_bytes(head: &Matrix) -> usize {
    head.rows().div_ceil(SECTION_BANDS * BAND) * section_bytes(head)
}

pub struct CoarseCopy {
    pub basis: Basis,
    bytes: Bytes,
    band_bytes: usize,
}

impl CoarseCopy {
    pub fn band(&self, band: usize) -> &[u8] {
        &self.bytes[band * self.band_bytes + band / SECTION_BANDS * TRAILER..][..self.band_bytes]
    }

    fn open(head: &Matrix, norm: &Norm, cache: Option<&Path>, stop: &AtomicBool) -> Result<CoarseCopy> {
        let basis = Basis::new(head, norm);
        let sources: Vec<_> = head.data().chunks(SECTION_BANDS * BAND * head.row_bytes()).collect();
        let source_sums: Vec<_> = sources.iter().map(|rows| crc32fast::hash(rows)).collect();
        let content = format!("{} {} {} {source_sums:?}", env!("CARGO_PKG_VERSION"), head.kind(), head.rows());
        let key = basis.digest().chain_update(content).finalize();
        let folder = system::cache_dir(cache)?.join("heads");
        fs::create_dir_all(&folder)?;
        let path = folder.join(system::hex(&key[..16]));
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        // Reading through FUSE at every token would cost more than the copy saves.
        ensure!(!system::is_on_fuse(&file), "the cache is on shared storage");
        file.set_modified(SystemTime::now())?;
        remove_unused(&folder)?;

        let band_bytes = band_bytes(head.columns());
        let mut section = vec![0; section_bytes(head)];
        for (index, at) in (0..file_bytes(head) as u64).step_by(section.len()).enumerate() {
            ensure!(!stop.load(Ordering::Relaxed), "the model was closed");
            let read = file.read_exact_at(&mut section, at);
            let (bands, trailer) = section.split_at_mut(SECTION_BANDS * band_bytes);
            let checksum = |bands: &[u8]| {
                let mut sum = crc32fast::Hasher::new();
                [&key[..], &at.to_le_bytes(), bands].into_iter().for_each(|part| sum.update(part));
                sum.finalize().to_le_bytes()
            };
            if read.is_ok() && trailer.starts_with(&checksum(bands)) {
                continue;
            }
            for (band, out) in (index * SECTION_BANDS..).zip(bands.chunks_mut(band_bytes)) {
                basis.encode(head, band, out);
            }
            ensure!(crc32fast::hash(sources[index]) == source_sums[index], "the model has been written to");
            trailer.fill(0);
            trailer[..4].copy_from_slice(&checksum(bands));
            // Half a copy is of no use on a full disk.
            file.write_all_at(&section, at).inspect_err(|_| drop(fs::remove_file(&path)))?;
        }
        Ok(CoarseCopy { basis, bytes: Bytes::map(&file)?, band_bytes })
    }
}

fn remove_unused(folder: &Path) -> Result<()> {
    let used = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
    let is_copy = |entry: &fs::DirEntry| system::is_named_by_hash(&entry.path());
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().filter(is_copy).filter_map(used).collect();
    files.sort();
    for (_, path) in files.iter().rev().skip(KEPT) {
        fs::remove_file(path).ok();
    }
    Ok(())
}

/// A copy on its way. Trouble with it only costs time, so it is never an error.
pub struct Maker {
    /// In place of the usual cache folder.
    cache: Option<PathBuf>,
    started: bool,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Option<CoarseCopy>>>,
    copy: Option<CoarseCopy>,
}

impl Maker {
    pub fn new(cache: Option<PathBuf>) -> Maker {
        Maker { cache, started: false, stop: Arc::default(), thread: None, copy: None }
    }

    pub fn start(&mut self, head: &Matrix, norm: &Norm) {
        if !std::mem::replace(&mut self.started, true) {
            let job = (head.clone(), norm.clone(), self.cache.clone(), self.stop.clone());
            let make = move || CoarseCopy::open(&job.0, &job.1, job.2.as_deref(), &job.3).ok();
            self.thread = std::thread::Builder::new().name("pudu-head".into()).spawn(make).ok();
        }
    }

    /// The copy, if it is ready or becomes so after a `wait`.
    pub fn copy(&mut self, wait: bool) -> Option<&CoarseCopy> {
        if let Some(thread) = self.thread.take_if(|thread| wait || thread.is_finished()) {
            self.copy = thread.join().ok().flatten();
        }
        self.copy.as_ref()
    }
}

impl Drop for Maker {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.copy(true);
    }
}
