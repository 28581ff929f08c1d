//! The pruned head against the whole one, and its file.

use std::fs;
use std::path::Path;

use super::*;
use crate::backend::cpu::Isa;
use crate::backend::cpu::topology::Topology;
use crate::backend::cpu::workspace::Sizes;
use crate::backend::{Row, Span, ranking};
use crate::model::{Linear, Matrix};
use crate::quant::Type;

/// Two sections, the second of them partly filled, as is its last band.
const VOCAB: usize = 1100;

/// A model with no layers. Its logits are capped, biased and scaled.
fn model(kind: Type, seed: u64) -> Model {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut model = std::sync::Arc::into_inner(crate::engine::tests::weights("llama").model).unwrap();
    model.layers.clear();
    model.width = 256;
    model.final_norm.weight = (0..model.width).map(|_| 4.0 * rng.f32() - 1.0).collect();
    model.embedding.tokens = Matrix::random(kind, VOCAB, model.width, &mut rng);
    let output =
        Linear { bias: Some((0..VOCAB).map(|_| rng.f32()).collect()), ..model.embedding.tokens.clone().into() };
    model.head = Some(Head { output, scale: 0.1, soft_cap: Some(30.0) });
    model
}

struct Rig {
    model: Model,
    workspace: Workspace,
    finisher: Finisher,
}

impl Rig {
    fn new(model: Model, cache: &Path) -> Rig {
        let span = Span {
            embeds: true,
            layers: 0..0,
            head: true,
            companion: false,
            transient: false,
            context: 8,
            batch: 8,
            cache: Default::default(),
        };
        let workspace =
            Workspace::new(Isa::best().kernels(), &Sizes::of(&model, &span), 2, &Topology::detect()).unwrap();
        let mut finisher = Finisher::new(&model).unwrap();
        finisher.prune(&model, Some(cache.into())).unwrap();
        Rig { model, workspace, finisher }
    }

    fn finish(&mut self, hidden: &[f32], needs_only_best: bool, result: Output) {
        let rows = vec![Row { token: None, rotary: [0; 3] }; hidden.len() / self.model.width];
        let hidden = &mut hidden.to_vec();
        let mut batch = Batch {
            segments: &[],
            rows: &rows,
            hidden,
            per_layer: &mut [],
            outputs: rows.len(),
            result,
            normed: &mut [],
            needs_only_best,
            is_prompt: false,
            for_companion: false,
        };
        self.finisher.finish(&mut self.workspace, &self.model, &mut batch).unwrap();
    }

    /// Asserts that the logits that matter have the whole head's bits, and returns the share of all that have.
    fn compare(&mut self, rows: usize, count: usize, rng: &mut fastrand::Rng) -> f32 {
        let hidden: Vec<_> = (0..rows * self.model.width).map(|_| rng.f32() - 0.5).collect();
        let mut whole = vec![0.0; rows * VOCAB];
        let mut pruned = whole.clone();
        let mut greedy = vec![0; rows];
        self.finish(&hidden, false, Output::Logits(&mut whole));
        self.finish(&hidden, true, Output::Greedy(&mut greedy));
        self.finish(&hidden, true, Output::Logits(&mut pruned));
        for (row, (pruned, whole)) in pruned.chunks_mut(VOCAB).zip(whole.chunks(VOCAB)).enumerate() {
            let best = |logits: &[f32], count| {
                let mut best = Vec::new();
                ranking::top(logits, count, &mut best);
                best
            };
            assert_eq!(greedy[row], best(whole, 1)[0].1);
            // Penalties fall on likely tokens, and a bias may lift any. The last few are the padding of a head.
            let also: Vec<_> = best(whole, 5).iter().map(|&(_, id)| id).chain([7, 7, u32::MAX]).collect();
            let pruned = &mut pruned[..VOCAB - 3];
            self.finisher.sharpen(
                &mut self.workspace,
                &self.model,
                row,
                Best { count, also: &mut also.iter().copied() },
                pruned,
            );
            let [got, expected] = [&*pruned, &whole[..VOCAB - 3]].map(|logits| {
                let mut logits = logits.to_vec();
                let changed =
                    also.iter().filter_map(|&id| Some(std::mem::replace(logits.get_mut(id as usize)?, f32::MIN)));
                (changed.collect::<Vec<_>>(), best(&logits, count))
            });
            assert_eq!(got, expected);
        }
        pruned.iter().zip(&whole).filter(|(got, expected)| got == expected).count() as f32 / whole.len() as f32
    }
}

#[test]
fn the_best_logits_have_the_bits_of_the_whole_head_from_a_part_of_it() {
    let cache = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    for kind in [Type::Q8_0, Type::Q6_K, Type::F16] {
        let mut rig = Rig::new(model(kind, 1), cache.path());
        assert!(rig.finisher.await_copy(&rig.model));
        for (rows, count) in [(1, 1), (3, 10), (MOST_PRUNED, 40)] {
            assert!(rig.compare(rows, count, &mut rng) < 0.5, "{kind}");
        }
        assert!(rig.compare(1, Best::MOST + 1, &mut rng) > 0.99);
    }
}

#[test]
fn a_missing_cut_or_damaged_copy_only_costs_time() {
    let cache = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let mut nowhere = Rig::new(model(Type::Q8_0, 1), Path::new("/proc/no/cache"));
    assert!(!nowhere.finisher.await_copy(&nowhere.model));
    assert_eq!(nowhere.compare(1, 1, &mut rng), 1.0);

    let open = |seed| {
        let mut rig = Rig::new(model(Type::Q8_0, seed), cache.path());
        assert!(rig.finisher.await_copy(&rig.model));
    };
    let files = || fs::read_dir(cache.path().join("heads")).unwrap().map(|entry| entry.unwrap().path());
    open(1);
    let path = files().next().unwrap();
    let whole = fs::read(&path).unwrap();
    let damages: [fn(&mut Vec<u8>); 4] = [
        |file| file[5000] ^= 1,
        |file| file.truncate(file.len() - 100),
        |file| file.fill(0),
        |file| {
            let half = file.len() / 2;
            file.rotate_left(half);
        },
    ];
    for damage in damages {
        let mut file = whole.clone();
        damage(&mut file);
        fs::write(&path, file).unwrap();
        open(1);
        assert!(fs::read(&path).unwrap() == whole);
    }
    let users_own = path.with_file_name("notes.txt");
    fs::write(&users_own, "mine").unwrap();
    (2..7).for_each(open);
    assert!(files().count() == 5 && users_own.exists() && !path.exists());
}

#[test]
fn a_companion_with_another_norm_has_the_models_copy() {
    let cache = tempfile::tempdir().unwrap();
    for scale in [1.0, 3.0] {
        let mut rig = Rig::new(model(Type::Q8_0, 1), cache.path());
        rig.model.final_norm.weight[..100].iter_mut().for_each(|weight| *weight *= scale);
        assert!(rig.finisher.await_copy(&rig.model));
        rig.compare(1, 4, &mut fastrand::Rng::with_seed(1));
    }
    assert_eq!(std::fs::read_dir(cache.path().join("heads")).unwrap().count(), 1);
}
