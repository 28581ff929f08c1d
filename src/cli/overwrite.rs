//! Keeps a command from writing to a file that it reads, under whatever names.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, bail};
use clap::ArgMatches;

use super::console::Exit;

/// The flags whose files are written. Any other path is taken for an input, so a new flag is safe from the start.
const OUTPUT: &str = "output";
const PROMPT_CACHE: &str = "prompt_cache";
/// An input that is no path to clap, since it may be the schema itself.
const SCHEMA: &str = "json_schema";

/// A regular file. Pipes and devices lose nothing by being both read and written.
#[derive(Clone, Copy, PartialEq)]
struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    fn of(facts: Metadata) -> Option<FileId> {
        facts.is_file().then(|| FileId { device: facts.dev(), inode: facts.ino() })
    }

    fn at(path: &Path) -> Option<FileId> {
        FileId::of(path.metadata().ok()?)
    }

    fn behind(stream: BorrowedFd) -> Option<FileId> {
        FileId::of(File::from(stream.try_clone_to_owned().ok()?).metadata().ok()?)
    }
}

/// The files that [`OUTPUT`] and [`PROMPT_CACHE`] name, if they exist.
static WRITTEN: OnceLock<Vec<(FileId, PathBuf)>> = OnceLock::new();

/// Every input so far.
fn inputs() -> MutexGuard<'static, Vec<FileId>> {
    static INPUTS: Mutex<Vec<FileId>> = Mutex::new(Vec::new());
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn check_arguments(arguments: &ArgMatches) -> Result<()> {
    let paths = |id: &str| -> Vec<PathBuf> {
        if let Ok(Some(adapters)) = arguments.try_get_many::<pudu::Adapter>(id) {
            return adapters.map(|adapter| adapter.path.clone()).collect();
        }
        let is_path = id == SCHEMA || arguments.try_get_many::<PathBuf>(id).is_ok();
        let values = arguments.try_get_raw(id).ok().flatten().filter(|_| is_path);
        values.into_iter().flatten().map(PathBuf::from).collect()
    };
    let written = [OUTPUT, PROMPT_CACHE].into_iter().flat_map(paths);
    WRITTEN.get_or_init(|| written.filter_map(|path| Some((FileId::at(&path)?, path))).collect());
    for cache in paths(PROMPT_CACHE) {
        check(FileId::at(&cache), &cache, &[])?;
    }
    // A group's values are the names of its flags, and so no paths.
    for id in arguments.ids().map(|id| id.as_str()).filter(|id| ![OUTPUT, PROMPT_CACHE].contains(id)) {
        paths(id).iter().try_for_each(|path| check_input(path))?;
    }
    check(FileId::behind(std::io::stdin().as_fd()), "stdin".as_ref(), written_files())
}

/// For an input that no argument names. A split model's other parts count too.
pub fn check_input(path: &Path) -> Result<()> {
    let mut files = [path.to_owned()].into_iter().chain(later_parts(path).unwrap_or_default());
    files.try_for_each(|file| {
        inputs().extend(FileId::at(&file));
        check_not_written(&file)
    })
}

/// For a file that is read once, and may be replaced later.
pub fn check_not_written(path: &Path) -> Result<()> {
    check(FileId::at(path), path, written_files())
}

/// For an output that no argument names.
pub fn check_output(path: &Path) -> Result<()> {
    let Some(file) = FileId::at(path) else { return Ok(()) };
    if inputs().contains(&file) || FileId::behind(std::io::stdin().as_fd()) == Some(file) {
        bail!("writing {} would replace an input: name another file", path.display());
    }
    Ok(())
}

fn written_files() -> &'static [(FileId, PathBuf)] {
    WRITTEN.get().map_or(&[], Vec::as_slice)
}

fn later_parts(first: &Path) -> Option<Vec<PathBuf>> {
    let (stem, count) = first.to_str()?.strip_suffix(".gguf")?.rsplit_once("-00001-of-")?;
    let part = |number: u16| format!("{stem}-{number:05}-of-{count}.gguf").into();
    Some((2..=count.parse().ok()?).map(part).collect())
}

fn check(input: Option<FileId>, name: &Path, written: &[(FileId, PathBuf)]) -> Result<()> {
    let Some(input) = input else { return Ok(()) };
    if FileId::behind(std::io::stderr().as_fd()) == Some(input) {
        bail!(Exit::StderrIsInput);
    }
    if FileId::behind(std::io::stdout().as_fd()) == Some(input) {
        bail!("stdout goes to {}, which is an input: send it to another file", name.display());
    }
    if let Some((_, output)) = written.iter().find(|(file, _)| *file == input) {
        bail!("writing {} would replace the input {}: name another file", output.display(), name.display());
    }
    Ok(())
}
