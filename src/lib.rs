//! Runs GGUF language models on ARM CPUs and OpenCL GPUs.
//!
//! [`Session::load`] opens a model, [`Session::generate`] streams an answer to a callback, and
//! [`Cancel`] ends one early. The library never prints.
//!
//! ```no_run
//! use pudu::{Prompt, Session, Settings};
//!
//! let mut session = Session::load("model.gguf", &Settings::default())?;
//! let mut request = session.request(Prompt::Text("Once upon a time".into()));
//! request.max_tokens = Some(50);
//! let completion = session.generate(&request, |text| print!("{text}"))?;
//! println!("{:?}", completion.stop_reason);
//! # anyhow::Ok(())
//! ```

pub mod api;
mod arch;
mod backend;
pub mod devices;
mod embed;
pub mod engine;
mod error;
#[cfg(any(test, feature = "ffi"))]
mod ffi;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod generate;
pub mod gguf;
pub mod image;
#[cfg(feature = "hub")]
pub mod import;
mod mapping;
mod model;
mod quant;
pub mod system;
pub mod text;
pub mod vision;

pub use backend::CacheType;
pub use backend::cpu::Isa;
#[doc(hidden)]
pub use backend::cpu::repeat_product;
pub use backend::opencl::Fp16;
#[doc(hidden)]
pub use backend::opencl::phone_programs;
pub use backend::qnn::{Backend as QnnBackend, Options as Qnn};
pub use embed::{Embedder, Overflow, Passage, PassageReader};
pub use engine::{Adapter, DecodeOn, Placement, Settings};
pub use error::{Error, ErrorKind, Setting};
pub use generate::{
    Cancel, Completion, Constraint, Event, Generation, Logprob, Perplexity, Preparer, Prompt, Reasoning, Request,
    Sampling, Session, StopReason, Ticket, TokenLogprobs, Tool, ToolChoice,
};
pub use gguf::Source;
pub use model::Pooling;
pub use text::{ChatOptions, Message, Part, Role, ToolCall};
