//! The public API.

use pudu::{Prompt, Request, Session, Settings, StopReason};

use crate::support::tiny;

fn load(model: &str) -> (Session, Request) {
    let mut settings = Settings::default();
    (settings.threads, settings.gpu_layers, settings.batch) = (Some(1), Some(0), Some(8));
    let session = Session::load(tiny(model), &settings).unwrap();
    let mut request = session.request(Prompt::Text("12345".into()));
    (request.sampling.seed, request.ignore_end, request.max_tokens) = (Some(1), true, Some(20));
    (session, request)
}

#[test]
fn a_cancelled_answer_leaves_the_session_usable() {
    let (mut session, mut request) = load("arch/qwen35");
    let mut streamed = String::new();
    let whole = session.generate(&request, |text| streamed += text).unwrap();
    assert_eq!((&whole.text, whole.stop_reason), (&streamed, StopReason::Length));

    let cut = session.generate(&request, |_| request.cancel.cancel()).unwrap();
    assert!(cut.stop_reason == StopReason::Cancelled && cut.generated_tokens < 5 && whole.text.starts_with(&cut.text));
    assert_eq!(session.generate(&request, |_| panic!("it is cancelled already")).unwrap().generated_tokens, 0);

    request.cancel = pudu::Cancel::default();
    let elsewhere = std::thread::spawn(move || session.generate(&request, |_| {}).unwrap());
    assert_eq!(elsewhere.join().unwrap().text, whole.text);
}

#[test]
fn decoding_a_token_allocates_nothing() {
    for model in ["arch/llama", "arch/gemma4", "arch/qwen35"] {
        let (mut session, mut request) = load(model);
        (request.sampling.repeat_penalty, request.stop) = (1.1, vec!["never".into()]);
        // One likely token makes speculation run too.
        request.sampling.logit_bias = vec![(65, 6.0)];
        let mut allocations = |tokens| {
            request.max_tokens = Some(tokens);
            allocation_counter::measure(|| {
                assert_eq!(session.generate(&request, |_| {}).unwrap().generated_tokens, tokens)
            })
            .count_total
        };
        // The first requests take the memory that is taken only on first use.
        let [_, _, short, long] = [200, 200, 20, 200].map(&mut allocations);
        assert_eq!(short, long, "{model}");
    }
}
