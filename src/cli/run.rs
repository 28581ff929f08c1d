//! A run with no subcommand: one answer, or one for each line of `--prompts`.

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use pudu::import::Progress;
use pudu::text::{Message, Part, Role};
use pudu::{Completion, Event, Generation, Prompt, Request, Session, StopReason, Tool, ToolChoice};

use super::console::{self, Bar, Exit};
use super::echo::Echo;
use super::feed::Feed;
use super::flags::{Answer, Load, Recipe, Tools};
use super::record::Record;
use super::{chat, input, interrupt, process, prompts};

#[derive(clap::Args)]
pub struct Args {
    /// The prompt. With none of -p, -f and --prompts, it is read from stdin, or a terminal gets a chat
    #[arg(short, long, value_name = "TEXT")]
    prompt: Option<String>,
    /// A file with the prompt, or with the document that -p asks about; - is stdin
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// A JPEG, PNG or WebP file that the prompt asks about; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "no_conversation")]
    image: Vec<PathBuf>,
    /// Answer each line of a JSON Lines file with a line of JSON
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "file"])]
    prompts: Option<PathBuf>,
    /// Chat, as `pudu chat` does; the prompt is the first message
    #[arg(short, long, aliases = ["if", "interactive-first", "ins", "instruct"])]
    #[arg(conflicts_with_all = ["prompts", "no_conversation", "json", "logprobs", "tools"])]
    interactive: bool,
    /// [-np] How many of those lines share each pass
    #[arg(long, alias = "np", value_name = "N", default_value = "1")]
    parallel: NonZeroUsize,
    /// [-no-cnv] Continue the text as it is, with no chat template
    #[arg(long, alias = "no-cnv", conflicts_with_all = ["system_prompt", "system_prompt_file"])]
    no_conversation: bool,
    /// Print one JSON object: the text, token counts, the stop reason, timings and the placement
    #[arg(long)]
    json: bool,
    /// Add each token's log-probability and its N likeliest rivals to the JSON; implies --json
    #[arg(long, value_name = "N")]
    logprobs: Option<usize>,
    #[command(flatten)]
    tools: Tools,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    answer: Answer,
}

/// A loaded model and the options for its answers.
pub struct Runner<'a> {
    args: &'a Args,
    pub recipe: Recipe<'a>,
    pub session: Session,
    /// Those of the command line, which every prompt asks about.
    pub images: Vec<Part>,
    tools: Vec<Tool>,
    load_ms: f64,
}

impl Args {
    fn wants_json(&self) -> bool {
        self.json || self.logprobs.is_some() || self.tools.tools.is_some()
    }

    /// What `-f` and `-p` say: the document, then the question.
    fn given_prompt(&self) -> Result<Option<String>> {
        let Some(path) = &self.file else { return Ok(self.prompt.clone()) };
        let document = input::prompt(Some(path))?;
        let Some(question) = &self.prompt else { return Ok(Some(document)) };
        // It is usually a command that failed, and an answer without it would mislead.
        ensure!(!document.trim().is_empty(), "the document of -f is empty");
        Ok(Some(input::with_document(&document, question)))
    }
}

pub fn run(args: Args) -> Result<()> {
    let images = input::images(&args.image)?;
    if let Some(path) = &args.prompts {
        let feed = Feed::open(path)?;
        return prompts::run(Runner::new(&args, images, false)?, feed);
    }
    let given = args.given_prompt()?;
    let at_terminal = std::io::stdin().is_terminal();
    let could_chat = at_terminal && std::io::stdout().is_terminal() && !args.wants_json() && !args.no_conversation;
    // With a prompt and no terminal, nobody may be there to go on.
    if args.interactive && (at_terminal || given.is_none()) || given.is_none() && could_chat {
        return chat::start(&args.load, &args.answer, images, given);
    }
    let text = given.map_or_else(|| input::prompt(None), Ok)?;
    if text.is_empty() && args.prompt.is_none() && args.file.is_none() {
        bail!(Exit::Usage("no prompt: give -p TEXT or -f FILE, or pipe it in"));
    }
    let mut runner = Runner::new(&args, images, true)?;
    if args.prompt.is_some() && args.file.is_none() && process::has_waiting_input() {
        note!("note: the text on stdin is not read; add `-f -` to put it before the prompt");
    }
    let request = runner.request(runner.prompt(Vec::new(), text)?);
    let generation = runner.session.prepare_growing(&request)?.context("another answer is pending")?;
    console::announce(&runner.session.placement(), runner.session.notes());

    let json = args.wants_json();
    let completion = answer(&mut runner.session, &request, generation, if json { Echo::Nothing } else { Echo::Text })?;
    let record = runner.record(&request, &completion);
    if json {
        say!("{}", serde_json::to_string(&record)?)?;
    }
    interrupt::check()?;
    note!("{record}");
    check_whole(&request, &completion)
}

