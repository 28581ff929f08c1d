//! Turns a request into tokens and an answer that is ready to run.

use std::sync::{Arc, OnceLock};

use anyhow::ensure;

use super::chooser::Chooser;
use super::constraint::{Compiler, Guide};
use super::pictures::Pictures;
use super::reply::Reader;
use super::sampler::Sampler;
use super::tools::{self, Offer};
use super::{Cancel, Constraint, Generation, Prompt, Reasoning, Request, Sampling, ToolChoice};
use crate::engine::{Bounds, Engine, Inputs, Settings, Weights, prompt_cache};
use crate::error::Classify;
use crate::gguf::{Gguf, Source, Watch};
use crate::text::{ChatOptions, ChatTemplate, Message, Sandbox, Tokenizer};
use crate::vision::Finder;
use crate::{Error, ErrorKind, Setting};

/// The part of a session that never changes: its tokenizer, template and defaults. Clones share them.
#[derive(Clone)]
pub struct Preparer {
    tokenizer: Arc<Tokenizer>,
    /// A faulty template fails only the requests that need it.
    template: Result<Option<Arc<ChatTemplate>>, Error>,
    sandbox: Option<Arc<dyn Sandbox>>,
    finder: Arc<Finder>,
    /// Built for the first constraint.
    compiler: Arc<OnceLock<Result<Compiler, Error>>>,
    sampling: Sampling,
    /// Tokens that the model's file says never to choose.
    suppressed: Arc<[u32]>,
    bounds: Bounds,
    /// The tokenizer reads the mapping too.
    watch: Watch,
    /// Whether it pays to know where a conversation's next prompt will part from this one.
    looks_ahead: bool,
    speculates: bool,
}

