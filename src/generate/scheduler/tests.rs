//! The scheduler on tiny models.

use std::collections::BTreeMap;

use super::*;
use crate::engine::tests::{MIXERS, path, settings, weights};
use crate::engine::{Settings, Weights};
use crate::generate::{Completion, Preparer, Prompt, Request};
use crate::text::Tokenizer;

struct Rig {
    weights: Weights,
    engine: Engine,
    preparer: Preparer,
    scheduler: Scheduler,
    tokens: BTreeMap<Ticket, Vec<u32>>,
    finished: BTreeMap<Ticket, Completion>,
}

impl Rig {
    fn new(family: &str, settings: &Settings) -> Rig {
        let mut weights = weights(family);
        let network = Network::load(&mut weights, settings).unwrap();
        let engine = Engine::new(&weights, settings, &mut |_| {}).unwrap();
        let preparer =
            Preparer::new(&"".into(), &weights, Tokenizer::new(&weights.gguf).unwrap(), &engine, settings).unwrap();
        // At these sizes a guess costs as much as a pass, so by the clock a network would hardly ever draft.
        let is_timed = network.is_none();
        let scheduler = Scheduler { network: network.map(Network::cheap), is_timed, ..Scheduler::new(engine.slots()) };
        Rig { weights, engine, preparer, scheduler, tokens: BTreeMap::new(), finished: BTreeMap::new() }
    }

    fn request(&self, prompt: impl IntoIterator<Item = u32>, tokens: usize) -> Request {
        let mut request = self.preparer.request(Prompt::Inputs(Vec::from_iter(prompt).into()));
        request.sampling.seed = Some(tokens as u64);
        Request { max_tokens: Some(tokens), ignore_end: true, logprobs: Some(0), ..request }
    }

    fn submit(&mut self, request: &Request) -> Ticket {
        self.scheduler.submit(self.preparer.prepare(request).unwrap())
    }

    fn step(&mut self) {
        self.scheduler.step(&mut self.engine, &self.weights.gguf, &mut |ticket, event| match event {
            Event::Token { id, .. } => self.tokens.entry(ticket).or_default().push(id),
            Event::Finished(completion) => assert!(self.finished.insert(ticket, completion.unwrap()).is_none()),
            _ => {}
        });
    }

    fn drain(&mut self) {
        for _ in 0..2000 {
            self.step();
        }
        assert_eq!(self.scheduler.pending(), 0);
    }

    fn answer(&mut self, request: &Request) -> Completion {
        let ticket = self.submit(request);
        self.drain();
        self.finished[&ticket].clone()
    }

    fn solo(&mut self, request: &Request) -> Vec<(u32, u32)> {
        self.engine.clear(0);
        bits(&self.answer(&Request { speculate: false, cancel: Default::default(), ..request.clone() }))
    }
}

/// Each token, and the bits of its log-probability, which depend on all of its logits.
fn bits(completion: &Completion) -> Vec<(u32, u32)> {
    completion.logprobs.iter().map(|token| (token.chosen.id, token.chosen.logprob.to_bits())).collect()
}

#[test]
fn answers_that_come_and_go_at_random_equal_their_solo_runs() {
    for (family, seed) in MIXERS.into_iter().chain(["../draft/qwen35", "../draft/gemma4"]).zip(0..) {
        let draft_model = (family == "../draft/gemma4").then(|| path("../draft/gemma4-assistant").into());
        let mut rig = Rig::new(family, &Settings { draft_model, ..settings(3) });
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut requests: Vec<(Ticket, Request)> = Vec::new();
        for _ in 0..120 {
            match rng.u8(..40) {
                0..5 => {
                    let prompt: Vec<_> =
                        (40..rng.u32(41..70)).chain((0..rng.usize(..6)).map(|_| rng.u32(70..72))).collect();
                    let mut request = rig.request(prompt, rng.usize(1..24));
                    // One likely token gives speculation something to guess.
                    request.sampling.logit_bias = vec![(70, 8.0 * rng.f32())];
                    requests.push((rig.submit(&request), request));
                }
                5..7 => requests.last().into_iter().for_each(|(_, request)| request.cancel.cancel()),
                7 if rng.bool() => {
                    rig.scheduler.suspend_all();
                    rig.engine.release();
                }
                _ => {}
            }
            rig.step();
        }
        rig.drain();

        let mut alone = Rig::new(family, &settings(1));
        for (ticket, request) in &requests {
            let completion = &rig.finished[ticket];
            let got = bits(completion);
            let expected = alone.solo(request);
            let whole = completion.stop_reason != StopReason::Cancelled;
            assert_eq!(got, if whole { &expected[..] } else { &expected[..got.len()] }, "{family}");
            assert_eq!(got.len(), rig.tokens.get(ticket).map_or(0, Vec::len));
        }
        assert!(rig.finished.values().filter(|completion| completion.cached_tokens > 0).count() > 2, "{family}");
    }
}

