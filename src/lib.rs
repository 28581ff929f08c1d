//! Runs GGUF language models on ARM CPUs and OpenCL GPUs.

mod arch;
mod backend;
mod gguf;
mod import;
mod mapping;
mod model;
mod quant;
mod system;
mod text;
