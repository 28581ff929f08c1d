//! Images in `chat` and `--prompts`.

use serde_json::{Value, json};

use crate::support::{Run, Scratch, TEMPLATE, command, tiny};

/// The tiny SmolVLM at Q8_0, with its projector beside it. Any weights would do: runs are compared with each other.
pub const MODEL: &str = "converted/model.gguf";
pub const GREEDY: [&str; 5] = ["-n", "6", "--ignore-eos", "--temp", "0"];

pub fn path(name: &str) -> String {
    format!("{}/models/vision/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The record of a single run.
pub fn answer(images: &[&str], prompt: &str) -> Value {
    let mut command = command(["-m", &path(MODEL), "-t", "1", "--json", "-p", prompt]);
    command.args(images.iter().flat_map(|image| ["--image".into(), path(image)]));
    Run::of(command.args(GREEDY)).json()
}

fn chat(flags: &[&str], lines: &[&str]) -> Run {
    let mut command = command(["chat", "-m", &path(MODEL), "-t", "1"]);
    Run::with_input(command.args(GREEDY).args(flags), lines.join("\n").as_bytes())
}

fn saved(file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

#[test]
fn a_chat_attaches_takes_back_saves_and_loads_images() {
    let scratch = Scratch::new();
    let [wide, tall] = ["wide.png", "tall.png"].map(|name| format!("/image {}", path(name)));
    let files = ["first", "whole", "resumed"].map(|name| scratch.path(name));
    let [first, whole, resumed] = files.each_ref().map(|file| format!("/save {file}"));
    let lines = [&tall, "gone", "/undo", &wide, &tall, "/undo", "what?", "/retry", &first, "and?", &whole];
    chat(&[], &lines).ok();
    let messages = saved(&files[0]);
    assert_eq!([&messages[1]["content"], &messages[2]], [&answer(&["wide.png"], "what?")["text"], &Value::Null]);
    assert!(messages[0]["content"][0]["image_url"]["url"].as_str().unwrap().starts_with("data:image/png;base64,"));

    let load = format!("/load {}", files[0]);
    chat(&[], &[&load, "and?", &resumed]).ok();
    assert_eq!(saved(&files[2]), saved(&files[1]));
    chat(&["--image", &path("wide.png"), "-p", "what?"], &[&resumed]).ok();
    assert_eq!(saved(&files[2]), messages);

    // What the model cannot read never enters the conversation.
    let blind = chat(&["--no-mmproj"], &[&wide, &load, &format!("/image {}", files[0]), "what?", &resumed]);
    assert_eq!(blind.stderr.matches("reads only text").count(), 2, "{blind:?}");
    assert!(blind.stderr.contains("not a JPEG") && blind.stderr.contains("3 of the messages failed"), "{blind:?}");
    assert_eq!(saved(&files[2])[1]["content"], answer(&[], "what?")["text"]);
}

#[test]
fn a_full_context_drops_an_image_with_its_turn() {
    let scratch = Scratch::new();
    let expected = answer(&["wide.png"], "what?");
    let context = (expected["prompt_tokens"].as_u64().unwrap() + 20).to_string();
    let [wide, tall] = ["wide.png", "tall.png"].map(|name| format!("/image {}", path(name)));
    let save = format!("/save {}", scratch.path("chat"));
    let run = chat(&["-c", &context], &[&tall, "who?", &wide, "what?", &save]).ok();
    assert!(run.stderr.contains("the oldest turn was dropped, images and all"), "{run:?}");
    assert_eq!(saved(&scratch.path("chat"))[3]["content"], expected["text"]);
}

#[test]
fn a_line_of_prompts_names_its_images() {
    let scratch = Scratch::new();
    let ask = |model: &str, flags: &[&str], lines: &[Value]| {
        let file = scratch.file("lines", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
        Run::of(command(["-m", model, "-t", "1", "--prompts", &file]).args(GREEDY).args(flags)).records()
    };
    let lines = [
        json!({"prompt": "what?"}),
        json!({"prompt": "who?", "images": [path("tall.png")]}),
        json!({"prompt": "who?", "image": "missing.png"}),
        json!({"messages": [{"role": "user", "content": "who?"}]}),
    ];
    let records = ask(&path(MODEL), &["--image", &path("wide.png")], &lines);
    assert_eq!(records[0]["text"], answer(&["wide.png"], "what?")["text"]);
    assert_eq!(records[1]["text"], answer(&["wide.png", "tall.png"], "who?")["text"]);
    assert_eq!([&records[0]["encoded_images"], &records[1]["encoded_images"]], [1, 1]);
    assert!(records[2]["error"].as_str().unwrap().contains("missing.png"));
    assert!(records[3]["error"].as_str().unwrap().contains("data URLs"));

    let flags = ["--chat-template", TEMPLATE];
    let blind = ask(&tiny("arch/llama"), &flags, &[json!({"prompt": "who?", "image": path("tall.png")})]);
    assert!(blind[0]["error"].as_str().unwrap().contains("reads only text"));
}
