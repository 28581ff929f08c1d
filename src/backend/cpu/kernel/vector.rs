//! Element-wise kernels and reductions. The plain loops are shaped so that the compiler vectorises them.

use half::f16;

use super::simd::Floats;
use crate::backend::normal;
use crate::model::{Activation, Norm, Pairing};

/// The most lanes of any instruction set.
pub const MAX_LANES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Curve {
    Silu,
    Gelu,
    GeluExact,
    Sigmoid,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

impl From<Activation> for Curve {
    fn from(activation: Activation) -> Curve {
        match activation {
            Activation::Silu => Curve::Silu,
            Activation::Gelu => Curve::Gelu,
            Activation::GeluExact => Curve::GeluExact,
        }
    }
}

/// Within 4e-6 of the true value. Exactly 1 at 0, and exactly 0 from -88 down.
#[inline(always)]
pub fn exp<S: Floats>(s: S, x: S::F) -> S::F {
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let rounded = s.fma(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let rest = s.fma(s.add(rounded, s.splat(-ROUNDER)), s.splat(-std::f32::consts::LN_2), x);
    let mut series = s.splat(1.0 / 120.0);
    for term in [1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = s.fma(series, rest, s.splat(term));
    }
    s.mul(series, s.low_bits_as_exponent(rounded))
}

#[inline(always)]
fn curve_of<S: Floats>(s: S, curve: Curve, x: S::F) -> S::F {
    // Each is a sigmoid: numerator / (1 + exp(power)).
    let (numerator, power) = match curve {
        Curve::Silu => (x, s.mul(x, s.splat(-1.0))),
        Curve::Gelu => {
            const SLOPE: f32 = -1.595_769_2;
            (x, s.mul(x, s.fma(s.mul(x, x), s.splat(0.044_715 * SLOPE), s.splat(SLOPE))))
        }
        Curve::GeluExact => {
            let square = s.mul(x, x);
            let mut slope = s.splat(-normal::LOGIT[4]);
            for term in (0..4).rev() {
                slope = s.fma(slope, square, s.splat(-normal::LOGIT[term]));
            }
            (x, s.mul(x, slope))
        }
        Curve::Sigmoid => (s.splat(1.0), s.mul(x, s.splat(-1.0))),
        Curve::SoftCap(cap) => (s.splat(2.0 * cap), s.mul(x, s.splat(-2.0 / cap))),
    };
    let y = s.div(numerator, s.add(exp(s, power), s.splat(1.0)));
    if let Curve::SoftCap(cap) = curve { s.add(y, s.splat(-cap)) } else { y }
}

#[inline(always)]
pub fn activate<S: Floats>(s: S, curve: Curve, values: &mut [f32]) {
    let (whole, tail) = values.split_at_mut(values.len() / S::LANES * S::LANES);
    for values in whole.chunks_exact_mut(S::LANES) {
        // SAFETY: the chunk is one vector long.
        unsafe { s.store(values.as_mut_ptr(), curve_of(s, curve, s.load(values.as_ptr()))) };
    }
    if !tail.is_empty() {
        let mut padded = [0.0; MAX_LANES];
        padded[..tail.len()].copy_from_slice(tail);
        // SAFETY: no vector is longer than `padded`.
        unsafe { s.store(padded.as_mut_ptr(), curve_of(s, curve, s.load(padded.as_ptr()))) };
        tail.copy_from_slice(&padded[..tail.len()]);
    }
}

/// Values beyond f16's range become its largest, not infinity.
#[inline(always)]
pub fn narrow<S: Floats>(s: S, values: &[f32], out: &mut [f16]) {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    assert_eq!(values.len(), out.len());
    let whole = values.len() / S::LANES * S::LANES;
    for at in (0..whole).step_by(S::LANES) {
        // SAFETY: both slices have a whole vector from `at` on.
        unsafe {
            let clamped = s.min(s.splat(LIMIT), s.max(s.splat(-LIMIT), s.load(values.as_ptr().add(at))));
            s.store_f16(out.as_mut_ptr().add(at).cast(), clamped);
        }
    }
    for at in whole..values.len() {
        out[at] = f16::from_f32(values[at].clamp(-LIMIT, LIMIT));
    }
}

/// The sum of `term` over the values, in an order that depends only on their number.
#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (whole, tail) = values.as_chunks::<MAX_LANES>();
    let mut lanes = [0.0; MAX_LANES];
    for chunk in whole {
        for i in 0..MAX_LANES {
            lanes[i] += term(chunk[i]);
        }
    }
    lanes.iter().sum::<f32>() + tail.iter().map(|&value| term(value)).sum::<f32>()
}

#[inline(always)]
pub fn normalise(norm: &Norm, values: &mut [f32]) {
    let count = values.len() as f32;
    let mean = if norm.centred { sum_of(values, |x| x) / count } else { 0.0 };
    let variance = sum_of(values, |x| (x - mean) * (x - mean)) / count;
    // An overflow must show in the logits rather than turn the token into zeros.
    let scale = if variance.is_finite() { 1.0 / (variance + norm.epsilon).sqrt() } else { f32::NAN };
    for (value, weight) in values.iter_mut().zip(&norm.weight) {
        *value = (*value - mean) * scale * weight;
    }
    if let Some(bias) = &norm.bias {
        add(values, bias);
    }
}

/// `angles` holds the cosines of a head's pairs, then their sines.
pub fn rotate(pairing: Pairing, angles: &[f32], head: &mut [f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turn = |a: f32, b: f32, (cos, sin): (&f32, &f32)| [a * cos - b * sin, a * sin + b * cos];
    let angles = cosines.iter().zip(sines);
    match pairing {
        Pairing::Adjacent => {
            for (pair, angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                *pair = turn(pair[0], pair[1], angle);
            }
        }
        Pairing::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
                [*a, *b] = turn(*a, *b, angle);
            }
        }
    }
}

#[inline(always)]
pub fn add(values: &mut [f32], terms: &[f32]) {
    values.iter_mut().zip(terms).for_each(|(value, term)| *value += term);
}

#[inline(always)]
pub fn multiply(values: &mut [f32], factors: &[f32]) {
    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

/// The index of the first largest value; `None` if any is not finite.
#[inline(always)]
pub fn argmax(values: &[f32]) -> Option<usize> {
    const CHUNK: usize = 256;
    // Integers in the floats' order, whose maximum vectorises.
    let rank = |value: f32| {
        let bits = (value + 0.0).to_bits() as i32;
        bits ^ ((bits >> 31) & i32::MAX)
    };
    let (mut best, mut best_chunk, mut magnitude) = (i32::MIN, 0, 0);
    for (index, chunk) in values.chunks(CHUNK).enumerate() {
        let mut top = i32::MIN;
        for &value in chunk {
            top = top.max(rank(value));
            magnitude = magnitude.max(value.abs().to_bits());
        }
        if top > best {
            (best, best_chunk) = (top, index);
        }
    }
    let found = values[best_chunk * CHUNK..].iter().position(|&value| rank(value) == best)?;
    f32::from_bits(magnitude).is_finite().then_some(best_chunk * CHUNK + found)
}
