//! An image is known by its content, and is encoded in steps.

use pudu::{Completion, Event, Message, Part, Prompt, Request, Role, Session, Settings, StopReason};

use super::checkpoint::{Converted, path};
use super::logprobs;

fn session(model: &Converted, sequences: usize) -> Session {
    let mut settings = Settings::default();
    settings.threads = Some(1);
    settings.gpu_layers = Some(0);
    settings.sequences = Some(sequences);
    Session::load(&model.model, &settings).unwrap()
}

/// Its parts are files of `models/vision`, or else text.
fn request(session: &Session, parts: &[&str]) -> Request {
    let part = |part: &&str| {
        std::fs::read(path(part)).map_or_else(|_| Part::Text(part.to_string()), |file| Part::Image(file.into()))
    };
    let mut request = session.request(Prompt::Chat(vec![Message::new(Role::User, parts.iter().map(part).collect())]));
    request.max_tokens = Some(6);
    request.ignore_end = true;
    request.logprobs = Some(1);
    request.sampling.temperature = 0.0;
    request.sampling.repeat_penalty = 1.1;
    request
}

fn ask(session: &mut Session, parts: &[&str]) -> Completion {
    session.generate(&request(session, parts), |_| {}).unwrap()
}

fn numbers(completion: &Completion) -> Vec<f32> {
    completion.logprobs.iter().map(|token| token.chosen.logprob).collect()
}

#[test]
fn a_known_image_is_not_encoded_again_and_another_never_passes_for_it() {
    for name in ["gemma3", "lfm2"] {
        let model = Converted::new(name);
        let mut kept = session(&model, 1);
        let questions: [(&[&str], usize); 5] = [
            (&["wide.png", "what?"], 1),
            (&["wide.png", "who?"], 0),
            (&["tall.png", "who?"], 1),
            (&["see", "wide.png", "and", "tall.png"], 0),
            (&["see", "wide.png", "and", "wide.png"], 0),
        ];
        for (parts, encoded) in questions {
            let completion = ask(&mut kept, parts);
            assert_eq!(completion.encoded_images, encoded, "{name} {parts:?}");
            assert_eq!(numbers(&completion), numbers(&ask(&mut session(&model, 1), parts)), "{name} {parts:?}");
        }
    }
}

#[test]
fn a_prompt_cache_spares_the_next_run_the_encoding() {
    for name in ["idefics3", "gemma3", "qwen35"] {
        let model = Converted::new(name);
        let cache = ["--prompt-cache", &model.scratch.path("cache")];
        let long = "what is this? ".repeat(50);
        for (image, prompt, encoded) in [("wide.png", &*long, 1), ("wide.png", "who?", 0), ("tall.png", "who?", 1)] {
            let record = model.ask(&[image], prompt, &cache).json();
            assert_eq!(record["encoded_images"], encoded, "{name} {image} {prompt}");
            assert_eq!(logprobs(&record), logprobs(&model.ask(&[image], prompt, &[]).json()), "{name} {image}");
        }
    }
}

#[test]
fn encoding_reports_each_step_and_can_be_cancelled_after_any() {
    let model = Converted::new("idefics3");
    let mut session = session(&model, 1);
    let cancelled = request(&session, &["wide.png"]);
    let mut steps = Vec::new();
    let generation = session.preparer().prepare(&cancelled).unwrap();
    let completion = session.run(generation, |event| {
        if let Event::Encoding { done, total } = event {
            steps.push((done, total));
            if done == 3 {
                cancelled.cancel.cancel();
            }
        }
    });
    assert_eq!(completion.unwrap().stop_reason, StopReason::Cancelled);
    // Ten tiles of two layers.
    assert_eq!(steps, [(0, 20), (1, 20), (2, 20), (3, 20)]);
    assert_eq!(numbers(&ask(&mut session, &["wide.png"])), numbers(&ask(&mut self::session(&model, 1), &["wide.png"])));
}

#[test]
fn other_answers_go_on_while_an_image_is_encoded() {
    let model = Converted::new("idefics3");
    let mut shared = session(&model, 3);
    let questions: [&[&str]; 3] = [&["wide.png", "what?"], &["tall.png"], &["only text"]];
    let tickets = questions.map(|parts| shared.submit(shared.preparer().prepare(&request(&shared, parts)).unwrap()));
    let mut finished = Vec::new();
    while shared.pending() > 0 {
        shared.step(|ticket, event| {
            if let Event::Finished(outcome) = event {
                finished.push((ticket, numbers(&outcome.unwrap())));
            }
        });
    }
    let alone = [2, 0, 1].map(|index| (tickets[index], numbers(&ask(&mut session(&model, 1), questions[index]))));
    assert_eq!(finished, alone);
}
