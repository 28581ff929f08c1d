//! Steps many answers in shared passes. [`seating`] decides who runs in which slot, and this file what a pass holds.

mod looking;
mod pace;
mod seating;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::draft::Network;
use super::{Event, Generation, StopReason, Ticket};
use crate::backend::FEW_ROWS;
use crate::engine::{Engine, Phase, Piece, Want};
use crate::gguf::Gguf;
use crate::vision::Picture;
use crate::{Error, ErrorKind};
use looking::Eyes;
pub use pace::Pace;
use seating::Tenancy;

/// The rows of prompt in a pass that others wait on for their next token: about four passes' time on a CPU.
const PIECE: usize = 32;
/// A GPU or an NPU needs more to be busy.
const OFFLOADED_PIECE: usize = 128;

type Emit<'a> = dyn FnMut(Ticket, Event) + 'a;

pub struct Scheduler {
    issued: u64,
    waiting: VecDeque<(Ticket, Generation)>,
    running: Vec<Running>,
    /// For each slot.
    tenancies: Vec<Tenancy>,
    pub network: Option<Network>,
    pub pace: Option<Pace>,
    /// Whether drafts may go by the clock.
    is_timed: bool,
    pub eyes: Eyes,
    /// Stays set if a callback panics, which leaves the answers somewhere inside a step.
    in_step: bool,
}

/// An answer that has a slot.
struct Running {
    ticket: Ticket,
    generation: Generation,
    slot: usize,
    /// Where to take checkpoints.
    marks: Vec<usize>,
    /// Whether its prompt cache lacks a part of its prompt.
    saves_cache: bool,
    /// Its positions in the pass, and how many of the last need an output.
    share: Option<(Range<usize>, usize)>,
    end: Option<Result<StopReason, Error>>,
}

impl Running {
    fn held(&self, engine: &Engine) -> usize {
        engine.inputs(self.slot).len()
    }

    /// Rows up to its next token.
    fn lacks(&self, engine: &Engine) -> usize {
        self.generation.history.len() - self.held(engine)
    }

    /// The tiles of its images that have to be encoded before it can go on.
    fn lacking_tiles(&self, engine: &Engine) -> impl Iterator<Item = (&Arc<Picture>, usize)> + use<'_> {
        self.generation.pictures.lacking(self.held(engine))
    }

    /// After a suspension it lacks many rows.
    fn phase(&self, engine: &Engine) -> Phase {
        let reads = self.held(engine) < self.generation.prompt_tokens() || self.lacks(engine) > FEW_ROWS;
        if reads { Phase::Prompt } else { Phase::Decode }
    }

    /// Takes its share of the pass: up to `most` rows, or up to `room` for a block that cannot be parted.
    fn plan(&mut self, engine: &mut Engine, most: usize, room: usize, drafted: usize) -> anyhow::Result<usize> {
        let held = self.held(engine);
        if self.marks.contains(&held) {
            engine.checkpoint(self.slot)?;
        }
        if drafted > 0 {
            engine.snapshot(self.slot, Phase::Decode)?;
        }
        let history = &self.generation.history;
        let next_mark = self.marks.iter().copied().filter(|&mark| mark > held).min();
        let mut end = history.boundary(next_mark.unwrap_or(history.len()).min(held + most));
        if let Some(block) = history.two_way_blocks().find(|block| block.start == held && block.len() <= room) {
            end = end.max(block.end);
        }
        let outputs = if end == history.len() { 1 + drafted } else { 0 };
        self.share = (end > held).then_some((held..end, outputs));
        Ok(end - held)
    }

    fn report_prefill(&self, held: usize, emit: &mut Emit) {
        let completion = &self.generation.completion;
        if completion.generated_tokens == 0 {
            let done = held.saturating_sub(completion.cached_tokens);
            emit(self.ticket, Event::Prefill { done, total: completion.prompt_tokens - completion.cached_tokens });
        }
    }

    /// Takes the pass's outputs from row `first` on.
    fn accept(&mut self, engine: &mut Engine, first: usize, emit: &mut Emit) -> anyhow::Result<Option<StopReason>> {
        let generation = &mut self.generation;
        if generation.completion.generated_tokens == 0 {
            generation.completion.prompt_time = generation.started.map(|start| start.elapsed()).unwrap_or_default();
            self.report_prefill(self.generation.prompt_tokens(), emit);
        }
        let end = self.generation.accept(engine, first, &mut |event| emit(self.ticket, event))?;
        if end.is_none() {
            // Takes back the wrong guesses.
            engine.rewind(self.slot, self.generation.history.len() - 1)?;
        }
        Ok(end)
    }
}

