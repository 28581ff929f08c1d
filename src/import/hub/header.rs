//! Reads a GGUF's header as it arrives, so that a model that cannot run is refused before its weights come.

use anyhow::Result;

use crate::import::choice;
use crate::text::Tokenizer;
use crate::{arch, gguf};

/// Enough to tell what else a file is, if it is no GGUF.
const FIRST_LOOK: usize = 4096;

pub struct HeaderWatch {
    start: Vec<u8>,
    next_look: usize,
    /// Only the first part of a split model says what it is, and a projector is no model.
    names_family: bool,
}

impl HeaderWatch {
    pub fn of(path: &str) -> Option<HeaderWatch> {
        let names_family = choice::first_part(path) == path && !choice::is_projector(path);
        choice::is_gguf(path).then_some(HeaderWatch { start: Vec::new(), next_look: FIRST_LOOK, names_family })
    }

    /// Takes the bytes from offset `at` on, and says whether it wants more.
    pub fn take(&mut self, at: u64, bytes: &[u8]) -> Result<bool> {
        // The run that began this file has seen its header.
        if at > self.start.len() as u64 {
            return Ok(false);
        }
        self.start.truncate(at as usize);
        self.start.extend(bytes);
        if self.start.len() < self.next_look {
            return Ok(true);
        }
        self.next_look = self.start.len() + self.start.len() / 4;
        let Some(header) = gguf::Gguf::from_start(self.start.clone())? else { return Ok(true) };
        if self.names_family {
            arch::check_family(&header)?;
            // A model that only drafts can do without one.
            if header.metadata.get("tokenizer.ggml.model").is_some() {
                Tokenizer::new(&header)?;
            }
        }
        Ok(false)
    }
}
