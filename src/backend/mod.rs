//! What a device offers the scheduler: a stage that runs some contiguous layers.

pub mod cpu;
pub mod opencl;
pub mod qnn;

use std::ops::Range;

use anyhow::Result;
use half::f16;

use crate::model::Matrix;

/// The part of a model that one stage runs, and the sizes that it prepares for.
#[derive(Clone, Debug)]
pub struct Span {
    /// Looks up the embeddings. Only the CPU does, so the tables stay in the mapping.
    pub embeds: bool,
    /// May be empty. Never parts a layer from the cache that it shares.
    pub layers: Range<usize>,
    pub head: bool,
    pub context: usize,
    /// The most tokens in one [`Batch`].
    pub batch: usize,
}

impl Span {
    /// Positions that an attention cache must hold. A window has a batch of slack, so that a
    /// batch does not overwrite what its first token reads and a short rewind loses nothing.
    pub fn cache_positions(&self, window: Option<usize>) -> usize {
        window.map_or(self.context, |window| (window + self.batch).min(self.context))
    }
}

/// Consecutive tokens on their way through the stages.
pub struct Batch<'a> {
    pub ids: &'a [u32],
    /// Of the first token. Attention forgets what it held from here on; at 0, recurrent state starts anew.
    pub position: usize,
    /// A row for each token: the stage's input, and its output unless it has the head.
    pub hidden: &'a mut [f32],
    /// A row of `Model::per_layer_width` for each token, filled by the stage that embeds.
    pub per_layer: &'a mut [f32],
    /// How many of the last tokens need logits. Past `Model::last_stateful_layer`, only their rows count.
    pub outputs: usize,
    pub result: Output<'a>,
    /// Only a prompt's products go to an [`Accelerator`].
    pub is_prompt: bool,
}

/// Where the stage with the head puts its result, for each of `Batch::outputs` tokens.
pub enum Output<'a> {
    Logits(&'a mut [f32]),
    /// The id of the largest logit (the first, in a tie), or [`NOT_FINITE`] if any logit is not finite.
    Greedy(&'a mut [u32]),
}

pub const NOT_FINITE: u32 = u32::MAX;

/// What one layer remembers, in the same form on every device.
#[derive(Clone, Debug, PartialEq)]
pub enum LayerState {
    /// The layer reads another's cache.
    Shared,
    /// Rotated keys, and values: `[position][kv head][head_size]`.
    Attention { keys: Vec<f16>, values: Vec<f16> },
    /// `conv` is `[taps - 1][channel]`, oldest first; `matrices` is `[value head][key index][value index]`.
    Recurrent { conv: Vec<f32>, matrices: Vec<f32> },
}

pub trait Stage: Send {
    /// Allocates nothing when decoding, and waits for a device once.
    fn forward(&mut self, batch: &mut Batch) -> Result<()>;

    /// Copies the recurrent state, so that a draft can be taken back. The memory is taken on first use.
    fn save(&mut self) -> Result<()>;

    /// Brings back what `save` last copied.
    fn restore(&mut self) -> Result<()>;

    /// The state of `layer` (the model's index). For attention it covers `positions`, which the cache must still hold.
    fn export(&mut self, layer: usize, positions: Range<usize>) -> Result<LayerState>;

    /// The reverse of `export`. The caller has checked that `state` has the layer's kind and sizes.
    fn import(&mut self, layer: usize, positions: Range<usize>, state: &LayerState) -> Result<()>;
}

/// A device that runs no layers, but multiplies some matrices for the stage that does.
pub trait Accelerator: Send {
    fn takes(&self, matrix: &Matrix) -> bool;

    /// `out = matrix · input`, where both have a row for each token.
    fn multiply(&mut self, matrix: &Matrix, input: &[f32], out: &mut [f32]) -> Result<()>;
}

/// One row of `pudu check`: a kernel held against the scalar reference.
pub struct Verdict {
    pub backend: String,
    pub kernel: String,
    pub variant: String,
    /// The relative error if the kernel passed, else what went wrong.
    pub outcome: Result<f32, String>,
}
