//! `pudu embed`.

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pudu::{Embedder, Overflow, Passage, Pooling};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::feed::Feed;
use super::flags::Load;
use super::prompt_line::Fields;
use super::{console, input};

#[derive(clap::Args)]
#[command(after_help = "-c is the most tokens in a text, and short texts share a pass of -b tokens.")]
pub struct Args {
    /// The text. With none of -p, -f and --prompts, it is read from stdin
    #[arg(short, long, value_name = "TEXT", group = "input")]
    prompt: Option<String>,
    /// A file with the text; one closing newline is dropped
    #[arg(short, long, value_name = "FILE", group = "input")]
    file: Option<PathBuf>,
    /// A file with a text on each line, plain or as {"prompt": TEXT}; - is stdin
    #[arg(long, value_name = "FILE", group = "input")]
    prompts: Option<PathBuf>,
    /// Which tokens a vector comes from [default: as the file says]
    #[arg(long, value_name = "mean|cls|last", hide_possible_values = true)]
    pooling: Option<Pooling>,
    /// Leave out the end of a text that is too long
    #[arg(long)]
    truncate: bool,
    /// Print each vector in an object, with its count of tokens and its line's number and id
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: Load,
}

#[derive(Default, Serialize)]
struct Record {
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    embedding: Option<Vec<f32>>,
}

impl Record {
    fn print(&self, as_object: bool) -> Result<()> {
        match &self.embedding {
            Some(vector) if !as_object => say!("{}", serde_json::to_string(vector)?),
            _ => say!("{}", serde_json::to_string(self)?),
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let overflow = if args.truncate { Overflow::Truncate } else { Overflow::Refuse };
    if let Some(path) = &args.prompts {
        let feed = Feed::open(path)?;
        return embed_lines(load(&args)?, feed, overflow, args.json);
    }
    let text = args.prompt.clone().map_or_else(|| input::prompt(args.file.as_deref()), Ok)?;
    let mut embedder = load(&args)?;
    let passage = embedder.reader().read(&text, overflow)?;
    console::announce(&embedder.placement(), embedder.notes());
    let embedding = embedder.pass([&passage])?.pop();
    Record { tokens: Some(passage.ids().len()), embedding, ..Record::default() }.print(args.json)
}

fn load(args: &Args) -> Result<Embedder> {
    let mut settings = args.load.settings();
    settings.pooling = args.pooling;
    Ok(Embedder::load(args.load.path()?, &settings)?)
}

/// Prints a line for each, in order. One that fails gets an object with an `error`.
fn embed_lines(mut embedder: Embedder, mut feed: Feed, overflow: Overflow, as_objects: bool) -> Result<()> {
    let placement = embedder.placement();
    console::announce(&placement, embedder.notes());
    let mut waiting: VecDeque<(Record, Option<Passage>)> = VecDeque::new();
    let mut tokens = 0;
    let mut total = 0;
    let mut failed = 0;
    let mut is_json = None;
    let mut unreadable = None;
    while !(feed.is_over || unreadable.is_some()) || !waiting.is_empty() {
        while tokens < placement.batch && waiting.len() < placement.batch && unreadable.is_none() {
            let Some(line) = feed.next(waiting.is_empty()) else { break };
            let Ok((number, text)) = line.map_err(|fault| unreadable = Some(fault)) else { break };
            let mut record = Record { line: Some(number), ..Record::default() };
            let text = text.and_then(|text| match is_json.get_or_insert_with(|| looks_like_json(&text)) {
                true => from_json(&text, &mut record).context("the first line is JSON, so each must be a JSON text"),
                false => plain(text),
            });
            let passage = text.map_err(pudu::Error::from).and_then(|text| embedder.reader().read(&text, overflow));
            record.error = passage.as_ref().err().map(console::explain);
            record.tokens = passage.as_ref().ok().map(|passage| passage.ids().len());
            tokens += record.tokens.unwrap_or(0);
            waiting.push_back((record, passage.ok()));
        }
        let mut vectors = embedder.pass(waiting.iter().filter_map(|(_, passage)| passage.as_ref()))?.into_iter();
        while let Some((mut record, passage)) = waiting.pop_front_if(|(_, text)| text.is_none() || vectors.len() > 0) {
            record.embedding = passage.and_then(|_| vectors.next());
            tokens -= record.tokens.unwrap_or(0);
            total += 1;
            failed += usize::from(record.error.is_some());
            record.print(as_objects)?;
        }
    }
    unreadable.map_or(Ok(()), Err)?;
    ensure!(total > 0, "the input has no texts");
    ensure!(failed == 0, "{failed} of {total} texts failed; their lines have an \"error\"");
    Ok(())
}

/// The first line decides for all, so that a faulty line of JSON is never embedded as it stands.
fn looks_like_json(first: &str) -> bool {
    let first = first.trim();
    let is_whole = matches!(serde_json::from_str(first), Ok(Value::String(_) | Value::Array(_)));
    is_whole || first == "[" || first.trim_start_matches('[').starts_with('{')
}

/// Refuses the records of a JSON Lines file that begins with a comment or a code fence.
fn plain(line: String) -> Result<String> {
    let is_record = serde_json::from_str::<Value>(&line).is_ok_and(|value| value.get("prompt").is_some());
    ensure!(!is_record, "this line is a JSON record, but the first line is plain text; remove that line");
    Ok(line)
}

fn from_json(line: &str, record: &mut Record) -> Result<String> {
    if line.trim_start().starts_with('"') {
        return serde_json::from_str(line).context("not JSON");
    }
    let mut fields = Fields::parse(line)?;
    record.id = fields.take_id();
    fields.text()
}