impl<'a> Runner<'a> {
    fn new(args: &'a Args, images: Vec<Part>, single_prompt: bool) -> Result<Runner<'a>> {
        let recipe = args.answer.recipe()?;
        let tools = args.tools.read()?;
        let path = args.load.path()?;
        let start = Instant::now();
        let mut settings = args.load.settings();
        settings.single_prompt = single_prompt;
        settings.sequences = (!single_prompt).then_some(args.parallel.get());
        let session = recipe.load(&path, &settings)?;
        Ok(Runner { args, recipe, session, images, tools, load_ms: start.elapsed().as_secs_f64() * 1e3 })
    }

    pub fn prompt(&self, more_images: Vec<Part>, text: String) -> Result<Prompt> {
        let images = [self.images.clone(), more_images].concat();
        if !images.is_empty() {
            ensure!(!self.args.no_conversation, "an image needs the chat template, and cannot go with -no-cnv");
            return Ok(self.chat(vec![input::question(images, text)]));
        }
        if self.args.no_conversation || !self.session.has_chat_template() && self.recipe.system.is_none() {
            return Ok(Prompt::Text(text));
        }
        ensure!(self.session.has_chat_template(), "-sys needs a chat template, and the model has none");
        Ok(self.chat(vec![Message::user(text)]))
    }

    /// The command line's system prompt goes before messages that have none.
    pub fn chat(&self, messages: Vec<Message>) -> Prompt {
        let system = self.recipe.system.clone().filter(|_| messages.iter().all(|message| message.role != Role::System));
        Prompt::Chat(system.into_iter().chain(messages).collect())
    }

    pub fn request(&self, prompt: Prompt) -> Request {
        let mut request = self.recipe.request(&self.session, prompt);
        request.logprobs = self.args.logprobs;
        request.tools = self.tools.clone();
        request.tool_choice = self.args.tools.choice();
        request.last_turn = true;
        request
    }

    pub fn record<'c>(&self, request: &Request, completion: &'c Completion) -> Record<'c> {
        Record::new(request, completion, self.session.placement(), self.load_ms)
    }
}

/// Generates one answer. What `echo` makes of it goes to stdout as it comes, and a closing newline.
pub fn answer(session: &mut Session, request: &Request, generation: Generation, mut echo: Echo) -> Result<Completion> {
    let mut bar = PromptBar::new(session);
    let mut written = None;
    let on_event = |event: Event| match event {
        Event::Encoding { .. } | Event::Prefill { .. } => bar.follow(&event),
        event => {
            if let Some(text) = echo.text(&event).filter(|_| !matches!(written, Some(Err(_)))) {
                written = Some(console::write(&text).inspect_err(|_| request.cancel.cancel()));
            }
        }
    };
    let completion = interrupt::during(&request.cancel, || session.run(generation, on_event));
    bar.end();
    if written.transpose()?.is_some() || echo != Echo::Nothing && completion.is_ok() {
        console::write("\n")?;
    }
    let completion = completion?;
    show_notes(session, &completion);
    Ok(completion)
}

/// Shows the progress of a prompt's images, and of a prompt that is long enough to wait for.
pub struct PromptBar {
    bar: Bar,
    shortest: usize,
}

impl PromptBar {
    pub fn new(session: &Session) -> PromptBar {
        PromptBar { bar: Bar::default(), shortest: session.placement().batch.max(256) + 1 }
    }

    pub fn follow(&mut self, event: &Event) {
        match *event {
            Event::Encoding { done, total } if done < total => self.bar.show("images", "layers", done, total),
            Event::Encoding { .. } => self.end(),
            Event::Prefill { done, total } => self.show(done, total),
            _ => {}
        }
    }

    fn show(&mut self, done: usize, total: usize) {
        match total >= self.shortest {
            true if done < total => self.bar.show("prompt", "tokens", done, total),
            true => self.end(),
            false => {}
        }
    }

    pub fn end(&mut self) {
        self.bar.end();
    }
}

pub fn show_notes(session: &Session, completion: &Completion) {
    for line in &completion.notes {
        note!("note: {line}");
    }
    if completion.stop_reason == StopReason::Context {
        note!("note: stopped because the context of {} tokens is full; -c sets its size", session.placement().context);
    }
}

/// Half a JSON document must not pass for a whole one.
pub fn check_whole(request: &Request, completion: &Completion) -> Result<()> {
    let cause = match completion.stop_reason {
        StopReason::Length => "-n",
        StopReason::Context => "the end of the context (-c)",
        _ => return Ok(()),
    };
    ensure!(request.constraint.is_none(), "the constrained output is incomplete: {cause} cut it short");
    let lacks_call = completion.calls.is_empty() && !matches!(request.tool_choice, ToolChoice::Auto | ToolChoice::None);
    ensure!(!completion.has_cut_call && !lacks_call, "a tool call is incomplete: {cause} cut it short");
    Ok(())
}
