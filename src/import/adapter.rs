//! Tells a LoRA adapter from a model, and finds the configuration of its base.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::convert::{self, ADAPTER_FILES, Checkpoint};
use super::store::{Repository, Snapshot};
use super::{Hub, Progress, gather};
use crate::gguf::quoted;
use crate::system;

const CONFIG: &str = "config.json";

/// By the files that a folder or a repository `has`. Where the merged model lies beside its adapter, that is taken.
pub fn is_adapter(has: impl Fn(&str) -> bool) -> bool {
    ADAPTER_FILES.into_iter().all(&has) && !has(convert::WEIGHTS) && !has(convert::INDEX)
}

pub fn open(folder: &Path, name: &str, progress: &mut dyn Progress) -> Result<Checkpoint> {
    if folder.join(CONFIG).exists() {
        return Checkpoint::adapter(folder, name, folder);
    }
    let base = convert::base_of(folder)?;
    let found = if Path::new(&base).is_dir() { Ok(PathBuf::from(&base)) } else { fetch_config(&base, progress) };
    let lack = || format!("cannot get the {CONFIG} of its base model {}; put that file in its folder", quoted(&base));
    Checkpoint::adapter(folder, name, &found.with_context(lack)?)
}

fn fetch_config(name: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    let repository = Repository::new(&system::cache_dir(None)?, name)?;
    let pick = |snapshot: &mut Snapshot| snapshot.fetch(&[CONFIG], 0);
    repository.cached(pick).map_or_else(|| gather(&repository, &Hub::from_env(), progress, pick), Ok)
}
