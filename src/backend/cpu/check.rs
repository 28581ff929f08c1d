//! Holds every kernel of every instruction set against plain scalar arithmetic, on random shapes.

use bytemuck::Zeroable;
use fastrand::Rng;
use half::f16;

use super::buffer::Buffer;
use super::cache::{Cache, Placing};
use super::kernel::{
    BAND, BLOCK, Band, Curve, DeltaStep, Input, Isa, Kernels, MAX_QUERIES, MAX_TILE, Quantised, Queries, Scaling,
    Scratch, pack_coarse,
};
use crate::backend::CacheType::{self, F16, Q8_0};
use crate::backend::{CacheShape, KEYS, VALUES, Verdict};
use crate::model::{Matrix, Norm};
use crate::quant::{GROUP, Type};

/// Float kernels may differ from the f64 reference by rounding alone.
const ROUNDING: f32 = 2e-5;
/// Half a step of an int8 activation is 0.4% of the largest value under its scale, and for Q1_0 up to 0.8%.
const QUANTISING: f32 = 0.02;

type Outcome = Result<f32, String>;
type Case = fn(&dyn Kernels, &mut Rng) -> Outcome;

pub fn check() -> Vec<Verdict> {
    check_seeded(0)
}

fn check_seeded(seed: u64) -> Vec<Verdict> {
    let cases: [(&str, Case); 11] = [
        ("coarse head", coarse),
        ("attention", |kernels, rng| attention(kernels, [F16, F16], rng)),
        ("attention q8_0", |kernels, rng| attention(kernels, [Q8_0, Q8_0], rng)),
        ("attention q8_0 K", |kernels, rng| attention(kernels, [Q8_0, F16], rng)),
        ("attention q8_0 V", |kernels, rng| attention(kernels, [F16, Q8_0], rng)),
        ("norm", norm),
        ("activation", activation),
        ("f16", narrow),
        ("q8_0", encode),
        ("delta_net", delta),
        ("argmax", argmax),
    ];
    let (mut rng, mut verdicts) = (Rng::with_seed(seed), Vec::new());
    for isa in Isa::available() {
        let mut record = |kernel: String, outcome| {
            verdicts.push(Verdict { backend: "cpu".into(), kernel, variant: isa.to_string(), outcome });
        };
        for &kind in Type::ALL {
            record(format!("matmul {kind}"), products(isa.kernels(), kind, &mut rng));
        }
        for (name, case) in cases {
            record(name.into(), (0..4).try_fold(0.0, |worst, _| Ok(case(isa.kernels(), &mut rng)?.max(worst))));
        }
    }
    verdicts
}

fn random(rng: &mut Rng, len: usize, range: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() * 2.0 - 1.0) * range).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn compare(got: &[f32], want: &[f64], limit: f32) -> Outcome {
    let distance: f64 = got.iter().zip(want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
    let error = (distance / want.iter().map(|want| want * want).sum::<f64>()).sqrt() as f32;
    if error <= limit { Ok(error) } else { Err(format!("relative error {error:.1e}, allowed {limit:.0e}")) }
}

/// A row of `matrix · x` for each row `x` of `floats`.
fn multiply(kernels: &dyn Kernels, matrix: &Matrix, floats: &[f32]) -> Result<Vec<f32>, String> {
    let mut scratch = Scratch::new(matrix.columns(), matrix.row_bytes()).map_err(|error| error.to_string())?;
    let (rows, columns, tokens) = (matrix.rows(), matrix.columns(), floats.len() / matrix.columns());
    let (tile, groups) = (kernels.tile(tokens), columns / GROUP);
    let mut quantised = vec![Quantised::zeroed(); tokens.next_multiple_of(tile) * groups];
    if !matrix.kind().is_float() {
        for (values, out) in floats.chunks(tile * columns).zip(quantised.chunks_mut(tile * groups)) {
            kernels.quantise(values, tokens, Scaling::of(matrix.kind()), out);
        }
    }
    let (mut sums, mut out) = (vec![[f32::NAN; BAND]; tokens + MAX_TILE], vec![0.0; tokens * rows]);
    for band in 0..rows.div_ceil(BAND) {
        let input = Input { tokens, floats, quantised: [&quantised; _], filling: 0 };
        kernels.product(matrix, Band::new(band), &input, &mut scratch, &mut sums);
        for (out, sums) in out.chunks_mut(rows).zip(&sums) {
            out[band * BAND..].iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum);
        }
    }
    Ok(out)
}

