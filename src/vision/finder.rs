//! Finds a model's projector when the first image comes.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

use super::DEFAULT_MAX_TOKENS;
use super::picture::Picture;
use super::projector::{Host, Projector};
use crate::engine::{Settings, Weights};
use crate::error::Classify;
use crate::gguf::{Gguf, Source};
use crate::text::Tokenizer;
use crate::{Error, ErrorKind, Setting};

/// Where the file comes from that lets a model see: its projector, which llama.cpp calls `mmproj`.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum ProjectorSource {
    /// A GGUF in the model's folder that has `proj` in its name, and fits the model.
    #[default]
    Beside,
    /// This one. It is checked when the model loads.
    File(Arc<Source>),
    /// Called when the first image comes, and for each later one until it succeeds. It may download the file.
    OnDemand(Arc<dyn Fn() -> Result<PathBuf, Error> + Send + Sync>),
    /// Images are refused.
    None,
}

pub struct Finder {
    source: ProjectorSource,
    host: Host,
    model_path: Option<PathBuf>,
    model_name: Option<String>,
    mmap: bool,
    limit: usize,
    found: Mutex<Option<Arc<Projector>>>,
}

impl Finder {
    pub fn new(model: &Source, weights: &Weights, tokenizer: &Tokenizer, settings: &Settings) -> Result<Finder> {
        let family = weights.gguf.metadata.string("general.architecture")?.unwrap_or_default().to_owned();
        let finder = Finder {
            source: settings.projector.clone(),
            host: Host { family, model: weights.model.clone() },
            model_path: if let Source::Path(path) = model { Some(path.clone()) } else { None },
            model_name: name_of(&weights.gguf),
            mmap: !settings.no_mmap,
            limit: match settings.image_max_tokens {
                Some(0) => usize::MAX,
                limit => limit.unwrap_or(DEFAULT_MAX_TOKENS),
            },
            found: Mutex::default(),
        };
        if let ProjectorSource::File(file) = &finder.source {
            // Dropped again, since no image may come.
            finder.open(file, tokenizer)?;
        }
        Ok(finder)
    }

    pub fn picture(&self, file: &Arc<[u8]>, tokenizer: &Tokenizer) -> Result<Picture, Error> {
        // A bad file is not worth a download.
        super::check(file)?;
        Picture::new(file, self.projector(tokenizer)?, self.limit).kind(ErrorKind::InvalidRequest)
    }

    pub fn check(&self, tokenizer: &Tokenizer) -> Result<(), Error> {
        self.projector(tokenizer).map(drop)
    }

    fn projector(&self, tokenizer: &Tokenizer) -> Result<Arc<Projector>, Error> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(projector) = &*found {
            return Ok(projector.clone());
        }
        let projector = match &self.source {
            ProjectorSource::Beside => self.search(tokenizer)?,
            ProjectorSource::File(file) => self.open(file, tokenizer)?,
            ProjectorSource::OnDemand(fetch) => self.open(&fetch()?.into(), tokenizer)?,
            ProjectorSource::None => return Err(blind("its projector is turned off")),
        };
        Ok(found.insert(Arc::new(projector)).clone())
    }

    fn open(&self, file: &Source, tokenizer: &Tokenizer) -> Result<Projector, Error> {
        let gguf = Gguf::load(file, self.mmap, &mut |_| {}).kind(ErrorKind::InvalidModel)?;
        Projector::new(&gguf, &self.host, tokenizer).with_context(|| file.name()).kind(ErrorKind::InvalidModel)
    }

    /// Of those that fit, the one whose name says most of the model's, and then the smallest.
    fn search(&self, tokenizer: &Tokenizer) -> Result<Projector, Error> {
        let Some(model) = &self.model_path else { return Err(blind("it was given no projector")) };
        let folder = model.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
        let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_projector = |path: &PathBuf| file_name(path).contains("proj") && file_name(path).ends_with(".gguf");
        let mut paths: Vec<_> =
            paths.filter(|path| is_projector(path) && file_name(path) != file_name(model)).collect();
        let known = words(&format!("{} {}", file_name(model), self.model_name.as_deref().unwrap_or_default()));
        paths.sort_by_cached_key(|path| {
            let own = words(&file_name(path));
            let size = path.metadata().map_or(0, |facts| facts.len());
            (own.difference(&known).count(), Reverse(own.len()), size, path.clone())
        });
        let mut first_fault = None;
        for path in paths {
            let outcome = match self.other_owner(&path, &known) {
                Some(owner) => Err(format!("{} was made for {owner:?}", path.display())),
                None => self.open(&path.into(), tokenizer).map_err(|fault| fault.to_string()),
            };
            match outcome {
                Ok(projector) => return Ok(projector),
                Err(fault) => _ = first_fault.get_or_insert(fault),
            }
        }
        Err(match first_fault {
            Some(fault) => {
                let fault = blind(&format!("no projector beside it fits ({fault})"));
                ErrorKind::InvalidSettings.error(fault).see(&[Setting::Projector])
            }
            None => blind("no projector (mmproj) lies beside it"),
        })
    }

    /// Models of one size have projectors of one shape, so a file is passed over if its metadata speak of
    /// another, unless its own name is this model's.
    fn other_owner(&self, path: &Path, known: &HashSet<String>) -> Option<String> {
        let owner = name_of(&Gguf::open(path, true).ok()?)?;
        let [theirs, ours, named] = [&owner, self.model_name.as_ref()?, &file_name(path)].map(|name| words(name));
        let is_ours = theirs.is_subset(&ours) || ours.is_subset(&theirs) || !named.is_empty() && named.is_subset(known);
        (!is_ours).then_some(owner)
    }
}

fn name_of(gguf: &Gguf) -> Option<String> {
    gguf.metadata.string("general.name").ok().flatten().map(String::from)
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Those of a name that tell models apart.
fn words(name: &str) -> HashSet<String> {
    const COMMON: [&str; 13] =
        ["", "gguf", "mmproj", "projector", "model", "vision", "f16", "fp16", "bf16", "f32", "q8", "q4", "0"];
    let name = name.to_lowercase();
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !COMMON.contains(word)).map(String::from).collect()
}

fn blind(cause: &str) -> Error {
    ErrorKind::InvalidRequest.error(format!("this model reads only text, since {cause}")).see(&[Setting::Projector])
}
