//! What each syntax takes and refuses.

use super::*;
use crate::{Constraint, ToolChoice};

const HERMES_HEAD: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": ";

fn xml(value: &str) -> String {
    format!("<tool_call>\n<function=f>\n<parameter=k>\n{value}\n</parameter>\n</function>\n</tool_call>")
}

#[track_caller]
fn assert_value(family: &str, schema: Value, words: &str, expected: Value) {
    let completion = answer(&own_template(family), &request(&[tool("f", json!({"k": schema}))]), words);
    assert_eq!(calls_of(&completion), json!([["f", {"k": expected}]]), "{words}");
}

#[test]
fn a_bare_value_gets_the_type_of_its_schema() {
    let string = json!({"type": "string"});
    let optional = json!({"anyOf": [string, {"type": "null"}]});
    let cases = [
        (&string, "12", json!("12")),
        (&string, "", json!("")),
        (&string, "\n  {\"a\": null}\n</par\\n\t\u{7f}\n", json!("\n  {\"a\": null}\n</par\\n\t\u{7f}\n")),
        (&optional, "None", json!(null)),
        (&optional, "null", json!(null)),
        (&optional, "nullable", json!("nullable")),
        (&optional, "null\n<b>", json!("null\n<b>")),
        (&optional, "True", json!("True")),
        (&json!({}), "-1.5", json!(-1.5)),
        (&json!({}), "1.5.2", json!("1.5.2")),
        (&json!({}), "007", json!("007")),
        (&json!({}), "False", json!(false)),
        (&json!({}), "[1, \"a\"]", json!([1, "a"])),
        (&json!({"enum": ["a<b", 1]}), "a<b", json!("a<b")),
    ];
    for (schema, value, expected) in cases {
        assert_value("qwen35", schema.clone(), &xml(value), expected);
    }
    assert_value("qwen35", json!({"type": "integer"}), &xml("5").replace('\n', ""), json!(5));
}