/// Long rows cross the kernels' panels and stretches, and short ones are quick enough for every size of batch.
fn products(kernels: &dyn Kernels, kind: Type, rng: &mut Rng) -> Outcome {
    let long = product(kernels, kind, rng.usize(1025..1300), [1, rng.usize(2..=MAX_TILE)], rng)?;
    Ok(long.max(product(kernels, kind, rng.usize(65..200), 1..=MAX_TILE + 1, rng)?))
}

/// Beside being close, a product must not depend on its batch, and if quantised must have the scalar code's bits.
fn product(
    kernels: &dyn Kernels,
    kind: Type,
    columns: usize,
    batches: impl IntoIterator<Item = usize>,
    rng: &mut Rng,
) -> Outcome {
    let rows = rng.usize(BAND + 1..2 * BAND);
    let tokens = MAX_TILE + rng.usize(2..8);
    let columns = columns.next_multiple_of(kind.block_len());
    let (matrix, mut x) = (Matrix::random(kind, rows, columns, rng), random(rng, tokens * columns, 5000.0));
    // Equal activations give the largest integer sums, and zeros have no scale.
    x[..GROUP].fill(5000.0);
    x[GROUP..2 * GROUP].fill(0.0);
    x[columns..2 * columns].fill(0.0);
    let got = multiply(kernels, &matrix, &x)?;
    for few in batches {
        if multiply(kernels, &matrix, &x[..few * columns])? != got[..few * rows] {
            return Err(format!("{few} tokens give other bits than {tokens}"));
        }
    }
    if !kind.is_float() && got != multiply(Isa::available()[0].kernels(), &matrix, &x)? {
        return Err("other bits than the scalar kernel".into());
    }
    let mut weights = vec![0.0; rows * columns];
    kind.decode(matrix.data(), &mut weights);
    let want: Vec<_> = x.chunks(columns).flat_map(|x| weights.chunks(columns).map(|row| dot(row, x))).collect();
    compare(&got, &want, if kind.is_float() { ROUNDING } else { QUANTISING })
}

/// Codes go through their packing, and a product has the scalar code's bits.
fn coarse(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    let columns = GROUP * rng.usize(1..9);
    let codes: Vec<u8> = (0..BAND * columns).map(|_| rng.u8(..8)).collect();
    let mut groups = vec![Zeroable::zeroed(); columns / GROUP];
    for (row, codes) in codes.chunks(columns).enumerate() {
        codes.as_chunks().0.iter().zip(&mut groups).for_each(|(codes, group)| pack_coarse(codes, row, group));
    }
    let mut token = vec![Quantised::zeroed(); groups.len()];
    kernels.quantise(&random(rng, columns, 100.0), 1, Scaling::Group, &mut token);
    let [got, scalar] = [kernels, Isa::available()[0].kernels()].map(|kernels| {
        let mut sums = [0.0; BAND];
        kernels.coarse_product(&groups, &token, &mut sums);
        sums
    });
    if got != scalar {
        return Err("it gives other bits than the scalar code".into());
    }
    let x: Vec<_> = token.iter().flat_map(Quantised::values).collect();
    let product = |codes: &[u8]| dot(&codes.iter().map(|&code| f32::from(code)).collect::<Vec<_>>(), &x);
    compare(&got, &codes.chunks(columns).map(product).collect::<Vec<_>>(), ROUNDING)
}

