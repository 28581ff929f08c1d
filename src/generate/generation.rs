//! One answer in the making: the rows that it wants evaluated, and what it does with the result.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::chooser::Chooser;
use super::draft::{MOST_GUESSES, Network, Sources, Speculator};
use super::logits::log_sum_exp;
use super::pictures::Pictures;
use super::reply::Transcript;
use super::{Cancel, Completion, Event, Logprob, Request, StopReason, TokenLogprobs};
use crate::backend::ranking::top;
use crate::engine::{Bounds, Engine, Inputs, Want};
use crate::text::Tokenizer;

/// The first passes have no draft: they give the time that a draft is measured against.
const PLAIN_PASSES: usize = 2;

/// A request that is ready to run. [`super::Preparer::prepare`] makes one, and [`super::Session::submit`] takes it.
pub struct Generation {
    /// The prompt and the answer, and during a pass the draft.
    pub(super) history: Inputs,
    pub(super) pictures: Pictures,
    /// Where the conversation's next prompt is expected to part from this one.
    pub(super) parting: Option<usize>,
    pub(super) prompt_cache: Option<PathBuf>,
    pub(super) cancel: Cancel,
    pub(super) completion: Completion,
    /// When it first got a slot.
    pub(super) started: Option<Instant>,
    pub(super) bounds: Bounds,
    tokenizer: Arc<Tokenizer>,
    max_tokens: Option<usize>,
    logprobs: Option<usize>,
    chooser: Chooser,
    speculator: Option<Speculator>,
    /// The guesses in the pass.
    draft: Vec<u32>,
    transcript: Transcript,
}

impl Generation {
    pub(super) fn new(
        request: &Request,
        mut prompt: Inputs,
        parting: Option<usize>,
        seed: u64,
        chooser: Chooser,
        tokenizer: Arc<Tokenizer>,
        bounds: Bounds,
    ) -> Generation {
        let most_tokens = request.max_tokens.unwrap_or(usize::MAX).min(bounds.context + 1 - prompt.len());
        prompt.reserve(prompt.len() + most_tokens);
        Generation {
            completion: Completion { seed, prompt_tokens: prompt.len(), ..Completion::default() },
            speculator: request.speculate.then(|| Speculator::new(prompt.ids())),
            transcript: Transcript::new(request, &chooser.reader, prompt.ids(), seed, most_tokens),
            history: prompt,
            pictures: Pictures::default(),
            parting,
            prompt_cache: request.prompt_cache.clone(),
            cancel: request.cancel.clone(),
            started: None,
            bounds,
            tokenizer,
            max_tokens: request.max_tokens,
            logprobs: request.logprobs,
            chooser,
            draft: Vec::with_capacity(MOST_GUESSES),
        }
    }

    /// The length of its prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.completion.prompt_tokens
    }

    pub(super) fn want(&self) -> Want {
        if self.logprobs.is_some() { Want::Logits } else { self.chooser.want() }
    }

    /// Appends as many guesses to the history as are likely to pay, and returns their number.
    pub(super) fn draft(&mut self, network: Option<&mut Network>, engine: &mut Engine, slot: usize) -> Result<usize> {
        let generated = self.completion.generated_tokens;
        let Some(speculator) = self.speculator.as_mut().filter(|_| generated > PLAIN_PASSES) else { return Ok(0) };
        let wanted = self.max_tokens.map_or(usize::MAX, |most| most - generated);
        let most = (wanted.min(self.bounds.batch) - 1).min(self.bounds.context - self.history.len());
        let sources = Sources { history: &mut self.history, engine, slot, sampler: self.chooser.sampler.as_mut() };
        speculator.draft(network, sources, most, &mut self.draft)?;
        // A draft model's head may be padded further.
        self.draft.truncate(self.draft.iter().take_while(|&&id| (id as usize) < self.bounds.vocab).count());
        for &id in &self.draft {
            self.history.push(id);
        }
        self.completion.drafted_tokens += self.draft.len();
        Ok(self.draft.len())
    }

    /// Learns from the time of a pass that held only its last token and its draft.
    pub(super) fn timed(&mut self, time: Duration) {
        if let Some(speculator) = &mut self.speculator {
            speculator.timed(self.draft.len(), time);
        }
    }

    /// Takes a token from the pass's output row `first`, and one from each later row while its draft was right.
    /// Says why it ends, if it does.
    pub(super) fn accept(
        &mut self,
        engine: &mut Engine,
        first: usize,
        emit: &mut dyn FnMut(Event),
    ) -> Result<Option<StopReason>> {
        self.history.truncate(self.history.len() - self.draft.len());
        let mut row = 0;
        while self.reason_to_stop().is_none() {
            let Some(id) = self.next_token(engine, first + row, emit)? else { return Ok(Some(StopReason::End)) };
            if self.draft.get(row) != Some(&id) {
                break;
            }
            self.completion.accepted_tokens += 1;
            row += 1;
        }
        self.draft.clear();
        Ok(self.reason_to_stop())
    }

    fn reason_to_stop(&self) -> Option<StopReason> {
        let reasons = [
            (self.transcript.is_stopped(), StopReason::StopString),
            (self.chooser.reader.is_complete(), StopReason::End),
            (self.max_tokens == Some(self.completion.generated_tokens), StopReason::Length),
            (self.history.len() > self.bounds.context, StopReason::Context),
            (self.cancel.is_cancelled(), StopReason::Cancelled),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// Chooses from a row of the pass, and books and shows the token unless it is an end token.
    fn next_token(&mut self, engine: &mut Engine, row: usize, emit: &mut dyn FnMut(Event)) -> Result<Option<u32>> {
        let vocab = self.tokenizer.len();
        let raw = self.logprobs.map(|count| anyhow::Ok((count, engine.logits(row)?[..vocab].to_vec()))).transpose()?;
        let id = self.chooser.choose(engine, row, vocab, self.history.ids())?;
        if self.tokenizer.is_end(id) {
            return Ok(None);
        }
        self.history.push(id);
        self.completion.generated_tokens += 1;
        self.completion.logprobs.extend(raw.map(|(count, logits)| logprobs(&logits, id, count, &self.tokenizer)));
        if let Some(speculator) = &mut self.speculator {
            speculator.observe(self.history.ids());
        }
        emit(Event::Token { id, logprobs: self.completion.logprobs.last() });
        self.transcript.add(&self.chooser.reader, emit)?;
        Ok(Some(id))
    }

    pub(super) fn finish(self, reason: StopReason, emit: &mut dyn FnMut(Event)) -> Result<Completion> {
        self.transcript.finish(self.chooser.reader, reason, self.completion, emit)
    }
}

fn logprobs(logits: &[f32], chosen: u32, count: usize, tokenizer: &Tokenizer) -> TokenLogprobs {
    let total = log_sum_exp(logits);
    let mut best = Vec::new();
    top(logits, count.min(logits.len()), &mut best);
    let describe = |id| Logprob {
        id,
        token: String::from_utf8_lossy(tokenizer.bytes(id)).into_owned(),
        bytes: tokenizer.bytes(id).to_vec(),
        logprob: (f64::from(logits[id as usize]) - total) as f32,
    };
    TokenLogprobs { chosen: describe(chosen), top: best.into_iter().map(|(_, id)| describe(id)).collect() }
}
