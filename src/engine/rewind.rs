//! Going back to an earlier position. A whole attention cache can always do that. A window's ring
//! can for about a batch, and recurrent state not at all, so those go back to a copy.

use std::ops::Range;

use anyhow::Result;

use super::Engine;
use crate::backend::{LayerState, Span};
use crate::model::Mixer;

pub(super) const CHECKPOINTS: usize = 3;

/// What a layer remembers. `width` is the values in one position's keys.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    Shared,
    Whole { width: usize },
    Ring { width: usize, window: usize },
    Recurrent { conv: usize, matrices: usize },
}

impl Memory {
    pub fn of(mixer: &Mixer, span: &Span) -> Memory {
        let Mixer::Attention(attention) = mixer else {
            let (conv, matrices) = mixer.recurrent_state();
            return Memory::Recurrent { conv, matrices };
        };
        let width = attention.kv_heads * attention.head_size;
        match attention.window {
            _ if mixer.shared_cache().is_some() => Memory::Shared,
            Some(window) if span.cache_positions(Some(window)) < span.context => Memory::Ring { width, window },
            _ => Memory::Whole { width },
        }
    }

    /// Whether later tokens destroy what earlier ones left.
    pub fn is_volatile(self) -> bool {
        matches!(self, Memory::Ring { .. } | Memory::Recurrent { .. })
    }

    /// The positions that the layer needs to go on from anywhere between `earliest` and `end`.
    pub fn positions(self, earliest: usize, end: usize) -> Range<usize> {
        match self {
            Memory::Ring { window, .. } => earliest.saturating_sub(window)..end,
            _ => 0..end,
        }
    }
}

/// The state of the volatile layers at `position`, from which the engine can go back to `earliest`.
pub(super) struct Checkpoint {
    pub earliest: usize,
    pub position: usize,
    pub layers: Vec<(usize, LayerState)>,
}

impl Engine {
    pub fn is_recurrent(&self) -> bool {
        self.memories.iter().any(|memory| matches!(memory, Memory::Recurrent { .. }))
    }

    /// Whether going far back takes a [`Engine::checkpoint`].
    pub fn is_volatile(&self) -> bool {
        self.memories.iter().any(|memory| memory.is_volatile())
    }

    /// Makes sure that the next pass can be taken back, at least as a whole. Allocates only the first time.
    pub fn snapshot(&mut self, phase: super::Phase) -> Result<()> {
        self.hand_over(phase)?;
        if self.is_recurrent() {
            self.snapshot = None;
            self.stages.0.iter_mut().try_for_each(|(_, stage)| stage.save())?;
            self.snapshot = Some(self.tokens.len());
        }
        Ok(())
    }

    /// Makes sure that the engine can come back here, however far it goes on.
    pub fn checkpoint(&mut self) -> Result<()> {
        let (earliest, position) = (self.earliest, self.tokens.len());
        if position == 0 || self.checkpoints.last().is_some_and(|last| last.position == position) {
            return Ok(());
        }
        if self.checkpoints.len() == CHECKPOINTS {
            // The first is shared by the most prompts.
            self.checkpoints.remove(1);
        }
        let mut layers = Vec::new();
        for (layer, memory) in self.memories.iter().enumerate().filter(|(_, memory)| memory.is_volatile()) {
            layers.push((layer, self.stages.stage_of(layer).export(layer, memory.positions(earliest, position))?));
        }
        self.checkpoints.push(Checkpoint { earliest, position, layers });
        Ok(())
    }

