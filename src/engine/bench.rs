//! Times prefill and decode, on made-up tokens and without speculation.

use std::time::Instant;

use anyhow::Result;

use super::{Engine, Phase, Want};

/// An engine that is warm and holds `depth` tokens before each measurement.
pub struct Bench {
    engine: Engine,
    ids: Vec<u32>,
    depth: usize,
}

impl Bench {
    pub fn new(engine: Engine, depth: usize) -> Result<Bench> {
        let mut rng = fastrand::Rng::with_seed(0);
        let ids = (0..engine.layout.context).map(|_| rng.u32(..engine.vocab() as u32)).collect();
        let mut bench = Bench { engine, ids, depth };
        bench.prefill(8.min(bench.ids.len() - depth))?;
        bench.decode(1)?;
        Ok(bench)
    }

    /// Tokens a second for a prompt of `count` tokens, with logits for the last.
    pub fn prefill(&mut self, count: usize) -> Result<f64> {
        self.time(Phase::Prompt, count, count, Want::Logits(1))
    }

    /// Tokens a second for `count` tokens, one a pass, each with the choice of the likeliest.
    pub fn decode(&mut self, count: usize) -> Result<f64> {
        self.time(Phase::Decode, count, 1, Want::Greedy(1))
    }

    fn time(&mut self, phase: Phase, count: usize, step: usize, want: Want) -> Result<f64> {
        let reached = self.engine.rewind(self.depth)?;
        if reached < self.depth {
            self.engine.forward(Phase::Prompt, &self.ids[reached..self.depth], Want::Nothing)?;
            self.engine.checkpoint()?;
        }
        self.engine.hand_over(phase)?;
        let start = Instant::now();
        self.ids[self.depth..][..count].chunks(step).try_for_each(|ids| self.engine.forward(phase, ids, want))?;
        let rate = count as f64 / start.elapsed().as_secs_f64();
        // The speed of a wrong result is worth nothing.
        match want {
            Want::Greedy(_) => self.engine.choice(0).map(|_| rate),
            _ => self.engine.logits(0).map(|_| rate),
        }
    }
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
