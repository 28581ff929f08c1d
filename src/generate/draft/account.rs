//! Guesses with a network.
//!
//! Unlike a lookup, that costs time whether or not it is right, and a draft model first has to read the text. So each
//! answer keeps an account. Its credit pays for reading, and for trying again once guesses have stopped paying.

use std::time::Instant;

use anyhow::Result;
use arrayvec::ArrayVec;

use super::super::sampler::{Rehearsal, Sampler};
use super::model::DraftModel;
use super::{Drafter, MOST_GUESSES, Network, Sources, learnt_time};
use crate::backend::{FEW_ROWS, ranking};
use crate::engine::{Engine, Inputs};

/// A token that is read costs this share of one that is guessed.
const READING: f32 = 0.2;
/// The credit of a new answer, what each token adds to it, and the most that it holds.
const FIRST_CREDIT: f32 = 3.0;
const ALLOWANCE: f32 = 0.01;
const MOST_CREDIT: f32 = 16.0;
/// Most of what a companion reads is a head, and the CPU, where guesses are timed, reads about this share of that.
const PRUNED: f32 = 0.5;
/// The share of a pass on a GPU that is taken to go by the number of layers, whatever their size. It is not measured.
const LAUNCHES: f32 = 0.3;
/// How sure the network is goes by a guess's share of its likeliest few tokens.
const RIVALS: usize = 4;
/// The odds of a guess in each eighth of that share, as SmolLM2-135M's were for the 360M in prose, greedy and sampled.
const FIRST_ODDS: [f32; 8] = [0.1, 0.15, 0.2, 0.4, 0.55, 0.7, 0.85, 0.95];
/// Of any guess. A companion was trained to agree with its target.
const MODELS_ODDS: f32 = 0.65;
const COMPANIONS_ODDS: f32 = 0.8;

/// The share of guesses that are right: a mean over the last few dozen, so that a run of bad luck does not end it.
#[derive(Clone, Copy)]
struct Odds {
    mean: f32,
    /// How many guesses that stands for.
    weight: f32,
}

impl Odds {
    const FIRST_WEIGHT: f32 = 8.0;
    const MOST_WEIGHT: f32 = 40.0;

    fn new(mean: f32) -> Odds {
        Odds { mean, weight: Odds::FIRST_WEIGHT }
    }

    fn learn(&mut self, right: bool) {
        self.weight = (self.weight + 1.0).min(Odds::MOST_WEIGHT);
        self.mean += (f32::from(right) - self.mean) / self.weight;
    }
}

/// What the network has cost and saved in one answer, and how often it is right.
pub struct Account {
    credit: f32,
    /// Of a guess, and what it was at the start.
    cost: f32,
    first_cost: f32,
    /// Where the end of the text that a draft model reads begins.
    from: usize,
    odds: [Odds; FIRST_ODDS.len()],
    usual_odds: Odds,
    /// The guesses whose fate is not known yet, last first: each with how sure it was, and whether it is in the pass.
    open: ArrayVec<(u32, usize, bool), MOST_GUESSES>,
    rivals: Vec<(f32, u32)>,
}

impl Account {
    pub fn new(network: &Network, is_timed: bool) -> Account {
        let cost = match (is_timed, &network.model) {
            (true, Some(_)) => network.share,
            (true, None) => PRUNED * network.share,
            (false, _) => network.share.max(LAUNCHES * network.share_of_layers),
        };
        Account {
            credit: FIRST_CREDIT,
            cost,
            first_cost: cost,
            from: 0,
            odds: FIRST_ODDS.map(Odds::new),
            usual_odds: Odds::new(if network.model.is_some() { MODELS_ODDS } else { COMPANIONS_ODDS }),
            open: ArrayVec::new(),
            rivals: Vec::with_capacity(ranking::room_for(RIVALS)),
        }
    }

