//! Gets the projector that goes with a repository's model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::address::Address;
use super::convert::{self, Checkpoint};
use super::hub::Hub;
use super::store::{self, Repository, Snapshot};
use super::{Conversions, FileType, Offer, Progress, choice, fetch_checkpoint, gather};
use crate::{Error, ErrorKind, system};

/// The cached projector for what [`super::resolve`] gives for `spec`, downloaded or converted first if need be.
pub fn resolve_projector(spec: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    resolve_with(&Hub::from_env(), &system::cache_dir(None)?, spec, progress)
}

pub(super) fn resolve_with(hub: &Hub, cache: &Path, spec: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    let address = Address::parse(spec, hub.endpoint())?;
    let repository = Repository::new(cache, &address.repository)?;
    resolve_in(&repository, hub, address.tag.as_deref(), progress).context(address.repository)
}

fn resolve_in(repository: &Repository, hub: &Hub, tag: Option<&str>, progress: &mut dyn Progress) -> Result<PathBuf> {
    let kind = type_beside(tag.and_then(FileType::named));
    let pick = |snapshot: &mut Snapshot| {
        let paths = snapshot.paths();
        let offered = choice::projectors(&paths, tag);
        let held = offered.iter().find(|path| snapshot.holds(std::slice::from_ref(path)));
        if let Some(path) = held.or(offered.first()) {
            return Ok(Offer::Gguf(snapshot.fetch(&[path], 0)?.join(path)));
        }
        let conversions = Conversions { folder: snapshot.folder().to_owned(), model: repository.model() };
        if conversions.projector(kind).is_file() {
            return Ok(Offer::Gguf(conversions.projector(kind)));
        }
        ensure!(choice::has_safetensors(&paths), none());
        ensure!(convert::has_projector(&snapshot.fetch(&["config.json"], 0)?), none());
        Ok(Offer::Checkpoint { folder: fetch_checkpoint(snapshot, |_| 0)?, conversions })
    };
    let cached = repository.cached(pick);
    // A server asks at its start, which for a cached model must need no network.
    let is_blind = |snapshot: &mut Snapshot| Ok(!may_offer_one(&snapshot.paths(), tag));
    ensure!(cached.is_some() || repository.cached(is_blind) != Some(true), none());
    let (folder, conversions) = match cached.map_or_else(|| gather(repository, hub, progress, pick), Ok)? {
        Offer::Gguf(path) => return Ok(path),
        Offer::Checkpoint { folder, conversions } => (folder, conversions),
    };
    let _held = repository.lock(progress)?;
    let path = conversions.make_projector(&folder, Some(kind), progress)?;
    store::drop_checkpoint(repository, &conversions.folder);
    Ok(path)
}

fn none() -> Error {
    ErrorKind::InvalidRequest.error("it has no projector (mmproj), so its model reads only text")
}

/// By the names of a repository's files. A checkpoint that sees says how its images are processed.
fn may_offer_one(paths: &[String], tag: Option<&str>) -> bool {
    let has_processor = paths.iter().any(|path| path.ends_with("processor_config.json"));
    !choice::projectors(paths, tag).is_empty() || has_processor && choice::has_safetensors(paths)
}

/// An encoder loses too much below 8 bits, and runs no faster there.
fn type_beside(model: Option<FileType>) -> FileType {
    model.filter(|kind| [FileType::F32, FileType::F16].contains(kind)).unwrap_or(FileType::Q8_0)
}

impl Conversions<'_> {
    pub(super) fn projector(&self, kind: FileType) -> PathBuf {
        self.folder.join(format!("mmproj-{}-{kind}.gguf", self.model.to_ascii_lowercase()))
    }

    /// Makes the one for a model of this type, unless it is there.
    pub(super) fn make_projector(
        &self,
        source: &Path,
        model: Option<FileType>,
        progress: &mut dyn Progress,
    ) -> Result<PathBuf> {
        let kind = type_beside(model);
        let path = self.projector(kind);
        if !path.is_file() {
            Checkpoint::projector(source, self.model)?.write(kind, &path, progress)?;
        }
        Ok(path)
    }
}
