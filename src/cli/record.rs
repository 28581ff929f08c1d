//! What is reported of an answer: as JSON, or as a line of timings.

use std::fmt;
use std::time::Duration;

use pudu::engine::Placement;
use pudu::{Completion, Request, StopReason, TokenLogprobs};
use serde::Serialize;
use serde_json::{Map, Value, json};

#[derive(Serialize)]
pub struct Record<'a> {
    text: &'a str,
    /// `content`, `reasoning_content` and `tool_calls`, as in OpenAI's message.
    #[serde(flatten)]
    parts: Map<String, Value>,
    stop_reason: StopReason,
    prompt_tokens: usize,
    cached_tokens: usize,
    encoded_images: usize,
    generated_tokens: usize,
    drafted_tokens: usize,
    accepted_tokens: usize,
    seed: u64,
    timings: Timings,
    placement: Placement,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [TokenLogprobs]>,
}

#[derive(Serialize)]
struct Timings {
    load_ms: f64,
    image_ms: f64,
    prefill_ms: f64,
    decode_ms: f64,
    prefill_tps: f64,
    decode_tps: f64,
}

impl<'a> Record<'a> {
    pub fn new(request: &Request, completion: &'a Completion, placement: Placement, load_ms: f64) -> Record<'a> {
        let Completion { prompt_tokens, cached_tokens, generated_tokens, image_time, decode_time, .. } = *completion;
        let prompt_time = completion.prompt_time.saturating_sub(image_time);
        let rate = |tokens: usize, time: Duration| rounded(tokens as f64 / time.as_secs_f64().max(1e-9));
        // The prompt's pass gives the first token, and an end token takes a pass too.
        let chosen =
            generated_tokens + usize::from(matches!(completion.stop_reason, StopReason::End | StopReason::ToolCalls));
        let mut parts = json!(completion.message()).as_object().cloned().unwrap_or_default();
        parts.shift_remove("role");
        Record {
            text: &completion.text,
            parts,
            stop_reason: completion.stop_reason,
            prompt_tokens,
            cached_tokens,
            encoded_images: completion.encoded_images,
            generated_tokens,
            drafted_tokens: completion.drafted_tokens,
            accepted_tokens: completion.accepted_tokens,
            seed: completion.seed,
            timings: Timings {
                load_ms: rounded(load_ms),
                image_ms: rounded(image_time.as_secs_f64() * 1e3),
                prefill_ms: rounded(prompt_time.as_secs_f64() * 1e3),
                decode_ms: rounded(decode_time.as_secs_f64() * 1e3),
                prefill_tps: rate(prompt_tokens - cached_tokens, prompt_time),
                decode_tps: rate(chosen.saturating_sub(1), decode_time),
            },
            placement,
            logprobs: request.logprobs.map(|_| &completion.logprobs[..]),
        }
    }
}

pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Timings { load_ms, image_ms, prefill_ms, prefill_tps, decode_tps, .. } = self.timings;
        write!(f, "timings: load {load_ms:.0} ms; ")?;
        if self.encoded_images > 0 {
            write!(f, "images {image_ms:.0} ms; ")?;
        }
        write!(f, "prompt {} tokens", self.prompt_tokens)?;
        if self.cached_tokens > 0 {
            write!(f, " ({} cached)", self.cached_tokens)?;
        }
        write!(f, " in {prefill_ms:.0} ms, {prefill_tps:.1} tokens/s; answer {} tokens", self.generated_tokens)?;
        if self.accepted_tokens > 0 {
            write!(f, " ({} guessed ahead)", self.accepted_tokens)?;
        }
        write!(f, ", {decode_tps:.1} tokens/s; seed {}", self.seed)
    }
}
