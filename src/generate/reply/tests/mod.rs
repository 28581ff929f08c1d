//! A model whose words are given, under every way to cut them into tokens.

mod calls;
mod channels;
mod templates;
mod thoughts;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use serde_json::{Value, json};

use super::{Reader, Transcript};
use crate::generate::chooser::choose_allowed;
use crate::generate::constraint::Compiler;
use crate::generate::tools::{self, Offer};
use crate::text::tests::extended;
use crate::text::{ChatOptions, ChatTemplate, Tokenizer};
use crate::{Completion, Event, Message, Prompt, Request, Session, Settings, StopReason, Tool};

const ENDS: [&str; 7] =
    ["<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"];
const MARKERS: [&str; 17] = [
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|python_tag|>",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
];
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
/// In the recorded vocabulary, the id of byte 0.
const FIRST_BYTE: usize = 10;
const WIDEST_TOKEN: usize = 4;

fn own_template(family: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/tools/{family}.jinja")))
        .unwrap()
}

fn request(tools: &[Tool]) -> Request {
    static DEFAULTS: LazyLock<Request> = LazyLock::new(|| {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/models/tiny/arch/llama.gguf");
        let settings = Settings { gpu_layers: Some(0), threads: Some(1), ..Settings::default() };
        Session::load(path, &settings).unwrap().request(Prompt::Chat(vec![Message::user("QUESTION")]))
    });
    Request { tools: tools.to_vec(), ..DEFAULTS.clone() }
}

fn tool(name: &str, properties: Value) -> Tool {
    Tool::new(name, "Does it.", json!({"type": "object", "properties": properties}))
}

fn calls_of(completion: &Completion) -> Value {
    completion.calls.iter().map(|call| json!([call.name, call.arguments])).collect()
}

struct Rig {
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    compiler: Compiler,
    by_text: HashMap<Vec<u8>, u32>,
}

impl Rig {
    /// Its markers are control tokens, and each short run of the bytes of `words` is a token too.
    fn new(template: &str, words: &str) -> Rig {
        let plain = extended("bytes", &[], json!({}));
        let letters = plain.metadata.strings("tokenizer.ggml.tokens").unwrap().unwrap();
        let spell = |run: &[u8]| run.iter().map(|&byte| letters[FIRST_BYTE + usize::from(byte)]).collect::<String>();
        let runs: BTreeSet<_> =
            (2..=WIDEST_TOKEN).flat_map(|width| words.as_bytes().windows(width)).map(spell).collect();
        let controls = ENDS.iter().chain(&MARKERS).map(|&marker| (marker, CONTROL));
        let added: Vec<_> = controls.chain(runs.iter().map(|run| (run.as_str(), NORMAL))).collect();
        let gguf = extended("bytes", &added, json!({"pre": "llama-bpe"}));
        let tokenizer = Tokenizer::with_template(&gguf, Some(template)).unwrap();
        Rig {
            template: ChatTemplate::new(&gguf, &tokenizer, Some(template), None).unwrap().unwrap(),
            compiler: Compiler::new(&tokenizer).unwrap(),
            by_text: (0..tokenizer.len() as u32).map(|id| (tokenizer.bytes(id).to_vec(), id)).collect(),
            tokenizer: Arc::new(tokenizer),
        }
    }

    fn prompt(&self, request: &Request) -> Result<Vec<u32>> {
        let Prompt::Chat(messages) = &request.prompt else { unreachable!() };
        let mut options =
            ChatOptions { think: request.thinks(), continue_last: request.continue_last, ..Default::default() };
        let messages = tools::for_template(self.template.source(), request, messages, &mut options);
        self.template.encode(&self.tokenizer, &messages, &options)
    }

    fn spelled(&self, ids: &[u32]) -> String {
        let spell = |&id: &u32| self.tokenizer.control_text(id).map_or(self.tokenizer.bytes(id), str::as_bytes);
        String::from_utf8_lossy(&ids.iter().flat_map(spell).copied().collect::<Vec<_>>()).into()
    }

    fn reader(&self, request: &Request, prompt: &[u32]) -> Result<Reader> {
        let template = Some(self.template.source());
        let offer = Offer::of(request, template)?;
        let compile = |constraint: &_| self.compiler.compile(constraint, &self.tokenizer);
        Reader::new(request, prompt, template, offer.as_ref(), self.tokenizer.clone(), compile)
    }

    /// With the markers as tokens, and then in plain tokens of each width from each offset.
    fn cuts(&self, words: &str) -> Vec<Vec<u32>> {
        let mut cuts = vec![self.tokenizer.encode(words, false).unwrap()];
        for (width, offset) in (1..=WIDEST_TOKEN).flat_map(|width| (0..width).map(move |offset| (width, offset))) {
            let (head, rest) = words.as_bytes().split_at(offset.min(words.len()));
            cuts.push(head.chunks(1).chain(rest.chunks(width)).map(|run| self.by_text[run]).collect());
        }
        cuts
    }

