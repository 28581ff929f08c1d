//! Downloads one file: resumed where it broke off, and checked before it gets its name.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::Digest;

use super::header::HeaderWatch;
use super::request::{Passing, header};
use super::{Hub, RemoteFile};
use crate::import::Progress;
use crate::system::hex;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
const BUFFER_BYTES: usize = 1 << 17;

impl Hub {
    /// The caller holds the repository's lock.
    pub fn download(
        &self,
        repository: &str,
        file: &RemoteFile,
        target: &Path,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let url = format!("{}/{repository}/resolve/main/{}", self.endpoint, utf8_percent_encode(&file.path, ESCAPED));
        let path = target.with_added_extension("partial");
        let opened = File::options().read(true).append(true).create(true).open(&path);
        let mut partial = Partial {
            file: opened.with_context(|| unwritable(&path))?,
            path: &path,
            size: file.size,
            furthest: 0,
            header: HeaderWatch::of(&file.path),
        };
        // What an earlier run left may be damaged, so a failed check is final only after a download from the start.
        loop {
            let resumed = partial.report(progress)? > 0;
            self.persist(progress, |progress| partial.extend(self, &url, progress))?;
            let Some(fault) = partial.fault(file)? else { break };
            partial.file.set_len(0)?;
            if !resumed {
                fs::remove_file(&path)?;
                bail!(fault);
            }
        }
        partial.file.sync_all().and_then(|()| fs::rename(&path, target)).with_context(|| unwritable(target))
    }
}

struct Partial<'a> {
    file: File,
    path: &'a Path,
    /// What the listing says.
    size: u64,
    /// The most that the file has held. It starts again if the server ignores ranges; the progress bar does not.
    furthest: u64,
    /// Until a GGUF's header has passed.
    header: Option<HeaderWatch>,
}

impl Partial<'_> {
    /// Brings `progress` up to date, and gives the file's length.
    fn report(&mut self, progress: &mut dyn Progress) -> Result<u64> {
        let length = self.file.metadata()?.len();
        let gained = length.min(self.size).saturating_sub(self.furthest);
        self.furthest += gained;
        progress.advance(gained);
        Ok(length)
    }

    /// Adds the rest of the file, or as much of it as one connection brings.
    fn extend(&mut self, hub: &Hub, url: &str, progress: &mut dyn Progress) -> Result<()> {
        let (mut length, before) = (self.report(progress)?, self.furthest);
        if length >= self.size {
            return Ok(());
        }
        let response = hub.get(url, length)?;
        if response.status() == 206 {
            let range = header(&response, "content-range").unwrap_or_default();
            ensure!(
                range.starts_with(&format!("bytes {length}-")),
                "the server sends {range:?} when asked for byte {length} on"
            );
        } else {
            self.file.set_len(0)?;
            length = 0;
        }
        // One byte too many shows a file that is too long.
        let mut body = response.into_body().into_reader().take((self.size - length).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(count @ 1..) = body.read(&mut buffer) {
            self.check_header(length, &buffer[..count])?;
            self.file.write_all(&buffer[..count]).with_context(|| unwritable(self.path))?;
            length = self.report(progress)?;
        }
        if length < self.size {
            let mut broken =
                Passing::new(format!("the download broke off at {length} of {} bytes; run again to resume", self.size));
            broken.advanced = self.furthest > before;
            bail!(broken);
        }
        Ok(())
    }

    fn check_header(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        let Some(header) = &mut self.header else { return Ok(()) };
        let wants_more = header.take(at, bytes).inspect_err(|_| drop(fs::remove_file(self.path)));
        if !wants_more.context("pudu cannot run it, so it was not downloaded")? {
            self.header = None;
        }
        Ok(())
    }

    fn fault(&mut self, listed: &RemoteFile) -> Result<Option<String>> {
        if self.file.metadata()?.len() != self.size {
            return Ok(Some(format!("the server sends more than the {} bytes that it lists", self.size)));
        }
        let Some(expected) = listed.checksum() else { return Ok(None) };
        let found = match listed.lfs {
            Some(_) => self.hash(sha2::Sha256::new())?,
            None => self.hash(sha1::Sha1::new_with_prefix(format!("blob {}\0", self.size)))?,
        };
        Ok((!found.eq_ignore_ascii_case(expected))
            .then(|| format!("the download is damaged: its checksum is {found}, not {expected}")))
    }

    fn hash(&mut self, mut hasher: impl Digest) -> Result<String> {
        self.file.rewind()?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = self.file.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
        }
        Ok(hex(&hasher.finalize()))
    }
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