/// The state goes in and out in its exported form, at positions where the ring turns.
fn attention(kernels: &dyn Kernels, types: [CacheType; 2], rng: &mut Rng) -> Outcome {
    let (head_size, capacity, count) = (rng.usize(1..100), 3 * BLOCK, rng.usize(1..=MAX_QUERIES));
    let (first, window) = (rng.usize(0..400), rng.usize(1..capacity - MAX_QUERIES));
    let visible: Vec<_> = (first + 1..).take(count).map(|end| end.saturating_sub(window)..end).collect();
    let held = visible[0].start..visible[0].start + capacity;
    let state = types.map(|kind| kind.encode(&random(rng, capacity * head_size, 1.0), head_size));
    let [keys, values] = [KEYS, VALUES].map(|side| types[side].decode(&state[side], head_size));

    let placing = Placing::of(CacheShape { heads: 1, head_size, types, capacity, ring: Some(window) });
    let size = placing.size;
    let mut memory = Buffer::new(placing.bytes()).map_err(|error| error.to_string())?;
    let mut spare = Buffer::new(count * size).map_err(|error| error.to_string())?;
    let mut cache = Cache::new(placing, &mut memory);
    let mut exported = vec![0; state.concat().len()];
    cache.import(held.clone(), &state.concat());
    cache.export(held.clone(), &mut exported);
    if exported != state.concat() {
        return Err("the cache gives back other bytes than it took".into());
    }

    let queries = random(rng, count * size, 2.0);
    let (mut got, mut alone, mut want) = (vec![0.0; count * size], vec![0.0; size], Vec::new());
    let sinks = rng.bool().then(|| random(rng, count, 8.0));
    let soft_cap = rng.bool().then_some(3.0);
    let all = Queries { floats: &queries, visible: &visible, sinks: sinks.as_deref(), soft_cap };
    kernels.attend(cache.head(0), all, &mut spare, &mut got);
    for (index, (floats, got)) in queries.chunks(size).zip(got.chunks(size)).enumerate() {
        let visible = &visible[index..=index];
        let sinks = all.sinks.map(|sinks| &sinks[index..=index]);
        kernels.attend(cache.head(0), Queries { floats, visible, sinks, soft_cap }, &mut spare, &mut alone);
        if alone != got {
            return Err("a query alone gives other bits than in a batch".into());
        }
        let query = if types[KEYS] == Q8_0 { rounded_to_codes(kernels, floats) } else { floats.into() };
        let mut sums = vec![0.0; size];
        let mut total = sinks.map_or(0.0, |sinks| f64::from(sinks[0]).exp());
        let rows = keys.chunks(head_size).zip(values.chunks(head_size));
        for (key, value) in rows.skip(visible[0].start - held.start).take(visible[0].len()) {
            let score = dot(&query, key);
            let weight = soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
            total += weight;
            sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        }
        want.extend(sums.iter().map(|sum| sum / total));
    }
    compare(&got, &want, ROUNDING)
}

fn rounded_to_codes(kernels: &dyn Kernels, values: &[f32]) -> Vec<f32> {
    let mut groups = vec![Quantised::zeroed(); values.len() / GROUP];
    kernels.quantise(values, 1, Scaling::Group, &mut groups);
    groups.iter().flat_map(Quantised::values).collect()
}

fn norm(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    let (len, centred) = (rng.usize(8..300), rng.bool());
    let (mut values, bias) = (random(rng, len, 1e5), random(rng, len, 1.0));
    let norm = Norm { centred, weight: random(rng, len, 2.0), bias: Some(bias.clone()), epsilon: 1e-5 };
    let mean = if centred { dot(&values, &vec![1.0; len]) / len as f64 } else { 0.0 };
    let deviation = (dot(&values, &values) / len as f64 - mean * mean).sqrt();
    let term = |i: usize| (f64::from(values[i]) - mean) / deviation * f64::from(norm.weight[i]) + f64::from(bias[i]);
    let want: Vec<_> = (0..len).map(term).collect();
    kernels.normalise(&norm, &mut values);
    compare(&values, &want, ROUNDING)
}

fn activation(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    type Exact = fn(f64) -> f64;
    let curves: [(Curve, Exact); _] = [
        (Curve::Silu, |x| x / (1.0 + (-x).exp())),
        (Curve::Gelu, |x| 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x)).tanh())),
        (Curve::GeluExact, |x| x * crate::backend::normal::share(x)),
        (Curve::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (Curve::SoftCap(30.0), |x| 30.0 * (x / 30.0).tanh()),
    ];
    let mut worst = 0f32;
    for (range, (curve, exact)) in [3.0, 5000.0].into_iter().flat_map(|range| curves.map(|curve| (range, curve))) {
        let len = rng.usize(30..100);
        let mut values = random(rng, len, range);
        let want: Vec<_> = values.iter().map(|&x| exact(x.into())).collect();
        kernels.activate(curve, &mut values);
        worst = worst.max(compare(&values, &want, ROUNDING)?);
    }
    Ok(worst)
}

fn narrow(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    let mut halves = vec![f16::ZERO; rng.usize(1..100)];
    let values = random(rng, halves.len(), 80_000.0);
    kernels.encode(F16, &values, bytemuck::cast_slice_mut(&mut halves));
    let want: Vec<_> = values.iter().map(|x| f16::from_f32(x.clamp(-65504.0, 65504.0)).to_f64()).collect();
    compare(&halves.iter().map(|half| half.to_f32()).collect::<Vec<_>>(), &want, 0.0)
}

