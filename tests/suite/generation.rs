//! Sampling, stop rules, constraints and speculation, through the binary.

use serde_json::Value;

use crate::support::{Run, Scratch, TEMPLATE, answer, command, generation, pudu, read_npy, tiny};

const LLAMA: &str = "arch/llama";

fn ids(record: &Value) -> Vec<u64> {
    record["logprobs"].as_array().unwrap().iter().map(|token| token["id"].as_u64().unwrap()).collect()
}

#[test]
fn greedy_tokens_and_their_logprobs_are_those_of_the_logits() {
    let record = answer(LLAMA, &["-p", "12", "--temp", "0", "--logprobs", "3"]);
    let (scratch, ids) = (Scratch::new(), ids(&record));
    let listed = ids.iter().fold("49,50".to_owned(), |list, id| format!("{list},{id}"));
    pudu(["logits", "-m", &tiny(LLAMA), "--ids", &listed, "-o", &scratch.path("out")]).ok();
    let logits = read_npy(scratch.path("out").as_ref());
    assert_eq!(ids.len(), 24);
    for (row, token) in logits.chunks(301).skip(1).zip(record["logprobs"].as_array().unwrap()) {
        let best = (0..300).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
        let logprob = row[best] - row.iter().map(|x| x.exp()).sum::<f32>().ln();
        assert_eq!((token["id"].as_u64(), token["top"].as_array().unwrap().len()), (Some(best as u64), 3));
        assert!((token["logprob"].as_f64().unwrap() - f64::from(logprob)).abs() < 1e-4);
    }
    // With nothing to adjust, the stage makes the choice.
    let plain = pudu(["-m", &tiny(LLAMA), "-p", "12", "--temp", "0", "-n", "24", "--json"]).json();
    assert_eq!(
        plain["text"],
        answer(LLAMA, &["-p", "12", "--temp", "0", "-n", &plain["generated_tokens"].to_string()])["text"]
    );
    assert!(plain["generated_tokens"].as_u64() > Some(2));
}

#[test]
fn a_seed_repeats_a_run_at_any_thread_count() {
    let first = answer(LLAMA, &["-p", "hello", "-s", "-1"]);
    let seed = first["seed"].to_string();
    assert_eq!(answer(LLAMA, &["-p", "hello", "-s", &seed, "-t", "3"])["text"], first["text"]);
    assert_ne!(answer(LLAMA, &["-p", "hello", "-s", "1"])["text"], answer(LLAMA, &["-p", "hello", "-s", "2"])["text"]);
}

