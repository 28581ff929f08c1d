//! The families' formats.

use super::format::Place::*;
use super::format::{Format, Place, Quote, Rule};
use super::history;

/// The first that a template shows signs of is its format.
pub static FORMATS: [Format; 7] = [HARMONY, GEMMA4, QWEN35, LFM2, GRANITE3, HERMES, LLAMA3];

const fn rule(from: Place, reads: &'static str, writes: &'static str, to: Place) -> Rule {
    Rule { from, reads, writes, to }
}

const NAME: &str = r#"{"name":""#;
const ARGUMENTS: &str = r#"","arguments":{"#;
const DOUBLE_QUOTE: Quote = Quote { mark: "\"", escapes: true };
/// A template that prints a value spells these as Python does, and so does the model that learnt from it.
const PYTHON_WORDS: &[(&str, &str)] = &[("True", "true"), ("False", "false"), ("None", "null")];

const JSON: Format = Format {
    signs: &[],
    rules: &[],
    quotes: &[DOUBLE_QUOTE],
    words: &[],
    bare_strings: false,
    bare_keys: false,
    sorted_keys: false,
    past_calls: None,
    text_is_thought: false,
};

/// `<tool_call>{"name": "f", "arguments": {"k": "v"}}</tool_call>`: Qwen2.5, Qwen3, Granite 4 and SmolLM3.
const HERMES: Format = Format {
    signs: &[&["<tool_call>", "\"arguments"]],
    rules: &[
        rule(Text, "<tool_call>", "[", Value),
        rule(Value, "</tool_call>", "", Between),
        rule(Between, "<tool_call>", ",", Value),
    ],
    past_calls: Some(history::tagged_objects),
    ..JSON
};

/// `<|tool_call|>[{"name": "f", "arguments": {"k": "v"}}]`.
const GRANITE3: Format = Format {
    signs: &[&["<|tool_call|>", "<|start_of_role|>"]],
    rules: &[
        rule(Text, "<|tool_call|>", "[", Head),
        // Granite 3.1 also spells it out, without the bars.
        rule(Text, "<tool_call>", "[", Head),
        rule(Head, "[", "", Value),
        rule(Value, ",", ",", Value),
        rule(Value, "]", "", End),
    ],
    past_calls: Some(history::json_list),
    ..JSON
};

/// `{"name": "f", "parameters": {"k": "v"}}` as the whole answer. Its templates take one call a turn.
const LLAMA3: Format = Format {
    signs: &[&["<|start_header_id|>", "\"parameters\": "]],
    rules: &[
        rule(Start, r#"{"name": ""#, r#"[{"name":""#, Name),
        rule(Start, r#"{"type": "function","#, "[{", Next),
        rule(Start, "<|python_tag|>", "[", Head),
        rule(Head, "{", "{", Member),
        rule(Member, r#""type": "function","#, "", Next),
        rule(Member, r#""name": ""#, r#""name":""#, Name),
        rule(Next, r#""name": ""#, r#""name":""#, Name),
        rule(Name, "\",", "\",", Close),
        rule(Close, r#""parameters":"#, r#""arguments":"#, Value),
        rule(Value, "}", "}", End),
    ],
    ..JSON
};

/// `<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`, each tag on a line.
const QWEN35: Format = Format {
    signs: &[&["<tool_call>", "<function=", "<parameter="]],
    rules: &[
        rule(Text, "<tool_call>", "[", Head),
        rule(Head, "<function=", NAME, Name),
        rule(Name, ">", ARGUMENTS, Member),
        rule(Member, "<parameter=", "\"", Key),
        rule(Member, "</function>", "}}", Close),
        rule(Key, ">", "\":", Value),
        rule(Value, "\n</parameter>", "", Next),
        rule(Value, "</parameter>", "", Next),
        rule(Next, "<parameter=", ",\"", Key),
        rule(Next, "</function>", "}}", Close),
        rule(Close, "</tool_call>", "", Between),
        rule(Between, "<tool_call>", ",", Head),
    ],
    words: PYTHON_WORDS,
    bare_strings: true,
    ..JSON
};

/// `<|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>`.
const GEMMA4: Format = Format {
    signs: &[&["<|tool_call>", "call:"]],
    rules: &[
        rule(Text, "<|tool_call>", "[", Head),
        rule(Head, "call:", NAME, Name),
        rule(Name, "{", ARGUMENTS, Member),
        rule(Member, "}", "}}", Close),
        rule(Member, "", "\"", Key),
        rule(Key, ":", "\":", Value),
        rule(Value, ",", ",", Member),
        rule(Value, "}", "}}", Close),
        rule(Close, "<tool_call|>", "", Between),
        rule(Between, "<|tool_call>", ",", Head),
    ],
    quotes: &[Quote { mark: "<|\"|>", escapes: false }],
    words: &[("None", "null")],
    bare_keys: true,
    sorted_keys: true,
    ..JSON
};

/// `<|tool_call_start|>[f(k="v")]<|tool_call_end|>`.
const LFM2: Format = Format {
    signs: &[&["<|tool_call_start|>"], &["List of tools: ", "<|im_start|>"]],
    rules: &[
        rule(Text, "<|tool_call_start|>", "[", Head),
        rule(Head, "[", NAME, Name),
        rule(Name, "(", ARGUMENTS, Member),
        rule(Member, ")", "}}", Next),
        rule(Member, "", "\"", Key),
        rule(Key, "=", "\":", Value),
        rule(Value, ",", ",", Member),
        rule(Value, ")", "}}", Next),
        rule(Next, ", ", r#",{"name":""#, Name),
        rule(Next, "]", "", Close),
        rule(Close, "<|tool_call_end|>", "", End),
    ],
    quotes: &[DOUBLE_QUOTE, Quote { mark: "'", escapes: true }],
    words: PYTHON_WORDS,
    past_calls: Some(history::python_list),
    ..JSON
};

/// `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k": "v"}`: gpt-oss, with one call a turn. The
/// function may also come before the channel.
const HARMONY: Format = Format {
    signs: &[&["<|channel|>", "<|call|>"]],
    rules: &[
        rule(Start, "<|channel|>commentary to=functions.", r#"[{"name":""#, Name),
        rule(Start, "<|channel|>analysis to=functions.", r#"[{"name":""#, Name),
        rule(Start, " to=functions.", r#"[{"name":""#, Name),
        rule(Name, " ", r#"","arguments":"#, Member),
        rule(Name, "<|channel|>", r#"","arguments":"#, Head),
        rule(Name, "<|constrain|>", r#"","arguments":"#, Next),
        rule(Name, "<|message|>", r#"","arguments":"#, Value),
        rule(Head, "commentary", "", Member),
        rule(Head, "analysis", "", Member),
        rule(Member, "<|constrain|>", "", Next),
        rule(Member, "json", "", Close),
        rule(Member, "code", "", Close),
        rule(Member, "<|message|>", "", Value),
        rule(Next, "json", "", Close),
        rule(Close, "<|message|>", "", Value),
        rule(Value, "", "}", End),
    ],
    text_is_thought: true,
    ..JSON
};
