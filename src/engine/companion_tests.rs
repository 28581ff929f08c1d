//! A companion's logits are those of the references, wherever it runs and whatever its sequence has been through.
//! `scripts/draft_cases.py` makes the files.

use std::path::PathBuf;
use std::sync::Arc;

use super::tests::{distance, settings};
use super::*;
use crate::gguf::{Declaration, Writer};

const STARTS: [usize; 3] = [1, 5, 20];
const GUESSES: usize = 3;
const VOCAB: usize = 288;
/// The references have no f16 cache.
const TOLERANCE: f64 = 0.001;

fn file(name: &str) -> PathBuf {
    format!("{}/models/tiny/draft/{name}", env!("CARGO_MANIFEST_DIR")).into()
}

fn ids(count: usize) -> Inputs {
    (0..count as u32).map(|n| (37 * n * n + 11 * n + 5) % 280).collect::<Vec<_>>().into()
}

/// A copy of a file with only some of its tensors.
fn part_of(name: &str, keeps: impl Fn(&str) -> bool) -> tempfile::NamedTempFile {
    let gguf = Gguf::open(&file(name), true).unwrap();
    let kept: Vec<_> = gguf.tensors().filter(|tensor| keeps(&tensor.name)).collect();
    let declare = |tensor: &&crate::gguf::Tensor| Declaration {
        name: tensor.name.clone(),
        dims: tensor.dims.clone(),
        kind: tensor.kind,
    };
    let copy = tempfile::NamedTempFile::new().unwrap();
    let mut writer =
        Writer::new(copy.as_file(), &gguf.metadata, &kept.iter().map(declare).collect::<Vec<_>>()).unwrap();
    kept.iter().for_each(|tensor| writer.write(&tensor.data).unwrap());
    writer.finish().unwrap();
    copy
}

fn open(target: PathBuf, draft_model: Option<PathBuf>) -> Result<Weights> {
    let settings = Settings { draft_model, ..Settings::default() };
    let mut weights = Weights::open(&target.into(), &settings, &mut |_| {})?;
    weights.add_companion(&settings)?;
    Ok(weights)
}

fn qwen() -> Weights {
    open(file("qwen35.gguf"), None).unwrap()
}

fn gemma() -> Weights {
    open(file("gemma4.gguf"), Some(file("gemma4-assistant.gguf"))).unwrap()
}

/// Evaluates `inputs` but for the last [`GUESSES`], and has the companion go through those.
fn draft(engine: &mut Engine, slot: usize, inputs: &Inputs) -> Vec<Vec<f32>> {
    let end = inputs.len() - GUESSES;
    if engine.inputs(slot).len() < end {
        engine.fill(slot, inputs, end - 1).unwrap();
        engine.forward(Phase::Prompt, Want::Greedy, [Piece { slot, inputs, end, outputs: 1 }]).unwrap();
    }
    let guess = |made| {
        let mut seen = inputs.clone();
        seen.truncate(end + 1 + made);
        engine.guess(slot, &seen, VOCAB, usize::MAX, []).unwrap().expect("there is a hidden state").to_vec()
    };
    (0..GUESSES).map(guess).collect()
}

fn assert_matches(weights: &Weights, reference: &str, placements: &[(usize, Option<DecodeOn>)]) {
    let bytes = std::fs::read(file(reference)).unwrap();
    let floats = bytes[bytes.len() - STARTS.len() * GUESSES * VOCAB * 4..].as_chunks().0;
    let expected: Vec<_> = floats.iter().map(|&raw| f32::from_le_bytes(raw)).collect();
    for &(layers, decode_on) in placements {
        let settings = Settings { gpu_layers: Some(layers), decode_on, ..settings(1) };
        let mut engine = Engine::new(weights, &settings, &mut |_| {}).unwrap();
        let rows = STARTS.into_iter().flat_map(|start| draft(&mut engine, 0, &ids(start + GUESSES)));
        for (index, (got, expected)) in rows.zip(expected.chunks(VOCAB)).enumerate() {
            // For the tokens that a sparse head leaves out, transformers has the lowest of the others less 1.
            let left_out = got.iter().copied().filter(|&logit| logit > f32::MIN).fold(f32::MAX, f32::min) - 1.0;
            let got: Vec<_> = got.iter().map(|logit| logit.max(left_out)).collect();
            let error = distance(&got, expected);
            assert!(error <= TOLERANCE, "{reference}, -ngl {layers}, row {index}: off by {error}");
        }
    }
}

