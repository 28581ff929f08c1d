//! What to answer with: the template, the sampler, stop rules and constraints.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use pudu::engine::{Settings, prompt_cache};
use pudu::text::Message;
use pudu::{Constraint, Prompt, Reasoning, Request, Session, Tool, ToolChoice};
use serde::{Deserialize, Deserializer};

use super::{Thinking, templates};
use crate::cli::input;

#[derive(Args)]
#[command(next_help_heading = "Answer")]
pub struct Answer {
    /// [-sys] The system prompt
    #[arg(long, alias = "sys", value_name = "TEXT")]
    system_prompt: Option<String>,
    /// [-sysf] A file with the system prompt
    #[arg(long, alias = "sysf", value_name = "FILE", conflicts_with = "system_prompt")]
    system_prompt_file: Option<PathBuf>,
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// The same as Jinja text, or by a name such as chatml, gemma, llama3 or phi3
    #[arg(long, value_name = "NAME", value_parser = templates::jinja, conflicts_with = "chat_template_file")]
    chat_template: Option<String>,
    // `respell` acts on these two.
    /// Read \n, \t and the like in -p, -sys and -r as escapes
    #[arg(short, long)]
    escape: bool,
    #[arg(long, hide = true)]
    no_escape: bool,
    #[command(flatten)]
    thinking: Thinking,
    /// Answer with JSON of this schema
    #[arg(short, long, aliases = ["jf", "json-schema-file"], value_name = "TEXT|FILE", group = "constraint")]
    json_schema: Option<String>,
    /// Answer within this GBNF grammar
    #[arg(long, value_name = "FILE", group = "constraint")]
    grammar_file: Option<PathBuf>,
    /// The same, as text
    #[arg(long, value_name = "TEXT", group = "constraint")]
    grammar: Option<String>,
    /// Never choose an end token
    #[arg(long)]
    ignore_eos: bool,
    /// Keep the evaluated prompt in this file for the next run
    #[arg(long, value_name = "FILE")]
    prompt_cache: Option<PathBuf>,
    /// [-md] To guess tokens ahead: a smaller model with the same vocabulary, an assistant or an MTP block
    #[arg(long, alias = "md", value_name = "FILE")]
    model_draft: Option<PathBuf>,
    /// Do not guess tokens ahead
    #[arg(long)]
    no_speculate: bool,
    #[command(flatten)]
    choices: Choices,
}

/// What a line of `--prompts` may also set, under the same names.
#[derive(Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Choices {
    /// The most tokens to generate; -1 is no limit
    #[arg(short = 'n', long = "predict", alias = "n-predict", value_name = "N", value_parser = -2..)]
    #[serde(alias = "n", alias = "n_predict")]
    max_tokens: Option<i64>,
    /// A string that ends the answer and is not printed; may be repeated
    #[arg(short = 'r', long = "reverse-prompt", value_name = "TEXT")]
    #[serde(default, deserialize_with = "one_or_many")]
    stop: Option<Vec<String>>,
    /// Makes the run repeatable; -1 draws one
    #[arg(short, long, value_name = "N", value_parser = -1.., help_heading = "Sampling")]
    seed: Option<i64>,
    /// Temperature; 0 takes the likeliest token [default: the model's, else 0.8]
    #[arg(long, alias = "temperature", value_name = "T", value_parser = finite, help_heading = "Sampling")]
    #[serde(alias = "temperature")]
    temp: Option<f32>,
    /// Keep this many likeliest tokens; 0 is off [default: the model's, else 40]
    #[arg(long, value_name = "N", value_parser = -1.., help_heading = "Sampling")]
    top_k: Option<i64>,
    /// Keep tokens up to this share of the probability; 1 is off [default: the model's, else 0.95]
    #[arg(long, value_name = "P", value_parser = share, help_heading = "Sampling")]
    top_p: Option<f32>,
    /// Drop tokens below this share of the likeliest; 0 is off [default: the model's, else 0.05]
    #[arg(long, value_name = "P", value_parser = share, help_heading = "Sampling")]
    min_p: Option<f32>,
    /// Divides the logits of recent tokens; 1 is off [default: the model's, else 1]
    #[arg(long, value_name = "X", value_parser = finite, help_heading = "Sampling")]
    repeat_penalty: Option<f32>,
    /// Taken once from the logit of a recent token
    #[arg(long, value_name = "X", value_parser = finite, help_heading = "Sampling")]
    presence_penalty: Option<f32>,
    /// Taken from the logit of a recent token for each time that it occurs
    #[arg(long, value_name = "X", value_parser = finite, help_heading = "Sampling")]
    frequency_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all [default: the model's, else 64]
    #[arg(long, value_name = "N", value_parser = -1.., help_heading = "Sampling")]
    repeat_last_n: Option<i64>,
    /// Adds to a token's logit, as in 15043+1.5 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID+BIAS", value_parser = bias, help_heading = "Sampling")]
    #[serde(default, deserialize_with = "biases")]
    logit_bias: Option<Vec<(u32, f32)>>,
    // The flags for these belong to `Thinking` and `Tools`.
    #[arg(skip)]
    reasoning: Option<Reasoning>,
    #[arg(skip)]
    reasoning_budget: Option<i64>,
    #[arg(skip)]
    chat_template_kwargs: Option<serde_json::Map<String, serde_json::Value>>,
    #[arg(skip)]
    tools: Option<Vec<Tool>>,
    #[arg(skip)]
    tool_choice: Option<ToolChoice>,
    #[arg(skip)]
    parallel_tool_calls: Option<bool>,
    #[arg(skip)]
    continue_final_message: Option<bool>,
}

