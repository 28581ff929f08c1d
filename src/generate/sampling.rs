//! The options of the sampler, and their defaults.

use anyhow::{Result, ensure};

use crate::gguf::Metadata;

/// How the next token is chosen. The steps apply in the order of the fields, as in llama.cpp.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Added to the logits of these tokens. Negative infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// How many of the last tokens, of prompt and answer alike, the penalties look at.
    pub repeat_last_n: usize,
    /// Divides a recent token's logit, or multiplies it if it is negative; 1 is off.
    pub repeat_penalty: f32,
    /// Taken from a recent token's logit for each time that it occurs.
    pub frequency_penalty: f32,
    /// Taken from a recent token's logit once.
    pub presence_penalty: f32,
    /// Keeps this many likeliest tokens; 0 is off.
    pub top_k: usize,
    /// Keeps the likeliest tokens until they have this share of the probability; 1 is off.
    pub top_p: f32,
    /// Drops tokens with less than this share of the likeliest one's probability; 0 is off.
    pub min_p: f32,
    /// Divides the logits. At 0 or less, the likeliest token is chosen.
    pub temperature: f32,
    /// `None` draws one.
    pub seed: Option<u64>,
}

impl Sampling {
    /// llama.cpp's defaults, under those that a model's author put in the file.
    pub(super) fn for_model(metadata: &Metadata) -> Result<Sampling> {
        let number = |name: &str, default: f32| -> Result<f32> {
            Ok(metadata.float(&format!("general.sampling.{name}"))?.unwrap_or(default))
        };
        let last_n = number("penalty_last_n", 64.0)?;
        Ok(Sampling {
            logit_bias: Vec::new(),
            repeat_last_n: if last_n < 0.0 { usize::MAX } else { last_n as usize },
            repeat_penalty: number("penalty_repeat", 1.0)?,
            frequency_penalty: number("penalty_freq", 0.0)?,
            presence_penalty: number("penalty_present", 0.0)?,
            top_k: number("top_k", 40.0)? as usize,
            top_p: number("top_p", 0.95)?,
            min_p: number("min_p", 0.05)?,
            temperature: number("temp", 0.8)?,
            seed: None,
        })
    }

    pub(super) fn validate(&self, vocab: usize) -> Result<()> {
        for (name, value) in [("top-p", self.top_p), ("min-p", self.min_p)] {
            ensure!((0.0..=1.0).contains(&value), "{name} is {value}, and must be from 0 to 1");
        }
        for (name, value) in [
            ("the temperature", self.temperature),
            ("the repeat penalty", self.repeat_penalty),
            ("the frequency penalty", self.frequency_penalty),
            ("the presence penalty", self.presence_penalty),
        ] {
            ensure!(value.is_finite(), "{name} is {value}, and must be a finite number");
        }
        ensure!(self.repeat_penalty > 0.0, "the repeat penalty is {}, and must be above 0", self.repeat_penalty);
        for &(id, bias) in &self.logit_bias {
            ensure!((id as usize) < vocab, "token {id} has a logit bias, but is not in the vocabulary of {vocab}");
            ensure!(!bias.is_nan(), "the logit bias of token {id} is not a number");
        }
        Ok(())
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repeat_last_n > 0
            && (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1.0, 0.0, 0.0)
    }

    /// Whether the choice is simply the largest logit.
    pub(super) fn is_plain_greedy(&self) -> bool {
        self.temperature <= 0.0 && self.logit_bias.is_empty() && !self.has_penalties()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_defaults_replace_ours_one_by_one() {
        let mut metadata = Metadata::default();
        metadata.set("general.sampling.temp", 0.5f32);
        metadata.set("general.sampling.top_k", 20u32);
        metadata.set("general.sampling.penalty_repeat", 1.25f32);
        let sampling = Sampling::for_model(&metadata).unwrap();
        assert_eq!((sampling.temperature, sampling.top_k, sampling.repeat_penalty), (0.5, 20, 1.25));
        assert_eq!((sampling.top_p, sampling.min_p, sampling.repeat_last_n), (0.95, 0.05, 64));
    }
}
