//! The library for apps: a C interface and, with the `jni` feature, the functions under the Kotlin classes.
//!
//! Both are thin layers on [`engine`], and all of it stands on the crate's public API.

mod answer;
mod c;
mod embedder;
mod engine;
mod handles;
#[cfg(feature = "jni")]
mod java;
mod settings;
mod status;
mod worker;
