//! `pudu chat`: the loop that takes messages and commands.

mod command;
mod conversation;
mod keyboard;
mod paste;
mod saved;
mod window;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pudu::text::{Message, Part};
use pudu::{ErrorKind, Generation, Prompt, Request, Session, StopReason};

use super::console::{self, Exit};
use super::echo::Echo;
use super::flags::{Answer, Load, Recipe};
use super::run::{answer, check_whole};
use super::{input, interrupt, overwrite};
use command::Command;
use conversation::Conversation;
use keyboard::Keyboard;

/// Ctrl-C waits for the pass that is under way.
const LONGEST_PASS: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Args {
    /// The first message
    #[arg(short, long, value_name = "TEXT")]
    prompt: Option<String>,
    /// A JPEG, PNG or WebP file that the first message asks about; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    #[arg(short, long, hide = true)]
    interactive: bool,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    answer: Answer,
}

struct Chat<'a> {
    recipe: Recipe<'a>,
    session: Session,
    conversation: Conversation,
    /// What `/read` and `/image` have put before the next message.
    attached: Vec<Part>,
    /// Of the last message. With one seed, each would give the same answer.
    retries: u64,
}

pub fn run(args: Args) -> Result<()> {
    start(&args.load, &args.answer, input::images(&args.image)?, args.prompt)
}

pub fn start(load: &Load, answer: &Answer, images: Vec<Part>, mut first: Option<String>) -> Result<()> {
    let at_terminal = std::io::stdin().is_terminal();
    let recipe = answer.recipe()?;
    let mut settings = load.settings();
    settings.longest_pass = at_terminal.then_some(LONGEST_PASS);
    let session = recipe.load(&load.path()?, &settings)?;
    session.preparer().template()?;
    let conversation = Conversation::new(recipe.system.iter().cloned().collect());
    let mut chat = Chat { recipe, session, conversation, attached: images, retries: 0 };
    chat.check_system(chat.conversation.system.as_ref())?;
    chat.check_images(&[input::question(chat.attached.clone(), ".".into())])?;
    console::announce(&chat.session.placement(), chat.session.notes());
    note!("Ctrl-C ends an answer, /help lists the commands, and /bye or Ctrl-D leaves.");
    let mut keyboard = Keyboard::new()?;
    interrupt::start_chat();
    let mut failed = 0;
    loop {
        let command = match first.take() {
            Some(text) => Ok(Command::Say(text)),
            None => keyboard.next()?.map_or(Ok(Command::Bye), |text| Command::parse(&text)),
        };
        if matches!(command, Ok(Command::Bye)) {
            break;
        }
        match command.and_then(|command| chat.obey(command)) {
            // The conversation outlives a message that could not be answered.
            Err(error) if !error.is::<Exit>() && pudu::Error::from(&error).kind() != ErrorKind::ModelChanged => {
                console::complain(&error);
                failed += 1;
            }
            outcome => outcome?,
        }
        interrupt::check()?;
    }
    // A person has seen the errors, and a script has only the status.
    ensure!(failed == 0 || at_terminal, "{failed} of the messages failed");
    Ok(())
}

