//! An answer's parts: a thought, text and calls.
//!
//! A [`Reader`] follows the tokens, says which may come next, and sorts their bytes into [`Pieces`]. A [`Transcript`]
//! makes events and a completion of those.

mod channels;
mod position;
mod reader;
mod scanner;
#[cfg(test)]
mod tests;
mod thought;
mod transcript;

pub use reader::Reader;
pub use transcript::Transcript;

/// Room for what one token prints.
const TOKEN_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Thought,
    Answer,
    /// Markers, the white space after them, and calls.
    Markup,
}

/// What a token has settled.
struct Pieces {
    bytes: Vec<u8>,
    /// One for each byte.
    parts: Vec<Part>,
    /// The translation of calls.
    json: Vec<u8>,
}

impl Pieces {
    fn new() -> Pieces {
        Pieces { bytes: Vec::with_capacity(TOKEN_BYTES), parts: Vec::with_capacity(TOKEN_BYTES), json: Vec::new() }
    }

    fn add(&mut self, part: Part, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.parts.resize(self.bytes.len(), part);
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.parts.clear();
        self.json.clear();
    }

    fn runs(&self) -> impl Iterator<Item = (Part, &[u8])> {
        let mut rest = &self.bytes[..];
        self.parts.chunk_by(Part::eq).filter_map(move |run| Some((run[0], rest.split_off(..run.len())?)))
    }
}
