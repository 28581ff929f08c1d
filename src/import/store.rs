//! Repositories in the cache: `models/OWNER--NAME/SNAPSHOT/{listing.json, files/}`.
//!
//! A snapshot is named by its listing, so files of two versions of a repository never mix.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::hub::{Hub, RemoteFile};
use super::{Progress, choice, inside, task};
use crate::system::{self, hex};

const LISTING: &str = "listing.json";
const LOCK: &str = "lock";

pub struct Repository {
    pub name: String,
    folder: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Result<Repository> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let word = |word: &str| !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed);
        ensure!(name.splitn(2, '/').all(word), "{name:?} is not a repository's name, which looks like OWNER/MODEL");
        let folder = cache.join("models").join(name.replace('/', "--").to_ascii_lowercase());
        Ok(Repository { name: name.into(), folder })
    }

    /// Those in the cache, by name. The hub allows no `--` in one.
    pub fn all(cache: &Path) -> Vec<Repository> {
        let entries = fs::read_dir(cache.join("models")).into_iter().flatten().flatten();
        let named =
            |entry: fs::DirEntry| Repository::new(cache, &entry.file_name().to_str()?.replacen("--", "/", 1)).ok();
        let mut all: Vec<_> = entries.filter_map(named).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// The name without its owner.
    pub fn model(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or(&self.name)
    }

    /// Each snapshot's folder and listing, the newest first.
    pub fn snapshots(&self) -> Vec<(PathBuf, Vec<RemoteFile>)> {
        let mut folders: Vec<_> =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        folders.sort_by_cached_key(|folder| {
            Reverse(folder.join(LISTING).metadata().and_then(|facts| facts.modified()).ok())
        });
        let listed = |folder: PathBuf| {
            let files = serde_json::from_slice(&fs::read(folder.join(LISTING)).ok()?).ok()?;
            Some((folder, files))
        };
        folders.into_iter().filter_map(listed).collect()
    }

    /// What `pick` makes of the newest snapshot that serves it as it is.
    pub fn cached<T>(&self, pick: impl Fn(&mut Snapshot) -> Result<T>) -> Option<T> {
        let offline = |(folder, files)| pick(&mut Snapshot { repository: self, folder, files, online: None }).ok();
        self.snapshots().into_iter().find_map(offline)
    }

    /// Runs `pick` on the snapshot of this listing, which can fetch files.
    pub fn gather<T>(
        &self,
        hub: &Hub,
        mut files: Vec<RemoteFile>,
        progress: &mut dyn Progress,
        pick: impl Fn(&mut Snapshot) -> Result<T>,
    ) -> Result<T> {
        // A new README or picture is no new version of the model.
        files.retain(|file| {
            [".gguf", ".safetensors", ".json", ".jinja"].iter().any(|end| file.path.to_ascii_lowercase().ends_with(end))
        });
        let listing = serde_json::to_vec(&files)?;
        let folder = self.folder.join(hex(&Sha256::digest(&listing)[..6]));
        let _held = self.lock(progress)?;
        create_folder(&folder)?;
        system::write_atomically(&folder.join(LISTING), false, |out| Ok(out.write_all(&listing)?))?;
        let mut snapshot = Snapshot { repository: self, folder, files, online: Some((hub, progress)) };
        snapshot.take_over_unfinished()?;
        pick(&mut snapshot)
    }

    /// Keeps other processes from writing to this repository's folder, until the result is dropped.
    pub fn lock(&self, progress: &mut dyn Progress) -> Result<File> {
        let file = self.lock_file()?;
        if !system::try_lock(&file) {
            let label = format!("waiting for another process that is fetching {}", self.name);
            task(progress, &label, 0, |_| system::lock(&file)).with_context(|| self.unlockable())?;
        }
        Ok(file)
    }

    /// As [`Repository::lock`], but gives `None` instead of waiting.
    pub fn try_lock(&self) -> Result<Option<File>> {
        Ok(Some(self.lock_file()?).filter(system::try_lock))
    }

    fn lock_file(&self) -> Result<File> {
        create_folder(&self.folder)?;
        File::create(self.folder.join(LOCK)).with_context(|| self.unlockable())
    }

    fn unlockable(&self) -> String {
        format!("cannot lock {}", self.folder.join(LOCK).display())
    }

    /// Removes the listings and the folders of a repository whose files are gone. Whatever else is there stays.
    pub fn remove(&self) -> Result<()> {
        fn remove_empty(folder: &Path) {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                remove_empty(&entry.path());
            }
            fs::remove_dir(folder).ok();
        }
        for (folder, _) in self.snapshots() {
            fs::remove_file(folder.join(super::Conversions::DEFAULT_TYPE_FILE)).ok();
            fs::remove_file(folder.join(LISTING))?;
        }
        fs::remove_file(self.folder.join(LOCK))?;
        remove_empty(&self.folder);
        Ok(())
    }
}

