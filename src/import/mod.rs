//! Gets models: a GGUF from a Hugging Face repository, or one converted from safetensors.

mod adapter;
mod address;
mod choice;
mod convert;
mod hub;
pub mod inventory;
mod projector;
mod store;
#[cfg(test)]
mod tests;

pub use convert::{FileType, has_projector};
pub use projector::resolve_projector;

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::system;
use address::Address;
use convert::Checkpoint;
use hub::Hub;
use store::{Repository, Snapshot};

/// Told of each download and conversion.
pub trait Progress {
    /// A task starts. `total_bytes` is 0 for a wait.
    fn begin(&mut self, label: &str, total_bytes: u64);
    fn advance(&mut self, bytes: u64);
    /// The task is over, whether or not it worked.
    fn end(&mut self);
    /// The hub has asked for a pause, for this cause.
    fn pause(&mut self, _cause: &str) {}
}

/// The cached GGUF for `REPO[:TYPE]` or an address on the hub, downloaded or converted first if need be.
pub fn resolve(spec: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    resolve_with(&Hub::from_env(), &system::cache_dir(None)?, spec, progress)
}

/// As [`resolve`], for this file of the repository.
pub fn resolve_file(spec: &str, file: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    resolve(&with_file(spec, file)?, progress)
}

/// The `spec` that names this file of the same repository.
pub fn with_file(spec: &str, file: &str) -> Result<String> {
    Ok(format!("{}:{file}", Address::parse(spec, Hub::from_env().endpoint())?.repository))
}

/// Converts the safetensors in a folder or a repository, or a GGUF file, to a GGUF of this type.
pub fn convert(source: &str, kind: FileType, out: &Path, progress: &mut dyn Progress) -> Result<()> {
    convert_part(source, open_model, kind, out, progress)
}

/// As [`convert`], for the model's image encoder.
pub fn convert_projector(source: &str, kind: FileType, out: &Path, progress: &mut dyn Progress) -> Result<()> {
    ensure!(!choice::is_gguf(source), "a projector is made from a folder or a repository of safetensors");
    convert_part(source, |folder, name, _| Checkpoint::projector(folder, name), kind, out, progress)
}

fn convert_part(
    source: &str,
    open: fn(&Path, &str, &mut dyn Progress) -> Result<Checkpoint>,
    kind: FileType,
    out: &Path,
    progress: &mut dyn Progress,
) -> Result<()> {
    let path = Path::new(source);
    if path.is_dir() {
        let folder = path.canonicalize()?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        return open(&folder, &name, progress).with_context(|| source.to_owned())?.write(kind, out, progress);
    }
    let is_part = [".safetensors", ".json", ".bin"].iter().any(|end| source.ends_with(end)) && path.exists();
    ensure!(!is_part, "{source} is a file; give the folder that holds config.json and the safetensors");
    if path.exists() || choice::is_gguf(source) && !source.contains(':') {
        return Checkpoint::from_gguf(source)?.write(kind, out, progress);
    }
    let cache = system::cache_dir(None)?;
    let hub = Hub::from_env();
    let repository =
        Address::parse(source, hub.endpoint()).and_then(|found| Repository::new(&cache, &found.repository));
    let repository = repository.with_context(|| format!("{source} is not a folder"))?;
    // The output is elsewhere, so it needs no room in the cache.
    let pick = |snapshot: &mut Snapshot| {
        let paths = snapshot.paths();
        match adapter::is_adapter(|name| paths.iter().any(|path| path == name)) {
            true => snapshot.fetch(&convert::ADAPTER_FILES, 0),
            false => fetch_checkpoint(snapshot, |_| 0),
        }
    };
    let folder = repository.cached(pick).map_or_else(|| gather(&repository, &hub, progress, pick), Ok);
    let folder = folder.with_context(|| format!("{source} is not a folder, so it was taken for a repository"))?;
    open(&folder, repository.model(), progress).with_context(|| source.to_owned())?.write(kind, out, progress)
}

