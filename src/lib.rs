//! Runs GGUF language models on ARM CPUs and OpenCL GPUs.

mod arch;
mod backend;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gguf;
mod import;
mod mapping;
mod model;
mod quant;
mod system;
mod text;
