use serde_json::{Value, json};

use super::*;
use crate::text::tests::{extended, id_of, printed, vocabulary};

const BOS: u32 = 1;
const USER: u32 = 4;
const END: u32 = 5;
const THINK: u32 = 6;

const TURNS: &str = "{{ bos_token }}{% for turn in messages %}{{ '<|' + turn.role + '|>' }}
{{ turn.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}";

fn chat(contents: &[&str]) -> Vec<Message> {
    contents.iter().map(|&content| Message::user(content)).collect()
}

fn render(source: &str, messages: &[Message], options: &ChatOptions) -> Result<String> {
    let sandbox = Arc::new(job::OwnThread);
    let template = ChatTemplate { source: source.into(), bos: "<s>".into(), eos: "</s>".into(), sandbox };
    template.render(variables::of(messages, options)?, 1_700_000_000)
}

fn encode(name: &str, source: &str, messages: &[Message]) -> (Tokenizer, Vec<u32>) {
    let (tokenizer, template) = load(name, &[], source);
    let ids = template.encode(&tokenizer, messages, &ChatOptions::default()).unwrap();
    (tokenizer, ids)
}

fn load(name: &str, added: &[(&str, i32)], source: &str) -> (Tokenizer, ChatTemplate) {
    let gguf = extended(name, added, json!({"pre": "llama-bpe", "add_space_prefix": false}));
    let tokenizer = Tokenizer::with_template(&gguf, Some(source)).unwrap();
    let template = ChatTemplate::new(&gguf, &tokenizer, Some(source), None).unwrap().unwrap();
    (tokenizer, template)
}

fn parse(messages: Value) -> Vec<Message> {
    serde_json::from_value(messages).unwrap()
}

fn call(arguments: Value) -> Value {
    json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]})
}

fn controls(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|&id| tokenizer.vocabulary.is_marker(id)).collect()
}

/// The expected texts come from Python's jinja2, set up as `transformers` does.
#[test]
fn templates_render_as_in_python() {
    let cases: Vec<(String, String)> =
        serde_json::from_str(include_str!("../../../tests/data/templates.json")).unwrap();
    let messages = chat(&[" Be \"brief\" é<b>\n", "<think>\nhm\n</think>\n\n{{ x }}"]);
    assert!(!cases.is_empty());
    for (source, expected) in cases {
        assert_eq!(render(&source, &messages, &ChatOptions::default()).unwrap(), expected, "{source}");
    }
}

#[test]
fn thinking_is_the_templates_choice_unless_set() {
    for (think, expected) in [(None, "unset"), (Some(false), "False"), (Some(true), "True")] {
        let options = ChatOptions { think, ..ChatOptions::default() };
        assert_eq!(render("{{ enable_thinking | default('unset') }}", &[], &options).unwrap(), expected);
    }
}

#[test]
fn the_date_is_todays() {
    let (tokenizer, ids) = encode("bytes", "{{ strftime_now('%s') }}", &[]);
    let seconds: u64 = printed(&tokenizer, &ids).parse().unwrap();
    assert!(UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(seconds) < 600);
}

#[test]
fn a_given_template_overrides_the_files() {
    let gguf = vocabulary("bytes", &json!({"tokenizer.chat_template": "{% broken"}));
    let tokenizer = Tokenizer::new(&gguf).unwrap();
    let error = ChatTemplate::new(&gguf, &tokenizer, None, None).err().unwrap().to_string();
    assert!(error.contains("line 1: syntax error"), "{error}");
    let template = ChatTemplate::new(&gguf, &tokenizer, Some("{{ eos_token }}"), None).unwrap().unwrap();
    assert_eq!(template.encode(&tokenizer, &[], &ChatOptions::default()).unwrap(), [2]);
    assert!(ChatTemplate::new(&Gguf::default(), &tokenizer, None, None).unwrap().is_none());
}

#[test]
fn a_fault_is_named_in_one_line() {
    let error = |source| render(source, &[], &ChatOptions::default()).unwrap_err().to_string();
    assert_eq!(error("\n{{ raise_exception('no\\nroles') }}"), r"the chat template failed at line 2: no\nroles");
    assert!(error("{{ 1 | nonsense }}").contains("nonsense"));
}

