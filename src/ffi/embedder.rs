//! An embedding model that any thread may use. A request's passes run on its caller's thread, and take turns.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::handles::lock;
use super::status::Fault;
use crate::api::EmbeddingService;
use crate::{Cancel, Embedder};

pub struct SharedEmbedder {
    pub service: EmbeddingService,
    /// `None` once it is closed.
    embedder: Mutex<Option<Embedder>>,
    owes_release: AtomicBool,
}

impl SharedEmbedder {
    pub fn new(name: String, embedder: Embedder) -> SharedEmbedder {
        let service = EmbeddingService::new(name, &embedder);
        SharedEmbedder { service, embedder: Mutex::new(Some(embedder)), owes_release: AtomicBool::new(false) }
    }

    /// The response to a request of `/v1/embeddings`.
    pub fn embed(&self, request: &[u8], cancel: &Cancel) -> Result<String, Fault> {
        let query = self.service.read(request)?;
        let mut vectors = Vec::new();
        while vectors.len() < query.passages.len() {
            let mut held = lock(&self.embedder);
            let embedder = held.as_mut().filter(|_| !cancel.is_cancelled());
            let passed = embedder.map(|embedder| embedder.pass(&query.passages[vectors.len()..]));
            drop(held);
            self.release_if_owed();
            vectors.append(&mut passed.ok_or_else(Fault::cancelled)??);
        }
        Ok(self.service.reply(&query, vectors)?)
    }

    /// It does not wait: after a pass that is under way, the caller of that does it.
    pub fn release(&self) {
        self.owes_release.store(true, Ordering::SeqCst);
        self.release_if_owed();
    }

    /// Waits for the pass under way.
    pub fn close(&self) {
        lock(&self.embedder).take();
    }

    fn release_if_owed(&self) {
        if let Ok(Some(embedder)) = self.embedder.try_lock().as_deref_mut()
            && self.owes_release.swap(false, Ordering::SeqCst)
        {
            embedder.release();
        }
    }
}