#[test]
fn each_way_to_stop_is_reported() {
    let stop = |flags: &[&str]| {
        let record = Run::of(command(["-m", &tiny(LLAMA), "-p", "12", "--json"]).args(flags)).json();
        format!("{} {} {}", record["stop_reason"], record["generated_tokens"], record["text"])
    };
    assert_eq!(stop(&["-l", "300+99"]), r#""end" 0 """#);
    assert_eq!(stop(&["-l", "65+99", "-n", "0"]), r#""length" 0 """#);
    assert_eq!(stop(&["-l", "65+99", "-n", "3", "-r", "AAAA"]), r#""length" 3 "AAA""#);
    assert_eq!(stop(&["-l", "65+99", "-c", "5"]), r#""context" 4 "AAAA""#);
    let in_turn = ["-l", "65+300", "-l", "66+200", "-l", "67+100", "--presence-penalty", "400"];
    assert_eq!(stop(&[&in_turn[..], &["-r", "x", "-r", "BC"]].concat()), r#""stop_string" 3 "A""#);
    let full = Run::of(&mut generation(LLAMA, &["-p", "12", "-c", "5"])).ok();
    assert!(full.stderr.contains("the context of 5 tokens is full"), "{full:?}");
}

#[test]
fn a_template_is_applied_unless_it_is_turned_off() {
    let scratch = Scratch::new();
    let template = scratch.file("template", TEMPLATE);
    let text = |flags: &[&str]| answer(LLAMA, flags)["text"].clone();
    let templated = text(&["--chat-template-file", &template, "-sys", "a", "-p", "b"]);
    assert_eq!(templated, text(&["-p", "[system]a\n[user]b\n[assistant]"]));
    assert_eq!(text(&["--chat-template-file", &template, "-no-cnv", "-p", "b"]), text(&["-p", "b"]));
    let thinking = scratch.file("thinking", "{{ enable_thinking is false }}{{ messages[0].content }}");
    assert_eq!(text(&["--chat-template-file", &thinking, "--no-think", "-p", "b"]), text(&["-p", "Trueb"]));
}

#[test]
fn constrained_output_conforms_or_the_run_fails() {
    let scratch = Scratch::new();
    let schema = r#"{"type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {"a": {"enum": ["x y", "é"]}, "b": {"type": "integer", "minimum": 10, "maximum": 99}}}"#;
    let file = scratch.file("schema", schema);
    let grammar = scratch.file("grammar", "root ::= [a-c]+ \"c\" [0-9]{3}\n");
    let run = |flags: &[&str]| Run::of(command(["-m", &tiny(LLAMA), "-p", "a", "-q"]).args(flags));
    for seed in ["1", "2", "3"] {
        let text = run(&["--json-schema", schema, "-s", seed]).ok().stdout;
        let value: Value = serde_json::from_str(&text).unwrap();
        assert!(value["a"] == "x y" || value["a"] == "é");
        assert!((10..100).contains(&value["b"].as_u64().unwrap()));
        assert_eq!(text, format!("{value}\n"));
        assert_eq!(run(&["--json-schema", &file, "-s", seed]).ok().stdout, text);

        let text = run(&["--grammar-file", &grammar, "-s", seed]).ok().stdout;
        let (letters, digits) = text.trim_end().split_at(text.len() - 4);
        assert!(letters.len() > 1 && letters.ends_with('c') && digits.parse::<u32>().is_ok(), "{text}");
    }
    let cut = run(&["--json-schema", schema, "-n", "3", "--json"]);
    cut.fails_with("-n cut it short");
    assert_eq!(cut.records()[0]["stop_reason"], "length");
    assert_eq!(run(&["--grammar", "root ::= \"123\"", "-n", "3"]).ok().stdout, "123\n");
}

#[test]
fn speculation_changes_no_token() {
    for model in [LLAMA, "arch/gemma3", "arch/gemma4", "arch/lfm2", "arch/qwen35"] {
        // Runs of "A" that the penalty breaks at the twelfth, which falls inside the first draft.
        let runs = ["-p", "AAAAAAAA", "-l", "65+460", "--frequency-penalty", "40", "--repeat-last-n", "12"];
        for temperature in ["0", "1.5"] {
            let flags = [&runs[..], &["--temp", temperature, "-n", "120", "-b", "6", "--logprobs", "0"]].concat();
            let (with, without) = (answer(model, &flags), answer(model, &[&flags[..], &["--no-speculate"]].concat()));
            assert_eq!(with["logprobs"], without["logprobs"], "{model} at {temperature}");
            assert_eq!(without["drafted_tokens"], 0);
            let [accepted, drafted] = ["accepted_tokens", "drafted_tokens"].map(|key| with[key].as_u64().unwrap());
            assert!(0 < accepted && accepted < drafted, "{model}: {accepted} of {drafted} guesses were right");
        }
    }
}

#[test]
fn a_draft_model_changes_no_token_and_draws_with_the_same_random_numbers() {
    // Biases that drown both models' own logits, at a temperature that leaves the choice to chance.
    let biases: Vec<_> = (0..40).map(|rank| format!("{}+{}", 65 + rank, 1000 * (rank + 1))).collect();
    let mut by_chance = vec!["--temp", "100000", "--top-p", "1", "-n", "16"];
    by_chance.extend(biases.iter().flat_map(|bias| ["-l", bias]));
    let own_choice = ["--temp", "0", "--repeat-penalty", "1.3", "-n", "60"];
    for (model, draft) in [("type/f32", "type/q4_0"), ("arch/gemma4", "type/mixed-lfm2")] {
        for (flags, agree) in [(&by_chance[..], true), (&own_choice, false)] {
            let flags = [flags, &["-p", "314159"]].concat();
            let alone = answer(model, &[&flags[..], &["--no-speculate"]].concat());
            let helped = answer(model, &[&flags[..], &["-md", &tiny(draft)]].concat());
            assert_eq!(helped["text"], alone["text"], "{model}");
            let [accepted, drafted] = ["accepted_tokens", "drafted_tokens"].map(|key| helped[key].as_u64().unwrap());
            assert!(!agree || accepted > 0 && accepted == drafted, "{model}: {accepted} of {drafted} were right");
        }
    }
    let foreign = format!("{}/fuzz/inputs/tokenizer/llama-bpe.gguf", env!("CARGO_MANIFEST_DIR"));
    Run::of(&mut generation(LLAMA, &["-p", "a", "-md", &foreign])).fails_with("the draft model: ");
}

#[test]
fn an_mtp_block_drafts_unasked_and_an_assistant_as_the_draft_model() {
    let assistant = tiny("draft/gemma4-assistant");
    for (model, drafter) in [("draft/qwen35", &[][..]), ("draft/gemma4", &["-md", &assistant])] {
        // The penalty keeps the text from repeating itself, and so leaves the lookup nothing to find.
        let flags = [&["-p", "314159", "--temp", "0", "--presence-penalty", "50", "--logprobs", "0"], drafter].concat();
        let alone = answer(model, &[&flags[..], &["--no-speculate"]].concat());
        let drafted = answer(model, &flags);
        assert_eq!(drafted["logprobs"], alone["logprobs"], "{model}");
        assert!(alone["drafted_tokens"] == 0 && drafted["drafted_tokens"] != 0, "{model}");
    }
    pudu(["-m", &assistant, "-p", "a"]).fails_with("with this as its draft model: see -md");
    let timed = ["bench", "-m", &tiny("draft/gemma4"), "-p", "0", "-n", "0", "-r", "1", "-t", "1", "--json"];
    pudu([&timed[..], &["--drafts"]].concat()).fails_with("an MTP block or an assistant: there is neither");
    pudu([&timed[..], &["-md", &assistant, "-b", "2"]].concat()).fails_with("a -b of 4 or more");
    let costs = pudu([&timed[..], &["-md", &assistant]].concat()).json();
    assert!(costs["guess_cost"].as_f64().unwrap() > 0.0 && costs["check_costs"][2].as_f64().unwrap() > 0.0);
}
