//! Guesses with a network.
//!
//! Unlike a lookup, that costs time whether or not it is right, and a draft model first has to read the text. So each
//! answer keeps an account, and the network reads and guesses only as far as its credit goes.

use std::time::Instant;

use anyhow::Result;
use arrayvec::ArrayVec;

use super::super::sampler::{Rehearsal, Sampler};
use super::model::DraftModel;
use super::{Drafter, LEARNING, MOST_GUESSES, Network, Sources, learnt_time};
use crate::backend::ranking;
use crate::engine::{Engine, Inputs};

/// A token that is read costs this share of one that is guessed.
const READING: f32 = 0.2;
/// The credit of a new answer, what each token adds to it, and the most that it holds.
const FIRST_CREDIT: f32 = 3.0;
const ALLOWANCE: f32 = 0.015;
const MOST_CREDIT: f32 = 16.0;
/// How sure the network is goes by a guess's share of its likeliest few tokens.
const RIVALS: usize = 4;
/// Before anything is seen, the odds of a guess in each fifth of that share, and of any guess.
const FIRST_ODDS: [f32; 5] = [0.3, 0.4, 0.55, 0.7, 0.9];
const FIRST_USUAL_ODDS: f32 = 0.7;

/// What the network has cost and saved in one answer, and how often it is right.
pub struct Account {
    credit: f32,
    cost: f32,
    /// Where the end of the text that a draft model reads begins.
    from: usize,
    odds: [f32; FIRST_ODDS.len()],
    usual_odds: f32,
    /// The guesses whose fate is not known yet, last first: each with how sure it was, and whether it is in the pass.
    open: ArrayVec<(u32, usize, bool), MOST_GUESSES>,
    rivals: Vec<(f32, u32)>,
}

impl Account {
    pub fn new(network: &Network) -> Account {
        Account {
            credit: FIRST_CREDIT,
            cost: network.share,
            from: 0,
            odds: FIRST_ODDS,
            usual_odds: FIRST_USUAL_ODDS,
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
    ) -> Option<Guesser<'a>> {
        let Sources { history, engine, slot, sampler } = sources;
        let affordable = (self.credit / (READING * self.cost)) as usize;
        match &mut network.model {
            Some(model) => self.from = model.choose_text(history.ids(), self.from, affordable)?,
            None if self.credit > 0.0 && engine.runs_companion() => {}
            None => return None,
        }
        self.open.clear();
        Some(Guesser { account: self, network, history, engine, slot, sampler: sampler.map(Sampler::rehearse), single })
    }

    pub fn observe(&mut self, id: u32) {
        self.credit = (self.credit + ALLOWANCE).min(MOST_CREDIT);
        let Some((guess, sureness, was_drafted)) = self.open.pop() else { return };
        let right = f32::from(guess == id);
        self.odds[sureness] += LEARNING / 2.0 * (right - self.odds[sureness]);
        self.usual_odds += LEARNING / 3.0 * (right - self.usual_odds);
        self.credit += right * f32::from(was_drafted);
        if guess != id {
            self.open.clear();
        }
    }

    /// The text may have become easier, and the credit bounds what finding out can cost.
    pub fn hope_again(&mut self) {
        self.usual_odds = self.usual_odds.max(FIRST_USUAL_ODDS);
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
        (self.account.cost, self.account.usual_odds)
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
        let Some(logits) = logits else { return Ok(None) };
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
        account.credit -= seen.unwrap_or(account.cost * (1.0 + READING * (rows - 1) as f32));
        if let Some(seen) = seen.filter(|_| rows <= 2) {
            account.cost = learnt_time(account.cost, seen);
        }
        account.open.push((id, sureness, false));
        Ok(Some((id, account.odds[sureness])))
    }
}