/// Whole steps come back exactly, from a little to either side.
fn encode(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    let size = rng.usize(1..100);
    let mut want = Vec::new();
    let mut values = Vec::new();
    for index in 0..size {
        let step = 0.25 * (1 + index / GROUP) as f32;
        let (code, offset) =
            if index % GROUP == 0 { (-127, 0.0) } else { (rng.i8(-126..127), 0.9 * (rng.f32() - 0.5)) };
        want.push(f32::from(code) * step);
        values.push((f32::from(code) + offset) * step);
    }
    let mut bytes = vec![0xff; Q8_0.bytes(size)];
    kernels.encode(Q8_0, &values, &mut bytes);
    if bytes == Q8_0.encode(&want, size) { Ok(0.0) } else { Err("other bytes than the plain encoder".into()) }
}

fn delta(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    let (size, decay, beta) = (rng.usize(4..80), rng.f32(), rng.f32());
    let ([query, key, value], mut state) = ([0; 3].map(|_| random(rng, size, 1.0)), random(rng, size * size, 1.0));
    let mut want: Vec<_> = state.iter().map(|&x| f64::from(x * decay)).collect();
    let read = |state: &[f64], with: &[f32], j: usize| {
        (0..size).map(|i| f64::from(with[i]) * state[i * size + j]).sum::<f64>()
    };
    for j in 0..size {
        let change = (f64::from(value[j]) - read(&want, &key, j)) * f64::from(beta);
        (0..size).for_each(|i| want[i * size + j] += f64::from(key[i]) * change);
    }
    let (result, mut got): (Vec<_>, _) = ((0..size).map(|j| read(&want, &query, j)).collect(), vec![0.0; size]);
    kernels.delta_step(&DeltaStep { query: &query, key: &key, value: &value, decay, beta }, &mut state, &mut got);
    Ok(compare(&state, &want, ROUNDING)?.max(compare(&got, &result, ROUNDING)?))
}

