//! The settings of a load, as JSON.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use super::engine::descriptor;
use super::status::{Fault, Status};
use crate::vision::ProjectorSource;
use crate::{Adapter, CacheType, DecodeOn, Pooling, Settings};

/// Cancelling and closing wait for the pass under way. Much shorter passes would slow a phone's prefill.
const LONGEST_PASS: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct LoadSettings {
    context: Option<usize>,
    batch: Option<NonZeroUsize>,
    sequences: Option<usize>,
    key_cache: Option<CacheType>,
    value_cache: Option<CacheType>,
    threads: Option<NonZeroUsize>,
    prompt_threads: Option<NonZeroUsize>,
    gpu_layers: Option<usize>,
    decode_on: Option<DecodeOn>,
    cpu_expert_layers: Option<usize>,
    device: Option<String>,
    opencl_library: Option<PathBuf>,
    cache_folder: Option<PathBuf>,
    draft_model: Option<PathBuf>,
    no_speculation: Option<bool>,
    adapters: Option<Vec<Adapter>>,
    no_mmap: Option<bool>,
    whole_head: Option<bool>,
    pub pooling: Option<Pooling>,
    projector: Option<PathBuf>,
    projector_descriptor: Option<Stretch>,
    image_max_tokens: Option<usize>,
    pub chat_template: Option<String>,
}

/// As the arguments of `pudu_load_descriptor`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with an fd")]
struct Stretch {
    fd: i32,
    offset: Option<i64>,
    length: Option<i64>,
}

impl LoadSettings {
    pub fn read(json: &[u8]) -> Result<LoadSettings, Fault> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        serde_json::from_slice(json).map_err(|fault| Status::InvalidSettings.fault(format!("the settings: {fault}")))
    }

    fn projector(&self) -> Result<ProjectorSource, Fault> {
        let source = match (&self.projector, &self.projector_descriptor) {
            (None, None) => return Ok(ProjectorSource::Beside),
            (Some(path), None) => path.into(),
            (None, Some(Stretch { fd, offset, length })) => descriptor(*fd, offset.unwrap_or(0), length.unwrap_or(-1))?,
            _ => return Err(Status::InvalidSettings.fault("give the projector's path or its descriptor, not both")),
        };
        Ok(ProjectorSource::File(Arc::new(source)))
    }

    pub fn for_session(&self) -> Result<Settings, Fault> {
        Ok(Settings {
            projector: self.projector()?,
            image_max_tokens: self.image_max_tokens,
            context: self.context,
            batch: self.batch.map(NonZeroUsize::get),
            sequences: self.sequences,
            key_cache: self.key_cache.unwrap_or_default(),
            value_cache: self.value_cache.unwrap_or_default(),
            threads: self.threads.map(NonZeroUsize::get),
            prompt_threads: self.prompt_threads.map(NonZeroUsize::get),
            gpu_layers: self.gpu_layers,
            decode_on: self.decode_on,
            cpu_expert_layers: self.cpu_expert_layers.unwrap_or(0),
            device: self.device.clone(),
            opencl_library: self.opencl_library.clone(),
            cache_folder: self.cache_folder.clone(),
            draft_model: self.draft_model.clone(),
            no_speculation: self.no_speculation.unwrap_or(false),
            adapters: self.adapters.clone().unwrap_or_default(),
            no_mmap: self.no_mmap.unwrap_or(false),
            whole_head: self.whole_head.unwrap_or(false),
            pooling: self.pooling,
            longest_pass: Some(LONGEST_PASS),
            ..Settings::default()
        })
    }
}
