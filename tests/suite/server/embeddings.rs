use serde_json::json;

use super::client::{CHAT, Response, Server, started};
use super::{LONG_CONTEXT, chat, endless};
use crate::embed::{BERT, read, vector};
use crate::support::tiny;

const PATH: &str = "/v1/embeddings";

#[test]
fn an_embedding_model_alone_takes_each_form_of_input() {
    let server = Server::start(BERT, &[]);
    let ids = server.post("/tokenize", &json!({"content": "rain", "add_special": true})).json()["tokens"].take();
    for input in [json!("rain"), json!(["rain"]), json!([ids]), ids] {
        let reply = server.post(PATH, &json!({"input": input, "model": "any"})).json();
        assert_eq!(read::<Vec<f32>>(&reply["data"][0]["embedding"]), vector("rain"));
        assert_eq!((&reply["usage"]["prompt_tokens"], &reply["model"]), (&json!(3), &json!("bert")));
    }
    let short = server.post(PATH, &json!({"input": "a", "dimensions": 1})).json();
    assert_eq!(short["data"][0]["embedding"], json!([vector("a")[0].signum()]));

    let long = json!(["a", "a ".repeat(200)]);
    let refused = server.post(PATH, &json!({"input": long}));
    refused.is_refusal(400, "context_length_exceeded");
    assert!(refused.body.contains("input[1]"));
    assert_eq!(server.post(PATH, &json!({"input": long, "truncate": true})).json()["usage"]["total_tokens"], 3 + 96);
    for faulty in
        [json!({"input": []}), json!({"input": [1 << 20]}), json!({"input": "a", "dimensions": 33}), json!({})]
    {
        assert_eq!(server.post(PATH, &faulty).status, 400, "{faulty}");
    }
    server.post(CHAT, &chat("a", json!({}))).is_refusal(400, "not_supported");
    assert_eq!(server.ask("GET /health", &[]).status, 200);
}

#[test]
fn beside_an_answer_each_client_gets_its_own_vectors() {
    let server = Server::start("arch/llama", &[&LONG_CONTEXT[..], &["--embedding-model", &tiny(BERT)]].concat());
    assert_eq!(server.ask("GET /v1/models/bert", &[]).json(), server.ask("GET /v1/models", &[]).json()["data"][1]);
    let answer = started(server.begin_post(CHAT, &endless(true)));
    let texts = ["a", "the ferry leaves", "rain"];
    let vectors = texts.map(vector);
    let request = |first| json!({"input": Vec::from_iter(texts.iter().cycle().skip(first).take(40))});
    for (first, stream) in [0, 1, 2].map(|first| (first, server.begin_post(PATH, &request(first)))) {
        let reply = Response::read(stream).json();
        for index in 0..40 {
            assert_eq!(reply["data"][index]["index"], index);
            assert_eq!(read::<Vec<f32>>(&reply["data"][index]["embedding"]), vectors[(first + index) % 3]);
        }
    }
    drop(answer);
    server.wait_until_idle();
}
