//! What pudu asks of the operating system: a cache folder, safe writes, and how much memory is free.

pub mod affinity;
mod atomic;
mod cache;
mod calls;
mod confine;
mod memory;
mod signals;

pub use atomic::{remove_unfinished, write_atomically};
pub use cache::cache_dir;
pub use calls::{is_on_fuse, local_time, lock, try_lock};
pub use confine::confined;
pub use memory::available_memory;
pub use signals::{TerminalModes, exit_now, on_termination};
