//! The token loop.

use std::time::Instant;

use anyhow::Result;

use super::constraint::Guide;
use super::logits::{log_sum_exp, top};
use super::sampler::Sampler;
use super::speculate::Speculator;
use super::stop::StopFilter;
use super::{Completion, Event, Logprob, Prompt, Request, StopReason, TokenLogprobs};
use crate::engine::{DECODE_OUTPUTS, Engine, Phase, Want};
use crate::text::{Tokenizer, Utf8Stream};

/// Room is made for an answer of this many bytes a token, so that it seldom has to grow.
const BYTES_PER_TOKEN: usize = 8;
/// The first passes have no draft: they give the time that a draft is measured against.
const PLAIN_PASSES: usize = 2;

/// Turns a row of the engine's output into a token.
pub struct Chooser {
    /// `None` leaves the choice of the likeliest token to the device.
    pub sampler: Option<Sampler>,
    pub guide: Option<Guide>,
}

impl Chooser {
    pub fn want(&self, rows: usize) -> Want {
        if self.sampler.is_some() { Want::Logits(rows) } else { Want::Greedy(rows) }
    }

    fn choose(&mut self, engine: &mut Engine, row: usize, vocab: usize, history: &[u32]) -> Result<u32> {
        let Some(sampler) = &mut self.sampler else { return engine.choice(row) };
        // A head may have more rows than the vocabulary has tokens.
        let logits = &mut engine.logits(row)?[..vocab];
        sampler.adjust(logits, history);
        match &mut self.guide {
            Some(guide) => guide.choose(logits, |logits| sampler.choose(logits)),
            None => sampler.choose(logits),
        }
    }
}

/// One answer in the making.
pub struct Decoder<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    request: &'a Request,
    chooser: Chooser,
    speculator: Option<Speculator>,
    /// The prompt and the answer.
    history: Vec<u32>,
    /// The guesses that the last pass evaluated.
    draft: Vec<u32>,
    utf8: Utf8Stream,
    filter: StopFilter<'a>,
    completion: &'a mut Completion,
}

impl<'a> Decoder<'a> {
    /// The engine has just evaluated the prompt, with what `chooser` wants for its last token.
    pub fn new(
        engine: &'a mut Engine,
        tokenizer: &'a Tokenizer,
        request: &'a Request,
        chooser: Chooser,
        completion: &'a mut Completion,
    ) -> Decoder<'a> {
        let context = engine.layout().context;
        let mut history = Vec::with_capacity(context + 1);
        history.extend_from_slice(engine.tokens());
        Decoder {
            speculator: request.speculate.then(|| Speculator::new(&history, engine.is_recurrent())),
            draft: Vec::with_capacity(DECODE_OUTPUTS),
            utf8: Utf8Stream::default(),
            filter: StopFilter::new(&request.stop, BYTES_PER_TOKEN * context),
            history,
            engine,
            tokenizer,
            request,
            chooser,
            completion,
        }
    }

    pub fn run(mut self, emit: &mut dyn FnMut(Event)) -> Result<()> {
        let mut show = |text: &str| {
            if !text.is_empty() {
                emit(Event::Text(text));
            }
        };
        // The row of the last pass that gives the next token, if one does.
        let mut ready = Some(0);
        self.completion.stop_reason = loop {
            if let Some(reason) = self.reason_to_stop() {
                break reason;
            }
            let row = ready.map_or_else(|| self.pass().map(|()| 0), Ok)?;
            let Some(id) = self.next_token(row)? else { break StopReason::End };
            let opens_chat = matches!(self.request.prompt, Prompt::Chat(_)) && self.completion.generated_tokens == 1;
            let bytes = match self.chooser.guide {
                None if opens_chat => self.tokenizer.opening_bytes(id),
                _ => self.tokenizer.bytes(id),
            };
            show(self.filter.push(self.utf8.push(bytes)));
            ready = (self.draft.get(row) == Some(&id)).then_some(row + 1);
            self.completion.accepted_tokens += usize::from(ready.is_some());
        };
        // A character that a limit cut in two is dropped; one that the model left unfinished is shown as invalid.
        if self.completion.stop_reason == StopReason::End {
            show(self.filter.push(self.utf8.finish()));
        }
        show(self.filter.held());
        self.completion.text = self.filter.into_text();
        Ok(())
    }

    fn reason_to_stop(&self) -> Option<StopReason> {
        let reasons = [
            (self.filter.stopped(), StopReason::StopString),
            (self.chooser.guide.as_ref().is_some_and(Guide::is_complete), StopReason::End),
            (self.request.max_tokens == Some(self.completion.generated_tokens), StopReason::Length),
            (self.history.len() > self.engine.layout().context, StopReason::Context),
            (self.request.cancel.is_cancelled(), StopReason::Cancelled),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// Evaluates the last token, and a draft after it where one is likely to pay.
    fn pass(&mut self) -> Result<()> {
        let (start, known) = (Instant::now(), self.history.len());
        // After a wrong guess a recurrent model goes back further, and takes the rest along in this pass.
        let reached = self.engine.rewind(known - 1)?;
        let caught_up = reached == known - 1;
        let mut drafted = 0;
        let may_draft = caught_up && self.completion.generated_tokens > PLAIN_PASSES;
        if let Some(speculator) = self.speculator.as_ref().filter(|_| may_draft) {
            let layout = self.engine.layout();
            let wanted = self.request.max_tokens.map_or(usize::MAX, |most| most - self.completion.generated_tokens);
            drafted = speculator.draft(&mut self.history, (wanted.min(layout.batch) - 1).min(layout.context - known));
        }
        if drafted > 0 {
            self.engine.snapshot(Phase::Decode)?;
        }
        self.engine.forward(Phase::Decode, &self.history[reached..], self.chooser.want(1 + drafted))?;
        self.draft.clear();
        self.draft.extend(self.history.drain(known..));
        self.completion.drafted_tokens += drafted;
        // Where a batch's size can change its logits, timings must not decide it, or a seed would not repeat a run.
        if let Some(speculator) = self.speculator.as_mut().filter(|_| caught_up && self.engine.decodes_exactly()) {
            speculator.timed(drafted, start.elapsed());
        }
        Ok(())
    }

    /// Chooses from a row of the last pass, and books the token unless it is an end token.
    fn next_token(&mut self, row: usize) -> Result<Option<u32>> {
        let vocab = self.tokenizer.len();
        let raw = self.request.logprobs.map(|count| anyhow::Ok((count, self.engine.logits(row)?[..vocab].to_vec())));
        let id = self.chooser.choose(self.engine, row, vocab, &self.history)?;
        if self.tokenizer.is_end(id) {
            return Ok(None);
        }
        if let Some((count, logits)) = raw.transpose()? {
            self.completion.logprobs.push(logprobs(&logits, id, count, self.tokenizer));
        }
        self.history.push(id);
        self.completion.generated_tokens += 1;
        if let Some(speculator) = &mut self.speculator {
            speculator.observe(&self.history);
        }
        Ok(Some(id))
    }
}

fn logprobs(logits: &[f32], chosen: u32, count: usize, tokenizer: &Tokenizer) -> TokenLogprobs {
    let (total, mut best) = (log_sum_exp(logits), Vec::new());
    top(logits, count.min(logits.len()), &mut best);
    let describe = |id| Logprob {
        id,
        token: String::from_utf8_lossy(tokenizer.bytes(id)).into_owned(),
        logprob: (f64::from(logits[id as usize]) - total) as f32,
    };
    TokenLogprobs { chosen: describe(chosen), top: best.into_iter().map(|(_, id)| describe(id)).collect() }
}