#[test]
fn on_the_cpu_the_logits_are_those_of_the_references() {
    let cpu = [(0, None)];
    assert_matches(&qwen(), "qwen35.npy", &cpu);
    assert_matches(&open(file("qwen35moe.gguf"), None).unwrap(), "qwen35moe.npy", &cpu);
    let target = part_of("qwen35.gguf", |name| !name.starts_with("blk.4."));
    let block = part_of("qwen35.gguf", |name| name.starts_with("blk.4.") || !name.starts_with("blk."));
    assert!(open(target.path().into(), None).unwrap().model.companion.is_none());
    assert_matches(&open(target.path().into(), Some(block.path().into())).unwrap(), "qwen35.npy", &cpu);

    assert_matches(&gemma(), "gemma4-assistant.npy", &cpu);
    let whole = part_of("gemma4-assistant.gguf", |name| !name.starts_with("masked_embd"));
    assert_matches(&open(file("gemma4.gguf"), Some(whole.path().into())).unwrap(), "gemma4-assistant-whole.npy", &cpu);
}

#[test]
fn on_opencl_the_logits_are_those_of_the_references() {
    let placements = [(1, None), (99, None), (99, Some(DecodeOn::Cpu))];
    assert_matches(&qwen(), "qwen35.npy", &placements);
    assert_matches(&open(file("qwen35moe.gguf"), None).unwrap(), "qwen35moe.npy", &placements[..2]);
    assert_matches(&gemma(), "gemma4-assistant.npy", &placements);
    let whole = part_of("gemma4-assistant.gguf", |name| !name.starts_with("masked_embd"));
    let weights = open(file("gemma4.gguf"), Some(whole.path().into())).unwrap();
    assert_matches(&weights, "gemma4-assistant-whole.npy", &placements[..2]);
}

#[test]
fn a_draft_has_the_same_bits_after_a_rejection_a_checkpoint_a_copy_and_a_prompt_cache() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path().join("cache");
    for (weights, has_cache) in [(qwen(), true), (gemma(), false)] {
        let mut engine = Engine::new(&weights, &settings(3), &mut |_| {}).unwrap();
        let expected = draft(&mut engine, 0, &ids(24));
        let mut astray = ids(21);
        (0..3).for_each(|id| astray.push(id));

        engine.clear(0);
        engine.fill(0, &astray, 18).unwrap();
        engine.checkpoint(0).unwrap();
        engine.save_cache(0, &cache, &weights.gguf).unwrap();
        engine.snapshot(0, Phase::Decode).unwrap();
        let pieces = [(1, &ids(2), 2, 1), (0, &astray, 24, 6)];
        let pieces = pieces.map(|(slot, inputs, end, outputs)| Piece { slot, inputs, end, outputs });
        engine.forward(Phase::Decode, Want::Greedy, pieces).unwrap();
        assert_eq!(engine.rewind(0, 21).unwrap(), 21);
        assert_eq!(draft(&mut engine, 0, &ids(24)), expected, "after a rejection");

        assert_eq!(engine.copy_prefix(0, 1, 18).unwrap(), 18);
        assert_eq!(draft(&mut engine, 1, &ids(24)), expected, "after a copy");
        engine.load_cache(2, &cache, &weights.gguf).unwrap();
        assert_eq!(draft(&mut engine, 2, &ids(24)), expected, "after a prompt cache");
        engine.fill(2, &ids(50), 50).unwrap();
        assert_eq!(engine.rewind(2, 18).unwrap(), 18);
        // The assistant needs only a row with an output, and so its state is not worth keeping.
        assert_eq!(engine.guess(2, &ids(19), VOCAB, 1, []).unwrap().is_some(), has_cache);
        assert_eq!(draft(&mut engine, 2, &ids(24)), expected, "after a checkpoint");
    }
}