    /// Goes back to `target` or to the nearest position before it that can be had, and returns that.
    pub fn rewind(&mut self, target: usize) -> Result<usize> {
        if target >= self.tokens.len() {
            return Ok(self.tokens.len());
        }
        let recurrent = self.is_recurrent();
        let near = if recurrent { self.snapshot } else { Some(target) };
        let near = near.filter(|near| (self.earliest..=target).contains(near));
        let first_served = |saved: &Checkpoint| if recurrent { saved.position } else { saved.earliest };
        let far = self.checkpoints.iter().rposition(|saved| first_served(saved) <= target);
        let far = far.map(|index| (index, target.min(self.checkpoints[index].position)));
        let outcome = match (near, far) {
            (_, Some((index, reached))) if near < Some(reached) => self.restore(index).map(|()| reached),
            (Some(reached), _) if recurrent => {
                self.stages.0.iter_mut().try_for_each(|(_, stage)| stage.restore()).map(|()| reached)
            }
            _ => Ok(near.unwrap_or(0)),
        };
        self.truncate(*outcome.as_ref().unwrap_or(&0));
        outcome
    }

    pub(super) fn restore(&mut self, index: usize) -> Result<()> {
        let Checkpoint { earliest, position, layers } = &self.checkpoints[index];
        for (layer, state) in layers {
            self.stages.stage_of(*layer).import(
                *layer,
                self.memories[*layer].positions(*earliest, *position),
                state,
            )?;
        }
        self.earliest = *earliest;
        Ok(())
    }

    /// Books tokens that the stages have stored.
    pub(super) fn advance(&mut self, ids: &[u32]) {
        self.tokens.extend_from_slice(ids);
        let slack = self.tokens.len().saturating_sub(self.layout.batch);
        if self.memories.iter().any(|memory| matches!(*memory, Memory::Ring { window, .. } if slack > window)) {
            self.earliest = self.earliest.max(slack);
        }
    }

    /// Forgets the tokens from `position` on, and every copy that holds one of them.
    pub(super) fn truncate(&mut self, position: usize) {
        self.tokens.truncate(position);
        self.earliest = self.earliest.min(position);
        self.snapshot = self.snapshot.filter(|&saved| saved <= position);
        self.checkpoints.retain(|saved| saved.position <= position);
        if let Some(standby) = &mut self.standby {
            standby.synced = standby.synced.min(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Phase, Settings, Want, Weights};
    use super::*;

    /// Whatever the history of passes, copies and rewinds, the logits are those of a fresh run.
    #[test]
    fn any_history_gives_the_logits_of_a_fresh_run() {
        for (family, seed) in ["llama", "gemma3", "gemma4", "lfm2", "qwen35"].into_iter().zip(0..) {
            let path = format!("{}/models/tiny/arch/{family}.gguf", env!("CARGO_MANIFEST_DIR"));
            let settings = Settings { context: Some(64), batch: Some(5), threads: Some(1), ..Settings::default() };
            let settings = Settings { gpu_layers: Some(0), ..settings };
            let weights = Weights::open(path.as_ref(), &settings).unwrap();
            let [mut used, mut fresh] = [(); 2].map(|()| Engine::new(&weights, &settings).unwrap());
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut partial_rewinds = 0;
            for _ in 0..60 {
                let count = rng.usize(1..8);
                let back = if rng.bool() { rng.usize(..3) } else { rng.usize(..12) / 8 * rng.usize(..30) };
                let (before, target) = (used.tokens.len(), used.tokens.len().saturating_sub(back).min(64 - count));
                let reached = used.rewind(target).unwrap();
                assert!(reached <= target && reached == used.tokens.len());
                partial_rewinds += usize::from(0 < reached && reached < before);
                match rng.u8(..3) {
                    0 => used.checkpoint().unwrap(),
                    1 => used.snapshot(Phase::Decode).unwrap(),
                    _ => {}
                }
                let ids: Vec<u32> = (0..count).map(|_| rng.u32(..300)).collect();
                used.forward(Phase::Decode, &ids, Want::Logits(1)).unwrap();
                fresh.rewind(0).unwrap();
                fresh.forward(Phase::Prompt, &used.tokens, Want::Logits(1)).unwrap();
                assert_eq!(used.logits(0).unwrap(), fresh.logits(0).unwrap(), "{family}");
            }
            assert!(partial_rewinds >= 10, "{family} went back only {partial_rewinds} times");
        }
    }
}
