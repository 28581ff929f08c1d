//! The CPU back end: int8 kernels on weights that stay in the mapping, run by a team of threads.

mod activations;
mod adapters;
mod attention;
mod buffer;
mod cache;
mod check;
mod clamped;
mod companion;
mod experts;
mod feed_forward;
mod head;
mod kernel;
mod offload;
mod packing;
mod pass;
mod products;
mod recurrent;
mod slots;
mod stage;
mod team;
mod topology;
mod workload;
mod workspace;

pub use check::check;
pub use companion::Ends;
pub use experts::CpuExperts;
pub use head::coarse_head_bytes;
pub use kernel::Isa;
pub use products::Products;
pub use stage::{CpuStage, memory_needed};
pub use team::Crew;
pub use topology::Threads;
pub use workload::repeat_product;