impl Scheduler {
    pub fn new(slots: usize) -> Scheduler {
        let tenancies = vec![Tenancy::default(); slots];
        Scheduler {
            issued: 0,
            waiting: VecDeque::new(),
            running: Vec::with_capacity(slots),
            tenancies,
            network: None,
            pace: None,
            is_timed: true,
            eyes: Eyes::default(),
            in_step: false,
        }
    }

    pub fn submit(&mut self, generation: Generation) -> Ticket {
        let ticket = Ticket(self.issued);
        self.issued += 1;
        self.waiting.push_back((ticket, generation));
        ticket
    }

    /// Drops every answer, with no event.
    pub fn abandon(&mut self) {
        self.waiting.clear();
        self.running.clear();
    }

    pub fn pending(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    pub fn step(&mut self, engine: &mut Engine, gguf: &Gguf, emit: &mut Emit) {
        if std::mem::replace(&mut self.in_step, true) {
            for running in &mut self.running {
                running.end =
                    Some(Err(ErrorKind::Cancelled.error("a callback panicked while this answer was under way")));
            }
        }
        self.end_cancelled(engine, gguf, emit);
        self.seat_waiting(engine, gguf, emit);
        self.look(engine, emit);
        self.make_room(engine);
        // Answers come first, and a short prompt does not wait for a long one.
        self.running.sort_unstable_by_key(|running| (running.lacks(engine), running.ticket));
        if engine.mixes_phases() {
            self.pass(engine, &[Phase::Decode, Phase::Prompt], emit);
        } else {
            self.pass(engine, &[Phase::Decode], emit);
            self.pass(engine, &[Phase::Prompt], emit);
        }
        self.retire(engine, gguf, emit);
        self.in_step = false;
    }

    /// Runs one pass for those who are in one of `phases`.
    fn pass(&mut self, engine: &mut Engine, phases: &[Phase], emit: &mut Emit) {
        let Some(phase) = self.plan(engine, phases, emit) else { return };
        let start = Instant::now();
        let sharing = || self.running.iter().filter_map(|running| Some((running, running.share.as_ref()?)));
        let wants = sharing().filter(|(_, (_, outputs))| *outputs > 0).map(|(running, _)| running.generation.want());
        let want = wants.fold(Want::Greedy, Want::max);
        let pieces = sharing().map(|(running, (positions, outputs))| Piece {
            slot: running.slot,
            inputs: &running.generation.history,
            end: positions.end,
            outputs: *outputs,
        });
        let outcome = engine.forward(phase, want, pieces);
        let outcome = outcome.map_err(Error::from);
        let rows = sharing().map(|(_, (positions, _))| positions.len()).sum();
        if let Some(pace) = self.pace.as_mut().filter(|_| phase == Phase::Prompt) {
            pace.record(rows, start.elapsed());
        }
        // Where a pass's size can change its logits, timings must not decide it, or a seed would not repeat a run.
        let is_timed = self.is_timed && engine.decodes_exactly();
        let time = (is_timed && self.running.len() == 1 && phase == Phase::Decode).then(|| start.elapsed());

        let mut first = 0;
        for running in &mut self.running {
            let Some((positions, outputs)) = running.share.take() else { continue };
            if let Some(time) = time.filter(|_| positions.len() == outputs) {
                running.generation.timed(time);
            }
            running.end = match &outcome {
                Err(error) => Some(Err(error.clone())),
                Ok(()) if outputs == 0 => None,
                Ok(()) => running.accept(engine, first, emit).map_err(Error::from).transpose(),
            };
            first += outputs;
        }
    }

    /// Gives out the shares of a pass, and returns its phase unless it is empty.
    fn plan(&mut self, engine: &mut Engine, phases: &[Phase], emit: &mut Emit) -> Option<Phase> {
        let alone = self.running.len() == 1;
        let answering =
            self.running.iter().any(|running| running.end.is_none() && running.phase(engine) == Phase::Decode);
        let mut room = engine.bounds().batch;
        let mut prompt_room = match (answering, engine.offloads_prompts()) {
            (false, _) => room,
            (true, false) => PIECE,
            (true, true) => OFFLOADED_PIECE,
        };
        if let Some(pace) = &self.pace {
            // Off the CPU a pass's size can change its logits, so the clock must not decide it.
            prompt_room = prompt_room.min(if engine.offloads_prompts() { OFFLOADED_PIECE } else { pace.rows });
        }
        let mut planned = None;
        for running in self.running.iter_mut().filter(|running| running.end.is_none()) {
            let phase = running.phase(engine);
            let most = if phase == Phase::Prompt { prompt_room.min(room) } else { room };
            if most == 0 || !phases.contains(&phase) || running.lacking_tiles(engine).next().is_some() {
                continue;
            }
            // Beside other answers the pass is full enough, and its time would tell nothing of a draft's cost.
            let drafted = match alone && phase == Phase::Decode && running.lacks(engine) == 1 {
                true => running.generation.draft(self.network.as_mut(), engine, running.slot),
                false => Ok(0),
            };
            match drafted.and_then(|drafted| running.plan(engine, most, room, drafted)) {
                Err(cause) => running.end = Some(Err(cause.into())),
                Ok(0) => {}
                Ok(rows) => {
                    room -= rows;
                    if phase == Phase::Prompt {
                        prompt_room = prompt_room.saturating_sub(rows);
                        running.report_prefill(running.held(engine), emit);
                    }
                    planned = planned.filter(|&planned| planned == Phase::Prompt).or(Some(phase));
                }
            }
        }
        planned
    }

    fn end_cancelled(&mut self, engine: &mut Engine, gguf: &Gguf, emit: &mut Emit) {
        while let Some(index) = self.waiting.iter().position(|(_, generation)| generation.cancel.is_cancelled()) {
            if let Some((ticket, generation)) = self.waiting.remove(index) {
                finish(ticket, generation, Ok(StopReason::Cancelled), emit);
            }
        }
        for running in self.running.iter_mut().filter(|running| running.generation.cancel.is_cancelled()) {
            running.end.get_or_insert(Ok(StopReason::Cancelled));
        }
        self.retire(engine, gguf, emit);
    }

    /// Finishes those who have ended. Their slots keep what they hold, for a prompt that starts alike.
    fn retire(&mut self, engine: &mut Engine, gguf: &Gguf, emit: &mut Emit) {
        while let Some(index) = self.running.iter().position(|running| running.end.is_some()) {
            let Running { ticket, mut generation, slot, saves_cache, end, .. } = self.running.remove(index);
            let end = end.expect("just found");
            let completion = &mut generation.completion;
            let elapsed = generation.started.map(|start| start.elapsed()).unwrap_or_default();
            let prefilled = !completion.prompt_time.is_zero();
            if !prefilled {
                completion.prompt_time = elapsed;
            }
            completion.decode_time = elapsed - completion.prompt_time;
            self.vacate(slot);
            // Saved last, so that the answer's text does not wait for the disk.
            if let Some(path) = generation.prompt_cache.as_ref().filter(|_| saves_cache && prefilled && end.is_ok()) {
                let fault = engine.save_cache(slot, path, gguf).err();
                completion.notes.extend(fault.map(|cause| format!("the prompt cache was not saved: {cause:#}")));
            }
            finish(ticket, generation, end, emit);
        }
    }
}

fn finish(ticket: Ticket, generation: Generation, end: Result<StopReason, Error>, emit: &mut Emit) {
    let outcome = end.and_then(|reason| Ok(generation.finish(reason, &mut |event| emit(ticket, event))?));
    emit(ticket, Event::Finished(outcome));
}
