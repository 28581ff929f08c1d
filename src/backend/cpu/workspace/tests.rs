//! A workspace keeps an input in several forms, and its threads keep tables of it. None may outlast the input.

use fastrand::Rng;

use super::super::activations::Run;
use super::super::kernel::Isa;
use super::*;
use crate::model::Matrix;
use crate::quant::Type;

const WIDTH: usize = 256;

fn workspace(isa: Isa, threads: usize) -> Workspace {
    let sizes = Sizes {
        batch: 20,
        columns: WIDTH,
        projected: 3 * WIDTH,
        rows: MAX_TILE * WIDTH,
        row_bytes: WIDTH,
        scalings: Scalings::default(),
    };
    Workspace::new(isa.kernels(), &sizes, threads, &Topology::detect()).unwrap()
}

fn square(kind: Type, rng: &mut Rng) -> Linear {
    Matrix::random(kind, WIDTH, WIDTH, rng).into()
}

fn rows(tokens: usize, rng: &mut Rng) -> Vec<f32> {
    (0..tokens * WIDTH).map(|_| rng.f32() - 0.5).collect()
}

fn projected(workspace: &mut Workspace, linears: &[&Linear]) -> Vec<f32> {
    workspace.project(linears, &mut vec![0.0; 20 * 3 * WIDTH]).to_vec()
}

/// On the scalar kernels, in a workspace that has met nothing else.
fn alone(linear: &Linear, x: &[f32]) -> Vec<f32> {
    let mut workspace = workspace(Isa::available()[0], 1);
    workspace.load(x, None, &[linear]);
    projected(&mut workspace, &[linear])
}

#[test]
fn matrices_of_every_scaling_share_one_input_after_another() {
    let mut rng = Rng::with_seed(0);
    let linears = [Type::Q4_0, Type::Q1_0, Type::Q4_K].map(|kind| square(kind, &mut rng));
    for isa in Isa::available() {
        let mut workspace = workspace(isa, 2);
        for tokens in [1, 1, 3, 1, 20, 1] {
            let x = rows(tokens, &mut rng);
            workspace.load(&x, None, &linears.each_ref());
            let got = projected(&mut workspace, &linears.each_ref());
            for (index, linear) in linears.iter().enumerate() {
                let own: Vec<_> = got.chunks(WIDTH).skip(index).step_by(linears.len()).flatten().copied().collect();
                assert_eq!(own, alone(linear, &x), "{isa}, {} and {tokens} tokens", linear.weight.kind());
            }
        }
    }
}

#[test]
fn what_a_gate_writes_by_bands_is_the_next_input() {
    let mut rng = Rng::with_seed(0);
    let [first, second] = [(); 2].map(|()| square(Type::Q1_0, &mut rng));
    for isa in Isa::available() {
        let mut workspace = workspace(isa, 2);
        for tokens in [1, 1, 1, 3, 20] {
            let x = rows(tokens, &mut rng);
            workspace.load(&x, None, &[&first]);
            workspace.gate(&first, Curve::Silu, Factor::One, &second);
            let mut wide = alone(&first, &x);
            isa.kernels().activate(Curve::Silu, &mut wide);
            assert_eq!(projected(&mut workspace, &[&second]), alone(&second, &wide), "{isa}, {tokens} tokens");
        }
    }
}

#[test]
fn only_the_forms_that_are_read_count_as_memory() {
    let mut rng = Rng::with_seed(0);
    let linears = [Type::F16, Type::Q4_0, Type::Q8_0, Type::Q1_0, Type::Q6_K].map(|kind| square(kind, &mut rng));
    let bytes = [0, 1, 2, 3, 4, 5].map(|count| Activations::bytes(4, WIDTH, Scalings::of(&linears[..count])));
    let form = (4 + MAX_TILE) * WIDTH / BAND * size_of::<Quantised>();
    assert_eq!(bytes, [0, 0, 1, 1, 2, 3].map(|forms| bytes[0] + forms * form));
}

#[test]
fn each_run_is_an_input_of_its_own() {
    let mut rng = Rng::with_seed(0);
    let linear = square(Type::Q1_0, &mut rng);
    let runs = [0, 1].map(|first| Run { first, tokens: 1 });
    for isa in Isa::available() {
        let Workspace { kernels, mut team, mut input, .. } = workspace(isa, 1);
        let mut scratch = kernel::Scratch::new(WIDTH, WIDTH).unwrap();
        for order in [[0, 1, 0], [0, 0, 1]] {
            let x = [(); 2].map(|()| rows(1, &mut rng));
            let (writers, parts) = input.prepare_runs(kernels, &runs, &[&linear], Cut::Tokens);
            team.for_each(parts, |(run, part), _| writers[run].write(part, &x[run], WIDTH));
            for run in order {
                let mut got = [[0.0; BAND]];
                kernels.product(
                    &linear.weight,
                    Band::new(0),
                    &input.input_of(runs[run], WIDTH),
                    &mut scratch,
                    &mut got,
                );
                assert_eq!(got[0], alone(&linear, &x[run])[..BAND], "{isa}, run {run}");
            }
        }
    }
}
