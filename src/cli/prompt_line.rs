//! One line of `--prompts`: from its JSON to a request.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pudu::{Constraint, Message, Part, Request};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::flags::Choices;
use super::run::Runner;
use super::{input, overwrite};

/// A JSON object's members as they were written: a map would round a long id, and hide a repeated name.
pub struct Fields(Vec<(String, Box<RawValue>)>);

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Fields, D::Error> {
        json.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Fields;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Fields, A::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

impl Fields {
    pub fn parse(line: &str) -> Result<Fields> {
        serde_json::from_str(line).map_err(|fault| match fault.is_data() {
            true => anyhow!("not a JSON object"),
            false => anyhow!("not JSON: {}", fault.to_string().replace("at line 1 column", "at column")),
        })
    }

    pub fn take_id(&mut self) -> Option<Box<RawValue>> {
        self.0.iter().position(|(name, _)| name == "id").map(|index| self.0.remove(index).1)
    }

    /// The line's text, which must be all that is left of it.
    pub fn text(mut self) -> Result<String> {
        self.0.retain(|(_, raw)| raw.get() != "null");
        match &self.0[..] {
            [(name, raw)] if name == "prompt" => serde_json::from_str(raw.get()).context("prompt"),
            _ => bail!("a line to embed has one \"prompt\", and may have an \"id\""),
        }
    }

    /// A schema is passed on as it was written, which keeps its numbers exact.
    fn take_constraint(&mut self) -> Result<Option<Constraint>> {
        let names = ["json_schema", "schema", "grammar"];
        let given = self.0.extract_if(.., |(name, raw)| names.contains(&name.as_str()) && raw.get() != "null");
        match &given.collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [(name, raw)] if name == "grammar" => {
                Ok(Some(Constraint::Grammar(serde_json::from_str(raw.get()).context("grammar")?)))
            }
            [(_, raw)] => Ok(Some(Constraint::JsonSchema(serde_json::from_str(raw.get()).unwrap_or(raw.get().into())))),
            _ => bail!("a line can have only one \"json_schema\" or \"grammar\""),
        }
    }

    pub fn request(mut self, runner: &Runner) -> Result<Request> {
        let constraint = self.take_constraint()?;
        let mut fields = serde_json::Map::new();
        // Tables that are exported as JSON fill their gaps with null.
        for (name, raw) in self.0.into_iter().filter(|(_, raw)| raw.get() != "null") {
            let value = serde_json::from_str(raw.get()).with_context(|| name.clone())?;
            ensure!(name != "id" && !fields.contains_key(&name), "{name} is given twice");
            fields.insert(name, whole_as_integer(value));
        }
        let images = take_images(&mut fields)?;
        let prompt = match (fields.remove("prompt"), fields.remove("messages")) {
            (Some(text), None) => runner.prompt(images, serde_json::from_value(text).context("prompt")?)?,
            (None, Some(messages)) => {
                let has_no_files = images.is_empty() && runner.images.is_empty();
                ensure!(has_no_files, "image files go with \"prompt\", and \"messages\" hold theirs as data URLs");
                let messages: Vec<Message> = serde_json::from_value(messages).context("messages")?;
                ensure!(!messages.is_empty(), "messages is empty");
                runner.chat(messages)
            }
            _ => bail!("a line needs either \"prompt\" or \"messages\""),
        };
        // One at a time first, so that an error names its field. Together, two names for one option show.
        for (name, value) in &fields {
            Choices::from_json(Value::from_iter([(name.clone(), value.clone())])).with_context(|| name.clone())?;
        }
        let mut request = runner.request(prompt);
        request.constraint = constraint.or(request.constraint);
        Choices::from_json(fields.into())?.apply(&mut request);
        Ok(request)
    }
}

/// The files that `image` and `images` name, each one path or a list.
fn take_images(fields: &mut serde_json::Map<String, Value>) -> Result<Vec<Part>> {
    let mut paths: Vec<PathBuf> = Vec::new();
    for name in ["image", "images"] {
        match fields.remove(name) {
            Some(Value::String(path)) => paths.push(path.into()),
            Some(list) => paths.append(&mut serde_json::from_value(list).context(name)?),
            None => {}
        }
    }
    paths.iter().try_for_each(|path| overwrite::check_input(path))?;
    input::images(&paths)
}

/// A table with a gap in a column of integers writes them as `8.0`.
fn whole_as_integer(value: Value) -> Value {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let whole = value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < EXACT);
    whole.map_or(value, |number| (number as i64).into())
}
