//! Whatever shares a pass, and whatever a sequence has been through, its outputs are those of a run of its own.

use std::sync::Arc;

use super::*;
use crate::CacheType::{self, F16, Q8_0};

/// A family for each kind of mixer: whole, windowed and shared caches, the convolution, and the delta net.
pub const MIXERS: [&str; 5] = ["llama", "gemma3", "gemma4", "lfm2", "qwen35"];
const CONTEXT: usize = 64;
const BATCH: usize = 9;

pub fn path(family: &str) -> String {
    format!("{}/models/tiny/arch/{family}.gguf", env!("CARGO_MANIFEST_DIR"))
}

pub fn weights(family: &str) -> Weights {
    Weights::open(&path(family).into(), &Settings::default(), &mut |_| {}).unwrap()
}

pub fn settings(sequences: usize) -> Settings {
    let sizes =
        Settings { context: Some(CONTEXT), batch: Some(BATCH), sequences: Some(sequences), ..Settings::default() };
    Settings { threads: Some(1), gpu_layers: Some(0), ..sizes }
}

fn cached_as([key_cache, value_cache]: [CacheType; 2], settings: Settings) -> Settings {
    Settings { key_cache, value_cache, ..settings }
}

/// What the family's conformance case allows.
fn tolerance(family: &str) -> f64 {
    let cases = include_str!("../../models/tiny/logits.jsonl").lines().map(|line| serde_json::from_str(line).unwrap());
    let mut cases = cases.filter(|case: &serde_json::Value| case["name"] == format!("arch/{family}"));
    cases.next().unwrap()["tolerance"].as_f64().unwrap()
}

