//! The operations of a language model, bound to their buffers.

pub mod attention;
pub mod bundle;
pub mod clamp;
pub mod experts;
pub mod prepare;
pub mod product;
pub mod recurrent;
pub mod state;
pub mod table;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::buffer::{Buffer, Rows};
use super::kernel::{Kernel, arguments};
use super::program::Program;
use crate::backend::Segment;
use state::State;

/// What a step works on.
#[derive(Clone)]
pub struct Pass<'a> {
    /// Of the batch. Never empty.
    pub rows: Range<usize>,
    /// They may reach beyond `rows`.
    pub segments: &'a [Segment],
    /// Each slot's state, for each layer of the stage.
    pub slots: &'a [Vec<State>],
}

impl Pass<'_> {
    /// For steps that are no mixers.
    pub fn of(rows: Range<usize>) -> Pass<'static> {
        Pass { rows, segments: &[], slots: &[] }
    }
}

/// Queues the launches of one bound operation.
pub type Step = Box<dyn FnMut(&Pass) -> Result<()> + Send>;

/// The greedy choice. It works on as many rows as the pass has, from row 0 on.
pub fn bind_argmax(program: &Arc<Program>, logits: &Rows, ids: &Buffer) -> Result<Step> {
    let mut kernel = Kernel::new(program, &arguments![logits.width, logits, ids])?;
    Ok(Box::new(move |pass| kernel.launch([], [pass.rows.len(), 1])))
}
