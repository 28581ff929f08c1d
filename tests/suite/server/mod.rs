//! `pudu serve`, over loopback. `tests/server` drives it with real clients.

mod access;
mod client;
mod embeddings;
mod images;
mod limits;

use serde_json::{Value, json};

use crate::support::{Scratch, TEMPLATE, answer, tiny};
use client::{CHAT, Response, Server, started};

/// Room for [`endless`].
const LONG_CONTEXT: [&str; 2] = ["-c", "16384"];

fn chat(text: &str, fields: Value) -> Value {
    let mut request = json!({"messages": [{"role": "user", "content": text}], "ignore_eos": true, "max_tokens": 8});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// Far more work than any test waits for.
fn endless(stream: bool) -> Value {
    chat("Go on", json!({"max_tokens": -1, "n": 32, "stream": stream}))
}

fn content(response: &Response) -> Value {
    response.json()["choices"][0]["message"]["content"].take()
}

#[test]
fn concurrent_answers_are_the_command_lines() {
    let scratch = Scratch::new();
    let template = scratch.file("template", TEMPLATE);
    for model in ["arch/gemma3", "arch/lfm2"] {
        let server = Server::start(model, &["-np", "3", "-sys", "Hm.", "--top-k", "5"]);
        let prompts = ["a", "The same start, and one end", "The same start, and another", "\u{1f98c}"];
        let request = |prompt| chat(prompt, json!({"seed": 1, "max_tokens": 24}));
        let streams = prompts.map(|prompt| server.begin_post(CHAT, &request(prompt)));
        for (prompt, stream) in prompts.into_iter().zip(streams) {
            let alone =
                answer(model, &["--chat-template-file", &template, "-sys", "Hm.", "--top-k", "5", "-p", prompt]);
            assert_eq!(content(&Response::read(stream)), alone["text"], "{model}: {prompt}");
        }
    }
}

#[test]
fn a_next_turn_evaluates_only_what_is_new_after_another_clients_request() {
    for model in ["arch/llama", "arch/gemma3", "arch/qwen35"] {
        let server = Server::start(model, &["-c", "512"]);
        let mut request = chat("The first turn, which is longer than a window.", json!({}));
        let first = server.post(CHAT, &request).json();
        server.post(CHAT, &chat("Somebody else", json!({}))).json();
        let later = [json!({"role": "assistant", "content": "Rewritten."}), json!({"role": "user", "content": "And?"})];
        request["messages"].as_array_mut().unwrap().extend(later);
        let second = server.post(CHAT, &request).json();
        let cached = second["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        assert!(cached + 1 >= first["usage"]["prompt_tokens"].as_u64().unwrap(), "{model}: {first} {second}");
    }
}

#[test]
fn a_stream_is_events_that_end_with_done() {
    let server = Server::start("arch/llama", &[]);
    let response = server.post(CHAT, &chat("Hi", json!({"seed": 2, "stream": true})));
    assert_eq!(response.header("content-type"), Some("text/event-stream"));
    let mut events = response.events();
    assert_eq!(events.pop(), Some("[DONE]"));
    let chunks: Vec<Value> = events.iter().map(|data| serde_json::from_str(data).unwrap()).collect();
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(content(&server.post(CHAT, &chat("Hi", json!({"seed": 2})))), text);
}

#[test]
fn each_path_answers_or_says_why_not() {
    let server = Server::start("arch/llama", &["-c", "64", "-a", "mine"]);
    assert_eq!(server.ask("GET /health", &[]).json(), json!({"status": "ok"}));
    assert_eq!(server.ask("GET /models", &[]).json()["data"][0]["id"], "mine");
    assert_eq!(server.ask("GET /v1/models/mine", &[]).json()["object"], "model");
    assert!(server.ask("GET /?a", &[]).body.starts_with("<!doctype html>"));
    assert_eq!(server.ask("HEAD /", &[]).body, "");
    assert_eq!(server.post("/tokenize", &json!({"content": "a"})).json(), json!({"tokens": [97]}));
    let marked = server.begin("POST /v1/completions", &[], "\u{feff}{\"prompt\": \"a\", \"max_tokens\": 1}\r\n");
    assert_eq!(Response::read(marked).json()["object"], "text_completion");

    server.ask("GET /../Cargo.toml", &[]).is_refusal(404, "unknown_url");
    server.ask(&format!("GET {CHAT}"), &[]).is_refusal(405, "wrong_method");
    server.post("/v1/embeddings", &json!({"input": "a"})).is_refusal(501, "not_supported");
    server.post(CHAT, &chat("a", json!({"mirostat": 2}))).is_refusal(400, "unsupported_parameter");
    server.post(CHAT, &chat(&"x".repeat(200), json!({"stream": true}))).is_refusal(400, "context_length_exceeded");
    assert_eq!(server.ask(&format!("POST {CHAT}"), &[]).status, 400);
}

#[test]
fn a_client_that_leaves_stops_its_work() {
    let server = Server::start("arch/llama", &LONG_CONTEXT);
    let whole = server.begin_post(CHAT, &endless(false));
    let streamed = started(server.begin_post(CHAT, &endless(true)));
    drop((whole, streamed));
    server.post(CHAT, &chat("Still there?", json!({}))).json();
    server.wait_until_idle();
}

#[test]
fn sigterm_tells_the_clients_and_nothing_was_logged() {
    let mut server = Server::start("arch/llama", &LONG_CONTEXT);
    server.post(CHAT, &chat("A secret", json!({}))).json();
    assert_eq!(server.post(CHAT, &chat("A secret", json!({"grammar": "secret"}))).status, 400);
    let _idle = server.send("");
    let streamed = started(server.begin_post(CHAT, &endless(true)));
    let reader = std::thread::spawn(|| Response::read(streamed));
    assert_eq!(server.terminate(), (Some(0), String::new()));
    let response = reader.join().unwrap();
    assert!(response.events().last().unwrap().contains("shutting_down"));
}

#[test]
fn a_model_that_changed_is_reported() {
    let scratch = Scratch::new();
    let path = scratch.file("model.gguf", std::fs::read(tiny("arch/llama")).unwrap());
    let server = Server::with_key_variable(&path, &[], "");
    std::io::Write::write_all(&mut std::fs::File::options().append(true).open(&path).unwrap(), b"more").unwrap();
    server.ask("GET /health", &[]).is_refusal(500, "model_changed");
    server.post(CHAT, &chat("Hi", json!({}))).is_refusal(500, "model_changed");
}
