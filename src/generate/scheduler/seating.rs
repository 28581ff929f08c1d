//! Who runs, in which slot, and from which prefix.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Emit, Running, Scheduler, finish};
use crate::ErrorKind;
use crate::backend::FEW_ROWS;
use crate::engine::{Engine, Inputs};
use crate::generate::{Generation, Ticket};
use crate::gguf::Gguf;

/// Prompts that share a long start tend to part within this many tokens of their end.
const USUAL_TAIL: usize = 128;
/// An answer starts only if all have the memory for this many more tokens, so that it is not suspended at once.
const HEADROOM: usize = 256;

/// What is known of a slot's last answer.
#[derive(Clone, Copy, Default)]
pub struct Tenancy {
    /// A prompt that shares this much goes on with the same conversation, and so may overwrite the rest.
    continues_at: usize,
    /// Higher for a slot that was used later.
    recency: u64,
}

/// How much of `held` serves `history`. The last row is always evaluated, for its logits.
fn shared(held: &Inputs, history: &Inputs) -> usize {
    held.shared_prefix(history).min(history.len() - 1)
}

impl Scheduler {
    /// Gives slots to those who wait, in their order.
    pub(super) fn seat_waiting(&mut self, engine: &mut Engine, gguf: &Gguf, emit: &mut Emit) {
        loop {
            self.mark_for_waiting(engine);
            let Some(slot) = self.waiting.front().and_then(|(_, next)| self.slot_for(next, engine)) else { return };
            let Some((ticket, mut generation)) = self.waiting.pop_front() else { return };
            match self.take_slot(slot, &mut generation, engine, gguf) {
                Ok((marks, saves_cache)) => {
                    self.running.push(Running { ticket, generation, slot, marks, saves_cache, share: None, end: None });
                }
                Err(cause) => finish(ticket, generation, Err(cause.into()), emit),
            }
        }
    }

    /// Has windowed and recurrent layers keep their state where the next prompts will part from those being read.
    fn mark_for_waiting(&mut self, engine: &Engine) {
        for running in self.running.iter_mut().filter(|_| engine.is_volatile()) {
            let unread = running.held(engine)..running.generation.prompt_tokens();
            for (_, next) in self.waiting.iter().take(engine.slots()).filter(|_| !unread.is_empty()) {
                let parting = shared(&running.generation.history, &next.history).min(unread.end - 1);
                if unread.contains(&parting) && !running.marks.contains(&parting) {
                    running.marks.push(parting);
                }
            }
        }
    }

    fn idle_slots(&self) -> impl Iterator<Item = usize> {
        (0..self.tenancies.len()).filter(|&slot| self.running.iter().all(|running| running.slot != slot))
    }

    /// The slot that `next` can have now: its own conversation's, or else the one that has been idle longest.
    fn slot_for(&self, next: &Generation, engine: &Engine) -> Option<usize> {
        let oldest = self.idle_slots().min_by_key(|&slot| self.tenancies[slot].recency)?;
        // Waiting for rows that another is about to evaluate costs less than evaluating them twice, unless it
        // has an image to encode first.
        let is_ahead = |running: &Running| {
            let common = shared(&running.generation.history, &next.history).min(running.generation.prompt_tokens());
            running.held(engine) < common && running.lacking_tiles(engine).next().is_none()
        };
        let lengths =
            self.running.iter().map(|running| running.generation.history.len().max(engine.longest(running.slot)));
        let lengths = lengths.chain([next.history.len()]).map(|length| length + HEADROOM);
        if !self.running.is_empty() && (!engine.has_room_for(lengths.clone()) || self.running.iter().any(is_ahead)) {
            return None;
        }
        let overlaps = self.idle_slots().map(|slot| (shared(engine.inputs(slot), &next.history), slot));
        // Where a copy would not fit beside its source, the source has to do.
        let must_go = |slot| !engine.has_room_for(lengths.clone().chain([engine.longest(slot)]));
        let continued = overlaps
            .filter(|&(overlap, slot)| overlap > 0 && (overlap >= self.tenancies[slot].continues_at || must_go(slot)));
        Some(continued.max().map_or(oldest, |(_, slot)| slot))
    }

