//! Guesses the next tokens, so that one pass can check several, when that pays.
//!
//! A [`Drafter`] makes guesses and knows their odds. The gate in this file knows what a larger pass costs, and takes
//! as many guesses as promise the most tokens a second. Costs are in passes over one token.

mod account;
mod lookup;
mod model;
mod network;
#[cfg(test)]
mod tests;

pub use network::Network;

use std::time::Duration;

use anyhow::Result;

use super::sampler::Sampler;
use crate::engine::{Engine, Inputs};
use account::Account;
use lookup::Lookup;

pub const MOST_GUESSES: usize = 7;
/// Until it is measured, the least that one more token is taken to add to a pass.
const FIRST_COST: f32 = 0.25;
/// How far one observation moves an estimate.
const LEARNING: f32 = 0.15;
/// Good chances that go undrafted before the costs are measured anew.
const PATIENCE: usize = 16;
/// How far each pass draws the costs of other sizes towards what its own suggests, so that none stays wrong.
const FORGETTING: f32 = 0.05;
/// The speed-up that a lookup's draft must promise, and a network's, whose odds are better known.
const LOOKUPS_MARGIN: f32 = 1.1;
const NETWORKS_MARGIN: f32 = 1.05;

trait Drafter {
    /// What the next guess would cost to make, and the odds to expect of it if those before it are right.
    fn prospect(&self, made: usize) -> (f32, f32);

    /// The token after `draft` and its odds, unless there is nothing to go on.
    fn guess(&mut self, draft: &[u32]) -> Result<Option<(u32, f32)>>;
}

/// One answer's speculation.
pub struct Speculator {
    lookup: Lookup,
    account: Option<Account>,
    /// The speed-up to expect of the network, which a lookup has to beat.
    networks_rate: f32,
    /// The time of a pass over `1 + index` tokens.
    costs: [Option<f32>; MOST_GUESSES + 1],
    /// What each guess is taken to add to a pass of a size that has not been timed.
    step: Option<f32>,
    /// The same while none has.
    first_step: f32,
    /// Seconds for a pass over one token, where passes are timed.
    single: f32,
    /// Counts up to [`PATIENCE`].
    declined: usize,
}

/// What a draft is made from.
pub struct Sources<'a> {
    pub history: &'a mut Inputs,
    /// The target's, and the slot that holds all of the history but its last token.
    pub engine: &'a mut Engine,
    pub slot: usize,
    /// The answer's own, unless it takes the likeliest token.
    pub sampler: Option<&'a mut Sampler>,
}

impl Speculator {
    pub fn new(history: &[u32]) -> Speculator {
        Speculator {
            lookup: Lookup::new(history),
            account: None,
            networks_rate: 1.0,
            costs: [None; MOST_GUESSES + 1],
            step: None,
            first_step: FIRST_COST,
            single: f32::INFINITY,
            declined: 0,
        }
    }

    /// Puts up to `most` guesses in the empty `draft`. The lookup comes first, since it is free.
    pub fn draft(
        &mut self,
        network: Option<&mut Network>,
        sources: Sources,
        most: usize,
        draft: &mut Vec<u32>,
    ) -> Result<()> {
        self.first_step = FIRST_COST.max(sources.engine.growth_of_reads());
        self.look_up(sources.history.ids(), most, draft)?;
        let Some(network) = network.filter(|_| draft.is_empty()) else { return Ok(()) };
        let gate = self.gate(NETWORKS_MARGIN);
        let account = self.account.get_or_insert_with(|| Account::new(network, self.single.is_finite()));
        let drafter = account.drafter(network, sources, self.single)?;
        self.networks_rate = drafter.as_ref().map_or(1.0, |drafter| gate.best_rate(drafter));
        if let Some(mut drafter) = drafter {
            gate.fill(&mut drafter, most, draft)?;
            drafter.settle(draft.len(), gate.costs[draft.len()] - 1.0);
        }
        Ok(())
    }

    fn look_up(&self, history: &[u32], most: usize, draft: &mut Vec<u32>) -> Result<()> {
        self.gate(self.networks_rate.max(LOOKUPS_MARGIN)).fill(&mut self.lookup.drafter(history), most, draft)
    }

    fn gate(&self, margin: f32) -> Gate {
        Gate { costs: std::array::from_fn(|drafted| self.cost(drafted)), margin }
    }