impl Chat<'_> {
    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Bye => {}
            Command::Say(text) if text.trim().is_empty() => {}
            Command::Say(text) => {
                let had_files = !self.attached.is_empty();
                let before = self.conversation.len();
                let question = self.question(text);
                self.retries = 0;
                let outcome = self.reply(self.conversation.with(question));
                if had_files && self.conversation.len() == before {
                    note!("The files that went with this message are dropped; attach them again.");
                }
                outcome?;
            }
            Command::Retry => {
                let mut asked = self.conversation.clone();
                let question = asked.undo().context("there is no message to retry")?;
                self.retries += 1;
                self.reply(asked.with(question))?;
            }
            Command::Undo if self.attached.pop().is_some() => note!("The file is taken back."),
            Command::Undo => {
                self.conversation.undo().context("there is nothing to undo")?;
                note!("The last message and its answer are taken back.");
            }
            Command::Clear => {
                self.conversation = Conversation::new(self.conversation.system.iter().cloned().collect());
                self.attached.clear();
                note!("The conversation is cleared.");
            }
            Command::Help => say!("{}", command::HELP)?,
            Command::ShowSystem => match &self.conversation.system {
                Some(system) => say!("{}", system.text())?,
                None => note!("There is no system prompt."),
            },
            Command::System(text) => {
                let system = (!text.is_empty()).then(|| Message::system(text));
                self.check_system(system.as_ref())?;
                note!("The system prompt is {}.", if system.is_some() { "set" } else { "removed" });
                self.conversation.system = system;
            }
            Command::Read(path) => {
                overwrite::check_input(&path)?;
                let document = input::prompt(Some(&path))?;
                ensure!(!document.trim().is_empty(), "{} is empty", path.display());
                self.attached.push(Part::Text(document));
                note!("{} goes before your next message.", path.display());
            }
            Command::Image(path) => {
                overwrite::check_input(&path)?;
                let image = input::image(&path)?;
                self.check_images(&[input::question(vec![image.clone()], ".".into())])?;
                self.attached.push(image);
                note!("{} goes before your next message.", path.display());
            }
            Command::Save(path) => {
                saved::write(&path, &self.conversation.messages(0))?;
                note!("Saved {}.", path.display());
            }
            Command::Load(path) => {
                let loaded = Conversation::new(saved::read(&path)?);
                self.check_system(loaded.system.as_ref())?;
                self.check_images(&loaded.messages(0))?;
                note!("Loaded {} messages.", loaded.messages(0).len());
                self.conversation = loaded;
            }
        }
        Ok(())
    }

    /// The next message, with all that is attached.
    fn question(&mut self, mut text: String) -> Message {
        let mut images = Vec::new();
        while let Some(part) = self.attached.pop() {
            match part {
                Part::Text(document) => text = input::with_document(&document, &text),
                image => images.insert(0, image),
            }
        }
        input::question(images, text)
    }

    /// An image that the model cannot read would fail every later message.
    fn check_images(&self, messages: &[Message]) -> Result<()> {
        if messages.iter().any(Message::has_image) {
            self.session.preparer().count_tokens(&self.request(messages.to_vec()))?;
        }
        Ok(())
    }

    /// A template that cannot take it would fail every message.
    fn check_system(&self, system: Option<&Message>) -> Result<()> {
        if let Some(system) = system {
            self.session.preparer().count_tokens(&self.request(vec![system.clone(), Message::user(".")]))?;
        }
        Ok(())
    }

    /// Answers the last message of `asked`, which becomes the conversation only then.
    fn reply(&mut self, mut asked: Conversation) -> Result<()> {
        let (request, generation) = self.fit(&mut asked)?;
        let completion = answer(&mut self.session, &request, generation, Echo::for_chat())?;
        self.recipe.prompt_cache = None;
        // Kept, the message would be read again with the next one.
        if completion.stop_reason == StopReason::Cancelled && completion.generated_tokens == 0 {
            note!("Stopped before the answer; the conversation is as it was.");
            return Ok(());
        }
        self.conversation = asked.with(completion.message());
        check_whole(&request, &completion)
    }

    /// Leaves the oldest turns out if there is no room for an answer.
    fn fit(&mut self, asked: &mut Conversation) -> Result<(Request, Generation)> {
        let request = self.request(asked.messages(asked.first_seen));
        match self.session.preparer().prepare(&request) {
            Ok(generation) if generation.prompt_tokens() <= self.longest_prompt() => return Ok((request, generation)),
            Err(error) if error.kind() != ErrorKind::PromptTooLong => return Err(error.into()),
            _ => {}
        }
        let starts = asked.turn_starts();
        let last_turns = |count: usize| asked.messages(starts[starts.len() - count]);
        // The default context grows for a message that is too long by itself.
        let alone = self.session.prepare_growing(&self.request(last_turns(1)))?.context("another answer is pending")?;
        let tokens = |messages| self.session.preparer().count_tokens(&self.request(messages));
        let bare = asked.system.iter().cloned().chain([Message::user(".")]).collect();
        let fixed = tokens(bare)?.min(alone.prompt_tokens());
        let kept =
            window::turns_to_keep(starts.len(), fixed, self.longest_prompt(), |count| tokens(last_turns(count)))?;
        let request = self.request(last_turns(kept));
        let generation = self.session.preparer().prepare(&request)?;
        let first_kept = starts[starts.len() - kept];
        let images = if asked.sees_image_before(first_kept) { ", images and all" } else { "" };
        match starts.len() - kept {
            0 => {}
            1 => note!("note: the context is full, so the oldest turn was dropped{images}"),
            dropped => note!("note: the context is full, so the {dropped} oldest turns were dropped{images}"),
        }
        asked.first_seen = first_kept;
        Ok((request, generation))
    }

    /// An answer is left a quarter of the context, or its limit.
    fn longest_prompt(&self) -> usize {
        let context = self.session.placement().context;
        context - self.request(Vec::new()).max_tokens.unwrap_or(usize::MAX).min(context / 4)
    }

    fn request(&self, messages: Vec<Message>) -> Request {
        let mut request = self.recipe.request(&self.session, Prompt::Chat(messages));
        request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(self.retries));
        request
    }
}