    /// Runs an answer whose tokens `next` takes, until it gives none. The events must add up to the completion.
    fn run(&self, request: &Request, prompt: &[u32], mut next: impl FnMut(&mut Reader) -> Option<u32>) -> Completion {
        let mut reader = self.reader(request, prompt).unwrap();
        let mut transcript = Transcript::new(request, &reader, prompt, 1, 0);
        let mut streamed = Completion::default();
        let mut calls: Vec<[String; 3]> = Vec::new();
        let mut emit = |event: Event| match event {
            Event::Text(text) => streamed.text += text,
            Event::Thought(text) => streamed.reasoning += text,
            Event::Answer(text) => streamed.answer += text,
            Event::CallStart { index, id, name } => calls.insert(index, [id, name, ""].map(String::from)),
            Event::CallArguments { index, json } => calls[index][2] += json,
            _ => unreachable!(),
        };
        let reason = loop {
            reader.start_token();
            let forced = reader.forced().unwrap().inspect(|&id| assert!(reader.take(id).unwrap()));
            match forced.or_else(|| next(&mut reader)) {
                None => break StopReason::Length,
                Some(id) if self.tokenizer.is_end(id) => break StopReason::End,
                Some(_) => transcript.add(&reader, &mut emit).unwrap(),
            }
            if transcript.is_stopped() {
                break StopReason::StopString;
            } else if reader.is_complete() {
                break StopReason::End;
            }
        };
        let whole = transcript.finish(reader, reason, Completion::default(), &mut emit).unwrap();
        assert_eq!(
            [&streamed.text, &streamed.reasoning, &streamed.answer],
            [&whole.text, &whole.reasoning, &whole.answer]
        );
        assert!(calls.len() == whole.calls.len() || whole.has_cut_call);
        for (call, [id, name, json]) in whole.calls.iter().zip(calls) {
            assert_eq!(*call, crate::ToolCall::new(id, name, serde_json::from_str(&json).unwrap()));
        }
        whole
    }

    /// Fails if one of `ids` is refused.
    fn say(&self, request: &Request, prompt: &[u32], ids: &[u32]) -> Completion {
        let mut said = 0;
        self.run(request, prompt, |reader| {
            let &id = ids.get(said)?;
            said += 1;
            assert!(reader.take(id).unwrap(), "refused at the end of {:?}", self.spelled(&ids[..said]));
            Some(id)
        })
    }

    /// A model that wants tokens at random, and signs a little more.
    fn babble(&self, request: &Request, prompt: &[u32], seed: u64, mut tokens: usize) -> Completion {
        let mut random = fastrand::Rng::with_seed(seed);
        self.run(request, prompt, |reader| {
            tokens = tokens.checked_sub(1)?;
            let weight = |id| if self.tokenizer.bytes(id).iter().all(u8::is_ascii_punctuation) { 1.1 } else { 1.0 };
            let mut logits: Vec<f32> = (0..self.tokenizer.len() as u32).map(|id| random.f32() * weight(id)).collect();
            let best = |logits: &[f32]| Ok((0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0);
            Some(choose_allowed(reader, &mut logits, best).unwrap())
        })
    }
}

/// What comes of `words` and an end token, which must be the same however they are cut.
#[track_caller]
fn answer(template: &str, request: &Request, words: &str) -> Completion {
    let rig = Rig::new(template, words);
    let prompt = rig.prompt(request).unwrap();
    let say = |ids: &Vec<u32>| rig.say(request, &prompt, &[ids, &rig.tokenizer.end_tokens()[..1]].concat());
    let mut all: Vec<_> = rig.cuts(words).iter().map(say).collect();
    let parts = |one: &Completion| (one.reasoning.clone(), one.answer.clone(), one.calls.clone(), one.stop_reason);
    for other in &all {
        assert_eq!(parts(other), parts(&all[0]), "{words}");
    }
    // In plain tokens, every marker prints.
    all.swap_remove(1)
}

/// Asserts that `good` is taken, and that the first token of `bad`, or else the end, is refused after it.
#[track_caller]
fn assert_refused(template: &str, request: &Request, good: &str, bad: &str) {
    let rig = Rig::new(template, "");
    let mut reader = rig.reader(request, &rig.prompt(request).unwrap()).unwrap();
    for id in rig.tokenizer.encode(good, false).unwrap() {
        assert!(reader.take(id).unwrap(), "{good}");
    }
    let id = rig.tokenizer.encode(bad, false).unwrap().first().copied().unwrap_or(rig.tokenizer.end_tokens()[0]);
    assert!(!reader.allowed().unwrap()[id as usize] && !reader.take(id).unwrap(), "{bad} after {good}");
}