    /// Fills `slot` with the longest start of the history that is to be had. Returns where to take checkpoints, and
    /// whether to save the prompt cache.
    fn take_slot(
        &mut self,
        slot: usize,
        generation: &mut Generation,
        engine: &mut Engine,
        gguf: &Gguf,
    ) -> Result<(Vec<usize>, bool)> {
        let foreign = ErrorKind::InvalidRequest.error("the answer was prepared for another model or context");
        ensure!(generation.bounds == engine.bounds(), foreign);
        let is_new = generation.started.is_none();
        generation.started.get_or_insert_with(Instant::now);
        let Generation { history, completion, prompt_cache, parting, pictures, .. } = generation;
        let source = (0..engine.slots()).max_by_key(|&source| shared(engine.inputs(source), history)).unwrap_or(slot);
        while self.growth(engine) + engine.growth(slot, history.len()) > engine.spare_memory()
            && self.evict(engine, &[slot, source])
        {}

        let mut cache_is_loaded = false;
        if let Some(path) = prompt_cache.as_ref().filter(|path| engine.inputs(slot).is_empty() && path.exists()) {
            match engine.load_cache(slot, path, gguf) {
                Ok(()) => cache_is_loaded = true,
                Err(cause) => completion.notes.push(format!("rebuilt the prompt cache {}: {cause}", path.display())),
            }
        }
        let overlaps: Vec<_> = (0..engine.slots()).map(|slot| shared(engine.inputs(slot), history)).collect();
        let own_reach = engine.reach(slot, overlaps[slot]);
        let others = (0..engine.slots()).filter(|&source| source != slot);
        let reached = match others.map(|source| (engine.reach_of_copy(source, overlaps[source]), source)).max() {
            Some((reach, source)) if reach > own_reach => engine.copy_prefix(source, slot, overlaps[source])?,
            _ => engine.rewind(slot, overlaps[slot])?,
        };
        if is_new {
            completion.cached_tokens = reached;
        }

        let last = completion.prompt_tokens - 1;
        self.tenancies[slot].continues_at = parting.unwrap_or(last).min(last);
        let mut marks = Vec::new();
        if engine.is_volatile() {
            // Failing better knowledge, a later prompt will part where this one did.
            let overlap = overlaps.into_iter().fold(0, usize::max).min(last);
            let guesses = prompt_cache.is_some() && engine.is_recurrent() && overlap < last / 2;
            let guess = if guesses { history.boundary(last.saturating_sub(USUAL_TAIL)).max(overlap) } else { overlap };
            // Another question about the same images parts after them.
            marks.push(pictures.end().filter(|&end| end > overlap).unwrap_or(guess));
            marks.extend(parting.map(|parting| parting.min(last)));
        }
        marks.extend(prompt_cache.as_ref().map(|_| last));
        Ok((marks, last > 0 && (!cache_is_loaded || own_reach < last)))
    }

    pub(super) fn vacate(&mut self, slot: usize) {
        self.tenancies[slot].recency = self.tenancies.iter().map(|tenancy| tenancy.recency + 1).fold(0, u64::max);
    }

    /// The memory that those who run need for their next token.
    fn growth(&self, engine: &Engine) -> u64 {
        self.running
            .iter()
            .map(|running| engine.growth(running.slot, running.generation.history.len() + FEW_ROWS))
            .sum()
    }

    /// Gives up the least useful memory until the next pass fits: idle slots, checkpoints, and then the latest answer.
    pub(super) fn make_room(&mut self, engine: &mut Engine) {
        let to_take =
            |running: &Running| running.marks.iter().filter(|&&mark| mark >= running.held(engine)).count() as u64;
        let checkpoints = self.running.iter().map(to_take).sum::<u64>() * engine.checkpoint_bytes();
        while self.growth(engine) + checkpoints > engine.spare_memory() && self.evict(engine, &[]) {}
        while self.growth(engine) > engine.spare_memory() {
            if !engine.drop_checkpoint() {
                let latest = (0..self.running.len()).max_by_key(|&index| self.running[index].ticket);
                let Some(latest) = latest.filter(|_| self.running.len() > 1) else { return };
                engine.clear(self.running[latest].slot);
                self.suspend(latest);
            }
        }
    }

    /// Says whether any idle slot but those `spared` had memory to give up.
    pub(super) fn evict(&mut self, engine: &mut Engine, spared: &[usize]) -> bool {
        let filled = self.idle_slots().filter(|&slot| !spared.contains(&slot) && engine.longest(slot) > 0);
        let Some(oldest) = filled.min_by_key(|&slot| self.tenancies[slot].recency) else { return false };
        engine.clear(oldest);
        self.tenancies[oldest] = Tenancy::default();
        true
    }

    /// Puts an answer back in the queue. It evaluates its history again when its turn comes.
    fn suspend(&mut self, index: usize) {
        let Running { ticket, generation, slot, .. } = self.running.remove(index);
        self.tenancies[slot] = Tenancy::default();
        let place = self.waiting.partition_point(|(earlier, _): &(Ticket, _)| *earlier < ticket);
        self.waiting.insert(place, (ticket, generation));
    }

    pub fn suspend_all(&mut self) {
        while !self.running.is_empty() {
            self.suspend(0);
        }
    }
}
