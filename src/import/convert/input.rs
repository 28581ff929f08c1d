//! What a family may ask of a checkpoint.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::config::Config;
use super::fp8;
use super::weights::Weights;

pub struct Input<'a> {
    pub folder: &'a Path,
    /// All of config.json.
    pub whole: Config,
    /// The language model's part of it: `text_config`, or else all.
    pub text: Config,
    /// `None` until they are downloaded.
    pub weights: Option<&'a Weights>,
}

impl<'a> Input<'a> {
    pub fn read(folder: &'a Path, weights: Option<&'a Weights>) -> Result<Input<'a>> {
        let whole = Config::read(folder, "config.json")?.context("it has no config.json")?;
        let text = whole.section("text_config")?.unwrap_or_else(|| whole.clone());
        Ok(Input { folder, whole, text, weights })
    }

    pub fn check_quantisation(&self) -> Result<()> {
        let Some(settings) = self.whole.section("quantization_config")? else { return Ok(()) };
        let is_readable = settings.value("quant_method").is_some_and(|method| method == "mxfp4" || method == "fp8");
        ensure!(is_readable, "its weights are quantised already; convert the original model");
        settings.only("weight_block_size", &[[fp8::SIDE; 2].into()])
    }

    /// A JSON file of the checkpoint; empty if there is none.
    pub fn file(&self, name: &str) -> Result<Config> {
        Ok(Config::read(self.folder, name)?.unwrap_or_default())
    }

    /// Whether a tensor is stored. Before the weights have come, every one counts as stored.
    pub fn has(&self, source: &str) -> bool {
        self.weights.is_none_or(|weights| weights.has(source))
    }
}
