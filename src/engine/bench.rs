//! Times prefill and decode, and what a draft would cost, on made-up tokens.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::{Engine, Inputs, Phase, Piece, Want};
use crate::backend::cpu;
use crate::{ErrorKind, Setting};

/// An engine that is warm, and holds `depth` tokens in every slot before each measurement.
pub struct Bench {
    engine: Engine,
    /// For each slot. They share their first `depth` tokens.
    inputs: Vec<Inputs>,
    depth: usize,
    /// Bytes of the head that decoding does not read.
    pub pruned: usize,
}

impl Bench {
    /// The context must be longer than `depth`.
    pub fn new(mut engine: Engine, depth: usize) -> Result<Bench> {
        let bounds = engine.bounds();
        let needed: u64 = (0..engine.slots()).map(|slot| engine.growth(slot, bounds.context)).sum();
        let fault = format!("{} full sequences do not fit in memory", engine.slots());
        ensure!(needed <= engine.spare_memory(), ErrorKind::OutOfMemory.error(fault).see(&[Setting::Sequences]));
        let mut rng = fastrand::Rng::with_seed(0);
        let mut random = |count: usize| (0..count).map(|_| rng.u32(..bounds.vocab as u32)).collect::<Vec<_>>();
        let prefix = random(depth);
        let inputs = (0..engine.slots()).map(|_| [&prefix[..], &random(bounds.context - depth)].concat().into());
        let inputs = inputs.collect();
        // A short warm-up would choose only some experts, and leave the others to be read within the timing.
        engine.layout.read_experts(&engine.model);
        let prunes = engine.stages()?.of(Phase::Decode).0.iter_mut().any(|(_, stage)| stage.await_coarse_head());
        let whole = engine.model.head.as_ref().map(|head| head.output.weight.data().len());
        let pruned = whole
            .zip(cpu::coarse_head_bytes(&engine.model))
            .filter(|_| prunes)
            .map_or(0, |(whole, coarse)| whole - coarse);
        let mut bench = Bench { engine, inputs, depth, pruned };
        bench.prefill(8.min(bounds.context - depth))?;
        bench.decode(1)?;
        Ok(bench)
    }

    /// Tokens a second, over all slots, for a prompt of `count` tokens in each, with logits for its last.
    pub fn prefill(&mut self, count: usize) -> Result<f64> {
        self.time(Phase::Prompt, count, count, Want::Logits)
    }

    /// Tokens a second, over all slots, for `count` tokens in each: one a pass, with the choice of the likeliest.
    pub fn decode(&mut self, count: usize) -> Result<f64> {
        self.time(Phase::Decode, count, 1, Want::Greedy)
    }

    /// What the model's companion costs, as medians of `rounds`. There must be one slot, with room for
    /// [`DraftCosts::ROOM`] tokens past the depth.
    pub fn drafts(&mut self, rounds: usize) -> Result<DraftCosts> {
        let vocab = self.engine.bounds().vocab;
        let held = self.depth + 1;
        let mut guesses = Vec::new();
        let mut passes: [Vec<f64>; 4] = Default::default();
        for _ in 0..rounds {
            passes[0].push(self.decode(1)?.recip());
            let Bench { engine, inputs, .. } = self;
            for (count, times) in passes.iter_mut().enumerate().skip(1) {
                for made in 0..count {
                    let mut seen = inputs[0].clone();
                    seen.truncate(held + 1 + made);
                    let start = Instant::now();
                    engine.guess(0, &seen, vocab, 1, [])?.context("the model has no drafter that runs here")?;
                    guesses.push(start.elapsed().as_secs_f64());
                }
                let start = Instant::now();
                engine.snapshot(0, Phase::Decode)?;
                let piece = Piece { slot: 0, inputs: &inputs[0], end: held + 1 + count, outputs: 1 + count };
                engine.forward(Phase::Decode, Want::Greedy, [piece])?;
                engine.rewind(0, held + count)?;
                times.push(start.elapsed().as_secs_f64());
                engine.rewind(0, held)?;
            }
        }
        let [plain, checks @ ..] = passes.map(|times| Spread::of(times).median);
        Ok(DraftCosts { guess: Spread::of(guesses).median / plain, checks: checks.map(|time| time / plain) })
    }

    fn time(&mut self, phase: Phase, count: usize, step: usize, want: Want) -> Result<f64> {
        for slot in 0..self.inputs.len() {
            if self.engine.rewind(slot, self.depth)? < self.depth {
                if slot > 0 {
                    self.engine.copy_prefix(0, slot, self.depth)?;
                }
                self.engine.fill(slot, &self.inputs[slot], self.depth)?;
                self.engine.checkpoint(slot)?;
            }
            self.engine.hand_over(slot, phase)?;
        }
        let start = Instant::now();
        for done in (step..=count).step_by(step) {
            self.advance(phase, self.depth + done, want)?;
        }
        let rate = (count * self.inputs.len()) as f64 / start.elapsed().as_secs_f64();
        // The speed of a wrong result is worth nothing.
        self.engine.choice(0).map(|_| rate)
    }

    /// Takes every slot to `goal`, in as few passes as can be.
    fn advance(&mut self, phase: Phase, goal: usize, want: Want) -> Result<()> {
        loop {
            let mut room = self.engine.layout.batch;
            let mut pieces = Vec::new();
            for (slot, inputs) in self.inputs.iter().enumerate() {
                let held = self.engine.inputs(slot).len();
                let end = goal.min(held + room);
                room -= end - held;
                pieces.extend((end > held).then_some(Piece { slot, inputs, end, outputs: usize::from(end == goal) }));
            }
            if pieces.is_empty() {
                return Ok(());
            }
            self.engine.forward(phase, want, pieces)?;
        }
    }
}

/// In passes over one token.
pub struct DraftCosts {
    pub guess: f64,
    /// A pass with one guess, with two and with three, and taking the last of them back.
    pub checks: [f64; 3],
}

impl DraftCosts {
    pub const ROOM: usize = 5;
}

/// The median of some measurements, and their range.
#[derive(Clone, Copy, Default)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(mut values: Vec<f64>) -> Spread {
        values.sort_by(f64::total_cmp);
        let Some(last) = values.len().checked_sub(1) else { return Spread::default() };
        Spread { median: values[last / 2].midpoint(values[last.div_ceil(2)]), min: values[0], max: values[last] }
    }
}