#[test]
fn an_assistant_whose_caches_lie_on_two_devices_is_left_out_with_a_note() {
    let mut weights = gemma();
    // Without its layers that share a cache, a cut can fall between the two that have one.
    let model = Arc::get_mut(&mut weights.model).unwrap();
    model.layers.truncate(2);
    model.embedding.per_layer = None;
    model.layers.iter_mut().for_each(|layer| layer.per_layer = None);
    let mut engine = Engine::new(&weights, &Settings { gpu_layers: Some(2), ..settings(1) }, &mut |_| {}).unwrap();
    assert!(engine.notes().iter().any(|note| note.starts_with("the draft model is not used")));
    engine.forward(Phase::Prompt, Want::Greedy, [Piece { slot: 0, inputs: &ids(3), end: 3, outputs: 1 }]).unwrap();
    assert!(!engine.runs_companion() && engine.guess(0, &ids(4), VOCAB, 1, []).unwrap().is_none());
}

#[test]
fn the_memory_budget_counts_a_companion() {
    for (name, with) in [("qwen35.gguf", qwen()), ("gemma4.gguf", gemma())] {
        let without = Weights::open(&file(name).into(), &Settings::default(), &mut |_| {}).unwrap();
        let [with, without] = [with, without].map(|weights| Engine::new(&weights, &settings(1), &mut |_| {}).unwrap());
        assert!(with.least_memory() > without.least_memory(), "{name}");
        assert_eq!(with.growth(0, 64) > without.growth(0, 64), name == "qwen35.gguf");
    }
}

#[test]
fn the_mtp_block_reads_a_ready_embedding_as_its_token() {
    let weights = qwen();
    let mut engine = Engine::new(&weights, &settings(2), &mut |_| {}).unwrap();
    let tokens = ids(12);
    let mut inputs = ids(2);
    let values = super::tests::looked_up(&weights.model, &tokens.ids()[2..6]);
    inputs.push_embedded(Arc::new(Embedded::new(values, weights.model.width, Arrangement::default()).unwrap()));
    tokens.ids()[6..].iter().for_each(|&id| inputs.push(id));
    assert_eq!(draft(&mut engine, 0, &inputs), draft(&mut engine, 1, &tokens));
}

#[test]
fn a_companion_of_another_model_is_refused_and_a_damaged_block_is_left_out() {
    let refusal = |target: PathBuf, draft: PathBuf| format!("{:#}", open(target, Some(draft)).err().expect("refused"));
    let assistant = || file("gemma4-assistant.gguf");
    let block = part_of("qwen35.gguf", |name| name.starts_with("blk.4."));
    assert!(refusal(file("qwen35.gguf"), assistant()).contains("drafts for a \"gemma4\" model, and this is qwen35"));
    assert!(refusal(file("gemma4.gguf"), block.path().into()).contains("drafts for a \"qwen35\" model"));
    assert!(
        refusal(super::tests::path("gemma4").into(), assistant()).contains("one with 288 tokens, and this has 301")
    );
    assert!(refusal(file("../variant/gemma4-512.gguf"), assistant()).contains("64 values in its hidden state"));
    for alone in [assistant(), block.path().into()] {
        assert!(format!("{:#}", open(alone, None).err().expect("refused")).contains("only drafts for another model"));
    }
    let damaged = part_of("qwen35.gguf", |name| name != "blk.4.nextn.hnorm.weight");
    let weights = open(damaged.path().into(), None).unwrap();
    assert!(weights.model.companion.is_none() && weights.notes[0].ends_with("nextn.hnorm.weight is missing"));
}
