//! Jinja as Hugging Face's `transformers` sets it up, within limits.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::{Message, json, methods};
use crate::system;
use crate::text::printable;

const NAME: &str = "template";
const ENDLESS: &str = "it loops, recurses or grows without end";

pub struct Jinja {
    pub source: String,
    pub bos: String,
    pub eos: String,
}

impl Jinja {
    pub fn check_syntax(&self) -> Result<()> {
        Limits::of(&[]).enforce(|| self.environment().map(|_| String::new())).map(drop)
    }

    pub fn render(&self, messages: &[Message], think: bool) -> Result<String> {
        let limits = Limits::of(messages);
        limits.enforce(|| {
            let mut env = self.environment()?;
            env.set_fuel(Some(limits.fuel));
            if !think {
                env.add_global("enable_thinking", false);
            }
            let turn = |turn: &Message| Value::from_pairs([("role", &*turn.role), ("content", &*turn.content)]);
            let messages: Value = messages.iter().map(turn).collect();
            let text = env.get_template(NAME)?.render(context! { messages })?;
            if text.len() as u64 > limits.output { Err(ErrorKind::OutOfFuel.into()) } else { Ok(text) }
        })
    }

    fn environment(&self) -> Result<Environment<'static>, Error> {
        let mut env = Environment::new();
        env.set_debug(false);
        env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        minijinja_contrib::add_to_environment(&mut env);
        env.set_unknown_method_callback(methods::call);
        env.add_filter("tojson", json::tojson);
        env.add_filter("trim", methods::trim);
        env.add_test("sequence", is_iterable);
        env.add_test("iterable", is_iterable);
        env.add_function("raise_exception", |message: Value| Err::<Value, _>(fault(message)));
        env.add_function("strftime_now", system::local_time);
        env.add_global("bos_token", &*self.bos);
        env.add_global("eos_token", &*self.eos);
        env.add_global("tools", ());
        env.add_global("documents", ());
        env.add_global("add_generation_prompt", true);
        // Jinja reads any line ending as a line feed.
        let source = self.source.replace("\r\n", "\n").replace('\r', "\n");
        env.add_template_owned(NAME, without_generation_blocks(&source))?;
        Ok(env)
    }
}

/// What one rendering may use. They grow with the chat; `docs/text.md` lists them.
struct Limits {
    /// A unit pays for one instruction or 64 bytes.
    fuel: u64,
    output: u64,
    memory: u64,
    cpu_time: Duration,
}

impl Limits {
    fn of(messages: &[Message]) -> Limits {
        let turns = messages.len() as u64;
        let bytes: u64 = messages.iter().map(|message| (message.role.len() + message.content.len()) as u64).sum();
        Limits {
            // Some published templates scan the whole chat for each message.
            fuel: 1_000_000 + 16 * turns * turns + 2 * bytes,
            output: (256 << 10) + 1024 * turns + 8 * bytes,
            memory: (256 << 20) + 64 * bytes,
            cpu_time: Duration::from_micros(400_000 + 1000 * turns + bytes / 4),
        }
    }

    /// Fuel ends plain loops early. It does not see a list that holds itself or a width of a billion, and minijinja
    /// recurses on nested source and data, so templates are parsed and run in a child process.
    fn enforce(&self, work: impl FnOnce() -> Result<String, Error>) -> Result<String> {
        let result = system::confined(self.cpu_time, self.memory, || work().map_err(explain));
        let result = result.context("cannot start a process for the chat template")?;
        result.with_context(|| format!("the chat template failed: {ENDLESS}"))?.map_err(|message| anyhow!(message))
    }
}

pub fn fault(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn explain(error: Error) -> String {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => ENDLESS.to_owned(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    format!("the chat template failed{line}: {}", printable(&cause[..cause.floor_char_boundary(500)]))
}

/// In Python a string and a mapping are sequences too, and `None` is not iterable.
fn is_iterable(value: &Value) -> bool {
    use ValueKind::*;
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

/// `{% generation %}` only marks text for training. A `with` block has the same scope and prints the same.
fn without_generation_blocks(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, rest)| {
        let word = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        let is_block = index > 0 && matches!(word, Some("generation" | "endgeneration"));
        if is_block { rest.replacen("generation", "with", 1) } else { rest.to_owned() }
    });
    tags.collect::<Vec<_>>().join("{%")
}
