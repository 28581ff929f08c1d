//! What a text that was typed in a chat asks for.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

pub const HELP: &str = r#"/retry        Answer the last message again
/undo         Take back the last message and its answer
/clear        Start anew
/system TEXT  Set the system prompt; alone it shows it, and /system "" removes it
/read FILE    Put a file before the next message
/image FILE   Put an image before the next message
/save FILE    Write the chat as JSON
/load FILE    Go on with a saved chat
/bye          Leave, as Ctrl-D does
Ctrl-C ends an answer. For several lines, paste them, end a line with \ or put them between two """.
To send a message that starts with a slash, double it."#;

#[derive(Debug, PartialEq)]
pub enum Command {
    Say(String),
    Retry,
    Undo,
    Clear,
    Help,
    ShowSystem,
    System(String),
    Read(PathBuf),
    Image(PathBuf),
    Save(PathBuf),
    Load(PathBuf),
    Bye,
}

impl Command {
    pub fn parse(text: &str) -> Result<Command> {
        let Some((name, argument)) = split(text) else {
            // A comment, as code starts, keeps both.
            let is_doubled = text.strip_prefix('/').is_some_and(|rest| split(rest).is_some());
            return Ok(Command::Say(text[usize::from(is_doubled)..].into()));
        };
        let bare = |command| {
            ensure!(argument.is_empty(), "/{name} takes nothing after it");
            Ok(command)
        };
        let path = || {
            let path = unquoted(argument);
            ensure!(!path.is_empty() && path != "-", "/{name} needs the name of a file");
            let at_home = path.strip_prefix("~/").zip(std::env::home_dir());
            Ok(at_home.map_or(path.into(), |(rest, home)| home.join(rest)))
        };
        match name {
            "retry" => bare(Command::Retry),
            "undo" => bare(Command::Undo),
            "clear" => bare(Command::Clear),
            "help" | "?" => bare(Command::Help),
            "bye" | "exit" | "quit" => bare(Command::Bye),
            "system" if argument.is_empty() => Ok(Command::ShowSystem),
            "system" => Ok(Command::System(unquoted(argument).into())),
            "read" => path().map(Command::Read),
            "image" => path().map(Command::Image),
            "save" => path().map(Command::Save),
            "load" => path().map(Command::Load),
            // Models such as Qwen3 and SmolLM3 take these in a message.
            "think" | "no_think" if !argument.is_empty() => Ok(Command::Say(text.into())),
            _ => bail!("/{name} is not a command; /help lists them, and //{name} sends it as text"),
        }
    }

    /// Whether `line` is a command that the lines after it are no part of.
    pub fn ends_with_its_line(line: &str) -> bool {
        !matches!(Command::parse(line), Ok(Command::Say(_) | Command::System(_) | Command::ShowSystem) | Err(_))
    }
}

/// A command's name and argument. A path such as `/usr/bin` is none.
fn split(text: &str) -> Option<(&str, &str)> {
    let rest = text.trim().strip_prefix('/')?;
    let (name, argument) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let is_name = name.starts_with(char::is_alphabetic) && !name.contains(['/', '.']) || name == "?";
    is_name.then(|| (name, argument.trim()))
}

fn unquoted(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner: &&str| !inner.contains(quote));
    [r#"""""#, "\"", "'"].into_iter().find_map(inside).unwrap_or(text)
}

#[test]
fn only_a_word_after_a_slash_is_a_command() {
    for text in ["/usr/bin is what?", "// a comment", "/* another */", "a /clear", "/no_think Hi"] {
        assert_eq!(Command::parse(text).unwrap(), Command::Say(text.into()));
    }
    assert_eq!(Command::parse("//clear").unwrap(), Command::Say("/clear".into()));
    assert_eq!(Command::parse(" /read 'my notes.txt' ").unwrap(), Command::Read("my notes.txt".into()));
    assert_eq!(Command::parse(r#"/system """#).unwrap(), Command::System(String::new()));
    for wrong in ["/claer", "/set parameter", "/save", "/undo 2"] {
        assert!(Command::parse(wrong).is_err(), "{wrong}");
    }
}
