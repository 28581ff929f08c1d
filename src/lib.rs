//! Runs GGUF language models on ARM CPUs and OpenCL GPUs.

mod backend;
mod mapping;
mod model;
mod quant;
mod system;
