//! QNN, on Qualcomm's x86 libraries: the simulator of the NPU, and the CPU's.
#![cfg(all(feature = "qnn", target_arch = "x86_64"))]

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use crate::support::{Case, Run, Scratch, answer, command, generation, pudu, tiny};

/// The folder that scripts/setup made for a back end.
fn libraries(backend: &str) -> String {
    let tools =
        std::env::var("PUDU_TOOLS").expect("PUDU_TOOLS is not set: run scripts/test, or source scripts/tools.sh");
    format!("{tools}/qnn-{backend}/libraries")
}

/// Holds a model's logits against llama.cpp's.
#[track_caller]
fn check(name: &str, backend: &str, flags: &[&str], variables: &[(&str, &str)]) -> (Run, Vec<f32>) {
    let qnn = ["-t", "1", "--qnn", backend, "--qnn-dir", &libraries(backend)];
    Case::named(name).check(&[&qnn, flags].concat(), variables)
}

#[test]
fn the_npu_takes_four_formats_and_leaves_the_rest() {
    for (name, taken) in [("type/q4_0", 14), ("type/q8_0", 14), ("type/f32", 14), ("arch/llama", 14), ("type/q4_1", 0)]
    {
        let (run, logits) = check(name, "htp", &[], &[]);
        assert!(run.stderr.contains(&format!("matrices: {taken} on QNN htp (simulated on the CPU), ")), "{run:?}");
        let (_, on_cpu) = Case::named(name).check(&["-ngl", "0", "-t", "1"], &[]);
        assert_eq!(logits == on_cpu, taken == 0, "{name}");
    }
}

#[test]
fn biases_fused_tensors_odd_sizes_and_values_beyond_f16_come_out_right() {
    for name in ["variant/gpt2-odd", "type/mixed-phi3", "variant/gemma4-512", "variant/loud-f16"] {
        check(name, "htp", &[], &[]);
    }
}

#[test]
fn adapters_are_added_once_to_its_products() {
    crate::adapters::hold_against_llama_cpp(&[&["-t", "1", "--qnn", "htp", "--qnn-dir", &libraries("htp")]]);
}

#[test]
fn the_cpu_library_takes_only_floats() {
    assert!(check("type/f32", "cpu", &["-b", "20"], &[]).0.stderr.contains(": 14 on QNN cpu, 1 on the CPU"));
    assert!(check("type/q4_0", "cpu", &[], &[]).0.stderr.contains(": 0 on QNN cpu, 15 on the CPU"));
}

#[test]
fn compiled_contexts_are_reused_and_damaged_ones_replaced() {
    let cache = Scratch::new();
    let logits = || check("type/q4_0", "htp", &[], &[("PUDU_CACHE", &cache.path(""))]).1;
    let files = || -> BTreeMap<_, _> {
        let entries = fs::read_dir(cache.path("qnn")).unwrap().flatten();
        entries.map(|file| (file.path(), file.metadata().unwrap().ino())).collect()
    };
    let (first, written) = (logits(), files());
    assert_eq!(written.len(), 14);
    let damaged = written.keys().next().unwrap();
    let mut content = fs::read(damaged).unwrap();
    content.truncate(content.len() / 2);
    fs::write(damaged, content).unwrap();

    assert!(logits() == first);
    let rewritten: Vec<_> = files().into_iter().filter(|(path, file)| written[path] != *file).collect();
    assert_eq!(rewritten.iter().map(|(path, _)| path).collect::<Vec<_>>(), [damaged]);
}

#[test]
fn the_libraries_print_nothing() {
    let cache = Scratch::new();
    let flags = ["-p", "hello", "--json", "-q", "--qnn-dir", &libraries("htp")];
    let run = Run::of(generation("type/q4_0", &flags).env("PUDU_CACHE", cache.path("")));
    assert_eq!(run.stderr, "");
    let placement = &run.json()["placement"];
    assert!(placement["qnn_matrices"] == 14 && placement["cpu_matrices"] == 1, "{placement}");
    assert!(answer("type/q4_0", &["-p", "hello"])["placement"]["qnn"].is_null());
}

