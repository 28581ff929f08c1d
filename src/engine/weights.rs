//! An opened model file.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::budget::mib;
use super::{Adapter, Layout, Settings};
use crate::error::Classify;
use crate::gguf::{Gguf, Source, Watch};
use crate::model::{Experts, Model};
use crate::{ErrorKind, Setting, arch, system};

/// A GGUF file, and the model that it describes.
pub struct Weights {
    pub gguf: Gguf,
    pub model: Arc<Model>,
    /// What the user should know about how the file was opened.
    pub notes: Vec<String>,
    /// Where the model's companion came in a file of its own.
    pub(crate) companions_file: Option<Gguf>,
    /// Empty without adapters.
    pub(super) adapters_digest: Vec<u8>,
}

impl Weights {
    /// The trained length, as far as the model has positions for it.
    pub(crate) fn longest_context(&self) -> usize {
        let positions = self.model.embedding.positions.as_ref().map_or(usize::MAX, |table| table.rows());
        self.model.trained_context.min(positions)
    }

    /// The longest context that LongRoPE's short frequencies serve.
    pub(crate) fn rope_limit(&self) -> Option<usize> {
        self.model.ropes.iter().filter_map(|rope| Some(rope.long.as_ref()?.0)).min()
    }

    /// Maps the file, or reads it where that is asked for or faster. While it reads, `progress` nears 1.
    pub fn open(source: &Source, settings: &Settings, progress: &mut dyn FnMut(f32)) -> Result<Weights> {
        let plain = Weights::open_plain(source, settings, progress)?;
        if settings.adapters.is_empty() {
            return Ok(plain);
        }
        let mut adapters = arch::Adapters::default();
        for Adapter { path, scale } in &settings.adapters {
            let name = path.display().to_string();
            let fault = format!("{name}: an adapter's scale must lie between -1000 and 1000, and it is {scale:?}");
            ensure!(scale.abs() <= 1000.0, ErrorKind::InvalidSettings.error(fault));
            let file = Gguf::open(path, !settings.no_mmap).kind(ErrorKind::InvalidModel)?;
            adapters.add(name.clone(), file, *scale, &plain.gguf).context(name).kind(ErrorKind::InvalidModel)?;
        }
        let adapters_digest = adapters.digest();
        let model = arch::load_adapted(&plain.gguf, adapters).kind(ErrorKind::InvalidModel)?;
        Ok(Weights { model: Arc::new(model), adapters_digest, ..plain })
    }

    fn open_plain(source: &Source, settings: &Settings, progress: &mut dyn FnMut(f32)) -> Result<Weights> {
        let mut load = |mmap: bool| {
            let weights = Gguf::load(source, mmap, progress).and_then(|gguf| Weights::of(gguf).context(source.name()));
            anyhow::Ok(weights.kind(ErrorKind::InvalidModel)?)
        };
        let mapped = load(true);
        if settings.no_mmap {
            // Where mapping fails, which is what this setting is for, the first part's size has to do.
            let size = mapped.map_or_else(|_| source.size(), |mapped| mapped.size());
            let available = system::available_memory().unwrap_or(u64::MAX);
            let fault =
                format!("reading the weights needs {} MiB, and {} MiB are available", mib(size), mib(available));
            ensure!(size <= available, ErrorKind::OutOfMemory.error(fault).see(&[Setting::NoMmap]));
            return load(false);
        }
        let mapped = mapped?;
        if !mapped.gguf.is_mapped_from_fuse() {
            return Ok(mapped);
        }
        // A GPU's copy comes on top, and memory that is read in cannot be evicted to make room for it.
        let copies = if settings.gpu_layers.is_some_and(|layers| layers > 0) { 2 } else { 1 };
        let needed = copies * mapped.size() + Layout::on_cpu(&mapped.model, settings)?.memory(&mapped.model);
        if system::available_memory().is_some_and(|available| needed <= available) {
            let note = "the model is on shared storage (FUSE), so it is read into memory";
            return Ok(Weights { notes: vec![note.into()], ..load(false)? });
        }
        let slow = "the model is on shared storage (FUSE) and too large to read in; it runs faster from another folder";
        Ok(Weights { notes: vec![slow.into()], ..mapped })
    }

    /// The model that `gguf` holds.
    pub fn of(gguf: Gguf) -> Result<Weights> {
        let model = Arc::new(arch::load(&gguf)?);
        Ok(Weights { model, gguf, notes: Vec::new(), companions_file: None, adapters_digest: Vec::new() })
    }

    /// Gives the model the companion that `settings` name, or else its own unless they name a draft model. No engine
    /// may have been made of it yet.
    pub fn add_companion(&mut self, settings: &Settings) -> Result<()> {
        let companion = match &settings.draft_model {
            Some(path) => {
                let open = |mmap| Gguf::open(path, mmap).kind(ErrorKind::InvalidModel);
                let file = open(true).or_else(|fault| if settings.no_mmap { open(false) } else { Err(fault) })?;
                if !arch::is_companion(&file) {
                    return Ok(());
                }
                let file = if file.is_mapped() && !self.gguf.is_mapped() { open(false)? } else { file };
                let found = arch::separate_companion(self.companions_file.insert(file), &self.gguf, &self.model);
                Some(found.with_context(|| path.display().to_string()).kind(ErrorKind::InvalidSettings)?)
            }
            // The model is whole without it.
            None => arch::own_companion(&self.gguf, &self.model).unwrap_or_else(|cause| {
                self.notes.push(format!("the model's MTP block is not used: {cause:#}"));
                None
            }),
        };
        if let Some(companion) = companion {
            Arc::get_mut(&mut self.model).context("the model is in use")?.adopt(companion);
        }
        Ok(())
    }

    /// Notices a change to any of its files.
    pub(super) fn watch(&self) -> Watch {
        let mut watch = self.gguf.watch();
        if let Some(file) = &self.companions_file {
            watch.extend(file.watch());
        }
        watch
    }

    pub(super) fn check_generates(&self) -> Result<()> {
        let fault = ErrorKind::InvalidModel.error("this is an embedding model, which gives vectors and no text");
        ensure!(self.model.pooler.is_none(), fault.see(&[Setting::Embedder]));
        Ok(())
    }

    /// Bytes of all tensors.
    pub fn size(&self) -> u64 {
        self.gguf.tensors().map(|tensor| tensor.data.len() as u64).sum()
    }

    /// Bytes of weights that a pass over one token reads.
    pub fn read_per_pass(&self) -> usize {
        self.model.read_by_every_token() + self.model.experts().map(Experts::bytes_chosen).sum::<usize>()
    }

    /// The same for a pass over so many `tokens`, if each chooses its experts at random.
    pub fn read_for(&self, tokens: usize) -> f64 {
        self.model.read_for(tokens)
    }
}
