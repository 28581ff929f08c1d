//! What pudu asks of the operating system: a cache folder, safe writes, and how much memory is free.

pub mod affinity;
mod atomic;
mod cache;
mod cache_file;
mod calls;
mod crash;
#[cfg(feature = "qnn")]
mod libraries;
mod memory;
mod threads;

pub use atomic::{remove_unfinished, write_atomically};
pub use cache::cache_dir;
pub(crate) use cache::{hex, is_named_by_hash};
pub use cache_file::CacheFile;
pub(crate) use calls::major_faults;
pub use calls::{free_space, is_on_fuse, local_time, lock, try_lock};
pub(crate) use crash::{CRASH_MARK, CrashWatch};
#[cfg(feature = "qnn")]
pub(crate) use libraries::load_for_good;
pub use memory::available_memory;
pub(crate) use threads::{has_room_for_threads, spread};