    /// A drafter, if the credit covers its reading. `single` is the seconds of the target's pass, or infinite.
    pub fn drafter<'a>(
        &'a mut self,
        network: &'a mut Network,
        sources: Sources<'a>,
        single: f32,
    ) -> Result<Option<Guesser<'a>>> {
        let Sources { history, engine, slot, sampler } = sources;
        if let Some(model) = &mut network.model {
            // Keeping up with the answer needs no credit.
            let affordable = ((self.credit / (READING * self.cost)) as usize).max(FEW_ROWS);
            let Some(from) = model.choose_text(history.ids(), self.from, affordable) else { return Ok(None) };
            self.from = from;
            model.share_threads(engine)?;
        } else if !engine.runs_companion() {
            return Ok(None);
        }
        self.open.clear();
        let sampler = sampler.map(Sampler::rehearse);
        Ok(Some(Guesser { account: self, network, history, engine, slot, sampler, single }))
    }

    pub fn observe(&mut self, id: u32) {
        self.credit = (self.credit + ALLOWANCE).min(MOST_CREDIT);
        let Some((guess, sureness, was_drafted)) = self.open.pop() else { return };
        let right = guess == id;
        self.odds[sureness].learn(right);
        self.usual_odds.learn(right);
        self.credit += f32::from(right && was_drafted);
        if !right {
            self.open.clear();
        }
    }

    /// Whether it can pay for finding out that guesses still do not pay.
    pub fn has_credit(&self) -> bool {
        self.credit > 0.0
    }

    /// The text may have become easier, or the device less busy.
    pub fn hope_again(&mut self) {
        if self.has_credit() {
            self.usual_odds = Odds::new(self.usual_odds.mean.max(MODELS_ODDS));
            self.cost = self.cost.min(self.first_cost);
        }
    }
}

pub struct Guesser<'a> {
    account: &'a mut Account,
    network: &'a mut Network,
    /// It has the guesses too, until they are settled.
    history: &'a mut Inputs,
    engine: &'a mut Engine,
    slot: usize,
    sampler: Option<Rehearsal<'a>>,
    single: f32,
}

impl Guesser<'_> {
    /// Books that the first `drafted` guesses go into the pass, and make it longer by `cost`.
    pub fn settle(self, drafted: usize, cost: f32) {
        let Account { open, credit, .. } = self.account;
        self.history.truncate(self.history.len() - open.len());
        for (_, _, was_drafted) in &mut open[..drafted] {
            *was_drafted = true;
        }
        open.reverse();
        *credit -= cost;
    }
}

impl Drafter for Guesser<'_> {
    fn prospect(&self, _: usize) -> (f32, f32) {
        (self.account.cost, self.account.usual_odds.mean)
    }

    fn guess(&mut self, draft: &[u32]) -> Result<Option<(u32, f32)>> {
        let Guesser { account, network, history, engine, slot, sampler, single } = self;
        let start = Instant::now();
        let vocab = sampler.as_ref().map_or(engine.bounds().vocab, |sampler| sampler.vocab());
        let count = sampler.as_ref().map_or(1, |sampler| sampler.depth()).max(RIVALS);
        let adjusted = sampler.iter().flat_map(|sampler| sampler.adjusted(history.ids()));
        let rows = network.model.as_ref().filter(|_| draft.is_empty()).map_or(1, DraftModel::unread);
        let logits = match &mut network.model {
            Some(model) => Some(model.logits(draft.last().copied(), vocab, count, adjusted)?),
            None => engine.guess(*slot, history, vocab, count, adjusted)?,
        };
        let Some(logits) = logits else {
            // A damaged companion has to come to rest too.
            account.usual_odds.learn(false);
            account.credit -= account.cost;
            return Ok(None);
        };
        let chosen = sampler.as_mut().map(|sampler| {
            sampler.adjust(logits, history.ids());
            sampler.choose(logits)
        });
        ranking::top(logits, RIVALS, &mut account.rivals);
        let Some(&(peak, likeliest)) = account.rivals.first() else { return Ok(None) };
        let id = chosen.transpose()?.unwrap_or(likeliest);
        let total: f32 = account.rivals.iter().map(|(logit, _)| (logit - peak).exp()).sum();
        let share = (logits[id as usize] - peak).exp() / total;
        let sureness = ((share * FIRST_ODDS.len() as f32) as usize).min(FIRST_ODDS.len() - 1);
        history.push(id);

        let seen = single.is_finite().then(|| start.elapsed().as_secs_f32() / *single);
        let expected = account.cost * (1.0 + READING * (rows - 1) as f32);
        // Far more than that is a wait for the disk or for a core, which says nothing of the next guesses.
        account.credit -= seen.unwrap_or(expected).min(3.0 * expected);
        if let Some(seen) = seen.filter(|_| rows <= 2) {
            account.cost = learnt_time(account.cost, seen);
        }
        account.open.push((id, sureness, false));
        Ok(Some((id, account.odds[sureness].mean)))
    }
}
