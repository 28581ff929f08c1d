//! The OpenCL back end. The driver is loaded at run time; the kernels are in `kernels/`.
//!
//! [`discovery`] finds a device. [`Device`] builds an [`Operation`] into a checked [`Program`], whose
//! [`Kernel`]s run on [`Buffer`]s. [`ops`] binds them into steps, [`check`] holds those against scalar code, and
//! [`recipes`] makes an operation of each kernel and its check. [`GpuStage`] runs the steps of a [`plan`].
#![allow(unsafe_code)]

pub mod buffer;
mod cache;
pub mod check;
pub mod context;
mod device;
mod discovery;
mod driver;
mod expert_recipes;
mod info;
pub mod kernel;
mod ops;
mod phones;
mod plan;
pub mod program;
mod recipes;
mod stage;
mod tuning;
mod weights;

use std::path::PathBuf;

pub use device::Device;
pub use discovery::survey;
pub use phones::phone_programs;
pub use plan::{Hosted, memory_needed, memory_of_experts};
pub use stage::GpuStage;
pub use tuning::Tuning;

/// Checks every kernel, type and variant that the device can run.
pub fn check(device: &Device) -> Vec<crate::backend::Verdict> {
    recipes::all(&device.tuning).iter().flat_map(|operation| device.verdicts(operation)).collect()
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The one driver to try, in place of the known ones.
    pub library: Option<PathBuf>,
    /// Part of the name of the device or of its platform, in any case.
    pub device: Option<String>,
    pub fp16: Fp16,
    /// In place of the defaults for the device.
    pub tuning: Option<Tuning>,
    /// In place of the usual cache folder.
    pub cache: Option<PathBuf>,
}

/// Whether prefill may multiply in half precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Fp16 {
    /// As the device's tuning says.
    #[default]
    Auto,
    /// Yes, and a device without it is an error.
    On,
    /// No.
    Off,
}
