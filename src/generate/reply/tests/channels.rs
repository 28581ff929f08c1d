//! gpt-oss's channels.

use super::*;
use crate::{Constraint, ToolCall, ToolChoice};

const THOUGHT: &str = "<|channel|>analysis<|message|>Hm <|e.<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";

fn template() -> String {
    own_template("harmony")
}

fn with_tool() -> Request {
    request(&[tool("f", json!({"k": {"type": "string"}}))])
}

/// With the markers as tokens.
fn said(request: &Request, words: &str) -> Completion {
    let rig = Rig::new(&template(), "");
    rig.say(request, &rig.prompt(request).unwrap(), &rig.tokenizer.encode(words, false).unwrap())
}

#[test]
fn analysis_is_a_thought_and_final_the_answer() {
    let completion = answer(&template(), &request(&[]), &format!("{THOUGHT}{FINAL}Write <|en."));
    assert_eq!(
        [completion.reasoning, completion.answer, completion.text],
        ["Hm <|e.", "Write <|en.", "<think>\nHm <|e.\n</think>\n\nWrite <|en."]
    );
    let completion = said(&request(&[]), &format!("{FINAL}Hi<|return|>more"));
    assert_eq!((&*completion.text, completion.stop_reason), ("Hi", StopReason::End));
    let both = format!("<|channel|>commentary<|message|>So.<|end|><|start|>assistant{FINAL}Hi<|end|><|return|>");
    assert_eq!(said(&request(&[]), &both).answer, "So.\n\nHi");
}

#[test]
fn a_message_to_a_function_is_a_call_however_its_header_is_ordered() {
    for header in [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>commentary to=functions.f json",
        "<|channel|>commentary to=functions.f",
        "<|channel|>analysis to=functions.f code",
        " to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>commentary <|constrain|>json",
    ] {
        let completion = answer(&template(), &with_tool(), &format!("{THOUGHT}{header}<|message|>{{\"k\": \"}}\"}}"));
        assert_eq!(calls_of(&completion), json!([["f", {"k": "}"}]]), "{header}");
        assert_eq!([completion.reasoning, completion.answer], ["Hm <|e.", ""]);
    }
    let preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant";
    let completion = said(&with_tool(), &format!("{preamble}<|channel|>commentary to=functions.f<|message|>{{}}"));
    assert_eq!((&*completion.answer, calls_of(&completion)), ("One moment.", json!([["f", {}]])));
}

#[test]
fn only_headers_that_the_request_allows_can_be_written() {
    let required = Request { tool_choice: ToolChoice::Required, ..with_tool() };
    let budgeted = Request { reasoning_budget: Some(99), ..with_tool() };
    for (request, good, bad) in [
        (&request(&[]), "", "Hi"),
        (&request(&[]), "", ""),
        (&request(&[]), "<|channel|>analysis<|message|>a", "<|start|>"),
        (&request(&[]), "<|channel|>analysis<|message|>a<|end|>", ""),
        (&request(&[]), FINAL, "<|channel|>"),
        (&request(&[]), "<|channel|>commentary", " "),
        (&request(&[]), "<|channel|>analysis<|message|>a<|end|><|start|>", "user"),
        (&with_tool(), " to=functions.", "g"),
        (&required, "<|channel|>", "final"),
        (&required, THOUGHT, ""),
        (&budgeted, &format!("{THOUGHT}<|channel|>"), "analysis"),
    ] {
        assert_refused(&template(), request, good, bad);
    }
}

#[test]
fn a_budget_closes_the_analysis_and_a_schema_holds_the_final_text() {
    let constraint = Some(Constraint::JsonSchema(json!({"type": "boolean"}).to_string()));
    let request = Request { reasoning_budget: Some(2), constraint, ..request(&[]) };
    let words = "<|channel|>analysis<|message|>@#<|channel|>final <|constrain|>json<|message|>true";
    let completion = said(&request, words);
    assert_eq!([completion.reasoning, completion.answer, completion.text], ["@#", "true", "true"]);
    assert_refused(&template(), &request, FINAL, "x");
}

#[test]
fn the_thought_before_a_call_stays_in_the_prompt() {
    let mut caller = Message::assistant("");
    caller.reasoning_content = Some("Hm.".into());
    caller.tool_calls.push(ToolCall::new("1", "f", Default::default()));
    let rig = Rig::new(&template(), "");
    let ids = rig.prompt(&Request { prompt: Prompt::Chat(vec![caller]), ..request(&[]) }).unwrap();
    assert!(rig.spelled(&ids).contains("analysis<|message|>Hm.<|end|><|start|>assistant to=functions.f"));
}