#[test]
fn devices_check_and_bench_know_it() {
    let folder = libraries("htp");
    let listed = pudu(["devices", "--qnn-dir", &folder]).ok().stdout;
    assert!(listed.contains("QNN htp (simulated on the CPU): works\ncannot use QNN gpu: "), "{listed}");

    // With no OpenCL driver, whose check is slow.
    let no_drivers = Scratch::new();
    let mut check = command(["check", "--qnn-dir", &folder]);
    let checked = Run::of(check.env("OCL_ICD_VENDORS", no_drivers.path(""))).ok().stdout;
    assert_eq!(checked.lines().filter(|row| row.starts_with("qnn") && row.contains("ok, error")).count(), 4);

    let model = tiny("type/q8_0");
    let row = pudu(["bench", "-m", &model, "-p", "70", "-n", "2", "-r", "1", "--json", "--qnn-dir", &folder]).json();
    assert!(row["placement"]["qnn_matrices"] == 14 && row["prefill_tps"].as_f64() > Some(0.0), "{row}");
}

#[test]
fn a_missing_or_unsuitable_library_is_an_error_with_the_cause() {
    let (real, scratch) = (libraries("htp"), Scratch::new());
    let run = |backend, folder: &str, runtime: &str| {
        let flags = ["-p", "hello", "--qnn", backend, "--qnn-dir", folder];
        Run::of(generation("type/q4_0", &flags).env("ORT_DYLIB_PATH", runtime))
    };
    run("htp", &scratch.path("nowhere"), "").fails_with("nowhere: No such file");
    run("cpu", &real, "").fails_with("libQnnCpu.so: No such file");
    run("gpu", &real, "").fails_with("Backend failed to initialize");
    run("htp", &real, &scratch.file("text.so", "text ".repeat(100))).fails_with("text.so: invalid ELF header");
    run("htp", &real, "libm.so.6").fails_with("does not export `OrtGetApiBase`");

    let link = |from: &str, name: &str| symlink(Path::new(&real).join(from), scratch.path(name)).unwrap();
    link("libonnxruntime_providers_qnn.so", "libonnxruntime_providers_qnn.so");
    link("libonnxruntime_providers_qnn.so", "libQnnHtp.so");
    run("htp", &scratch.path(""), "").fails_with("has no libonnxruntime.so: set ORT_DYLIB_PATH");
    link("../onnxruntime/capi/libonnxruntime.so.1.32.0", "libonnxruntime.so");
    run("htp", &scratch.path(""), "").fails_with("Unable to access symbol: QnnInterface_getProviders");
}

#[test]
fn the_library_sets_no_variable_and_does_not_start_with_telemetry_undecided() {
    assert!(std::env::var_os("ORT_DISABLE_TELEMETRY").is_none(), "this test needs ORT_DISABLE_TELEMETRY unset");
    let qnn = pudu::Qnn { backend: pudu::QnnBackend::Htp, folder: libraries("htp").into() };
    let mut settings = pudu::Settings::default();
    settings.qnn = Some(qnn.clone());
    let error = pudu::Session::load(tiny("type/q4_0"), &settings).err().unwrap();
    assert!(format!("{error:#}").contains("set ORT_DISABLE_TELEMETRY=1"), "{error:#}");
    assert!(qnn.variables().contains(&("ORT_DISABLE_TELEMETRY", "1".into())));
    assert!(std::env::var_os("ORT_DISABLE_TELEMETRY").is_none());
}

#[test]
fn a_prompt_cache_is_not_reused_under_other_arithmetic() {
    let scratch = Scratch::new();
    let qnn = libraries("htp");
    let intel = format!("{}/intel/etc/OpenCL/vendors", std::env::var("PUDU_TOOLS").unwrap());
    let cached = |flags: &[&str]| {
        let mut run =
            generation("type/q4_0", &["-p", "31415926", "-n", "1", "--json", "--prompt-cache", &scratch.path("cache")]);
        let run = run.args(flags).env("OCL_ICD_VENDORS", &intel);
        Run::of(run).json()["cached_tokens"].as_u64().unwrap()
    };
    let half = ["-ngl", "2", "--gpu-fp16", "on"];
    assert_eq!([&half[..], &half, &["-ngl", "2", "--gpu-fp16", "off"]].map(cached), [0, 7, 0]);
    assert_eq!([&["--qnn-dir", &qnn][..], &[], &["-t", "2"]].map(cached), [0, 0, 7]);
}