impl Preparer {
    pub(super) fn new(
        source: &Source,
        weights: &Weights,
        tokenizer: Tokenizer,
        engine: &Engine,
        settings: &Settings,
    ) -> anyhow::Result<Preparer> {
        let gguf = &weights.gguf;
        let bounds = engine.bounds();
        let tokens = tokenizer.len();
        ensure!(tokens <= bounds.vocab, "the tokenizer has {tokens} tokens, and the model only {}", bounds.vocab);
        let suppressed = gguf.metadata.ints("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
        let template = ChatTemplate::new(gguf, &tokenizer, None, settings.template_sandbox.clone());
        Ok(Preparer {
            template: template.map(|template| template.map(Arc::new)).kind(ErrorKind::Template),
            finder: Arc::new(Finder::new(source, weights, &tokenizer, settings)?),
            tokenizer: Arc::new(tokenizer),
            sandbox: settings.template_sandbox.clone(),
            compiler: Arc::default(),
            sampling: Sampling::for_model(&gguf.metadata)?,
            suppressed: suppressed
                .into_iter()
                .filter(|id| (0..tokens as i64).contains(id))
                .map(|id| id as u32)
                .collect(),
            bounds,
            watch: gguf.watch(),
            looks_ahead: !settings.single_prompt && (engine.is_volatile() || engine.slots() > 1),
            speculates: !settings.no_speculation,
        })
    }

    pub(super) fn set_chat_template(&mut self, gguf: &Gguf, source: &str) -> Result<(), Error> {
        // The markers that a template writes are tokens, and may end an answer.
        let tokenizer = Tokenizer::with_template(gguf, Some(source)).kind(ErrorKind::InvalidModel)?;
        let template =
            ChatTemplate::new(gguf, &tokenizer, Some(source), self.sandbox.clone()).kind(ErrorKind::Template)?;
        self.template = Ok(template.map(Arc::new));
        self.tokenizer = Arc::new(tokenizer);
        self.compiler = Arc::default();
        Ok(())
    }

    pub(super) fn set_bounds(&mut self, bounds: Bounds) {
        self.bounds = bounds;
    }

    /// One that admits what a context of this length would.
    pub(super) fn with_context(&self, context: usize) -> Preparer {
        Preparer { bounds: Bounds { context, ..self.bounds }, ..self.clone() }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether the model is meant for [`Prompt::Chat`].
    pub fn has_chat_template(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    /// The chat template, or why there is none that works.
    pub fn template(&self) -> Result<&ChatTemplate, Error> {
        let missing = || ErrorKind::Template.error("the model has no chat template").see(&[Setting::ChatTemplate]);
        self.template.as_ref().map_err(Error::clone)?.as_deref().ok_or_else(missing)
    }

    /// Finds the projector, as the first image would, or says why the model cannot read images.
    pub fn check_projector(&self) -> Result<(), Error> {
        self.finder.check(&self.tokenizer)
    }

    /// A request with this model's defaults.
    pub fn request(&self, prompt: Prompt) -> Request {
        Request {
            prompt,
            max_tokens: None,
            sampling: self.sampling.clone(),
            stop: Vec::new(),
            ignore_end: false,
            constraint: None,
            logprobs: None,
            think: true,
            reasoning: Reasoning::Auto,
            reasoning_budget: None,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            template_variables: serde_json::Map::new(),
            continue_last: false,
            speculate: self.speculates,
            last_turn: false,
            prompt_cache: None,
            cancel: Cancel::default(),
        }
    }

    /// The length of the request's prompt as the model would read it, whether or not it fits in the context.
    pub fn count_tokens(&self, request: &Request) -> Result<usize, Error> {
        self.offer(request)?;
        self.encode(request, &self.pictures(request)?).map(|prompt| prompt.len())
    }

    /// Does all that can fail before the model runs: the template, the tokenizer and the constraint.
    pub fn prepare(&self, request: &Request) -> Result<Generation, Error> {
        self.refuse_hopeless(&request.prompt)?;
        let offer = self.offer(request)?;
        let pictures = self.pictures(request)?;
        let prompt = self.encode(request, &pictures)?;
        self.bounds.admit(&prompt)?;
        let invalid = |fault| Err(ErrorKind::InvalidRequest.error(fault));
        if prompt.boundary(prompt.len() - 1) < prompt.len() - 1 {
            return invalid("a prompt cannot end in a two-way block");
        }
        if request.stop.iter().any(String::is_empty) {
            return invalid("a stop string is empty");
        }
        request.prompt_cache.as_deref().map(prompt_cache::check_ours).transpose()?;
        let seed = request.sampling.seed.unwrap_or_else(|| fastrand::u32(..u32::MAX).into());
        let chooser = self.chooser(request, prompt.ids(), offer.as_ref(), seed).kind(ErrorKind::InvalidRequest)?;
        let parting = self.next_turn(request, &pictures).map(|next| prompt.shared_prefix(&next));
        let mut generation =
            Generation::new(request, prompt, parting, seed, chooser, self.tokenizer.clone(), self.bounds);
        generation.pictures = pictures.placed_in(&generation.history);
        Ok(generation)
    }

    /// The source of the template that the prompt goes through.
    fn template_source(&self, prompt: &Prompt) -> Result<Option<&str>, Error> {
        matches!(prompt, Prompt::Chat(_)).then(|| self.template().map(ChatTemplate::source)).transpose()
    }

    fn offer<'a>(&self, request: &'a Request) -> Result<Option<Offer<'a>>, Error> {
        Offer::of(request, self.template_source(&request.prompt)?).kind(ErrorKind::InvalidRequest)
    }

    fn pictures(&self, request: &Request) -> Result<Pictures, Error> {
        let Prompt::Chat(messages) = &request.prompt else { return Ok(Pictures::default()) };
        self.watch.check()?;
        Pictures::of(messages, &self.finder, &self.tokenizer)
    }

    fn encode(&self, request: &Request, pictures: &Pictures) -> Result<Inputs, Error> {
        self.watch.check()?;
        match &request.prompt {
            Prompt::Chat(messages) => self.encode_chat(messages, pictures, request, request.continue_last),
            _ if request.continue_last => Err(ErrorKind::InvalidRequest.error("only a chat has a message to continue")),
            Prompt::Text(text) => Ok(self.tokenizer.encode(text, true).kind(ErrorKind::InvalidRequest)?.into()),
            Prompt::Inputs(inputs) => Ok(inputs.clone()),
        }
    }

    fn encode_chat(
        &self,
        messages: &[Message],
        pictures: &Pictures,
        request: &Request,
        continue_last: bool,
    ) -> Result<Inputs, Error> {
        let template = self.template()?;
        let variables = request.template_variables.clone();
        let mut options = ChatOptions { think: request.thinks(), variables, continue_last, ..ChatOptions::default() };
        let messages = tools::for_template(template.source(), request, messages, &mut options);
        let ids = template.encode_with_images(&self.tokenizer, &messages, &options, &pictures.texts());
        let ids = ids.kind(ErrorKind::Template)?;
        if ids.is_empty() {
            return Err(ErrorKind::Template.error("the chat template wrote nothing"));
        }
        Ok(pictures.insert_into(ids))
    }

    /// Megabytes of text take seconds to tokenise, and their length alone can show that they will not fit.
    fn refuse_hopeless(&self, prompt: &Prompt) -> Result<(), Error> {
        let fewest = match prompt {
            Prompt::Text(text) => self.tokenizer.fewest_tokens(text),
            Prompt::Chat(messages) => {
                // A template may trim a message, and drop an assistant's thought, which ends in some tag.
                let kept = |role, text: &'_ str| {
                    let answer = if role == crate::Role::Assistant { text.rsplit(['>', ']']).next() } else { None };
                    self.tokenizer.fewest_tokens(answer.unwrap_or(text).trim())
                };
                messages.iter().flat_map(|message| message.texts().map(|text| kept(message.role, text))).sum()
            }
            Prompt::Inputs(_) => 0,
        };
        if fewest > self.bounds.context { Err(self.bounds.too_long(format!("at least {fewest}"))) } else { Ok(()) }
    }