    /// Learns from the token that `history` has just gained.
    pub fn observe(&mut self, history: &[u32]) {
        self.lookup.observe(history);
        if let Some(account) = &mut self.account {
            account.observe(history[history.len() - 1]);
        }
    }

    /// Learns from the time of a pass over one token and `drafted` guesses.
    pub fn timed(&mut self, drafted: usize, time: Duration) {
        let seconds = time.as_secs_f32();
        if drafted == 0 {
            // The first pass may have handed the cache over, so one that is much faster replaces it.
            self.single = if seconds < self.single / 1.5 { seconds } else { learnt_time(self.single, seconds) };
            // Declining a good chance may rest on one unlucky timing, so in time it is tried again.
            let may_try = self.account.as_ref().is_some_and(Account::has_credit);
            self.declined += usize::from(self.lookup.is_at_its_best() || may_try);
            if self.declined == PATIENCE {
                self.costs.fill(None);
                self.step = None;
                self.declined = 0;
                if let Some(account) = &mut self.account {
                    account.hope_again();
                }
            }
        } else if self.single.is_finite() {
            // While every pass has a draft, only this shows that the first ones were slowed.
            self.single = learnt_time(self.single, seconds.min(self.single));
            let seen = (seconds / self.single).clamp(1.0, 1.0 + drafted as f32);
            let cost = self.costs[drafted].map_or(seen, |known| learnt_time(known, seen));
            self.costs[drafted] = Some(cost);
            let step = *self.step.insert((cost - 1.0) / drafted as f32);
            for (guesses, known) in self.costs.iter_mut().enumerate() {
                *known = known.map(|known| known + FORGETTING * (1.0 + step * guesses as f32 - known));
            }
        }
    }

    fn cost(&self, drafted: usize) -> f32 {
        self.costs[drafted].unwrap_or(1.0 + self.step.unwrap_or(self.first_step) * drafted as f32)
    }
}

/// A pass that was preempted says little, so it counts as at most half as slow again.
fn learnt_time(known: f32, seen: f32) -> f32 {
    known + 2.0 * LEARNING * (seen.min(1.5 * known) - known)
}

struct Gate {
    /// Of a pass with so many guesses.
    costs: [f32; MOST_GUESSES + 1],
    /// The speed-up that a draft must promise.
    margin: f32,
}

impl Gate {
    /// The tokens for each pass's time that the best length of draft promises, before any guess is seen.
    fn best_rate(&self, drafter: &dyn Drafter) -> f32 {
        let mut tokens = 1.0;
        let mut all_right = 1.0;
        let mut spent = 0.0;
        let rates = (0..MOST_GUESSES).map(|made| {
            let (cost, odds) = drafter.prospect(made);
            all_right *= odds;
            tokens += all_right;
            spent += cost;
            tokens / (self.costs[made + 1] + spent)
        });
        rates.fold(1.0, f32::max)
    }

    fn fill(&self, drafter: &mut dyn Drafter, most: usize, draft: &mut Vec<u32>) -> Result<()> {
        // For each length of the draft, the tokens to expect from its pass.
        let mut tokens = [1.0; MOST_GUESSES + 1];
        let mut all_right = 1.0;
        let mut spent = 0.0;
        for made in 0..most.min(MOST_GUESSES) {
            let (cost, odds) = drafter.prospect(made);
            let rate = if made == 0 { self.margin } else { tokens[made] / (self.costs[made] + spent) };
            // A free guess is made in any case, since a longer pass may be cheap where this one is not.
            if cost > 0.0 && (tokens[made] + all_right * odds) / (self.costs[made + 1] + spent + cost) <= rate {
                break;
            }
            let Some((id, odds)) = drafter.guess(draft)? else { break };
            draft.push(id);
            spent += cost;
            all_right *= odds;
            tokens[made + 1] = tokens[made] + all_right;
        }
        // What has been spent is gone, so a draft that had a cost need only beat leaving it out.
        let rate = |count: usize| match count {
            0 if spent == 0.0 => self.margin,
            _ => tokens[count] / (self.costs[count] + spent),
        };
        let best = (1..=draft.len()).fold(0, |best, count| if rate(count) > rate(best) { count } else { best });
        draft.truncate(best);
        Ok(())
    }
}
