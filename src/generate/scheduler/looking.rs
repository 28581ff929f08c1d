//! Makes the embeddings of the images that the running answers are about to read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::{Emit, Scheduler};
use crate::engine::{Embedded, Engine};
use crate::generate::{Completion, Event};
use crate::vision::{ImageEncoder, Picture};

/// The bytes of embeddings that are kept for prompts which share an image and not their start.
const MOST_KEPT: usize = 32 << 20;

#[derive(Default)]
pub struct Eyes {
    /// It lives only while its picture is being encoded.
    encoder: Option<(ImageEncoder, u64)>,
    /// The latest last.
    kept: VecDeque<Arc<Embedded>>,
}

impl Eyes {
    fn kept_bytes(&self) -> usize {
        self.kept.iter().map(|block| block.bytes()).sum()
    }

    fn bytes(&self) -> u64 {
        self.kept_bytes() as u64 + self.encoder.as_ref().map_or(0, |(_, bytes)| *bytes)
    }

    fn recall(&mut self, block: &Embedded) {
        let found = self.kept.iter().position(|kept| block.fill_from(kept));
        if let Some(kept) = found.and_then(|index| self.kept.remove(index)) {
            self.kept.push_back(kept);
        }
    }

    fn keep(&mut self, block: Arc<Embedded>) {
        self.kept.push_back(block);
        while self.kept_bytes() > MOST_KEPT {
            self.kept.pop_front();
        }
    }
}

impl Scheduler {
    /// Takes the earliest answer that waits for an image one layer of the encoder further.
    pub(super) fn look(&mut self, engine: &mut Engine, emit: &mut Emit) {
        self.look_for_earliest(engine, emit);
        // The encoder's memory is given back before the pass that reads its result.
        let needs = |encoder: &ImageEncoder| {
            let going = self.running.iter().filter(|running| running.end.is_none());
            going.flat_map(|running| running.lacking_tiles(engine)).any(|(picture, _)| encoder.is_for(picture))
        };
        self.eyes.encoder.take_if(|(encoder, _)| !needs(encoder));
        engine.set_guest_memory(self.eyes.bytes());
    }

    fn look_for_earliest(&mut self, engine: &mut Engine, emit: &mut Emit) -> Option<()> {
        for (picture, tile) in self.running.iter().flat_map(|running| running.lacking_tiles(engine)) {
            self.eyes.recall(&picture.blocks[tile]);
        }
        let going = self.running.iter().enumerate().filter(|(_, running)| running.end.is_none());
        let waiting = going.filter_map(|(index, running)| Some((index, running.lacking_tiles(engine).next()?)));
        let (index, (picture, tile)) = waiting.min_by_key(|&(index, _)| self.running[index].ticket)?;
        let picture = picture.clone();
        self.eyes.encoder.take_if(|(encoder, _)| !encoder.is_for(&picture));
        if self.running[index].generation.pictures.steps_done == 0 {
            self.report_encoding(index, engine, emit);
        }

        let start = Instant::now();
        let mut completion = std::mem::take(&mut self.running[index].generation.completion);
        let outcome = self.encode(engine, &picture, tile, &mut completion);
        completion.image_time += start.elapsed();
        let running = &mut self.running[index];
        running.generation.completion = completion;
        running.generation.pictures.steps_done += 1;
        match outcome {
            Ok(()) => self.report_encoding(index, engine, emit),
            Err(cause) => running.end = Some(Err(cause.into())),
        }
        Some(())
    }

    fn encode(
        &mut self,
        engine: &mut Engine,
        picture: &Arc<Picture>,
        tile: usize,
        tally: &mut Completion,
    ) -> Result<()> {
        let (mut encoder, bytes) = match self.eyes.encoder.take() {
            Some(under_way) => under_way,
            None => {
                let bytes = ImageEncoder::memory_needed(picture, engine);
                engine.set_guest_memory(self.eyes.bytes());
                while engine.spare_memory() < bytes && self.evict(engine, &[]) {}
                let encoder = ImageEncoder::new(picture.clone(), engine)?;
                tally.notes.extend_from_slice(encoder.notes());
                tally.encoded_images += 1;
                (encoder, bytes)
            }
        };
        if let Some(values) = encoder.step(tile)? {
            picture.blocks[tile].fill(values);
            self.eyes.keep(picture.blocks[tile].clone());
        }
        self.eyes.encoder = Some((encoder, bytes));
        Ok(())
    }

    fn report_encoding(&self, index: usize, engine: &Engine, emit: &mut Emit) {
        let running = &self.running[index];
        let left = |(picture, tile): (&Arc<Picture>, usize)| {
            let encoder = self.eyes.encoder.as_ref().filter(|(encoder, _)| encoder.is_for(picture));
            picture.steps() - encoder.map_or(0, |(encoder, _)| encoder.steps_done(tile))
        };
        let done = running.generation.pictures.steps_done;
        let total = done + running.lacking_tiles(engine).map(left).sum::<usize>();
        emit(running.ticket, Event::Encoding { done, total });
    }
}
