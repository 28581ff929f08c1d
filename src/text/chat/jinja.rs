//! Jinja as Hugging Face's `transformers` sets it up, within limits.

use anyhow::{Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::{Message, json, methods};
use crate::text::printable;

const NAME: &str = "template";
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// What a template may add to its messages.
const MAX_ADDED_BYTES: usize = 256 << 10;

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Jinja> {
        ensure!(source.len() <= MAX_SOURCE_BYTES, "the chat template is over {} KiB", MAX_SOURCE_BYTES >> 10);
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
        env.add_function("strftime_now", crate::system::local_time);
        env.add_global("bos_token", bos);
        env.add_global("eos_token", eos);
        env.add_global("tools", ());
        env.add_global("documents", ());
        env.add_global("add_generation_prompt", true);
        // Jinja reads any line ending as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        env.add_template_owned(NAME, without_generation_blocks(&source)).map_err(explain)?;
        Ok(Jinja(env))
    }

    pub fn render(&self, messages: &[Message], think: bool) -> Result<String> {
        let bytes: usize = messages.iter().map(|message| message.role.len() + message.content.len()).sum();
        let mut env = self.0.clone();
        env.set_fuel(Some(fuel(messages.len() as u64, bytes as u64)));
        if !think {
            env.add_global("enable_thinking", false);
        }
        let turns = messages
            .iter()
            .map(|message| Value::from_pairs([("role", message.role.as_str()), ("content", message.content.as_str())]));
        let text = env.get_template(NAME)?.render(context! { messages => Value::from_iter(turns) }).map_err(explain)?;
        let limit = MAX_ADDED_BYTES + 8 * bytes + 1024 * messages.len();
        ensure!(text.len() <= limit, "the chat template was stopped: it wrote more than {limit} bytes");
        Ok(text)
    }
}

/// A unit pays for one instruction or 64 bytes. Some published templates scan the whole chat for each message.
fn fuel(messages: u64, bytes: u64) -> u64 {
    (500_000 + 500 * messages + 16 * messages * messages).min(10_000_000) + 2 * bytes
}

pub fn fault(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn explain(error: Error) -> anyhow::Error {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it loops or grows without end".to_owned(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    anyhow!("the chat template failed{line}: {}", printable(&cause[..cause.floor_char_boundary(500)]))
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
