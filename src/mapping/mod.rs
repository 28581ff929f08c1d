//! Shared, read-only bytes: a mapped file, or memory of our own.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::{Advice, Mmap, UncheckedAdvice};

enum Store {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

/// A cheaply cloned view that keeps its store alive. It promises no alignment.
#[derive(Clone)]
pub struct Bytes {
    store: Arc<Store>,
    range: Range<usize>,
}

impl Bytes {
    pub fn map(file: &File) -> std::io::Result<Bytes> {
        // SAFETY: the mapping is read-only, and pudu replaces files by renaming, never in place.
        let map = unsafe { Mmap::map(file)? };
        Ok(Bytes { range: 0..map.len(), store: Arc::new(Store::Mapped(map)) })
    }

    /// A view of part of this one; `None` if `range` does not lie inside it.
    pub fn slice(&self, range: Range<usize>) -> Option<Bytes> {
        self.get(range.clone())?;
        let start = self.range.start;
        Some(Bytes { store: self.store.clone(), range: start + range.start..start + range.end })
    }

    /// Has the system start to read the mapped pages that are not in memory.
    pub fn request(&self) {
        // Linux cuts each request to the device's read-ahead, which is this much by default.
        const PIECE: usize = 128 << 10;
        if let Store::Mapped(map) = &*self.store {
            for start in (self.range.start / PIECE * PIECE..self.range.end).step_by(PIECE) {
                let from = start.max(self.range.start);
                let _ = map.advise_range(Advice::WillNeed, from, self.range.end.min(start + PIECE) - from);
            }
        }
    }

    /// Reads every page, so that later reads wait for none.
    pub fn touch(&self) {
        std::hint::black_box(self.iter().step_by(4096).chain(self.last()).fold(0, |all, byte| all ^ byte));
    }

    /// Lets the system take back mapped pages. The bytes stay valid: a later read fetches them again.
    pub fn release(&self) {
        if let Store::Mapped(map) = &*self.store {
            // SAFETY: dropping pages of a shared file mapping does not change what it reads as.
            let _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, self.range.start, self.len()) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Bytes {
        Bytes { range: 0..bytes.len(), store: Arc::new(Store::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.store {
            Store::Mapped(map) => &map[self.range.clone()],
            Store::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}