fn open_model(folder: &Path, name: &str, progress: &mut dyn Progress) -> Result<Checkpoint> {
    match adapter::is_adapter(|file| folder.join(file).exists()) {
        true => adapter::open(folder, name, progress),
        false => Checkpoint::open(folder, name),
    }
}

/// What a repository has to offer.
enum Offer<'a> {
    Gguf(PathBuf),
    Checkpoint { folder: PathBuf, conversions: Conversions<'a> },
}

fn resolve_with(hub: &Hub, cache: &Path, spec: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    let address = Address::parse(spec, hub.endpoint())?;
    let repository = Repository::new(cache, &address.repository)?;
    inventory::sweep(cache);
    resolve_in(&repository, hub, address.tag.as_deref(), progress).context(address.repository)
}

fn resolve_in(repository: &Repository, hub: &Hub, tag: Option<&str>, progress: &mut dyn Progress) -> Result<PathBuf> {
    let kind = tag.and_then(FileType::named);
    let pick = |snapshot: &mut Snapshot| {
        let paths = snapshot.paths();
        if let Some(parts) = choice::gguf(&paths, tag) {
            return Ok(Offer::Gguf(snapshot.fetch(&parts, 0)?.join(&parts[0])));
        }
        if tag.is_some() && kind.is_none() || !choice::has_safetensors(&paths) {
            bail!(choice::lack(&paths, tag));
        }
        let conversions = Conversions { folder: snapshot.folder().to_owned(), model: repository.model() };
        let output_bytes = |parameters| converted_bytes(parameters, kind.unwrap_or(default_type(parameters)));
        match conversions.find(kind) {
            Some(path) => Ok(Offer::Gguf(path)),
            None => Ok(Offer::Checkpoint { folder: fetch_checkpoint(snapshot, output_bytes)?, conversions }),
        }
    };
    let on_disk = repository.cached(pick).or_else(|| in_standard_cache(repository, hub, tag).map(Offer::Gguf));
    let (folder, conversions) = match on_disk.map_or_else(|| gather(repository, hub, progress, pick), Ok)? {
        Offer::Gguf(path) => return Ok(path),
        Offer::Checkpoint { folder, conversions } => (folder, conversions),
    };
    let held = repository.lock(progress)?;
    // During the wait, another process may have made this type, or have made another and dropped the safetensors.
    if let Some(path) = conversions.find(kind) {
        return Ok(path);
    }
    if !folder.join("config.json").exists() {
        drop(held);
        return resolve_in(repository, hub, tag, progress);
    }
    let path = conversions.make(&folder, kind, progress)?;
    // Text needs no projector, so a failure waits until an image comes, with the safetensors kept for another try.
    if !convert::has_projector(&folder) || conversions.make_projector(&folder, kind, progress).is_ok() {
        store::drop_checkpoint(repository, &conversions.folder);
    }
    Ok(path)
}

/// The GGUF in Hugging Face's cache, if the hub could offer no better match.
fn in_standard_cache(repository: &Repository, hub: &Hub, tag: Option<&str>) -> Option<PathBuf> {
    let copy = hub.standard_copy(&repository.name)?;
    let paths: Vec<_> = copy.list().into_iter().map(|file| file.path).collect();
    let parts = choice::gguf(&paths, tag.or(Some(choice::PREFERENCE[0])))?;
    parts.iter().all(|part| paths.contains(part)).then_some(copy.main()?.join(&parts[0]))
}

/// Runs `pick` on what the hub lists. Without the hub, Hugging Face's cache may have enough.
fn gather<T>(
    repository: &Repository,
    hub: &Hub,
    progress: &mut dyn Progress,
    pick: impl Fn(&mut Snapshot) -> Result<T>,
) -> Result<T> {
    let fault = match hub.list(&repository.name, progress) {
        Ok(files) => return repository.gather(hub, files, progress, pick),
        Err(fault) => fault,
    };
    let Some(copy) = hub.standard_copy(&repository.name) else { return Err(fault) };
    repository.gather(hub, copy.list(), progress, pick).map_err(|_| fault)
}

