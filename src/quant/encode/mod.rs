//! Encoders for the formats that `convert` writes.

mod k;
mod search;

use half::f16;

use super::Type;

impl Type {
    /// Encodes whole blocks of finite weights as a type that `convert` writes. `out` must be of their exact size.
    pub fn encode(self, weights: &[f32], out: &mut [u8]) {
        assert_eq!(self.bytes_for(weights.len()), Some(out.len()), "{self} data of the wrong length");
        for (weights, block) in weights.chunks_exact(self.block_len()).zip(out.chunks_exact_mut(self.block_bytes())) {
            match self {
                Type::F32 => block.copy_from_slice(&weights[0].to_le_bytes()),
                Type::F16 => block.copy_from_slice(&f16::from_f32(weights[0]).to_le_bytes()),
                Type::Q8_0 => q8_0(weights, block),
                Type::Q4_0 => q4_0(weights, block),
                Type::Q5_0 => q5_0(weights, block),
                Type::Q5_1 => q5_1(weights, block),
                Type::Q4_K | Type::Q5_K => k::with_minimums(weights, block),
                Type::Q6_K => k::q6_k(weights, block),
                _ => unreachable!("nothing is converted to {self}"),
            }
        }
    }
}

fn q8_0(weights: &[f32], block: &mut [u8]) {
    let scale = extreme(weights).abs() / 127.0;
    let inverse = reciprocal(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, weight) in block[2..].iter_mut().zip(weights) {
        *code = (weight * inverse).round() as i8 as u8;
    }
}

/// The extreme weight takes the code -8, which has no opposite.
fn q4_0(weights: &[f32], block: &mut [u8]) {
    let scale = extreme(weights) / -8.0;
    let inverse = reciprocal(scale);
    let code = |i: usize| ((weights[i] * inverse + 8.5) as u8).min(15);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (i, byte) in block[2..].iter_mut().enumerate() {
        *byte = code(i) | code(i + 16) << 4;
    }
}

fn q5_0(weights: &[f32], block: &mut [u8]) {
    let scale = extreme(weights) / -16.0;
    let inverse = reciprocal(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    five_bits(|i| (weights[i] * inverse + 16.5) as u8, &mut block[2..]);
}

fn q5_1(weights: &[f32], block: &mut [u8]) {
    let min = weights.iter().copied().fold(f32::MAX, f32::min);
    let scale = (weights.iter().copied().fold(f32::MIN, f32::max) - min) / 31.0;
    let inverse = reciprocal(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    block[2..4].copy_from_slice(&f16::from_f32(min).to_le_bytes());
    five_bits(|i| ((weights[i] - min) * inverse + 0.5) as u8, &mut block[4..]);
}

fn five_bits(code: impl Fn(usize) -> u8, out: &mut [u8]) {
    let codes: [u8; 32] = std::array::from_fn(|i| code(i).min(31));
    let fifth_bits = (0..32).fold(0, |bits, i| bits | u32::from(codes[i] >> 4) << i);
    out[..4].copy_from_slice(&fifth_bits.to_le_bytes());
    for (i, byte) in out[4..].iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// The first value of the greatest magnitude, with its sign.
fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |best, &value| if value.abs() > f32::abs(best) { value } else { best })
}

fn reciprocal(value: f32) -> f32 {
    if value.is_normal() { 1.0 / value } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKS: [Type; 7] = [Type::Q8_0, Type::Q4_0, Type::Q5_0, Type::Q5_1, Type::Q4_K, Type::Q5_K, Type::Q6_K];

    fn round_trip(kind: Type, weights: &[f32]) -> Vec<f32> {
        let (mut bytes, mut decoded) = (vec![0xff; kind.bytes_for(weights.len()).unwrap()], vec![0.0; weights.len()]);
        kind.encode(weights, &mut bytes);
        kind.decode(&bytes, &mut decoded);
        decoded
    }

    /// Rounding uniform weights in -1..1 to a grid of `steps` on each side leaves a relative error of 1 / (2 steps).
    #[test]
    fn the_error_is_that_of_the_formats_grid() {
        let mut rng = fastrand::Rng::with_seed(1);
        let weights: Vec<f32> = (0..8192).map(|_| rng.f32() * 2.0 - 1.0).collect();
        let grids = [
            (Type::F32, f32::INFINITY),
            (Type::F16, 2048.0),
            (Type::Q8_0, 127.0),
            (Type::Q6_K, 32.0),
            (Type::Q4_0, 7.0),
            (Type::Q5_0, 15.0),
            (Type::Q5_1, 15.5),
            (Type::Q4_K, 7.5),
            (Type::Q5_K, 15.5),
        ];
        for (kind, steps) in grids {
            let error: f32 = round_trip(kind, &weights).iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
            let relative = (error / weights.iter().map(|weight| weight * weight).sum::<f32>()).sqrt();
            assert!(relative <= 0.5 / steps, "{kind}: {relative}");
        }
    }

    #[test]
    fn runs_that_are_constant_or_of_one_sign_or_have_an_outlier_keep_their_values() {
        let shapes: [fn(usize) -> f32; 6] = [
            |_| 3.0,
            |_| -3.0,
            |at| 1.0 + (at % 32) as f32 / 16.0,
            |at| -1.0 - (at % 32) as f32 / 16.0,
            |at| if at == 77 { 3.0 } else { 0.0 },
            |at| if at % 2 == 0 { 65_504.0 } else { -65_504.0 },
        ];
        for kind in BLOCKS {
            for (number, shape) in shapes.iter().enumerate() {
                let weights: [f32; 256] = std::array::from_fn(shape);
                let allowed = extreme(&weights).abs() / 7.5;
                let is_near = round_trip(kind, &weights).iter().zip(weights).all(|(a, b)| (a - b).abs() <= allowed);
                assert!(is_near, "{kind}, shape {number}");
            }
        }
    }

    #[test]
    fn zeros_and_vanishing_weights_decode_to_zero() {
        for kind in BLOCKS {
            for weight in [0.0, 1e-42, -1e-20] {
                assert_eq!(round_trip(kind, &[weight; 256]), [0.0; 256], "{kind}");
            }
        }
    }
}
