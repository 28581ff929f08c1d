//! A file in the cache that holds what a device's compiler made. Trouble with one only costs time, so it is
//! never an error.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::{cache_dir, hex, write_atomically};

pub struct CacheFile {
    key: [u8; 32],
    /// `None` if there is no cache to write to.
    pub path: Option<PathBuf>,
}

impl CacheFile {
    /// `identity` is everything that the content depends on.
    pub fn new(cache: Option<&Path>, folder: &str, identity: &[&str]) -> CacheFile {
        let key: [u8; 32] = Sha256::digest([env!("CARGO_PKG_VERSION"), &identity.join("\0")].concat()).into();
        let name = hex(&key[..16]);
        let folder = cache_dir(cache).ok().map(|cache| cache.join(folder));
        let path = folder.filter(|folder| fs::create_dir_all(folder).is_ok()).map(|folder| folder.join(name));
        CacheFile { key, path }
    }

    /// A driver may crash on a damaged binary, so a file starts with a digest of its key and its body.
    pub fn seal(&self, body: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.key).chain_update(body).finalize().into()
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.path.as_ref()?).ok()?;
        let (_, body) = file.split_first_chunk().filter(|(seal, body)| **seal == self.seal(body))?;
        Some(body.into())
    }

    pub fn write(&self, body: &[u8]) {
        if let Some(path) = &self.path {
            let _ = write_atomically(path, true, |file| Ok(file.write_all(&[&self.seal(body), body].concat())?));
        }
    }
}