pub fn distance(got: &[f32], expected: &[f32]) -> f64 {
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
    (squares(&mut got.iter().zip(expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied())).sqrt()
}

fn output(engine: &mut Engine, want: Want, row: usize) -> Vec<f32> {
    if want == Want::Hidden { engine.hidden(row).unwrap().to_vec() } else { engine.logits(row).unwrap().to_vec() }
}

/// The outputs of the last rows of `inputs`, from an empty slot.
fn solo(engine: &mut Engine, inputs: &Inputs, want: Want, outputs: usize) -> Vec<Vec<f32>> {
    engine.clear(0);
    engine.fill(0, inputs, inputs.len() - outputs).unwrap();
    engine.forward(Phase::Prompt, want, [Piece { slot: 0, inputs, end: inputs.len(), outputs }]).unwrap();
    (0..outputs).map(|row| output(engine, want, row)).collect()
}

fn block(values: Vec<f32>, width: usize, columns: Option<usize>, two_way: bool) -> Arc<Embedded> {
    Arc::new(Embedded::new(values, width, Arrangement { columns, two_way }).unwrap())
}

/// Goes back a little or far, copies from another slot, or drops everything, as a cancelled answer's slot may.
/// Says whether that kept some rows and not all.
fn disturb(engine: &mut Engine, slot: usize, rng: &mut fastrand::Rng) -> bool {
    let source = if rng.u8(..4) == 0 { rng.usize(..engine.slots()) } else { slot };
    let before = engine.inputs(source).clone();
    let back = if rng.bool() { rng.usize(..3) } else { rng.usize(..12) / 8 * rng.usize(..30) };
    let target = before.len().saturating_sub(back).min(CONTEXT - BATCH);
    let (promised, reached) = match source == slot {
        true => (engine.reach(slot, target), engine.rewind(slot, target).unwrap()),
        false => (engine.reach_of_copy(source, target), engine.copy_prefix(source, slot, target).unwrap()),
    };
    assert!(reached == promised && reached <= target && reached == engine.inputs(slot).len());
    assert_eq!(before.shared_prefix(engine.inputs(slot)), reached);
    match rng.u8(..40) {
        0 => engine.clear(slot),
        1..12 => engine.checkpoint(slot).unwrap(),
        12..24 => engine.snapshot(slot, Phase::Decode).unwrap(),
        _ => {}
    }
    0 < reached && reached < before.len()
}

fn interleave(family: &str, shared: &Settings, tolerance: f64) {
    let weights = weights(family);
    let mut engine = Engine::new(&weights, shared, &mut |_| {}).unwrap();
    let alone = cached_as([shared.key_cache, shared.value_cache], settings(1));
    let mut reference = Engine::new(&weights, &alone, &mut |_| {}).unwrap();
    let width = weights.model.width;
    let mut rng = fastrand::Rng::with_seed(family.len() as u64);
    let mut partial_rewinds = 0;
    let mut longest = 0;
    for round in 0..50 {
        if round == 42 {
            engine.release();
        }
        let mut slots: Vec<_> = (0..engine.slots()).collect();
        rng.shuffle(&mut slots);
        slots.truncate(rng.usize(1..=slots.len()));
        for &slot in &slots {
            partial_rewinds += usize::from(disturb(&mut engine, slot, &mut rng));
            // Only a long sequence turns a ring.
            if rng.u8(..4) == 0 {
                let mut inputs = engine.inputs(slot).clone();
                (inputs.len()..rng.usize(..CONTEXT - BATCH)).for_each(|_| inputs.push(rng.u32(..300)));
                engine.fill(slot, &inputs, inputs.len()).unwrap();
            }
        }
        let mut plans = Vec::new();
        for &slot in &slots {
            let mut inputs = engine.inputs(slot).clone();
            let mut count = rng.usize(1..=BATCH / slots.len());
            if count > 4 && rng.bool() {
                let values = (0..4 * width).map(|_| rng.f32() - 0.5).collect();
                inputs.push_embedded(block(values, width, rng.bool().then_some(2), rng.bool()));
                count -= 4;
            }
            (0..count).for_each(|_| inputs.push(rng.u32(..300)));
            longest = longest.max(inputs.len());
            plans.push((slot, inputs, rng.usize(..=count.min(2))));
        }
        let phase = if rng.bool() { Phase::Prompt } else { Phase::Decode };
        let want = [Want::Logits, Want::Logits, Want::Hidden][rng.usize(..3)];
        let pieces = plans.iter().map(|(slot, inputs, outputs)| Piece {
            slot: *slot,
            inputs,
            end: inputs.len(),
            outputs: *outputs,
        });
        engine.forward(phase, want, pieces).unwrap();
        let wanting = plans.iter().filter(|(.., outputs)| *outputs > 0);
        let expected: Vec<_> =
            wanting.flat_map(|(_, inputs, outputs)| solo(&mut reference, inputs, want, *outputs)).collect();
        for (row, expected) in expected.iter().enumerate() {
            let error = distance(&output(&mut engine, want, row), expected);
            assert!(error <= tolerance, "{family}, round {round}, row {row}: off by {error}");
        }
    }
    assert!(partial_rewinds >= 10 && longest > 40, "{family} went back {partial_rewinds} times, and reached {longest}");
}

#[test]
fn on_the_cpu_each_sequence_has_the_bits_of_its_solo_run() {
    for family in MIXERS {
        interleave(family, &Settings { threads: Some(2), ..settings(3) }, 0.0);
    }
}

#[test]
fn on_opencl_and_across_the_hand_over_each_sequence_is_within_the_tolerance() {
    for family in MIXERS {
        for (layers, decode_on) in [(99, DecodeOn::Gpu), (2, DecodeOn::Gpu), (99, DecodeOn::Cpu)] {
            let shared = Settings { gpu_layers: Some(layers), decode_on: Some(decode_on), ..settings(3) };
            interleave(family, &shared, tolerance(family));
        }
    }
}

#[test]
fn a_recurrent_model_comes_back_to_any_row_of_a_draft() {
    let draft = (10..30).collect::<Vec<_>>().into();
    for (family, layers, batch) in [("qwen35", 0, 9), ("lfm2", 0, 3), ("qwen35", 99, 3), ("lfm2", 3, 9)] {
        let settings = Settings { gpu_layers: Some(layers), batch: Some(batch), ..settings(1) };
        let mut engine = Engine::new(&weights(family), &settings, &mut |_| {}).unwrap();
        for (saved, target) in [(0, 2), (5, 5), (5, 6), (5, 12), (5, 15)] {
            engine.clear(0);
            engine.fill(0, &draft, saved).unwrap();
            engine.snapshot(0, Phase::Prompt).unwrap();
            engine.fill(0, &draft, 20).unwrap();
            let reached = engine.rewind(0, target).unwrap();
            assert_eq!(reached, target.min(saved + 8), "{family}");
            let mut inputs = engine.inputs(0).clone();
            inputs.push(7);
            let piece = Piece { slot: 0, inputs: &inputs, end: reached + 1, outputs: 1 };
            engine.forward(Phase::Prompt, Want::Logits, [piece]).unwrap();
            let got = output(&mut engine, Want::Logits, 0);
            let error = distance(&got, &solo(&mut engine, &inputs, Want::Logits, 1)[0]);
            assert!(error <= if layers == 0 { 0.0 } else { tolerance(family) }, "{family} at {reached}: {error}");
        }
    }
}

/// Whole, windowed and shared caches, and each side alone.
const CODED: [(&str, [CacheType; 2]); 5] = [
    ("llama", [Q8_0, Q8_0]),
    ("gemma3", [Q8_0, Q8_0]),
    ("gemma4", [Q8_0, Q8_0]),
    ("lfm2", [Q8_0, F16]),
    ("qwen35", [F16, Q8_0]),
];
/// Eight bits put noise of half a percent on each query, key and value, which a softmax multiplies by its scores.
const CODED_TOLERANCE: f64 = 0.05;

#[test]
fn on_the_cpu_a_q8_0_cache_gives_the_bits_of_its_solo_run() {
    for (family, types) in CODED {
        interleave(family, &cached_as(types, Settings { threads: Some(2), ..settings(3) }), 0.0);
    }
}

#[test]
fn on_opencl_and_across_the_hand_over_a_q8_0_cache_is_within_the_tolerance() {
    for (family, types) in CODED {
        let shared = Settings { gpu_layers: Some(99), decode_on: Some(DecodeOn::Cpu), ..settings(3) };
        interleave(family, &cached_as(types, shared), CODED_TOLERANCE);
    }
}

#[test]
fn a_q8_0_cache_changes_the_logits_within_the_tolerance() {
    let inputs = (3..43).collect::<Vec<_>>().into();
    for (family, types) in CODED {
        let [exact, coded] = [[F16, F16], types].map(|types| {
            let mut engine = Engine::new(&weights(family), &cached_as(types, settings(1)), &mut |_| {}).unwrap();
            solo(&mut engine, &inputs, Want::Logits, 8).concat()
        });
        let error = distance(&coded, &exact);
        assert!(0.0 < error && error <= CODED_TOLERANCE, "{family}: off by {error}");
    }
}

/// The embeddings of `ids`, as the first layer gets them.
pub fn looked_up(model: &Model, ids: &[u32]) -> Vec<f32> {
    let mut values = vec![0.0; ids.len() * model.width];
    for (row, &id) in values.chunks_mut(model.width).zip(ids) {
        model.embedding.tokens.decode_row(id as usize, row);
    }
    values.iter().map(|value| value * model.embedding.scale).collect()
}

#[test]
fn a_ready_embedding_counts_as_its_token_and_a_grid_turns_otherwise() {
    for family in ["gemma3", "qwen35"] {
        let weights = weights(family);
        let mut engine = Engine::new(&weights, &settings(1), &mut |_| {}).unwrap();
        let [in_line, in_grid] = [None, Some(2)].map(|columns| {
            let mut inputs = Inputs::from(vec![5]);
            inputs.push_embedded(block(looked_up(&weights.model, &[6, 7, 8, 9]), weights.model.width, columns, false));
            inputs.push(10);
            solo(&mut engine, &inputs, Want::Logits, 1)
        });
        assert_eq!(in_line, solo(&mut engine, &vec![5, 6, 7, 8, 9, 10].into(), Want::Logits, 1), "{family}");
        assert_ne!(in_line, in_grid, "{family}");
    }
}

#[test]
fn an_encoder_has_no_head_and_its_rows_see_each_other_both_ways() {
    let mut weights = weights("llama");
    let model = Arc::get_mut(&mut weights.model).unwrap();
    model.head = None;
    // With one layer, a two-way block's last row is all that a causal one has in common with it.
    model.layers.truncate(1);
    let mut engine = Engine::new(&weights, &settings(1), &mut |_| {}).unwrap();
    let inputs = |ids: [u32; 3], two_way| {
        let mut inputs = Inputs::default();
        inputs.push_embedded(block(looked_up(&weights.model, &ids), weights.model.width, None, two_way));
        inputs
    };
    let mut encode = |ids, two_way| solo(&mut engine, &inputs(ids, two_way), Want::Hidden, 3);
    assert_eq!(encode([1, 2, 3], false)[0], encode([1, 2, 4], false)[0]);
    assert_ne!(encode([1, 2, 3], true)[0], encode([1, 2, 4], true)[0]);
    assert_eq!(encode([1, 2, 3], true)[2], encode([1, 2, 3], false)[2]);

    engine.clear(0);
    let mut refusal = |want, end| {
        let piece = Piece { slot: 0, inputs: &inputs([1, 2, 3], true), end, outputs: end };
        engine.forward(Phase::Prompt, want, [piece]).unwrap_err().to_string()
    };
    assert!(refusal(Want::Logits, 3).contains("no head"));
    assert!(refusal(Want::Hidden, 2).contains("in parts"));
}

#[test]
fn on_opencl_an_encoder_and_a_two_way_grid_give_the_hidden_state_of_the_cpu() {
    for family in ["gemma3", "qwen35"] {
        let mut weights = weights(family);
        Arc::get_mut(&mut weights.model).unwrap().head = None;
        let mut inputs = Inputs::from(vec![5]);
        let values = looked_up(&weights.model, &[6, 7, 8, 9, 10, 11]);
        inputs.push_embedded(block(values, weights.model.width, Some(2), true));
        inputs.push(12);
        let [cpu, gpu] = [0, 99].map(|layers| {
            let settings = Settings { gpu_layers: Some(layers), ..settings(1) };
            solo(&mut Engine::new(&weights, &settings, &mut |_| {}).unwrap(), &inputs, Want::Hidden, 7).concat()
        });
        assert!(distance(&gpu, &cpu) <= tolerance(family), "{family}");
    }
}

#[test]
fn a_second_row_reads_more_only_where_it_chooses_other_experts() {
    let growth = |weights: &Weights| Engine::new(weights, &settings(1), &mut |_| {}).unwrap().growth_of_reads();
    assert_eq!(growth(&weights("lfm2")), 0.0);
    // In two layers, 3 in 5 of its two experts are new, and each has three f16 matrices of 16 by 32.
    let mixture = weights("../variant/lfm2moe");
    let added = growth(&mixture) * mixture.read_per_pass() as f32;
    assert_eq!(added.round(), (2.0 * 1.2 * 3.0 * 1024f32).round());
}
