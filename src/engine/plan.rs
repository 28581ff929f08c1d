//! The placement that `tune` found best, kept for each model and processor.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};

use super::{DecodeOn, Settings, Weights};
use crate::backend::cpu::{Isa, Threads};
use crate::backend::opencl::{Device, Tuning};
use crate::system;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub threads: usize,
    pub prompt_threads: usize,
    pub gpu: Option<GpuPlan>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuPlan {
    pub layers: NonZeroUsize,
    pub decode_on: DecodeOn,
    #[serde(default)]
    pub cpu_expert_layers: usize,
    /// `None` if it was for the kernels of another version. The rest of the plan still holds.
    #[serde(deserialize_with = "if_understood")]
    pub tuning: Option<Tuning>,
    /// The device and driver that were measured, and how they were found.
    pub identity: String,
    pub device: Option<String>,
    pub library: Option<PathBuf>,
}

impl Plan {
    /// The plan for `-ngl auto`. A missing or damaged plan is no plan.
    pub fn saved(weights: &Weights, settings: &Settings) -> Option<Plan> {
        if settings.gpu_layers.is_some() || settings.qnn.is_some() {
            return None;
        }
        serde_json::from_slice(&std::fs::read(path(weights, settings).ok()?).ok()?).ok()
    }

    pub fn save(&self, weights: &Weights, settings: &Settings) -> Result<PathBuf> {
        let path = path(weights, settings)?;
        system::write_atomically(&path, true, |out| Ok(serde_json::to_writer_pretty(out, self)?))?;
        Ok(path)
    }
}

impl GpuPlan {
    pub fn open(&self, settings: &Settings) -> Result<Arc<Device>> {
        let mut options = settings.opencl();
        options.device = options.device.or(self.device.clone());
        options.library = options.library.or(self.library.clone());
        options.tuning = self.tuning.clone();
        let device = Device::open(&options)?;
        ensure!(device.identity() == self.identity, "it was made for another device or driver");
        Ok(device)
    }
}

/// As the value of `-ngl` in a table of plans.
impl std::fmt::Display for GpuPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let handed_over = if self.decode_on == DecodeOn::Cpu { " --decode-on cpu" } else { "" };
        write!(f, "{}{handed_over}", self.layers)?;
        if self.cpu_expert_layers > 0 {
            write!(f, " -ncmoe {}", self.cpu_expert_layers)?;
        }
        self.tuning.as_ref().map_or(Ok(()), |tuning| write!(f, " ({tuning})"))
    }
}

fn if_understood<'de, D: Deserializer<'de>>(saved: D) -> Result<Option<Tuning>, D::Error> {
    Ok(Tuning::deserialize(serde_json::Value::deserialize(saved)?).ok())
}

fn path(weights: &Weights, settings: &Settings) -> Result<PathBuf> {
    let isa = settings.isa.unwrap_or_else(Isa::best);
    let model = system::hex(&weights.gguf.fingerprint()[..16]);
    Ok(system::cache_dir(settings.cache_folder.as_deref())?
        .join(format!("plan-{model}-{isa}-{}.json", Threads::detect().prefill)))
}