/// One version of a repository, and those of its files that have been downloaded.
pub struct Snapshot<'a> {
    repository: &'a Repository,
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

    /// Gets those of `paths` that are not here yet, and gives the folder that they are under. It downloads nothing
    /// unless they fit on the disk, with `spare` bytes beside them.
    pub fn fetch(&mut self, paths: &[impl AsRef<str>], spare: u64) -> Result<PathBuf> {
        let missing: Vec<_> = paths.iter().map(|path| self.missing(path.as_ref())).collect::<Result<_>>()?;
        let mut missing: Vec<_> = missing.into_iter().flatten().collect();
        if missing.is_empty() {
            return Ok(downloads(&self.folder));
        }
        let (hub, progress) = self.online.as_mut().context("it is not in the cache")?;
        for (_, target) in &missing {
            create_folder(target.parent().unwrap_or(&self.folder))?;
        }
        missing.retain(|(file, target)| !self.repository.find_on_disk(hub, file, target));

        let begun = |target: &Path| partial(target).metadata().map_or(0, |facts| facts.len());
        let rests = missing.iter().map(|(file, target)| file.size.saturating_sub(begun(target)));
        check_space(&self.folder, rests.fold(spare, u64::saturating_add))?;
        for (file, target) in missing {
            task(*progress, &format!("downloading {}", file.path), file.size, |progress| {
                hub.download(&self.repository.name, &file, &target, progress)
            })
            .with_context(|| file.path.clone())?;
        }
        Ok(downloads(&self.folder))
    }

    /// Moves here the partial files of earlier listings, and drops those that the hub no longer has.
    fn take_over_unfinished(&self) -> Result<()> {
        // A listing without checksums, such as one of Hugging Face's cache, cannot tell.
        if self.files.iter().all(|file| file.checksum().is_none()) {
            return Ok(());
        }
        for (folder, files) in self.repository.snapshots().into_iter().filter(|(folder, _)| *folder != self.folder) {
            for file in files {
                let Ok(old) = inside(&downloads(&folder), &file.path).map(|path| partial(&path)) else { continue };
                let new = partial(&downloads(&self.folder).join(&file.path));
                if old.exists() && self.files.contains(&file) && !new.exists() {
                    create_folder(new.parent().unwrap_or(&self.folder))?;
                    fs::rename(&old, &new).with_context(|| format!("cannot move {}", old.display()))?;
                }
                fs::remove_file(old).ok();
            }
        }
        Ok(())
    }

    /// What to download and where to, unless the file is here and whole.
    fn missing(&self, path: &str) -> Result<Option<(RemoteFile, PathBuf)>> {
        let target = inside(&downloads(&self.folder), path)?;
        let file = self.files.iter().find(|file| file.path == path).with_context(|| format!("it lacks {path}"))?;
        Ok((!is_whole(file, &target)).then(|| (file.clone(), target)))
    }
}

impl Repository {
    /// Puts `file` at `target` without a download, if an earlier snapshot or Hugging Face's cache has it.
    fn find_on_disk(&self, hub: &Hub, file: &RemoteFile, target: &Path) -> bool {
        // That snapshot lacked something else, or it would have served: it loses nothing that works.
        let earlier =
            self.snapshots().into_iter().filter(|(_, files)| file.checksum().is_some() && files.contains(file));
        let mut copies = earlier.map(|(folder, _)| downloads(&folder).join(&file.path));
        if copies.any(|copy| is_whole(file, &copy) && fs::rename(copy, target).is_ok()) {
            return true;
        }
        let Some(holder) = hub.standard_copy(&self.name).and_then(|copy| copy.holder(file)) else { return false };
        // It may be a link whose file is gone.
        fs::remove_file(target).ok();
        let linked = std::os::unix::fs::symlink(holder, target).is_ok();
        if linked {
            fs::remove_file(partial(target)).ok();
        }
        linked
    }
}

/// Removes what was fetched for a conversion. Of a link, only the link goes.
pub fn drop_checkpoint(repository: &Repository, snapshot: &Path) {
    let listing = repository.snapshots().into_iter().find(|(folder, _)| folder == snapshot);
    for file in listing.into_iter().flat_map(|(_, files)| files).filter(|file| !choice::is_gguf(&file.path)) {
        if let Ok(path) = inside(&downloads(snapshot), &file.path) {
            fs::remove_file(path).ok();
        }
    }
}

pub fn downloads(snapshot: &Path) -> PathBuf {
    snapshot.join("files")
}

fn partial(target: &Path) -> PathBuf {
    target.with_added_extension("partial")
}

fn is_whole(file: &RemoteFile, path: &Path) -> bool {
    path.metadata().is_ok_and(|facts| facts.len() == file.size)
}

fn check_space(folder: &Path, needed: u64) -> Result<()> {
    let free = File::open(folder).ok().and_then(|folder| system::free_space(&folder)).unwrap_or(u64::MAX);
    ensure!(
        needed <= free,
        "it needs {} MB of disk space, and {} MB are free in {}",
        needed.div_ceil(1_000_000),
        free / 1_000_000,
        folder.ancestors().nth(3).unwrap_or(folder).display()
    );
    Ok(())
}

fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
}