fn argmax(kernels: &dyn Kernels, rng: &mut Rng) -> Outcome {
    // Whole numbers, so that there are ties.
    let mut values: Vec<_> = (0..rng.usize(1..2000)).map(|_| rng.i32(-300..-1) as f32).collect();
    let largest = values.iter().copied().fold(f32::MIN, f32::max);
    let found = kernels.argmax(&values) == values.iter().position(|&value| value == largest);
    let spoilt = rng.usize(..values.len());
    values[spoilt] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][rng.usize(..3)];
    if found && kernels.argmax(&values).is_none() { Ok(0.0) } else { Err("the wrong index".into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_passes_on_random_shapes() {
        for (seed, verdict) in
            (0..3).flat_map(|seed| check_seeded(seed).into_iter().map(move |verdict| (seed, verdict)))
        {
            assert!(
                verdict.outcome.is_ok(),
                "{} on {}, seed {seed}: {:?}",
                verdict.kernel,
                verdict.variant,
                verdict.outcome
            );
        }
    }

    #[test]
    fn the_largest_codes_do_not_overflow() {
        for (&kind, fill) in Type::ALL
            .iter()
            .filter(|kind| !kind.is_float())
            .flat_map(|kind| [0xff, 0x80, 0x7f, 0].map(|fill| (kind, fill)))
        {
            let mut bytes = vec![fill; kind.bytes_for(256).unwrap()];
            for block in bytes.chunks_mut(kind.block_bytes()) {
                kind.floats().0.iter().for_each(|&at| kind.set_float(block, at, 1.0));
            }
            let matrix = Matrix::new(kind, 1, 256, bytes.into()).unwrap();
            for (value, tokens) in [1.0, -1.0].into_iter().flat_map(|value| [1, 3, MAX_TILE + 1].map(|n| (value, n))) {
                let results: Vec<_> = Isa::available()
                    .iter()
                    .map(|isa| multiply(isa.kernels(), &matrix, &vec![value; 256 * tokens]))
                    .collect();
                assert!(
                    results.iter().all(|result| *result == results[0]),
                    "{kind} filled with {fill:#x}: {results:?}"
                );
            }
        }
    }

    fn assert_scalar_bits(kind: Type, columns: usize, tokens: usize, rng: &mut Rng) {
        let matrix = Matrix::random(kind, BAND, columns, rng);
        let x = random(rng, tokens * columns, 1.0);
        let results: Vec<_> = Isa::available().iter().map(|isa| multiply(isa.kernels(), &matrix, &x)).collect();
        assert!(results.iter().all(|result| result.is_ok() && *result == results[0]), "{kind}");
    }

    #[test]
    fn a_long_batch_of_long_rows_has_the_scalar_bits() {
        let mut rng = Rng::with_seed(0);
        for (kind, columns) in [
            (Type::Q4_K, 2304),
            (Type::Q5_K, 1280),
            (Type::Q6_K, 768),
            (Type::Q2_K, 768),
            (Type::Q4_0, 544),
            (Type::Q1_0, 2176),
        ] {
            assert_scalar_bits(kind, columns, 53, &mut rng);
        }
    }

    #[test]
    fn every_type_has_the_scalar_bits_in_prefill() {
        let mut rng = Rng::with_seed(0);
        for &kind in Type::ALL.iter().filter(|kind| !kind.is_float()) {
            assert_scalar_bits(kind, 512, 19, &mut rng);
        }
    }

    /// From no weight that agrees with its activation to all, in rows that end at every place of a stretch.
    #[test]
    fn one_bit_sums_are_exact_over_their_whole_range() {
        let (kind, mut rng) = (Type::Q1_0, Rng::with_seed(0));
        // The first two round up as far as four codes can.
        let fours = [[63.5, 63.5, 63.5, 62.5], [127.0, 42.6, 42.6, 40.8], [127.0, 0.0, 0.0, 0.0], [1.0; 4]];
        for (blocks, four) in (1..=9).flat_map(|blocks| fours.map(|four| (blocks, four))) {
            let columns = blocks * kind.block_len();
            let positive: Vec<bool> = (0..columns).map(|_| rng.bool()).collect();
            let x: Vec<_> = (0..columns).map(|at| if positive[at] { four[at % 4] } else { -four[at % 4] }).collect();
            let mut bytes = kind.random(BAND * columns, &mut rng);
            for (row, bytes) in bytes.chunks_mut(blocks * kind.block_bytes()).enumerate() {
                let codes = bytes.chunks_mut(kind.block_bytes()).flat_map(|block| &mut block[2..]);
                for (byte, positive) in codes.zip(positive.chunks(8)) {
                    *byte = (0..8).map(|bit| u8::from(positive[bit] == (rng.usize(..BAND - 1) < row)) << bit).sum();
                }
            }
            let matrix = Matrix::new(kind, BAND, columns, bytes.into()).unwrap();
            let want = multiply(Isa::available()[0].kernels(), &matrix, &x).unwrap();
            for isa in Isa::available() {
                assert_eq!(multiply(isa.kernels(), &matrix, &x).unwrap(), want, "{isa}, {blocks} blocks of {four:?}");
            }
        }
    }

    #[test]
    fn one_bit_scales_of_zero_and_infinity_give_the_scalar_bits() {
        let (kind, mut rng) = (Type::Q1_0, Rng::with_seed(0));
        let mut bytes = kind.random(2 * kind.block_len(), &mut rng);
        for (block, scale) in bytes.chunks_mut(kind.block_bytes()).zip([0.0, f32::INFINITY]) {
            block[2..].fill(0xff);
            kind.set_float(block, 0, scale);
        }
        let matrix = Matrix::new(kind, 2, kind.block_len(), bytes.into()).unwrap();
        for (isa, tokens) in Isa::available().into_iter().flat_map(|isa| [1, 3, MAX_TILE + 1].map(|n| (isa, n))) {
            let got = multiply(isa.kernels(), &matrix, &vec![1.0; tokens * kind.block_len()]).unwrap();
            assert_eq!(got, [0.0, f32::INFINITY].repeat(tokens), "{isa}, {tokens} tokens");
        }
    }

    #[test]
    fn a_nan_activation_reaches_the_result() {
        let mut x = [1.0; 256];
        x[40] = f32::NAN;
        for kind in [Type::Q4_0, Type::Q6_K, Type::Q1_0] {
            let matrix = Matrix::random(kind, 3, x.len(), &mut Rng::with_seed(0));
            for isa in Isa::available() {
                assert!(multiply(isa.kernels(), &matrix, &x).unwrap().iter().all(|sum| sum.is_nan()), "{kind}, {isa}");
            }
        }
    }
}
