//! Where the layers run, and that stderr says so.

use serde_json::Value;

use crate::support::{Case, Run, Scratch, answer, command, generation, tiny};

const LLAMA: &str = "arch/llama";

#[test]
fn a_gpu_that_is_missing_is_an_error_and_a_cpu_run_never_looks_for_one() {
    let without_driver =
        |flags: &[&str]| Run::of(generation(LLAMA, &["-p", "a", "--opencl-lib", "/no/driver"]).args(flags));
    without_driver(&["-ngl", "1"]).fails_with("/no/driver");
    without_driver(&["--decode-on", "cpu"]).fails_with("/no/driver");
    without_driver(&["--decode-on", "gpu", "-ngl", "0"]).fails_with("needs a layer there: see --decode-on, -ngl");
    assert!(!without_driver(&[]).ok().stderr.contains("OpenCL"));
}

#[test]
fn the_placement_line_names_the_layers_on_opencl() {
    for (layers, cpu, gpu) in [
        ("1", "layers 0-1 on the CPU", "), the head on OpenCL: "),
        ("2", "layer 0 on the CPU", "), layer 1 and the head on OpenCL: "),
        ("99", "embeddings on the CPU", "), layers 0-1 and the head on OpenCL: "),
    ] {
        let run = Run::of(&mut generation(LLAMA, &["-p", "a", "-n", "1", "-ngl", layers])).ok();
        assert!(run.stderr.contains(cpu) && run.stderr.contains(gpu), "{run:?}");
    }
    let run = Run::of(&mut generation("arch/gemma4", &["-p", "a", "-n", "1", "-ngl", "2", "--json"]));
    assert!(run.stderr.contains("share a cache, so it has 1"), "{run:?}");
    assert_eq!(run.json()["placement"]["gpu_layers"], 1);
}

#[test]
fn experts_stay_on_the_cpu_where_that_is_asked_for() {
    for (name, flags, layers) in [
        ("variant/gpt-oss-odd", &["-cmoe"][..], 2),
        ("variant/granitemoe-shared", &["--cpu-moe", "-b", "1"], 1),
        ("variant/lfm2moe", &["-ncmoe", "2", "-b", "7"], 1),
    ] {
        let (run, _) = Case::named(name).check(&[&["-ngl", "99", "-t", "2"], flags].concat(), &[]);
        assert!(run.stderr.contains(&format!("; the experts of {layers} of those layers on the CPU")), "{run:?}");
    }
}

/// The same tokens, at probabilities that differ only by the devices' rounding.
#[track_caller]
fn assert_same_answer(got: &Value, expected: &Value) {
    assert_eq!(got["text"], expected["text"]);
    let logprobs = |record: &Value| record["logprobs"].as_array().unwrap().clone();
    for (got, expected) in logprobs(got).iter().zip(logprobs(expected)) {
        assert!(
            (got["logprob"].as_f64().unwrap() - expected["logprob"].as_f64().unwrap()).abs() < 0.02,
            "{got} {expected}"
        );
    }
}

#[test]
fn the_cache_is_handed_from_opencl_to_the_cpu_and_back() {
    let scratch = Scratch::new();
    let lines = ["314159265358979323846", "31415926535897932384626433", "3141592653000"];
    let file = scratch.file("prompts", lines.map(|text| format!("{{\"prompt\": \"{text}\"}}\n")).concat());
    for (model, layers) in [(LLAMA, "2"), ("arch/gemma4", "99"), ("arch/qwen35", "99")] {
        let flags = ["--temp", "0", "-n", "8", "-b", "5", "--logprobs", "0"];
        let handed_over = ["-ngl", layers, "--decode-on", "cpu"];
        let on_cpu = Run::of(generation(model, &flags).args(["--prompts", &file])).ok().records();
        let many = Run::of(generation(model, &flags).args(handed_over).args(["--prompts", &file])).ok().records();
        many.iter().zip(&on_cpu).for_each(|(got, expected)| assert_same_answer(got, expected));
        let single = answer(model, &[&flags[..], &handed_over, &["-p", lines[0]]].concat());
        assert_same_answer(&single, &on_cpu[0]);
        assert_eq!((many.len(), &single["placement"]["decode_on"]), (3, &Value::from("cpu")));
    }
}

#[test]
fn auto_follows_the_saved_plan_and_survives_a_damaged_one() {
    let scratch = Scratch::new();
    let in_scratch = |command: &mut std::process::Command| Run::of(command.env("PUDU_CACHE", scratch.path(""))).ok();
    let placement = |flags: &[&str]| in_scratch(generation(LLAMA, flags).args(["-p", "a", "-tb", "-1"])).stderr;
    let table = in_scratch(&mut command(["tune", "-m", &tiny(LLAMA), "-c", "32", "--opencl-lib", "/no/driver"])).stdout;
    assert!(table.contains("CPU, -t ") && table.contains("GPU: ") && table.contains("best: -t "), "{table}");
    assert!(placement(&[]).contains("as `pudu tune` chose"));
    assert!(!placement(&["-ngl", "0"]).contains("tune"));

    let path = table.lines().last().unwrap().strip_prefix("saved for -ngl auto in ").unwrap();
    std::fs::write(path, r#"{"threads": 3, "prompt_threads": 5, "gpu": null}"#).unwrap();
    let followed = in_scratch(&mut command(["-m", &tiny(LLAMA), "-p", "a", "-n", "1"])).stderr;
    assert!(followed.contains("3 threads, 5 for the prompt"), "{followed}");
    assert!(placement(&[]).contains("1 thread)"));

    // As version 0.1.0 saved it, with the sizes of kernels that are gone.
    let shown = crate::support::pudu(["devices"]).ok().stdout;
    let after = |label: &str| shown.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim();
    let name = shown.lines().find_map(|line| line.trim().strip_suffix(" (a CPU-type OpenCL device)")).unwrap();
    let old = serde_json::json!({"threads": 1, "prompt_threads": 1, "gpu": {
        "layers": 2, "decode_on": "gpu", "device": null, "library": null,
        "identity": format!("{name}, {}, driver {}", after("version"), after("driver")),
        "tuning": {
            "variant": {"fp16": false, "subgroups": false, "integer_dot": false, "images": false},
            "matvec": {"group": 16, "rows": 16, "item_rows": 1, "depth": 4},
            "gemm": {"rows": 16, "tokens": 16, "item_rows": 4, "item_tokens": 4},
            "group": 16, "stretch": 256, "chunk": 128, "flush_every": 24,
        },
    }});
    std::fs::write(path, old.to_string()).unwrap();
    let followed = placement(&["-b", "1"]);
    assert!(followed.contains("on OpenCL") && followed.contains("sizes were for other kernels"), "{followed}");

    std::fs::write(path, "{").unwrap();
    assert!(placement(&[]).contains("`pudu tune` may find"));
}