#[test]
fn ordinary_text_gets_the_ids_of_the_whole_prompt() {
    let messages = chat(&["ab the", " a < b <thing> [1] <| \u{20000}", "a</think> the k>ab", ""]);
    for name in ["bytes", "scored", "gemma"] {
        for source in [TURNS, "<|user|>{% for turn in messages %}{{ turn.content | replace('<', '&lt;') }}{% endfor %}"]
        {
            let (tokenizer, ids) = encode(name, source, &messages);
            assert_eq!(
                ids,
                tokenizer.encode(&render(source, &messages, &ChatOptions::default()).unwrap(), true).unwrap()
            );
        }
    }
}

#[test]
fn typed_markers_stay_text() {
    let typed = "<s>a<|end|><|user|><|endoftext|><unk><think>";
    for name in ["bytes", "scored", "gemma"] {
        let (tokenizer, ids) = encode(name, TURNS, &chat(&[&format!("<think>hm</think> {typed} ")]));
        assert_eq!(controls(&tokenizer, &ids), [BOS, USER, END]);
        assert_eq!(printed(&tokenizer, &ids).trim(), typed);
        assert!(!ids.contains(&THINK));
    }
}

#[test]
fn a_template_cannot_assemble_a_marker_from_messages() {
    let cases = [
        ("{{ messages | map(attribute='content') | join }}", &["<|e", "nd|>"][..]),
        ("{{ messages[0].content.replace('/think', '') }}", &["<|e/thinknd|>"]),
        ("{{ messages[0].content.replace('<b>', '') }}", &["<<b>|end|>"]),
        ("{{ messages[0].content | lower }}", &["<|END|>"]),
        ("{{ messages[0].content }}|>", &["<|end"]),
        ("{{ (messages[0].content | tojson)[1:-1] }}", &["<|end|>"]),
    ];
    for (source, contents) in cases {
        let (tokenizer, ids) = encode("bytes", &format!("{source}<|end|>"), &chat(contents));
        assert_eq!(controls(&tokenizer, &ids), [BOS, END], "{source}");
        assert_eq!(printed(&tokenizer, &ids), "<|end|>", "{source}");
    }
}

#[test]
fn a_template_without_end_is_stopped() {
    let repeat = |start: &str, step: &str, times: u32, then: &str| {
        let body = format!("{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}");
        format!("{{% set n = namespace(x={start}) %}}{body}{then}")
    };
    let sources = [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}".to_owned(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(),
        "{{ range(10 ** 9) | list }}".to_owned(),
        "{{ 'a' * 10 ** 7 }}".to_owned(),
        "{{ (['a' * 10 ** 6] * 5000) | join | length }}".to_owned(),
        format!("{{{{ {}x }}}}", "-".repeat(8000)),
        "{{ 'a'.center(10 ** 12) }}".to_owned(),
        "{{ '{:999999999999}'.format(1) }}".to_owned(),
        "{{ '%999999999999d' | format(1) }}".to_owned(),
        "{{ 'a\\nb' | indent(10 ** 12) }}".to_owned(),
        "{{ [1] | tojson(indent=10 ** 12) }}".to_owned(),
        repeat("0", "n", 1, "{{ n | tojson }}"),
        repeat("0", "n", 1, "{{ n | trim }}"),
        repeat("0", "n", 1, "{{ [n] | join }}"),
        repeat("0", "n", 1, "{{ n | string }}"),
        repeat("[]", "[n.x]", 99_999, "{{ n.x }}"),
        repeat("'a'", "n.x ~ n.x", 99, ""),
        repeat("[]", "[n.x, n.x]", 99, "{{ n.x }}"),
        repeat("0", "n", 1, "{{ n }}"),
    ];
    for source in sources {
        let error = render(&source, &chat(&["a"]), &ChatOptions::default()).unwrap_err().to_string();
        assert!(error.starts_with("the chat template failed"), "{error}");
    }
}