/// The flags of [`Answer`] with their files read, which is done before the model loads.
pub struct Recipe<'a> {
    flags: &'a Answer,
    pub system: Option<Message>,
    template: Option<String>,
    constraint: Option<Constraint>,
    /// For the first answer only: later ones reuse what the session holds.
    pub prompt_cache: Option<PathBuf>,
}

impl Answer {
    pub fn recipe(&self) -> Result<Recipe<'_>> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(|path| input::text(Some(path))).transpose();
        let system_file = self.system_prompt_file.as_deref().map(|path| input::prompt(Some(path))).transpose()?;
        let schema = match self.json_schema.as_deref() {
            Some(text) if text.trim_start().starts_with('{') || text == "true" => Some(text.to_owned()),
            path => read(&path.map(PathBuf::from))?,
        };
        let grammar = read(&self.grammar_file)?.or(self.grammar.clone());
        self.prompt_cache.as_deref().map(prompt_cache::check_ours).transpose()?;
        Ok(Recipe {
            flags: self,
            system: system_file.or(self.system_prompt.clone()).map(Message::system),
            template: read(&self.chat_template_file)?.or(self.chat_template.clone()),
            constraint: schema.map(Constraint::JsonSchema).or(grammar.map(Constraint::Grammar)),
            prompt_cache: self.prompt_cache.clone(),
        })
    }
}

impl Recipe<'_> {
    pub fn load(&self, path: &Path, settings: &Settings) -> Result<Session> {
        let mut settings = settings.clone();
        settings.draft_model = self.flags.model_draft.clone();
        settings.no_speculation = self.flags.no_speculate;
        let mut session = Session::load(path, &settings)?;
        if let Some(source) = &self.template {
            let name = self.flags.chat_template_file.as_deref().unwrap_or("--chat-template".as_ref());
            session.set_chat_template(source).with_context(|| name.display().to_string())?;
        }
        Ok(session)
    }

    pub fn request(&self, session: &Session, prompt: Prompt) -> Request {
        let mut request = session.request(prompt);
        request.ignore_end = self.flags.ignore_eos;
        request.constraint = self.constraint.clone();
        self.flags.thinking.apply(&mut request);
        request.prompt_cache = self.prompt_cache.clone();
        self.flags.choices.apply(&mut request);
        request
    }
}

impl Choices {
    /// Holds the numbers to the same ranges as the flags.
    pub fn from_json(object: serde_json::Value) -> Result<Choices> {
        let choices: Choices = serde_json::from_value(object)?;
        let counts = [
            (choices.max_tokens, -2),
            (choices.seed, -1),
            (choices.top_k, -1),
            (choices.repeat_last_n, -1),
            (choices.reasoning_budget, -1),
        ];
        for (count, least) in counts.into_iter().filter_map(|(count, least)| Some((count?, least))) {
            ensure!(count >= least, "{count} is out of range: give 0 or more, or -1");
        }
        Ok(choices)
    }

    pub fn apply(&self, request: &mut Request) {
        fn set<T>(target: &mut T, value: Option<T>) {
            value.into_iter().for_each(|value| *target = value);
        }
        let sampling = &mut request.sampling;
        set(&mut request.max_tokens, self.max_tokens.map(|count| count.try_into().ok()));
        set(&mut request.stop, self.stop.clone());
        set(&mut sampling.seed, self.seed.map(|seed| seed.try_into().ok()));
        set(&mut sampling.temperature, self.temp);
        set(&mut sampling.top_k, self.top_k.map(|count| count.try_into().unwrap_or(0)));
        set(&mut sampling.top_p, self.top_p);
        set(&mut sampling.min_p, self.min_p);
        set(&mut sampling.repeat_penalty, self.repeat_penalty);
        set(&mut sampling.presence_penalty, self.presence_penalty);
        set(&mut sampling.frequency_penalty, self.frequency_penalty);
        set(&mut sampling.repeat_last_n, self.repeat_last_n.map(|count| count.try_into().unwrap_or(usize::MAX)));
        set(&mut sampling.logit_bias, self.logit_bias.clone());
        set(&mut request.reasoning, self.reasoning);
        set(&mut request.reasoning_budget, self.reasoning_budget.map(|count| count.try_into().ok()));
        request.template_variables.extend(self.chat_template_kwargs.clone().unwrap_or_default());
        set(&mut request.tools, self.tools.clone());
        set(&mut request.tool_choice, self.tool_choice.clone());
        set(&mut request.parallel_tool_calls, self.parallel_tool_calls);
        set(&mut request.continue_last, self.continue_final_message);
    }
}

fn finite(text: &str) -> Result<f32> {
    Some(text.parse::<f32>()?).filter(|number| number.is_finite()).context("expected a finite number")
}

fn share(text: &str) -> Result<f32> {
    let number = text.parse()?;
    ensure!((0.0..=1.0).contains(&number), "expected a number from 0 to 1");
    Ok(number)
}

fn bias(text: &str) -> Result<(u32, f32)> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(id, bias)| Some((id.parse().ok()?, bias.parse().ok()?)));
    parsed.context("expected a token's id and a signed number, as in 15043+1.5 or 15043-inf")
}

fn one_or_many<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Vec<String>>, D::Error> {
    match serde_json::Value::deserialize(json)? {
        serde_json::Value::String(one) => Ok(Some(vec![one])),
        many => serde_json::from_value(many).map_err(serde::de::Error::custom),
    }
}

fn biases<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Vec<(u32, f32)>>, D::Error> {
    Ok(Option::<BTreeMap<u32, f32>>::deserialize(json)?.map(Vec::from_iter))
}