#[test]
fn other_spellings_of_a_call_are_read() {
    let escapes = r#"{"k": "\u00e9\ud83e\uDD8C\/\u0001\d"}}</tool_call>"#;
    let cases = [
        ("qwen3", format!("{HERMES_HEAD}{escapes}"), json!("é🦌/\u{1}\\d")),
        ("qwen3", format!("{HERMES_HEAD}{{\n    \"k\" : 10\n  }}\n}}\n</tool_call>"), json!(10)),
        (
            "lfm2",
            r#"<|tool_call_start|>[f(k={'a': ['it\'s "', None]})]<|tool_call_end|>"#.into(),
            json!({"a": ["it's \"", null]}),
        ),
        (
            "gemma4",
            r#"<|tool_call>call:f{k:{a b:[<|"|>\n<|<|"|>],<|"|>c<|"|>:{}}}<tool_call|>"#.into(),
            json!({"a b": ["\\n<|"], "c": {}}),
        ),
        ("granite3", r#"<tool_call>[{"name": "f", "arguments": {"k": 1}}]"#.into(), json!(1)),
        ("llama3", r#"{"type": "function", "name": "f", "parameters": {"k": 1}}"#.into(), json!(1)),
        (
            "llama3",
            "<|python_tag|>{\n \"type\": \"function\",\n \"name\": \"f\",\n \"parameters\": {\"k\": 1}\n}".into(),
            json!(1),
        ),
    ];
    for (family, words, expected) in cases {
        assert_value(family, json!({}), &words, expected);
    }
}

#[test]
fn gemma_writes_its_keys_in_order() {
    let request = request(&[tool("f", json!({"z": {}, "B": {}, "a": {}}))]);
    let completion = answer(&own_template("gemma4"), &request, "<|tool_call>call:f{a:1,B:2,z:3}<tool_call|>");
    assert_eq!(calls_of(&completion), json!([["f", {"a": 1, "B": 2, "z": 3}]]));
}

#[test]
fn text_goes_before_a_call_and_stop_strings_only_apply_to_it() {
    let template = own_template("qwen3");
    let request = Request { stop: vec!["name".into(), ". \n<x".into()], ..request(&[tool("f", json!({}))]) };
    let words = format!("<think>\nA name?\n</think>\n\n1 <tool 2. \n{HERMES_HEAD}{{}}}}\n</tool_call>");
    let completion = answer(&template, &request, &words);
    assert_eq!([&completion.reasoning, &completion.answer, &completion.text], ["A name?", "1 <tool 2.", &words]);
    assert_eq!(calls_of(&completion), json!([["f", {}]]));
    assert_eq!(answer(&template, &request, "No call <tool \n").answer, "No call <tool \n");
    let json = r#"See {"name": "f"}"#;
    assert_eq!(answer(&own_template("llama3"), &Request { stop: Vec::new(), ..request }, json).answer, json);
}

#[test]
fn a_call_is_held_to_the_names_and_schemas() {
    let mut strict = tool("f", json!({"k": {"type": "integer", "maximum": 50}, "s": {"enum": ["x"]}}));
    strict.parameters["required"] = json!(["k"]);
    let request = request(&[strict]);
    let cases = [
        ("qwen3", "<tool_call>{\"name\": \"", "g"),
        ("qwen3", "<tool_call>", "</tool_call>"),
        ("qwen3", &format!("{HERMES_HEAD}{{"), "}"),
        ("qwen3", &format!("{HERMES_HEAD}{{\"k\": 5"), "1"),
        ("qwen3", &format!("{HERMES_HEAD}{{\"k\": 1 "), "1"),
        ("qwen3", &format!("{HERMES_HEAD}{{\"k\": 1}}}}"), ""),
        ("qwen3", &format!("{HERMES_HEAD}{{\"k\": 1}}}}</tool_call>"), "x"),
        ("qwen3", &format!("<tool_call>{}", " ".repeat(32)), " "),
        ("qwen35", "<tool_call>\n<function=f>\n<", "/"),
        ("qwen35", "<tool_call>\n<function=f>\n<parameter=k>\n", "a"),
        ("gemma4", "<|tool_call>call:f{k:", "<|\"|>"),
        ("gemma4", "<|tool_call>call:f{k:1,s:<|\"|>", "<|\"|>"),
        ("lfm2", "<|tool_call_start|>[f(", ")"),
        ("granite3", "<|tool_call|>[", "]"),
        ("llama3", "{\"name\": \"", "g"),
    ];
    for (family, good, bad) in cases {
        assert_refused(&own_template(family), &request, good, bad);
    }
}

#[test]
fn the_tool_choice_holds() {
    let template = own_template("qwen3");
    let free = request(&[tool("f", json!({})), tool("g", json!({}))]);
    let choosing = |tool_choice| Request { tool_choice, ..free.clone() };
    for before in ["", "<think>Hm.</think>\n\n"] {
        assert_refused(&template, &choosing(ToolChoice::Required), before, "H");
        assert_refused(&template, &choosing(ToolChoice::Required), before, "");
    }
    assert_refused(&template, &choosing(ToolChoice::Function("g".into())), "<tool_call>{\"name\": \"", "f");
    let twice = format!("{HERMES_HEAD}{{}}}}\n</tool_call>\n").repeat(2);
    let both = answer(&template, &choosing(ToolChoice::Required), &twice).calls;
    assert!(both.len() == 2 && both[0].id != both[1].id);
    let once = format!("{HERMES_HEAD}{{}}}}\n</tool_call>");
    for single in [Request { parallel_tool_calls: false, ..free.clone() }, choosing(ToolChoice::Function("f".into()))] {
        assert_refused(&template, &single, &once, "<tool_call>");
    }
    assert_refused(&template, &choosing(ToolChoice::Required), &format!("<think>{once}"), "");

    let none = choosing(ToolChoice::None);
    let rig = Rig::new(&template, "");
    assert_eq!(rig.prompt(&none).unwrap(), rig.prompt(&request(&[])).unwrap());
    let forbidden = Offer::of(&none, Some(&template)).unwrap().unwrap().forbidden_tokens(&rig.tokenizer);
    assert_eq!(rig.spelled(&forbidden), "<tool_call>");
}

#[test]
fn beside_a_schema_the_model_calls_or_meets_it() {
    let template = own_template("qwen3");
    let constraint = Some(Constraint::JsonSchema(r#"{"const": [1]}"#.into()));
    let request = Request { constraint, ..request(&[tool("f", json!({}))]) };
    assert_eq!(answer(&template, &request, "[1]").answer, "[1]");
    assert_eq!(answer(&template, &request, &format!("{HERMES_HEAD}{{}}}}</tool_call>")).calls.len(), 1);
    assert_refused(&template, &request, "", "H");
}

#[test]
fn a_cut_call_is_not_whole() {
    let words = xml("ab").repeat(2);
    let rig = Rig::new(&own_template("qwen35"), &words);
    let request = request(&[tool("f", json!({"k": {"type": "string"}}))]);
    let prompt = rig.prompt(&request).unwrap();
    let ids = &rig.cuts(&words)[0];
    for length in 1..ids.len() {
        let said = rig.spelled(&ids[..length]);
        let completion = rig.say(&request, &prompt, &ids[..length]);
        assert_eq!(completion.calls.len(), said.matches("</function>").count(), "{said}");
        assert_eq!(completion.has_cut_call, said.matches("<tool_call>").count() > completion.calls.len(), "{said}");
        assert_eq!((completion.stop_reason, &*completion.answer), (StopReason::Length, ""));
    }
}

#[test]
fn a_model_that_babbles_still_makes_valid_calls() {
    let text = json!({"type": "string", "maxLength": 3});
    let inner = json!({"type": "object", "properties": {"n": {"type": "integer", "minimum": 7, "maximum": 99}}});
    let list = json!({"type": "array", "items": inner, "maxItems": 2});
    let properties = json!({"a": {"anyOf": [text, {"type": "null"}]}, "b:=>": {"enum": ["<é\n", true, 12]}, "c": list});
    let mut only = tool("f.1", properties);
    only.parameters["required"] = json!(["a", "b:=>", "c"]);
    let schema = Constraint::JsonSchema(only.parameters.to_string());
    let request = Request { tool_choice: ToolChoice::Function("f.1".into()), think: false, ..request(&[only]) };
    for family in ["qwen3", "qwen35", "llama3", "gemma4", "lfm2", "granite3", "harmony"] {
        let rig = Rig::new(&own_template(family), &format!("{}\\u00e9\\\"]}}, ", xml("None")));
        let prompt = rig.prompt(&request).unwrap();
        let judge = rig.compiler.compile(&schema, &rig.tokenizer).unwrap();
        for seed in 0..5 {
            let completion = rig.babble(&request, &prompt, seed, 2000);
            let [call] = &completion.calls[..] else { panic!("{family}: {completion:?}") };
            judge.check(&json!(call.arguments).to_string().replace('\u{7f}', "\\u007f")).expect(&completion.text);
        }
    }
}

#[test]
fn faulty_tools_are_refused_by_name() {
    let rig = Rig::new(&own_template("qwen3"), "");
    let good = tool("f", json!({}));
    let cases = [
        (request(&[tool("a b", json!({}))]), "\"a b\" does not"),
        (request(&[good.clone(), good.clone()]), "two tools are named \"f\""),
        (request(&[Tool::new("g", "", json!({"type": "string"}))]), "parameters of \"g\" are not"),
        (request(&[good.clone(), tool("g", json!({"k": {"not": {}}}))]), "the parameters of \"g\": "),
        (Request { tool_choice: ToolChoice::Function("g".into()), ..request(&[good]) }, "\"g\" is not among"),
        (Request { tool_choice: ToolChoice::Required, ..request(&[]) }, "there are no tools"),
    ];
    for (request, cause) in cases {
        let error = format!("{:#}", rig.reader(&request, &[0]).err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}
