//! The model that requests are read for, and the endpoints that need no answer from it.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::Failure;
use super::fields::Fields;
use crate::text::Tokenizer;
use crate::{Error, ErrorKind, Message, Part, Preparer, Prompt, Request, Role};

/// A PNG of one pixel.
const PIXEL: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x02\0\0\0\x90wS\xde\
    \0\0\0\x0cIDATx\x9cc\xf8\xcf\xc0\0\0\x03\x01\x01\0\xc9\xfe\x92\xef\0\0\0\0IEND\xaeB`\x82";

/// A model as OpenAI's clients see it. Any thread may use it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Service {
    /// The name in replies. A request may ask for any.
    pub model: String,
    /// What holds where a request says nothing. If its prompt is a chat, those messages open each chat that has no
    /// system message of its own.
    pub defaults: Request,
    pub(super) preparer: Preparer,
    /// Whether the model reads images, once that is settled.
    pub(super) sees: Option<bool>,
    created: u64,
}

impl Service {
    /// With the model's own defaults.
    pub fn new(model: impl Into<String>, preparer: Preparer) -> Service {
        let defaults = preparer.request(Prompt::Chat(Vec::new()));
        Service { model: model.into(), defaults, preparer, sees: None, created: now() }
    }

    /// Finds the projector now and tries it, or says why images are refused. No request then causes a search or a
    /// download.
    pub fn settle_projector(&mut self) -> Result<(), Error> {
        let question = Message::new(Role::User, vec![Part::Image(PIXEL.into()), Part::Text(".".into())]);
        let trial = self.preparer.request(Prompt::Chat(vec![question]));
        let outcome = self.preparer.check_projector().and_then(|()| {
            self.preparer
                .prepare(&trial)
                .map(drop)
                .map_err(|fault| ErrorKind::InvalidSettings.error(&fault).see(fault.settings()))
        });
        self.sees = Some(outcome.is_ok());
        outcome
    }

    /// Whether [`Service::settle_projector`] has found one.
    pub fn reads_images(&self) -> bool {
        self.sees == Some(true)
    }

    /// Finds a fault in the defaults' sampling, stop strings or constraint, which would fail every request.
    pub fn check_defaults(&self) -> Result<(), Error> {
        let request = Request { prompt: Prompt::Inputs(vec![0].into()), ..self.defaults.clone() };
        self.preparer.prepare(&request).map(drop)
    }

    /// llama-server's `/health`. It fails once the model's file has changed.
    pub fn health(&self) -> Result<Value, Failure> {
        self.preparer.count_tokens(&self.preparer.request(Prompt::Inputs(Default::default())))?;
        Ok(json!({"status": "ok"}))
    }

    /// OpenAI's model object.
    pub fn describe(&self) -> Value {
        let mut model = describe(&self.model, self.created);
        model["modalities"] = json!({"vision": self.reads_images()});
        model
    }

    /// llama-server's `/tokenize`: `content`, `add_special`, `parse_special` and `with_pieces`. Returns JSON.
    pub fn tokenize(&self, json: &[u8]) -> Result<String, Failure> {
        tokenize(self.preparer.tokenizer(), json)
    }
}

pub fn describe(model: &str, created: u64) -> Value {
    json!({"id": model, "object": "model", "created": created, "owned_by": "pudu"})
}

pub fn tokenize(tokenizer: &Tokenizer, json: &[u8]) -> Result<String, Failure> {
    let mut fields = Fields::parse(json)?;
    let content: String = fields.require("content")?;
    let adds_bos = fields.take("add_special")?.unwrap_or(false);
    let ids = if fields.take("parse_special")?.unwrap_or(true) {
        tokenizer.encode(&content, adds_bos)
    } else {
        tokenizer.encode_typed(&content, adds_bos)
    };
    let ids = ids.map_err(|fault| Failure::in_field("content", fault))?;
    let has_pieces = fields.take("with_pieces")?.unwrap_or(false);
    let describe = |id: u32| {
        let bytes = tokenizer.bytes(id);
        let piece = || str::from_utf8(bytes).map_or_else(|_| Value::from(bytes), Value::from);
        if has_pieces { json!({"id": id, "piece": piece()}) } else { id.into() }
    };
    // As a tree of values, the tokens would take hundreds of times the text's memory.
    let mut list: String = ids.into_iter().map(|id| describe(id).to_string() + ",").collect();
    list.pop();
    Ok(format!(r#"{{"tokens":[{list}]}}"#))
}

/// In seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
