//! Writes a file so that its name never holds a part of it.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};

use super::try_lock;

const PREFIX: &str = ".pudu-";
const SUFFIX: &str = ".partial";

/// The temporary file of the latest write.
static LATEST: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Runs `write` on a temporary file beside `path`, and renames it once it is whole and on the disk.
/// A `private` file can be read by this user only.
pub fn write_atomically(path: &Path, private: bool, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let failed = || format!("cannot write {}", path.display());
    let fill = |file: &File| -> Result<()> {
        let mut out = BufWriter::new(Named { file, path });
        write(&mut out)?;
        Ok(out.flush()?)
    };
    // A rename would put a plain file in the place of a device or a pipe.
    if path.metadata().is_ok_and(|facts| !facts.is_file()) {
        return fill(&File::create(path).with_context(failed)?);
    }
    // And in the place of a link.
    let target = path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(failed)?;
    let folder = target.parent().with_context(failed)?;
    remove_abandoned(folder);
    let temporary = tempfile::Builder::new()
        .prefix(PREFIX)
        .suffix(SUFFIX)
        .permissions(Permissions::from_mode(if private { 0o600 } else { 0o666 }))
        .tempfile_in(folder)
        // Its own message would name the temporary file.
        .map_err(|error| std::io::Error::from(error.kind()))
        .with_context(failed)?;
    try_lock(temporary.as_file());
    LATEST.lock().map(|mut latest| *latest = Some(temporary.path().into())).ok();
    fill(temporary.as_file())?;
    temporary.as_file().sync_all().with_context(failed)?;
    temporary.persist(&target).map_err(|error| error.error).with_context(failed)?;
    Ok(())
}

/// For a process that is about to end in the middle of a write.
pub fn remove_unfinished() {
    LATEST.lock().ok().and_then(|mut latest| fs::remove_file(latest.take()?).ok());
}

/// A killed writer leaves its temporary file, which can be gigabytes. A live one locks it before it writes.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let ours = entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX));
        let started = || entry.metadata().is_ok_and(|facts| facts.is_file() && facts.len() > 0);
        if ours && started() && File::open(entry.path()).is_ok_and(|file| try_lock(&file)) {
            fs::remove_file(entry.path()).ok();
        }
    }
}

/// Puts the file's name in its write errors, and in no other error of the caller's.
struct Named<'a> {
    file: &'a File,
    path: &'a Path,
}

impl Write for Named<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let name = self.path.display();
        self.file
            .write(bytes)
            .map_err(|error| std::io::Error::new(error.kind(), format!("cannot write {name}: {error}")))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(path: &Path, private: bool, text: &str) -> Result<()> {
        write_atomically(path, private, |out| Ok(out.write_all(text.as_bytes())?))
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        put(&path, true, "old").unwrap();
        let failed = write_atomically(&path, true, |out| {
            out.write_all(&[0; 100_000])?;
            anyhow::bail!("stopped")
        });
        assert_eq!(failed.unwrap_err().to_string(), "stopped");
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_link_stays_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let (link, target) = (folder.path().join("link"), folder.path().join("target"));
        fs::write(&target, "old").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        put(&link, false, "new").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&target).unwrap(), b"new");
    }

    #[test]
    fn a_full_device_is_named() {
        let error = put(Path::new("/dev/full"), false, "text").unwrap_err().to_string();
        assert!(error.starts_with("cannot write /dev/full: No space left"), "{error}");
    }

    #[test]
    fn only_a_dead_writers_file_is_cleared_away() {
        let folder = tempfile::tempdir().unwrap();
        let dead = folder.path().join(format!("{PREFIX}dead{SUFFIX}"));
        fs::write(&dead, "half").unwrap();
        write_atomically(&folder.path().join("slow"), false, |out| {
            out.write_all(&[0; 100_000])?;
            put(&folder.path().join("quick"), false, "whole")
        })
        .unwrap();
        assert!(!dead.exists());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
