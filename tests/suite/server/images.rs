use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::client::{CHAT, Server};
use super::{chat, content};
use crate::photos::{GREEDY, MODEL, answer, path};

fn question(image_url: Value) -> Value {
    let parts = json!([{"type": "image_url", "image_url": image_url}, {"type": "text", "text": "what?"}]);
    json!({"messages": [{"role": "user", "content": parts}]})
}

fn data_url(base64: &str) -> String {
    format!("data:image/png;base64,{base64}")
}

#[test]
fn an_image_comes_as_a_data_url_and_in_no_other_way() {
    let server = Server::as_it_is(&path(MODEL), &GREEDY, "");
    assert_eq!(server.ask("GET /v1/models", &[]).json()["data"][0]["modalities"]["vision"], true);
    let file = std::fs::read(path("wide.png")).unwrap();
    let plain = BASE64_STANDARD.encode(&file);
    let expected = answer(&["wide.png"], "what?");
    // As large as a photo, and over the limit for text.
    let padded = [&file[..], &vec![0; 7 << 20]].concat();
    for url in [
        json!({"url": data_url(&plain), "detail": "low", "format": "png"}),
        json!({"url": data_url(&format!("{}\r\n{}\n", &plain[..76], &plain[76..]))}),
        json!(data_url(&BASE64_URL_SAFE_NO_PAD.encode(&file))),
        json!({"url": data_url(&BASE64_STANDARD.encode(padded))}),
    ] {
        let response = server.post(CHAT, &question(url));
        assert_eq!(content(&response), expected["text"]);
        assert_eq!(response.json()["usage"]["prompt_tokens"], expected["prompt_tokens"]);
    }

    for (url, cause) in [
        (format!("http://127.0.0.1:{}/health", server.port), "fetches none"),
        (format!("file://{}", path("wide.png")), "fetches none"),
        (path("wide.png"), "fetches none"),
        (data_url("%%"), "not valid base64"),
        (data_url(&plain[..plain.len() / 8 * 4]), "messages[0].content[0]: cannot read the PNG"),
    ] {
        let response = server.post(CHAT, &question(json!({"url": url})));
        assert!(response.status == 400 && response.body.contains(cause), "{response:?}");
    }
}

#[test]
fn without_a_projector_or_a_template_for_it_an_image_is_refused() {
    for flags in [&["--no-mmproj"][..], &["--chat-template", "{{ messages[-1].role }}{{ messages[-1].content }}"]] {
        let server = Server::as_it_is(&path(MODEL), flags, "");
        assert_eq!(server.ask("GET /v1/models", &[]).json()["data"][0]["modalities"]["vision"], false);
        let url = data_url(&BASE64_STANDARD.encode(std::fs::read(path("wide.png")).unwrap()));
        server.post(CHAT, &question(json!({"url": url}))).is_refusal(400, "unsupported_parameter");
        server.post(CHAT, &chat("Hi", json!({}))).json();
    }
}
