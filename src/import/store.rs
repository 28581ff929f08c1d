//! Repositories in the cache: `models/OWNER--NAME/SNAPSHOT/{listing.json, files/}`.
//!
//! A snapshot is named by its listing, so files of two versions of a repository never mix.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::hub::{Hub, RemoteFile, hex};
use super::{Progress, inside, task};
use crate::system;

const LISTING: &str = "listing.json";

pub struct Repository<'a> {
    name: &'a str,
    folder: PathBuf,
}

impl<'a> Repository<'a> {
    pub fn new(cache: &Path, name: &'a str) -> Result<Repository<'a>> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let word = |word: &str| !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed);
        ensure!(name.splitn(2, '/').all(word), "{name:?} is not a repository's name, which looks like OWNER/MODEL");
        Ok(Repository { name, folder: cache.join("models").join(name.replace('/', "--").to_ascii_lowercase()) })
    }

    /// The name without its owner.
    pub fn model(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or(self.name)
    }

    /// Runs `pick` on each cached snapshot, the newest first. Only if none serves is the hub asked.
    pub fn gather<T>(
        &self,
        hub: &Hub,
        progress: &mut dyn Progress,
        pick: impl Fn(&mut Snapshot) -> Result<T>,
    ) -> Result<T> {
        let mut cached: Vec<_> =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        cached.sort_by_cached_key(|folder| {
            Reverse(folder.join(LISTING).metadata().and_then(|facts| facts.modified()).ok())
        });
        let offline = |folder: PathBuf| {
            let files = serde_json::from_slice(&fs::read(folder.join(LISTING)).ok()?).ok()?;
            pick(&mut Snapshot { repository: self, folder, files, online: None }).ok()
        };
        if let Some(found) = cached.into_iter().find_map(offline) {
            return Ok(found);
        }
        let mut files = hub.list(self.name)?;
        // A new README or picture is no new version of the model.
        files.retain(|file| {
            [".gguf", ".safetensors", ".json", ".jinja"].iter().any(|end| file.path.to_ascii_lowercase().ends_with(end))
        });
        let listing = serde_json::to_vec(&files)?;
        let folder = self.folder.join(hex(&Sha256::digest(&listing)[..6]));
        let _held = self.lock(progress)?;
        create_folder(&folder)?;
        system::write_atomically(&folder.join(LISTING), false, |out| Ok(out.write_all(&listing)?))?;
        pick(&mut Snapshot { repository: self, folder, files, online: Some((hub, progress)) })
    }

    /// Keeps other processes from writing to this repository's folder, until the result is dropped.
    pub fn lock(&self, progress: &mut dyn Progress) -> Result<File> {
        create_folder(&self.folder)?;
        let path = self.folder.join("lock");
        let failed = || format!("cannot lock {}", path.display());
        let file = File::create(&path).with_context(failed)?;
        if !system::try_lock(&file) {
            let label = format!("waiting for another process that is fetching {}", self.name);
            task(progress, &label, 0, |_| system::lock(&file)).with_context(failed)?;
        }
        Ok(file)
    }
}

/// One version of a repository, and those of its files that have been downloaded.
pub struct Snapshot<'a> {
    repository: &'a Repository<'a>,
    folder: PathBuf,
    files: Vec<RemoteFile>,
    online: Option<(&'a Hub, &'a mut dyn Progress)>,
}

impl Snapshot<'_> {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn paths(&self) -> Vec<String> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    pub fn holds(&self, paths: &[String]) -> bool {
        paths.iter().all(|path| self.missing(path).is_ok_and(|missing| missing.is_none()))
    }

    /// Downloads those of `paths` that are not here yet, and gives the folder that they are under.
    pub fn fetch(&mut self, paths: &[impl AsRef<str>]) -> Result<PathBuf> {
        let missing: Vec<_> = paths.iter().map(|path| self.missing(path.as_ref())).collect::<Result<_>>()?;
        for (file, target) in missing.into_iter().flatten() {
            let (hub, progress) = self.online.as_mut().context("it is not in the cache")?;
            create_folder(target.parent().unwrap_or(&self.folder))?;
            task(*progress, &format!("downloading {}", file.path), file.size, |progress| {
                hub.download(self.repository.name, &file, &target, progress)
            })
            .with_context(|| file.path.clone())?;
        }
        Ok(self.downloads())
    }

    fn downloads(&self) -> PathBuf {
        self.folder.join("files")
    }

    /// What to download and where to, unless the file is here and whole.
    fn missing(&self, path: &str) -> Result<Option<(RemoteFile, PathBuf)>> {
        let target = inside(&self.downloads(), path)?;
        let file = self.files.iter().find(|file| file.path == path).with_context(|| format!("it lacks {path}"))?;
        let whole = target.metadata().is_ok_and(|facts| facts.len() == file.size);
        Ok((!whole).then(|| (file.clone(), target)))
    }
}

fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
}