#[test]
fn an_mtp_block_and_an_assistant_are_often_right_and_change_no_bit() {
    for (family, draft) in [("../draft/qwen35", None), ("../draft/gemma4", Some("../draft/gemma4-assistant"))] {
        let mut rig = Rig::new(family, &Settings { draft_model: draft.map(|name| path(name).into()), ..settings(1) });
        let mut alone = Rig::new(family, &Settings { no_speculation: true, ..settings(1) });
        assert!(rig.engine.runs_companion() && !alone.engine.runs_companion());
        for temperature in [0.0, 0.8] {
            let mut request = rig.request([3, 1, 4, 1, 5, 9], 56);
            request.sampling.temperature = temperature;
            // The text then does not repeat itself, which leaves the lookup nothing to find.
            request.sampling.presence_penalty = 50.0;
            let completion = rig.answer(&request);
            assert_eq!(bits(&completion), alone.solo(&request), "{family} at {temperature}");
            let Completion { accepted_tokens: right, drafted_tokens: all, .. } = completion;
            assert!(right >= 8 && right < all, "{family} at {temperature}: {right} of {all} guesses were right");
        }
    }
}

#[test]
fn prompts_that_come_together_evaluate_their_common_start_once() {
    for family in MIXERS {
        let mut rig = Rig::new(family, &settings(4));
        for ending in 0..4 {
            rig.submit(&rig.request((40..80).chain([100 + ending, 7]), 3));
        }
        rig.drain();
        let cached: Vec<_> = rig.finished.values().map(|completion| completion.cached_tokens).collect();
        assert_eq!(cached, [0, 40, 40, 40], "{family}");
    }
}

#[test]
fn a_conversation_keeps_its_slot_while_others_come_between() {
    for family in MIXERS {
        let mut rig = Rig::new(family, &settings(2));
        let mut histories: [Vec<u32>; 2] = [100, 200].map(|first| (40..50).chain(first..first + 8).collect());
        for turn in 0..3 {
            for history in &mut histories {
                let completion = rig.answer(&rig.request(history.clone(), 5));
                assert!(turn == 0 || completion.cached_tokens == history.len() - 4, "{family}: {completion:?}");
                history.extend(bits(&completion).iter().map(|&(id, _)| id).chain([1, 2, 3]));
            }
        }
    }
}

#[test]
fn a_long_prompt_joins_in_pieces_while_an_answer_gets_a_token_from_each_pass() {
    let mut rig = Rig::new("llama", &Settings { context: Some(256), batch: None, ..settings(2) });
    let first = rig.submit(&Request { speculate: false, ..rig.request([5, 6], 50) });
    rig.step();
    let second = rig.submit(&rig.request(10..10 + 4 * PIECE as u32, 1));
    for passes in 1..=4 {
        assert!(!rig.finished.contains_key(&second));
        rig.step();
        assert_eq!(rig.tokens[&first].len(), 1 + passes);
    }
    assert!(rig.finished.contains_key(&second));
}

#[test]
fn when_memory_runs_short_the_latest_answer_waits_and_nothing_changes() {
    let roomy = |sequences| Settings { context: Some(1024), batch: None, ..settings(sequences) };
    let mut rig = Rig::new("llama", &roomy(3));
    let room = rig.engine.make_memory_short();
    let requests = [1, 2].map(|first| Request { speculate: false, ..rig.request((0..250).map(|id| id + first), 270) });
    let tickets = requests.each_ref().map(|request| rig.submit(request));
    let mut counts = vec![0];
    while rig.scheduler.pending() > 0 {
        rig.step();
        assert!(rig.engine.held_memory() <= room);
        counts.push(rig.scheduler.running.len());
    }
    counts.dedup();
    assert_eq!(counts, [0, 2, 1, 0, 1, 0]);
    let mut alone = Rig::new("llama", &roomy(1));
    for (ticket, request) in tickets.iter().zip(&requests) {
        assert_eq!(bits(&rig.finished[ticket]), alone.solo(request));
    }
}

#[test]
fn idle_slots_give_way_to_a_checkpoint() {
    let mut rig = Rig::new("qwen35", &settings(3));
    rig.engine.make_memory_short();
    rig.answer(&rig.request(100..110, 1));
    for ending in 0..2 {
        rig.submit(&rig.request((40..60).chain([100 + ending, 7]), 1));
    }
    rig.drain();
    assert_eq!(rig.finished.values().map(|completion| completion.cached_tokens).collect::<Vec<_>>(), [0, 0, 20]);
}