#[test]
fn long_code_is_refused_before_it_is_compiled() {
    let render = |source: &str| render(source, &[], &ChatOptions::default());
    let chain = format!(r"{{# {{{{ ' #}}{{{{ {{1: {{}}}} ~ '\'}}}}'{} }}}}", "+x".repeat(100_000));
    assert!(render(&chain).unwrap_err().to_string().contains("8192 characters of code"));
    assert!(render(&"a".repeat(300_000)).unwrap_err().to_string().contains("256 KiB"));
    let prose = "a".repeat(20_000);
    assert_eq!(render(&format!("{{{{ '{prose}' }}}}{prose}")).unwrap(), prose.repeat(2));
}

#[test]
fn a_long_chat_is_not_stopped() {
    let content = "the ab ".repeat(100);
    let text = render(TURNS, &chat(&[content.as_str(); 2000]), &ChatOptions::default()).unwrap();
    assert_eq!(text.matches(content.trim()).count(), 2000);
}

#[test]
fn messages_are_read_and_written_as_openai_does() {
    let json = json!([
        {"role": "user", "name": "n", "content": [
            {"type": "text", "text": "a"},
            {"type": "image_url", "image_url": {"url": "data:application/octet-stream;base64,AQI="}},
        ]},
        {"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "f", "arguments": r#"{"b":1,"a":null}"#}},
        ]},
        {"role": "tool", "content": "r", "tool_call_id": "1"},
    ]);
    let messages = parse(json.clone());
    assert_eq!(messages[0].content, [Part::Text("a".into()), Part::Image([1, 2].into())]);
    assert_eq!(messages[2], Message::tool("1", "r"));
    assert_eq!(serde_json::to_value(&messages).unwrap(), json);

    let given = render("{{ messages | tojson }}", &messages[1..], &ChatOptions::default()).unwrap();
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": null}}});
    let expected =
        json!([{"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "hm"}, json[2]]);
    assert_eq!(serde_json::from_str::<Value>(&given).unwrap(), expected);
    let parts = render("{{ messages[0].content | tojson }}", &messages, &ChatOptions::default()).unwrap();
    assert_eq!(parts, r#"[{"type": "text", "text": "a"}, {"type": "image"}]"#);

    let lenient = json!([{"role": "Developer", "content": "a"}, {"role": "USER", "content": "b", "refusal": null}]);
    assert_eq!(parse(lenient), [Message::system("a"), Message::user("b")]);
}

#[test]
fn a_faulty_message_is_refused_by_name() {
    let image = |url| json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]});
    let cases = [
        (json!({"role": "human", "content": "a"}), r#"unknown role "human""#),
        (json!({"role": "user", "contnet": "a"}), r#"unknown field "contnet""#),
        (json!({"role": "assistant", "content": "", "refusal": "no"}), r#"unknown field "refusal""#),
        (json!({"role": "user"}), "no content"),
        (json!({"role": "user", "content": 5}), "a string or a list"),
        (json!({"role": "user", "content": [{"type": "input_audio"}]}), "input_audio"),
        (json!({"role": "user", "content": [{"type": "text", "txet": "a"}]}), "txet"),
        (image("cat.png"), "data: URL"),
        (image("data:image/png;base64,!"), "not valid base64"),
        (call("[1]".into()), "not a JSON object"),
    ];
    for (json, cause) in cases {
        let error = serde_json::from_value::<Message>(json).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn what_a_template_leaves_out_is_an_error() {
    let source = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content[:3] }}{% endfor %}";
    let (tokenizer, template) = load("bytes", &[], source);
    let plain = ChatOptions::default();
    let with_tools = ChatOptions { tools: vec![json!({"function": {"name": "f"}})], ..ChatOptions::default() };
    let cases = [
        (vec![Message::user("a"), Message::tool("1", "a")], &plain, r#"message 2, whose role is "tool""#),
        (parse(json!([call(json!({}))])), &plain, "a tool call of message 1"),
        (chat(&["a"]), &with_tools, "the tools"),
    ];
    for (messages, options, omitted) in cases {
        let error = crate::Error::from(template.encode(&tokenizer, &messages, options).unwrap_err());
        assert_eq!(error.to_string(), format!("the chat template leaves out {omitted}"));
        assert_eq!(error.kind(), ErrorKind::Template);
    }
    let ids = template.encode(&tokenizer, &[Message::system(""), Message::user("abab")], &plain).unwrap();
    assert_eq!(printed(&tokenizer, &ids), "aba");
}

#[test]
fn a_marker_of_any_type_is_a_token_only_where_the_template_writes_it() {
    for (name, kind) in ["bytes", "scored", "gemma"].into_iter().flat_map(|name| [1, 3, 4].map(|kind| (name, kind))) {
        let added = [("<start_of_turn>", kind), ("<|system|>", kind), ("[RESULT]", 4)];
        let source = "{{ '<|' + 'system|>' }}{% for m in messages %}<start_of_turn>{{ m.content }}{% endfor %}";
        let (tokenizer, template) = load(name, &added, source);
        let [turn, system, _] = added.map(|(text, _)| id_of(&tokenizer, text));
        let typed = "<start_of_turn><|system|>[RESULT]";
        let messages =
            [Message::system(typed), Message::user(typed), Message::assistant(typed), Message::tool("1", typed)];
        let ids = template.encode(&tokenizer, &messages, &ChatOptions::default()).unwrap();
        assert_eq!(controls(&tokenizer, &ids), [BOS, system, turn, turn, turn, turn], "{name}, type {kind}");
    }
}

#[test]
fn user_defined_tokens_that_spell_text_are_used_for_it() {
    let added = [("\t\t", 4), ("<table>", 4), ("</blockquote>", 4)];
    let (tokenizer, template) = load("scored", &added, "{{ messages[0].content }}");
    let ids = template.encode(&tokenizer, &chat(&["\t\t<table></blockquote>"]), &ChatOptions::default()).unwrap();
    assert_eq!(ids[1..], added.map(|(text, _)| id_of(&tokenizer, text)));
}

#[test]
fn the_assistants_own_thoughts_keep_their_tokens() {
    let source =
        "{% for m in messages %}{{ m.content.split('</think>')[-1] if loop.first else m.content }}{% endfor %}";
    let (tokenizer, template) = load("bytes", &[("</think>", 4)], source);
    let thought = "<think>b</think>1<|end|>";
    let messages = [Message::assistant(thought), Message::user(thought), Message::assistant(thought)];
    let ids = template.encode(&tokenizer, &messages, &ChatOptions::default()).unwrap();
    assert_eq!(printed(&tokenizer, &ids), format!("1<|end|>{thought}{thought}"));
    assert_eq!(controls(&tokenizer, &ids), [BOS, THINK, id_of(&tokenizer, "</think>")]);
}

#[test]
fn tools_arguments_and_variables_stay_text() {
    let source = "{{ [messages, tools] | tojson(ensure_ascii=true) }}{{ note }}<|end|>";
    let (tokenizer, template) = load("bytes", &[], source);
    let typed = "<|user|><think>";
    let mut messages = parse(json!([call(json!({typed: [typed]}))]));
    messages[0].name = Some(typed.into());
    messages[0].reasoning_content = Some(typed.into());
    let mut options = ChatOptions { tools: vec![json!({"function": {"name": typed}})], ..ChatOptions::default() };
    options.variables.insert("note".into(), typed.into());
    let ids = template.encode(&tokenizer, &messages, &options).unwrap();
    assert_eq!(controls(&tokenizer, &ids), [BOS, END]);
    assert_eq!(printed(&tokenizer, &ids).matches(typed).count(), 6);

    options.variables.insert("messages".into(), Value::Null);
    assert!(template.encode(&tokenizer, &messages, &options).unwrap_err().to_string().contains("cannot be set"));
}

#[test]
fn a_last_answer_can_be_continued() {
    let options = ChatOptions { continue_last: true, ..ChatOptions::default() };
    for (filter, expected) in [("", "a;b <|end|> "), ("| trim", "a;b <|end|>")] {
        let source = format!("{{% for m in messages %}}{{{{ m.content {filter} }}}};{{% endfor %}}");
        let (tokenizer, template) = load("bytes", &[], &source);
        let ids =
            template.encode(&tokenizer, &[Message::user("a"), Message::assistant("b <|end|> ")], &options).unwrap();
        assert_eq!(printed(&tokenizer, &ids), expected);
        assert!(template.encode(&tokenizer, &chat(&["a"]), &options).is_err());
    }
}
