//! The flags that several subcommands share, resolved into typed settings.

mod adapters;
mod answer;
mod escapes;
mod ignored;
mod model;
mod spelling;
mod templates;
mod thinking;
mod tools;

pub use answer::{Answer, Choices, Recipe};
pub use model::{Gpu, GpuLayers, Load, Loading, Source, fetch, threads};
pub use spelling::respell;
pub use thinking::Thinking;
pub use tools::Tools;
