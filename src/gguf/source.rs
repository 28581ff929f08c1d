//! Where a model's bytes come from, and whether they are still the same.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};

use super::{mistakes, part};
use crate::mapping::Bytes;
use crate::{ErrorKind, Setting};

/// Progress is reported after each piece of this size.
const READ_BYTES: usize = 16 << 20;

/// A GGUF file to load.
#[derive(Debug)]
#[non_exhaustive]
pub enum Source {
    /// A file, or the first part of a split one.
    Path(PathBuf),
    /// An open file, or a stretch of one, such as an uncompressed asset of an app. Its position is left alone.
    Descriptor {
        /// Must be a regular file.
        file: File,
        /// Where the model starts.
        offset: u64,
        /// `None` takes the rest of the file.
        length: Option<u64>,
    },
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(path: P) -> Source {
        Source::Path(path.as_ref().into())
    }
}

impl Source {
    /// For messages.
    pub fn name(&self) -> String {
        match self {
            Source::Path(path) => path.display().to_string(),
            Source::Descriptor { .. } => "the model's descriptor".into(),
        }
    }

    /// In bytes; 0 if that cannot be told.
    pub(crate) fn size(&self) -> u64 {
        match self {
            Source::Path(path) => path.metadata().map_or(0, |file| file.len()),
            Source::Descriptor { length: Some(length), .. } => *length,
            Source::Descriptor { file, offset, .. } => {
                file.metadata().map_or(0, |file| file.len().saturating_sub(*offset))
            }
        }
    }

    /// Without `mmap` the bytes are read into memory, and `progress` goes from 0 to 1.
    pub(super) fn open(&self, mmap: bool, progress: &mut dyn FnMut(f32)) -> Result<(Opened, Bytes)> {
        let (file, offset, length) = match self {
            Source::Path(path) => {
                // Asked before opening, which would wait for ever on a pipe.
                if !std::fs::metadata(path)?.is_file() {
                    bail!(mistakes::not_a_file(path));
                }
                (File::open(path)?, 0, None)
            }
            Source::Descriptor { file, offset, length } => (file.try_clone()?, *offset, *length),
        };
        let status = file.metadata()?;
        ensure!(status.is_file(), "this is not a regular file");
        let end = length.map_or(Some(status.len()), |length| offset.checked_add(length));
        let end = end.filter(|&end| offset <= end && end <= status.len());
        let end =
            end.with_context(|| format!("its offset or its length goes past the file's {} bytes", status.len()))?;
        let range = usize::try_from(offset)?..usize::try_from(end)?;

        let mut start = vec![0; range.len().min(mistakes::SNIFF_BYTES as usize)];
        file.read_exact_at(&mut start, offset)?;
        mistakes::check_start(&start)?;
        let mapped = Bytes::map(&file).map(|whole| whole.slice(range.clone()).context("the file shrank"));
        let bytes = match mapped {
            Ok(bytes) if mmap => bytes?,
            Err(cause) if mmap => {
                bail!(ErrorKind::Io.error(format!("cannot map the file: {cause}")).see(&[Setting::NoMmap]))
            }
            mapped => {
                // Where it can be mapped, a bad file is refused before gigabytes of it are read.
                if let Ok(bytes) = mapped {
                    part::read(&bytes?)?;
                }
                let mut bytes = vec![0; range.len()];
                for (piece, done) in bytes.chunks_mut(READ_BYTES).zip((0..).step_by(READ_BYTES)) {
                    file.read_exact_at(piece, offset + done as u64)?;
                    progress((done + piece.len()) as f32 / range.len() as f32);
                }
                bytes.into()
            }
        };
        Ok((Opened { name: self.name(), length: status.len(), modified: status.modified()?, file }, bytes))
    }
}

/// A file as it was when it was opened.
pub(super) struct Opened {
    name: String,
    pub file: File,
    length: u64,
    pub modified: SystemTime,
}

/// The files under a model's mapping.
#[derive(Clone, Default)]
pub struct Watch(pub(super) Vec<Arc<Opened>>);

impl Watch {
    /// Watches the files of `other` too.
    pub(crate) fn extend(&mut self, other: Watch) {
        self.0.extend(other.0);
    }

    /// Fails if one has been written to. A file that was renamed, removed or replaced by another is still whole.
    pub fn check(&self) -> Result<()> {
        for opened in &self.0 {
            let now = opened.file.metadata()?;
            if (now.len(), now.modified()?) != (opened.length, opened.modified) {
                let change = if now.len() < opened.length { "shrank" } else { "was written to" };
                let fault = format!("{}: the model file {change} while in use: load it again", opened.name);
                bail!(ErrorKind::ModelChanged.error(fault));
            }
        }
        Ok(())
    }
}
