//! `/v1/embeddings`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::fields::Fields;
use super::query::{WirePrompt, WirePrompts};
use super::{Failure, service};
use crate::{Embedder, Overflow, Passage, PassageReader};

/// As OpenAI allows.
const MOST_INPUTS: usize = 2048;

/// An embedding model as OpenAI's clients see it. Any thread may use it.
#[derive(Clone)]
#[non_exhaustive]
pub struct EmbeddingService {
    /// The name in replies. A request may ask for any.
    pub model: String,
    /// What holds where a request has no `truncate`.
    pub overflow: Overflow,
    reader: PassageReader,
    dimensions: usize,
    created: u64,
}

/// A request that has been read.
#[non_exhaustive]
pub struct EmbeddingQuery {
    /// One for each input, for [`Embedder::pass`].
    pub passages: Vec<Passage>,
    dimensions: usize,
    is_base64: bool,
}

impl EmbeddingService {
    /// It refuses a text that is too long.
    pub fn new(model: impl Into<String>, embedder: &Embedder) -> EmbeddingService {
        EmbeddingService {
            model: model.into(),
            overflow: Overflow::Refuse,
            reader: embedder.reader().clone(),
            dimensions: embedder.dimensions(),
            created: service::now(),
        }
    }

    /// As [`super::Service::health`].
    pub fn health(&self) -> Result<Value, Failure> {
        self.reader.check_unchanged()?;
        Ok(json!({"status": "ok"}))
    }

    /// OpenAI's model object.
    pub fn describe(&self) -> Value {
        service::describe(&self.model, self.created)
    }

    /// As [`super::Service::tokenize`].
    pub fn tokenize(&self, json: &[u8]) -> Result<String, Failure> {
        self.reader.check_unchanged()?;
        service::tokenize(self.reader.tokenizer(), json)
    }

    /// The tokens of the longest text in `input`, or in `prompt`, whether or not they fit.
    pub fn count_tokens(&self, json: &[u8]) -> Result<usize, Failure> {
        let mut fields = Fields::parse(json)?;
        let inputs: WirePrompts = fields.require(fields.spelling(&["input", "prompt"]))?;
        inputs.into_list().into_iter().try_fold(0, |longest, input| match input {
            WirePrompt::Text(text) => Ok(self.reader.encode(&text)?.len().max(longest)),
            WirePrompt::Ids(ids) => Ok(ids.len().max(longest)),
        })
    }

    /// Reads `input`, `encoding_format`, `dimensions` and `truncate`.
    pub fn read(&self, json: &[u8]) -> Result<EmbeddingQuery, Failure> {
        let mut fields = Fields::parse(json)?;
        let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(Failure::in_field("encoding_format", "it must be \"float\" or \"base64\"")),
        };
        let dimensions = fields.integer("dimensions", 1..=self.dimensions as i64)?;
        let overflow = match fields.take("truncate")? {
            None => self.overflow,
            Some(true) => Overflow::Truncate,
            Some(false) => Overflow::Refuse,
        };
        let inputs = fields.require::<WirePrompts>("input")?.into_list();
        if inputs.len() > MOST_INPUTS {
            return Err(Failure::in_field("input", format!("a request may have {MOST_INPUTS} texts")));
        }
        let passage = |(index, input)| {
            let passage = match input {
                WirePrompt::Text(text) => self.reader.read(&text, overflow),
                WirePrompt::Ids(ids) => self.reader.read_ids(ids, overflow),
            };
            passage.map_err(|error| {
                let param = format!("input[{index}]");
                let advice = if error.settings().is_empty() { "" } else { "; with truncate, its end is left out" };
                let error = error.kind().error(format!("{param}: {error}{advice}"));
                Failure { param: Some(param), ..error.into() }
            })
        };
        let passages = inputs.into_iter().enumerate().map(passage).collect::<Result<_, _>>()?;
        let dimensions = dimensions.map_or(self.dimensions, |count| count as usize);
        Ok(EmbeddingQuery { passages, dimensions, is_base64 })
    }

    /// The response's JSON, from a vector for each of the query's passages.
    pub fn reply(&self, query: &EmbeddingQuery, vectors: Vec<Vec<f32>>) -> Result<String, Failure> {
        // As a tree of values, the numbers would take twenty times their memory.
        let mut data = String::new();
        for (index, mut vector) in vectors.into_iter().enumerate() {
            if query.dimensions < vector.len() {
                vector.truncate(query.dimensions);
                crate::embed::normalise(&mut vector)?;
            }
            let embedding = match query.is_base64 {
                true => format!("\"{}\"", STANDARD.encode(bytemuck::cast_slice(&vector))),
                false => serde_json::to_string(&vector).expect("numbers are JSON"),
            };
            data += &format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}},"#);
        }
        data.pop();
        let tokens: usize = query.passages.iter().map(|passage| passage.ids().len()).sum();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(format!(r#"{{"object":"list","data":[{data}],"model":{},"usage":{usage}}}"#, json!(self.model)))
    }
}
