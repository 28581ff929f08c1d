//! The tests of the binary and of the public API, in one program to save link time.

mod api;
mod bad_files;
mod chat;
mod command_line;
mod conformance;
mod constraint;
mod embed;
mod families;
mod generation;
mod image;
mod input;
mod library;
mod opencl;
mod opencl_faults;
mod outputs;
mod placement;
mod process;
mod published;
mod qnn;
mod random_schema;
mod reuse;
mod server;
mod support;
mod templates;
mod text_files;
mod tools;
