//! What takes room in the cache, and its removal.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::address::Address;
use super::store::{Repository, downloads};
use super::{choice, files_under};
use crate::system::is_named_by_hash;

/// The folders of what pudu derives from models, and makes again when it is needed.
const DERIVED: [(&str, &str); 3] =
    [("heads", "coarse copies of heads"), ("opencl", "compiled GPU programs"), ("qnn", "compiled NPU graphs")];
/// A download that nobody has resumed for this long is given up.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// A model in the cache, or another thing that takes room there.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cached {
    /// What [`remove`] takes.
    pub name: String,
    /// What removing it frees.
    pub bytes: u64,
    /// What it is, in a few words.
    pub kind: &'static str,
    files: Vec<PathBuf>,
}

impl Cached {
    fn new(name: String, kind: &'static str, files: Vec<PathBuf>) -> Cached {
        let own = files.iter().filter_map(|file| file.symlink_metadata().ok()).filter(|facts| facts.is_file());
        Cached { name, bytes: own.map(|facts| facts.len()).sum(), kind, files }
    }
}

/// Everything large in the cache folder.
pub fn list(cache: &Path) -> Vec<Cached> {
    Repository::all(cache).iter().flat_map(models).chain(derived(cache)).collect()
}

/// Removes an entry of [`list`], or all of a repository's, and gives what is gone.
pub fn remove(cache: &Path, name: &str) -> Result<Vec<Cached>> {
    let absent = || format!("nothing named {name:?} is in the cache");
    if let Some(entry) = derived(cache).find(|entry| entry.name == name) {
        return delete(vec![entry]);
    }
    let address = Address::parse(name, "https://huggingface.co")?;
    let mut repositories = Repository::all(cache).into_iter();
    let is_asked = |one: &Repository| one.name.eq_ignore_ascii_case(&address.repository) && !one.snapshots().is_empty();
    let repository = repositories.find(is_asked).with_context(absent)?;
    let _held = repository.try_lock()?.with_context(|| format!("another process is fetching {}", repository.name))?;
    let is_named = |entry: &Cached| {
        let listed = entry.name.split_once(':').map_or("", |(_, tag)| tag);
        let is_file = |tag| entry.files.iter().any(|file| file.ends_with(tag));
        address.tag.as_ref().is_none_or(|tag| listed.eq_ignore_ascii_case(tag) || is_file(tag))
    };
    let (named, others): (Vec<_>, Vec<_>) = models(&repository).into_iter().partition(is_named);
    ensure!(!named.is_empty(), absent());
    let removed = delete(named)?;
    if others.is_empty() {
        repository.remove()?;
    }
    Ok(removed)
}

/// Clears what killed conversions and abandoned downloads have left. A cache may be read-only, so nothing fails.
pub(super) fn sweep(cache: &Path) {
    let is_abandoned = |file: &PathBuf| {
        let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
        let is_conversion = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".pudu-"));
        is_partial(file) && (is_conversion || age() > Some(ABANDONED_AFTER))
    };
    for repository in Repository::all(cache) {
        let files = repository.snapshots().into_iter().flat_map(|(folder, _)| files_under(&folder));
        let abandoned: Vec<_> = files.filter(is_abandoned).collect();
        if !abandoned.is_empty()
            && let Ok(Some(_held)) = repository.try_lock()
        {
            for file in abandoned {
                fs::remove_file(file).ok();
            }
        }
    }
}

fn is_partial(file: &Path) -> bool {
    file.extension().is_some_and(|end| end == "partial")
}

fn models(repository: &Repository) -> Vec<Cached> {
    let mut found = Vec::new();
    for (folder, listing) in repository.snapshots() {
        let paths: Vec<_> = listing.iter().map(|file| file.path.clone()).collect();
        let mut by_tag: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
        for path in &paths {
            let Ok(whole) = super::inside(&downloads(&folder), path) else { continue };
            let here = [whole.with_added_extension("partial"), whole].into_iter();
            for file in here.filter(|file| file.exists()) {
                let tag = if choice::is_gguf(path) { choice::tag_of(&paths, path) } else { "safetensors".into() };
                by_tag.entry(tag).or_default().push(file);
            }
        }
        for (tag, files) in by_tag {
            let kind = match tag.as_str() {
                _ if files.iter().any(|file| is_partial(file)) => "unfinished download",
                _ if files.iter().all(|file| file.is_symlink()) => "link into Hugging Face's cache",
                "safetensors" => "the source of a conversion",
                _ => "downloaded",
            };
            found.push(Cached::new(format!("{}:{tag}", repository.name), kind, files));
        }
        let conversions = super::Conversions { folder, model: repository.model() };
        for &kind in super::FileType::ALL {
            let name = format!("{}:{kind}", repository.name);
            found.extend(conversions.find(Some(kind)).map(|file| Cached::new(name, "converted", vec![file])));
            let projector = Some(conversions.projector(kind)).filter(|file| file.is_file());
            let name = format!("{}:mmproj-{kind}", repository.name);
            found.extend(projector.map(|file| Cached::new(name, "converted projector", vec![file])));
        }
    }
    found
}

fn derived(cache: &Path) -> impl Iterator<Item = Cached> {
    DERIVED.into_iter().filter_map(move |(name, kind)| {
        let files: Vec<_> = files_under(&cache.join(name)).into_iter().filter(|file| is_named_by_hash(file)).collect();
        (!files.is_empty()).then(|| Cached::new(name.into(), kind, files))
    })
}

fn delete(entries: Vec<Cached>) -> Result<Vec<Cached>> {
    for file in entries.iter().flat_map(|entry| &entry.files) {
        fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    Ok(entries)
}