    /// A likely next prompt. A template may write this turn otherwise once it is in the past.
    fn next_turn(&self, request: &Request, pictures: &Pictures) -> Option<Inputs> {
        let Prompt::Chat(messages) = &request.prompt else { return None };
        let later = || [&messages[..], &[Message::assistant("."), Message::user(".")]].concat();
        (self.looks_ahead && !request.last_turn).then(|| self.encode_chat(&later(), pictures, request, false).ok())?
    }

    fn chooser(&self, request: &Request, prompt: &[u32], offer: Option<&Offer>, seed: u64) -> anyhow::Result<Chooser> {
        let vocab = self.tokenizer.len();
        let mut sampling = request.sampling.clone();
        sampling.validate(vocab)?;
        let ends = if request.ignore_end { self.tokenizer.end_tokens() } else { &[] };
        let openers = offer.map(|offer| offer.forbidden_tokens(&self.tokenizer)).unwrap_or_default();
        let banned = self.suppressed.iter().chain(ends).chain(&openers);
        sampling.logit_bias.extend(banned.map(|&id| (id, f32::NEG_INFINITY)));
        let template = self.template_source(&request.prompt)?;
        let reader = Reader::new(request, prompt, template, offer, self.tokenizer.clone(), |form| self.guide(form))?;
        let device_chooses = sampling.is_plain_greedy()
            && !reader.restricts()
            && request.logprobs.is_none()
            && vocab == self.bounds.vocab;
        Ok(Chooser { sampler: (!device_chooses).then(|| Sampler::new(sampling, seed, vocab)), reader })
    }

    fn guide(&self, constraint: &Constraint) -> anyhow::Result<Guide> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer).kind(ErrorKind::InvalidModel));
        compiler.as_ref().map_err(Error::clone)?.compile(constraint, &self.tokenizer)
    }
}
