//! Tools and thoughts on the command line. The tiny models babble, so only what is enforced can be expected.

use serde_json::{Value, json};

use crate::support::{Run, Scratch, TEMPLATE, answer, command, generation, tiny};

const LLAMA: &str = "arch/llama";

fn template(family: &str) -> String {
    format!("{}/tests/data/tools/{family}.jinja", env!("CARGO_MANIFEST_DIR"))
}

fn tools() -> Value {
    let properties = json!({"on": {"type": "boolean"}, "room": {"enum": ["hall", "küche"]}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["on", "room"]});
    json!([{"type": "function", "function": {"name": "light", "parameters": parameters}}])
}

/// Answers `lines` with the family's template, and a context that holds the tools.
fn prompts(family: &str, lines: &[Value], flags: &[&str]) -> Run {
    let scratch = Scratch::new();
    let file = scratch.file("prompts", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    let mut command = command(["-m", &tiny(LLAMA), "-t", "1", "-s", "1", "-c", "1500", "--prompts", &file]);
    Run::of(command.args(["--chat-template-file", &template(family)]).args(flags))
}

#[test]
fn a_required_call_is_valid_in_each_syntax_and_can_be_answered() {
    let scratch = Scratch::new();
    let file = scratch.file("tools", tools().to_string());
    for family in ["qwen3", "qwen35", "llama3", "gemma4", "lfm2", "granite3", "harmony"] {
        let flags = ["--tools", &file, "--tool-choice", "light", "--reasoning", "off"];
        let record = prompts(family, &[json!({"prompt": "Dark."})], &flags).json();
        assert_eq!((&record["stop_reason"], &record["content"]), (&json!("tool_calls"), &Value::Null), "{record}");
        let [call] = &record["tool_calls"].as_array().unwrap()[..] else { panic!("{record}") };
        let arguments: Value = serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap();
        assert!(arguments["on"].is_boolean() && ["hall", "küche"].contains(&arguments["room"].as_str().unwrap()));

        let messages = json!([
            {"role": "user", "content": "Dark."},
            {"role": "assistant", "content": null, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "Done."},
        ]);
        let next = prompts(family, &[json!({"messages": messages, "tool_choice": "none", "n": 2})], &flags).json();
        assert!(next.get("tool_calls").is_none() && next["content"].is_string(), "{next}");
    }
}

#[test]
fn speculation_and_shared_passes_change_no_token() {
    let thinking = json!({"prompt": "A", "reasoning": "on", "reasoning_budget": 20, "logit_bias": {"65": 9, "2": -99}});
    let with = |more: Value| {
        Value::from_iter(thinking.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()))
    };
    let call = json!({"tools": tools(), "tool_choice": "required", "parallel_tool_calls": false});
    let lines = [with(json!({"n": 50})), with(call), with(json!({"n": 40, "reasoning_budget": 0}))];
    let answers = |flags| {
        let records = prompts("qwen35", &lines, flags).ok().records();
        let fields = ["text", "content", "reasoning_content", "tool_calls"];
        records.iter().map(|record| fields.map(|field| record[field].clone())).collect::<Vec<_>>()
    };
    let plain = answers(&["--no-speculate"]);
    assert!(
        plain[0][2].as_str().unwrap().contains("AAAA") && plain[1][3].is_array() && plain[2][2].is_null(),
        "{plain:?}"
    );
    assert_eq!(answers(&[]), plain);
    assert_eq!(answers(&["-np", "3"]), plain);
}

#[test]
fn a_thought_is_printed_unless_the_output_is_constrained() {
    let template = template("qwen35");
    let flags = ["--chat-template-file", &template, "-p", "a", "-l", "65+99", "--reasoning-budget", "4"];
    let run = |more: &[&str]| Run::of(generation(LLAMA, &flags).args(more)).ok();
    assert_eq!(run(&["--reasoning", "on"]).stdout, "AAAA\n</think>\n\nAAAAAAAAA\n");
    assert_eq!(run(&[]).stdout, "A".repeat(24) + "\n");
    let constrained = ["--chat-template-kwargs", r#"{"enable_thinking": true}"#, "-j", r#"{"const": 7}"#];
    assert_eq!(run(&constrained).stdout, "7\n");
    let record = answer(LLAMA, &[&flags[..], &constrained].concat());
    assert_eq!([&record["reasoning_content"], &record["content"]], ["AAAA", "7"]);
    // The end token is refused in the thought, and the choice is made again beside a banned token.
    assert_eq!(run(&[&constrained[..], &["-l", "300+200", "-l", "66-inf"]].concat()).stdout, "7\n");
}

#[test]
fn a_cut_call_and_an_unknown_format_are_errors() {
    let line = json!({"prompt": "a", "tools": tools(), "tool_choice": "required", "n": 30});
    let [record] = prompts("qwen35", &[line], &[]).records().try_into().unwrap();
    assert_eq!(record["error"], "a tool call is incomplete: -n cut it short");
    assert!(record["stop_reason"] == "length" && record.get("tool_calls").is_none(), "{record}");

    let scratch = Scratch::new();
    let flags = ["-p", "a", "--tools", &scratch.file("tools", tools().to_string())];
    Run::of(&mut generation(LLAMA, &flags)).fails_with("tools need a chat");
    let plain = ["--chat-template-file", &scratch.file("template", TEMPLATE)];
    Run::of(generation(LLAMA, &flags).args(plain)).fails_with("no known format for calling tools");
}
