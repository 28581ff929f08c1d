//! What a device offers the engine: a stage that runs some contiguous layers.

mod batch;
pub mod cpu;
mod normal;
pub mod opencl;
pub mod qnn;
pub mod ranking;
mod state;

pub use batch::{Batch, Best, FEW_ROWS, NOT_FINITE, Output, Row, Segment};
pub use state::{CacheShape, CacheType, JOURNAL, KEYS, StateShape, VALUES};

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::model::{Companion, Experts, Layer, Matrix, Model};

/// The part of a model that one stage runs, and the sizes that it prepares for.
#[derive(Clone, Debug)]
pub struct Span {
    /// Looks up the embeddings. Only the CPU does, so the tables stay in the mapping.
    pub embeds: bool,
    /// May be empty. Never parts a layer from the cache that it shares.
    pub layers: Range<usize>,
    /// Gives the outputs: it has the final norm, and the head if the model has one.
    pub head: bool,
    /// Runs the model's companion too. If that has a cache, `layers` are the last ones, and its own count on.
    pub companion: bool,
    /// The most positions in one slot.
    pub context: usize,
    /// The most rows in one [`Batch`].
    pub batch: usize,
    /// How keys and values are stored.
    pub cache: [CacheType; 2],
    /// Nothing is remembered, so one cache serves all the layers, whose heads are alike. Each segment is then a whole
    /// sequence in slot 0, and a window reaches as far ahead in a two-way one as it reaches back.
    pub transient: bool,
}

impl Span {
    pub fn companion<'a>(&self, model: &'a Model) -> Option<&'a Companion> {
        model.companion.as_deref().filter(|_| self.companion)
    }

    /// Of its layers that have any, a companion's included.
    pub fn experts<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a Experts> + use<'a> {
        let companions = self.companion(model).into_iter().flat_map(|companion| companion.model.experts());
        model.layers[self.layers.clone()].iter().filter_map(Layer::experts).chain(companions)
    }

    /// What each of its layers remembers, a companion's included. A transient stage has one state for all.
    pub fn shapes(&self, model: &Model) -> Vec<StateShape> {
        let companions = self.companion(model).filter(|companion| companion.has_cache());
        let companions = companions.into_iter().flat_map(|companion| &companion.model.layers);
        let layers = model.layers[self.layers.clone()].iter().chain(companions);
        let layers = layers.take(if self.transient { 1 } else { usize::MAX });
        layers.map(|layer| StateShape::of(&layer.mixer, self)).collect()
    }
}

/// A slot holds one sequence's state in each of the stage's layers. It comes into being when it is first named,
/// and takes memory only as it fills. Layers have the model's indices.
pub trait Stage: Send {
    /// Allocates nothing when decoding, unless a slot has to grow, and waits for a device once.
    fn forward(&mut self, batch: &mut Batch) -> Result<()>;

    /// Takes one two-way sequence through one layer of a transient stage, with `hidden` as input and output.
    fn encode_layer(&mut self, layer: usize, rows: &[Row], hidden: &mut [f32]) -> Result<()>;

    /// After a pass that needed only the best logits, makes those exact in one of its output rows, which may be
    /// cut short. A stage that gave all of them exactly has nothing to do.
    fn sharpen(&mut self, _row: usize, _best: Best, _logits: &mut [f32]) {}

    /// Waits for the head's coarse copy, and says whether the stage uses one.
    fn await_coarse_head(&mut self) -> bool {
        false
    }

    /// The threads that it computes on, if it is the CPU's.
    fn crew(&self) -> Option<&Arc<cpu::Crew>> {
        None
    }

    /// Computes on the threads of a stage that it takes turns with, if it has as many.
    fn share_crew(&mut self, _crew: &Arc<cpu::Crew>) {}

    /// Keeps the recurrent state of a slot that is at `position`, and a [`JOURNAL`] of the rows from there on, so
    /// that a draft can be taken back. The memory is taken on first use.
    fn save(&mut self, slot: usize, position: usize) -> Result<()>;

    /// Brings the recurrent state back to `positions.end`, which the slot has passed and the journal reaches. They
    /// start at the last `save`.
    fn restore(&mut self, slot: usize, positions: Range<usize>) -> Result<()>;

    /// A layer's state, in the form that [`StateShape::bytes`] describes. For attention it covers `positions`,
    /// which the cache must still hold.
    fn export(&mut self, slot: usize, layer: usize, positions: Range<usize>) -> Result<Vec<u8>>;

    /// The reverse of `export`. The caller has checked the length of `state`, which need not be aligned.
    fn import(&mut self, slot: usize, layer: usize, positions: Range<usize>, state: &[u8]) -> Result<()>;

    /// Gives a slot's memory back. It may be named again, from position 0 or by an import.
    fn release(&mut self, slot: usize);
}

/// A device that runs no layers, but multiplies some matrices for the stage that does.
pub trait Accelerator: Send {
    fn takes(&self, matrix: &Matrix) -> bool;

    /// `out = matrix · input`, where both have a row for each token.
    fn multiply(&mut self, matrix: &Matrix, input: &[f32], out: &mut [f32]) -> Result<()>;
}

/// Runs the routed experts of layers whose stage does not hold them.
pub trait ExpertHost: Send {
    /// Room for the residual of so many tokens.
    fn input(&mut self, tokens: usize) -> &mut [f32];

    /// For each row of the input, the weighted sum of the experts that `layer` chooses. A companion's layers count on
    /// from its target's.
    fn run(&mut self, layer: usize, tokens: usize) -> &[f32];
}

/// One row of `pudu check`: a kernel held against the scalar reference.
pub struct Verdict {
    pub backend: String,
    pub kernel: String,
    pub variant: String,
    /// The relative error if the kernel passed, else what went wrong.
    pub outcome: Result<f32, String>,
}