/// Fetches what `convert` reads. The small files come first, to refuse a model before its weights are downloaded.
/// `output_bytes` is the room that a model of so many parameters will take beside them.
fn fetch_checkpoint(snapshot: &mut Snapshot, output_bytes: impl Fn(u64) -> u64) -> Result<PathBuf> {
    let paths = snapshot.paths();
    ensure!(choice::has_safetensors(&paths), "it has no {}", convert::WEIGHTS);
    let listed = |name: &&str| paths.iter().any(|path| path == name);
    let folder = snapshot.fetch(&convert::DESCRIPTIONS.iter().copied().filter(listed).collect::<Vec<_>>(), 0)?;
    let mut weights = convert::weight_files(&folder, listed(&convert::WEIGHTS))?;
    // sentence-transformers keeps the layers after the pooling in numbered folders.
    let is_module =
        |path: &&String| path.trim_start_matches(char::is_numeric).strip_prefix("_Dense/") == Some(convert::WEIGHTS);
    weights.extend(paths.iter().filter(is_module).cloned());
    if snapshot.holds(&weights) {
        return Ok(folder);
    }
    snapshot.fetch(&weights, output_bytes(convert::describe(&folder)?.parameters()))
}

/// About the size of a conversion.
fn converted_bytes(parameters: u64, kind: FileType) -> u64 {
    let kind = kind.main();
    (parameters / kind.block_len() as u64).saturating_mul(kind.block_bytes() as u64)
}

/// The GGUFs made from one snapshot. They go on serving once its safetensors are dropped.
struct Conversions<'a> {
    folder: PathBuf,
    model: &'a str,
}

impl Conversions<'_> {
    const DEFAULT_TYPE_FILE: &'static str = "default-type";

    fn path(&self, kind: FileType) -> PathBuf {
        self.folder.join(format!("{}-{kind}.gguf", self.model.to_ascii_lowercase()))
    }

    fn find(&self, kind: Option<FileType>) -> Option<PathBuf> {
        let default = || FileType::named(&std::fs::read_to_string(self.folder.join(Self::DEFAULT_TYPE_FILE)).ok()?);
        Some(self.path(kind.or_else(default)?)).filter(|path| path.is_file())
    }

    fn make(&self, source: &Path, kind: Option<FileType>, progress: &mut dyn Progress) -> Result<PathBuf> {
        let checkpoint = Checkpoint::open(source, self.model)?;
        // Vectors are often compared with ones that the makers' weights gave.
        let default = if checkpoint.embeds() { FileType::Q8_0 } else { default_type(checkpoint.parameters()) };
        system::write_atomically(&self.folder.join(Self::DEFAULT_TYPE_FILE), false, |out| {
            Ok(write!(out, "{default}")?)
        })?;
        let kind = kind.unwrap_or(default);
        checkpoint.write(kind, &self.path(kind), progress)?;
        Ok(self.path(kind))
    }
}

/// Small models lose too much at four bits.
fn default_type(parameters: u64) -> FileType {
    if parameters < 500_000_000 { FileType::Q8_0 } else { FileType::Q4_0 }
}

/// Joins a name that a stranger chose, which must not lead out of `folder`.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(plain && !name.is_empty() && !name.contains(char::is_control), "{name:?} is not a safe file name");
    Ok(folder.join(name))
}

/// Every file below `folder`, in order. A link counts as a file, and is not followed.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries
        .flat_map(|entry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            true => files_under(&entry.path()),
            false => vec![entry.path()],
        })
        .collect();
    files.sort();
    files
}

/// Runs `work` between a `begin` and an `end`.
fn task<T>(progress: &mut dyn Progress, label: &str, total: u64, work: impl FnOnce(&mut dyn Progress) -> T) -> T {
    progress.begin(label, total);
    let result = work(progress);
    progress.end();
    result
}
