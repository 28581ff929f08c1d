//! Decoding a token allocates nothing, on any thread. The count is the process's, so this test has one to itself.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use pudu::{Event, Message, Prompt, Reasoning, Session, Settings};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn decoding_allocates_nothing_on_several_threads_with_drafts_or_beside_others() {
    let tiny = |name: &str| format!("{}/models/tiny/{name}.gguf", env!("CARGO_MANIFEST_DIR"));
    let families = ["llama", "gemma4", "qwen35", "../variant/lfm2moe"];
    let plain = families.map(|family| [1, 3].map(|sequences| ("arch", family, sequences)));
    for (folder, family, sequences) in [plain.concat(), vec![("draft", "gemma4", 1), ("draft", "qwen35", 1)]].concat() {
        let mut settings = Settings::default();
        settings.draft_model = (folder == "draft" && family == "gemma4").then(|| tiny("draft/gemma4-assistant").into());
        settings.threads = Some(2);
        settings.gpu_layers = Some(0);
        settings.batch = Some(8);
        settings.sequences = Some(sequences);
        if family == "gemma4" && sequences == 1 {
            settings.key_cache = pudu::CacheType::Q8_0;
            settings.value_cache = pudu::CacheType::Q8_0;
        }
        if family == "llama" && sequences == 1 {
            settings.adapters.push(pudu::Adapter::new(tiny("lora/llama-all"), 0.1));
        }
        let mut session = Session::load(tiny(&format!("{folder}/{family}")), &settings).unwrap();
        // One family spends its tokens on a thought, and another on an answer that could have had one.
        session.set_chat_template("<think>{{ messages[0].content }}{{ '<think>' if enable_thinking }}").unwrap();
        let text = "AAAAAAAAAAAA";
        let prompt =
            if family == "llama" { Prompt::Text(text.into()) } else { Prompt::Chat(vec![Message::user(text)]) };
        let mut request = session.request(prompt);
        request.reasoning = if family == "qwen35" { Reasoning::On } else { Reasoning::Auto };
        request.reasoning_budget = Some(1000);
        request.max_tokens = Some(150);
        request.ignore_end = true;
        request.stop = vec!["never".into()];
        request.sampling.repeat_penalty = 1.1;
        request.sampling.seed = Some(1);
        // One likely token gives the lookup something to guess.
        request.sampling.logit_bias = vec![(65, if folder == "arch" { 9.0 } else { 0.0 })];
        for _ in 0..sequences {
            session.submit(session.preparer().prepare(&request).unwrap());
        }
        let mut counts = Vec::with_capacity(150 * sequences);
        let mut drafted = 0;
        while session.pending() > 0 {
            session.step(|_, event| match event {
                Event::Token { .. } => counts.push(ALLOCATIONS.load(Ordering::Relaxed)),
                Event::Finished(completion) => drafted += completion.unwrap().drafted_tokens,
                _ => {}
            });
        }
        // Between these no answer starts or ends.
        assert_eq!(counts[10 * sequences], counts[140 * sequences], "{family}, {sequences} sequences");
        assert!(sequences > 1 || drafted > 0, "{family}");
    }
}
