//! The operations of a language model: how each is shaped, and how it is bound to its buffers.

pub mod attention;
pub mod product;
pub mod recurrent;
pub mod ring;
pub mod rowwise;

use std::ops::Range;

use anyhow::Result;

/// The tokens that a step works on.
#[derive(Clone)]
pub struct Pass {
    /// Of the token in row 0.
    pub position: usize,
    /// Never empty.
    pub rows: Range<usize>,
}

/// Queues the launches of one bound operation.
pub type Step = Box<dyn FnMut(&Pass) -> Result<()> + Send>;
