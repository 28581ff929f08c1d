//! The image operations, through the public API, against NumPy's values from `scripts/image_cases.py`.

use std::process::Command;

use anyhow::Result;
use pudu::Settings;
use pudu::image::{Device, Filter, Tensor};
use serde::Deserialize;

use crate::support::{Run, Scratch, command, shared_cache};

/// The operations' names in `pudu check`.
pub const CHECKED: [&str; 7] = ["concat", "pad", "repeat", "upscale", "tanh", "timestep_embedding", "group_norm"];

#[derive(Deserialize)]
struct Case {
    call: Call,
    inputs: Vec<Array>,
    result: Array,
}

#[derive(Deserialize)]
struct Array {
    shape: [usize; 4],
    values: Vec<f32>,
}

/// A `bool` says whether the filter is bilinear.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Call {
    Concat(usize),
    Pad([usize; 4], [usize; 4]),
    Repeat(Vec<usize>),
    Upscale(usize, bool),
    UpscaleTo(Vec<usize>, bool),
    Tanh,
    TimestepEmbedding(usize, u32),
    GroupNorm(usize, f32),
}

#[track_caller]
fn assert_close(got: &Tensor, want: &[f32], limit: impl Fn(f32) -> f32, label: &str) {
    let got = got.to_vec().unwrap();
    assert_eq!(got.len(), want.len(), "{label}");
    for (index, (got, &want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= limit(want), "{label}: value {index} is {got}, not {want}");
    }
}

#[track_caller]
fn refused(outcome: Result<Tensor>, cause: &str) {
    let message = format!("{:#}", outcome.unwrap_err());
    assert!(message.contains(cause) && !message.contains('\n'), "expected {cause:?} in {message:?}");
}

fn matches_numpy(device: &Device) {
    let filter = |bilinear| if bilinear { Filter::Bilinear } else { Filter::Nearest };
    for line in include_str!("../data/image.jsonl").lines() {
        let Case { call, inputs, result } = serde_json::from_str(line).unwrap();
        let inputs: Vec<_> = inputs.iter().map(|x| device.tensor(&x.shape, &x.values).unwrap()).collect();
        let x = &inputs[0];
        let got = match call {
            Call::Concat(axis) => x.concat(&inputs[1], axis),
            Call::Pad(before, after) => x.pad(before, after),
            Call::Repeat(ref sizes) => x.repeat(sizes),
            Call::Upscale(factor, bilinear) => x.upscale(factor, filter(bilinear)),
            Call::UpscaleTo(ref sizes, bilinear) => x.upscale_to(sizes, filter(bilinear)),
            Call::Tanh => x.tanh(),
            Call::TimestepEmbedding(dim, max_period) => x.timestep_embedding(dim, max_period),
            Call::GroupNorm(groups, epsilon) => x.group_norm(groups, epsilon),
        };
        let limit = |want: f32| match call {
            Call::Upscale(_, true) | Call::UpscaleTo(_, true) | Call::GroupNorm(..) => 2e-6,
            Call::Tanh => 1e-6 * want.abs(),
            // An angle near 1000 is rounded to a multiple of 6e-5.
            Call::TimestepEmbedding(..) => 1e-4,
            _ => 0.0,
        };
        let (got, label) = (got.unwrap(), format!("{call:?} of {x:?} on {device}"));
        assert_eq!(got.shape(), result.shape, "{label}");
        assert_close(&got, &result.values, limit, &label);
    }
    let odd = device.tensor(&[3], &[f32::INFINITY, f32::NEG_INFINITY, f32::NAN]).unwrap();
    assert_eq!(format!("{:?}", odd.tanh().unwrap().to_vec().unwrap()), "[1.0, -1.0, NaN]");
}

/// Four million values in one group, half of them on each side of a mean that f32 cannot hold.
fn normalises_a_large_group(device: &Device) {
    let pair = device.tensor(&[2], &[1e6, 1e6 + 0.3125]).unwrap();
    let normed = pair.repeat(&[1022, 1023, 4]).unwrap().group_norm(1, 0.0).unwrap();
    assert_close(&normed, &[-1.0, 1.0].repeat(511 * 1023 * 4), |_| 2e-6, "a large group");
}

