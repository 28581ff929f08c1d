//! A loaded model, and the answers that it is working on.

use anyhow::Context;

use super::draft::Network;
use super::growth::Growth;
use super::scheduler::{Pace, Scheduler};
use super::{Completion, Event, Generation, Preparer, Prompt, Request, Ticket};
use crate::engine::{Engine, Placement, Settings, Weights};
use crate::error::Classify;
use crate::gguf::Source;
use crate::text::Tokenizer;
use crate::{Error, ErrorKind};

/// A loaded model. It keeps what it has evaluated, so that a prompt that starts like an earlier one costs only
/// the rest.
///
/// [`Session::generate`] gives one answer at a time. For several in shared passes, set [`Settings::sequences`],
/// [`Session::submit`] them, and [`Session::step`] until none is pending.
pub struct Session {
    weights: Weights,
    engine: Engine,
    preparer: Preparer,
    scheduler: Scheduler,
    growth: Growth,
    /// Stays set if a callback of [`Session::run`] panics, and so leaves its answer behind.
    running_alone: bool,
}

impl Session {
    /// Opens a GGUF file, or the first part of a split one, and prepares its layers where `settings` puts them.
    pub fn load(source: impl Into<Source>, settings: &Settings) -> Result<Session, Error> {
        Session::load_with_progress(source, settings, |_| {})
    }

    /// As [`Session::load`]. `progress` gets a share that rises to 1.
    pub fn load_with_progress(
        source: impl Into<Source>,
        settings: &Settings,
        mut progress: impl FnMut(f32),
    ) -> Result<Session, Error> {
        let source = source.into();
        let mut shown = 0f32;
        let mut weights = Weights::open(&source, settings, &mut |done| {
            shown = done;
            progress(done);
        })?;
        let network = Network::load(&mut weights, settings).context("the draft model")?;
        let settings = &Settings { reserved_memory: network.as_ref().map_or(0, Network::memory), ..settings.clone() };
        let read = shown;
        let mut prepare = |done: f32| {
            // A plan that fails half-way starts again on the CPU.
            shown = shown.max(1.0 - (1.0 - read) * (1.0 - done));
            progress(shown);
        };
        // Each takes a good part of the time to the first token.
        let (engine, tokenizer) = std::thread::scope(|scope| {
            let build = || Tokenizer::new(&weights.gguf);
            let beside = std::thread::Builder::new().spawn_scoped(scope, build);
            let engine = Engine::new(&weights, settings, &mut prepare);
            let joined = beside.map_or_else(|_| Ok(build()), |thread| thread.join());
            (engine, joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let engine = engine?;
        let preparer = tokenizer.and_then(|tokenizer| Preparer::new(&source, &weights, tokenizer, &engine, settings));
        let preparer = preparer.with_context(|| source.name()).kind(ErrorKind::InvalidModel)?;
        let mut scheduler = Scheduler::new(engine.slots());
        scheduler.network = network;
        scheduler.pace = settings.longest_pass.map(Pace::new);
        let growth = Growth::new(&weights, settings, &engine);
        Ok(Session { scheduler, growth, weights, engine, preparer, running_alone: false })
    }

    /// Where the layers run.
    pub fn placement(&self) -> Placement {
        self.engine.placement()
    }

    /// What loading did otherwise than asked, such as lowering the context to fit in memory.
    pub fn notes(&self) -> &[String] {
        self.engine.notes()
    }

    /// Tokenises and prepares requests. A clone can do so on another thread, while this one steps.
    pub fn preparer(&self) -> &Preparer {
        &self.preparer
    }

    /// Whether the model is meant for [`Prompt::Chat`].
    pub fn has_chat_template(&self) -> bool {
        self.preparer.has_chat_template()
    }

    /// Replaces the model's chat template with this Jinja source.
    pub fn set_chat_template(&mut self, source: &str) -> Result<(), Error> {
        self.preparer.set_chat_template(&self.weights.gguf, source)
    }

    /// A request with this model's defaults.
    pub fn request(&self, prompt: Prompt) -> Request {
        self.preparer.request(prompt)
    }

    /// As [`Preparer::prepare`], but unless [`Settings::context`] is set, the context first grows to hold the prompt
    /// and an answer, up to the trained length and the memory. That forgets what has been evaluated, and outdates
    /// clones of the preparer. Gives `None` if it has to wait until no answer is pending.
    pub fn prepare_growing(&mut self, request: &Request) -> Result<Option<Generation>, Error> {
        self.forget_abandoned();
        let idle = self.pending() == 0;
        self.growth.prepare(request, &self.weights, &mut self.engine, &mut self.preparer, idle)
    }

    /// Answers a request. `on_text` gets each token's text as it comes, in whole characters.
    pub fn generate(&mut self, request: &Request, mut on_text: impl FnMut(&str)) -> Result<Completion, Error> {
        self.run(self.preparer.prepare(request)?, |event| {
            if let Event::Text(text) = event {
                on_text(text);
            }
        })
    }

    /// Takes one answer to its end. `on_event` gets all but [`Event::Finished`]. No other answer may be pending.
    pub fn run(&mut self, generation: Generation, mut on_event: impl FnMut(Event)) -> Result<Completion, Error> {
        self.forget_abandoned();
        if self.pending() > 0 {
            return Err(
                ErrorKind::InvalidRequest.error("other answers are pending, so this one has to be submitted too")
            );
        }
        self.scheduler.submit(generation);
        self.running_alone = true;
        let mut outcome = None;
        loop {
            self.scheduler.step(&mut self.engine, &self.weights.gguf, &mut |_, event| match event {
                Event::Finished(finished) => outcome = Some(finished),
                event => on_event(event),
            });
            if let Some(outcome) = outcome {
                self.running_alone = false;
                return outcome;
            }
        }
    }

    /// Queues an answer. It starts once a sequence is free and its memory is to be had.
    pub fn submit(&mut self, generation: Generation) -> Ticket {
        self.forget_abandoned();
        self.scheduler.submit(generation)
    }

    /// Runs one pass: the next token of each answer under way, and a piece of the prompts. An answer's last event
    /// is [`Event::Finished`].
    pub fn step(&mut self, mut on_event: impl FnMut(Ticket, Event)) {
        self.forget_abandoned();
        self.scheduler.step(&mut self.engine, &self.weights.gguf, &mut on_event);
    }

    /// The answers that have been submitted and have not finished.
    pub fn pending(&self) -> usize {
        self.scheduler.pending()
    }

    /// Gives back the caches, the scratch, the threads and a GPU's copy of the weights. The session goes on later,
    /// pending answers included, at the cost of making them anew.
    pub fn release(&mut self) {
        self.scheduler.suspend_all();
        self.scheduler.eyes = Default::default();
        self.engine.release();
        if let Some(network) = &mut self.scheduler.network {
            network.release();
        }
    }

    fn forget_abandoned(&mut self) {
        if std::mem::take(&mut self.running_alone) {
            self.scheduler.abandon();
        }
    }
}