fn refuses_bad_shapes(device: &Device) {
    let (x, huge) = (device.tensor(&[3, 2], &[0.0; 6]).unwrap(), usize::MAX);
    let steps = device.tensor(&[2], &[0.0; 2]).unwrap();
    refused(device.tensor(&[3, 2], &[0.0; 5]), "takes 6 values, not 5");
    refused(device.tensor(&[], &[0.0]), "1 to 4 dimensions, not 0");
    refused(device.tensor(&[1; 5], &[0.0]), "1 to 4 dimensions, not 5");
    refused(device.tensor(&[3, 0], &[]), "is empty");
    refused(device.tensor(&[1 << 32, 1 << 32], &[]), "more than 2147483647 values");
    refused(x.concat(&steps, 0), "concat: the shapes [3, 2, 1, 1] and [2, 1, 1, 1] may differ on axis 0 only");
    refused(x.concat(&x, 4), "axis must be 0 to 3");
    refused(x.pad([huge, 0, 0, 0], [1, 0, 0, 0]), "more than");
    refused(x.repeat(&[6, 3]), "repeat: the shape [6, 3, 1, 1] is not a multiple of [3, 2, 1, 1]");
    refused(x.repeat(&[3]), "not a multiple");
    refused(x.repeat(&[3, 0]), "is empty");
    refused(x.upscale(0, Filter::Nearest), "is empty");
    refused(x.upscale(huge / 2 + 2, Filter::Bilinear), "more than");
    refused(x.timestep_embedding(4, 10_000), "one dimension");
    refused(steps.timestep_embedding(0, 10_000), "is empty");
    refused(steps.timestep_embedding(1 << 30, 10_000), "more than");
    refused(steps.timestep_embedding(4, 0), "max_period");
    refused(x.group_norm(0, 1e-6), "at least one group");
    refused(x.group_norm(1, -1.0), "epsilon");
    refused(x.group_norm(1, f32::NAN), "epsilon");
}

/// Every operation in turn. Each input is dropped while the device may still need it.
fn chain(device: &Device) -> Result<Tensor> {
    let steps = device.tensor(&[5], &[0.0, 1.0, 20.0, 300.0, 999.0])?;
    let mut x = steps.timestep_embedding(7, 10_000)?.repeat(&[7, 5, 3, 2])?;
    x = x.upscale(3, Filter::Bilinear)?.pad([1, 0, 1, 0], [0, 2, 0, 0])?;
    x = x.concat(&x, 2)?;
    x.group_norm(3, 1e-6)?.tanh()
}

/// Drivers and the cache are set up from the environment, so the calling test is started again in a process of its
/// own, behind the words of `launcher`. There it runs `body`.
fn on_opencl(launcher: &[&str], device: &str, body: impl FnOnce(&Device, &Settings)) {
    if std::env::var_os("PUDU_TEST_CHILD").is_some() {
        let mut settings = Settings::default();
        settings.device = Some(device.into());
        return body(&Device::opencl(&settings).unwrap(), &settings);
    }
    let mut command = Command::new("env");
    command.env("PUDU_TEST_CHILD", "1").env("PUDU_CACHE", shared_cache()).args(launcher);
    command.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
    let run = Run::of(&mut command).ok();
    assert!(run.stdout.contains(" 1 passed") && run.stderr.is_empty(), "{run:?}");
}

#[test]
fn the_cpu_matches_numpy() {
    matches_numpy(&Device::cpu());
    normalises_a_large_group(&Device::cpu());
}

/// The rows for OpenCL are asserted in `opencl.rs`, which pays for a whole check anyway.
#[test]
fn check_has_a_row_for_each_operation_with_no_opencl_driver() {
    let scratch = Scratch::new();
    let shown = Run::of(command(["check"]).env("OCL_ICD_VENDORS", scratch.path(""))).ok().stdout;
    for name in CHECKED {
        let passed = |row: &str| row.split_whitespace().take(4).eq(["cpu", name, "scalar", "ok,"]);
        assert!(shown.lines().any(passed), "{name} is not in {shown}");
    }
}

#[test]
fn bad_shapes_are_refused() {
    refuses_bad_shapes(&Device::cpu());
}

#[test]
fn opencl_matches_numpy_and_refuses_what_does_not_fit() {
    on_opencl(&["POCL_MEMORY_LIMIT=1"], "portable", |device, settings| {
        refuses_bad_shapes(device);
        let one = |device: &Device| device.tensor(&[1], &[1.0]).unwrap();
        refused(one(device).concat(&one(&Device::cpu()), 0), "different devices");
        refused(one(&Device::cpu()).concat(&one(device), 0), "different devices");
        refused(one(device).concat(&one(&Device::opencl(settings).unwrap()), 0), "different devices");
        assert_eq!(one(device).concat(&one(&device.clone()), 0).unwrap().to_vec().unwrap(), [1.0; 2]);
        refused(one(device).repeat(&[1 << 27]), "512 MiB are over the 256 MiB");

        matches_numpy(device);
        let on_cpu = chain(&Device::cpu()).unwrap().to_vec().unwrap();
        assert_close(&chain(device).unwrap(), &on_cpu, |_| 1e-5, "the chain");
    });
}

#[test]
fn opencl_fits_small_work_groups() {
    on_opencl(&["POCL_MAX_WORK_GROUP_SIZE=3"], "portable", |device, _| {
        matches_numpy(device);
        normalises_a_large_group(device);
    });
}

#[test]
fn opencl_kernels_are_clean_under_oclgrind() {
    on_opencl(&["oclgrind", "--data-races", "--uninitialized", "--check-api"], "oclgrind", |device, _| {
        matches_numpy(device);
    });
}

#[test]
fn a_miscompiled_opencl_kernel_is_refused() {
    let scratch = Scratch::new();
    let cache = format!("PUDU_CACHE={}", scratch.path("cache"));
    on_opencl(&[&cache, "oclgrind", "--build-options", "-Dcopysign=fmax"], "oclgrind", |device, _| {
        refused(device.tensor(&[1], &[0.5]).unwrap().tanh(), "wrong numbers");
    });
}
