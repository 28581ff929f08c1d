//! Encoders for the formats that `convert` writes.

use half::f16;

use super::Type;

impl Type {
    /// Encodes whole blocks of finite weights as F32, F16, Q8_0, Q4_0 or Q6_K. `out` must be of their exact size.
    pub fn encode(self, weights: &[f32], out: &mut [u8]) {
        assert_eq!(self.bytes_for(weights.len()), Some(out.len()), "{self} data of the wrong length");
        for (weights, block) in weights.chunks_exact(self.block_len()).zip(out.chunks_exact_mut(self.block_bytes())) {
            match self {
                Type::F32 => block.copy_from_slice(&weights[0].to_le_bytes()),
                Type::F16 => block.copy_from_slice(&f16::from_f32(weights[0]).to_le_bytes()),
                Type::Q8_0 => q8_0(weights, block),
                Type::Q4_0 => q4_0(weights, block),
                Type::Q6_K => q6_k(weights, block),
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

fn q6_k(weights: &[f32], block: &mut [u8]) {
    let wanted: [f32; 16] = std::array::from_fn(|run| six_bit_scale(&weights[16 * run..][..16]));
    let unit = f16::from_f32(extreme(&wanted) / -128.0);
    let scales = wanted.map(|scale| (scale * reciprocal(unit.to_f32())).round() as i8);
    block.fill(0);
    for (at, &weight) in weights.iter().enumerate() {
        let code = (six_bit_code(weight, reciprocal(unit.to_f32() * f32::from(scales[at / 16]))) + 32.0) as u8;
        let (half, group, i) = (at / 128, at / 32 % 4, at % 32);
        block[half * 64 + group % 2 * 32 + i] |= (code & 15) << (group / 2 * 4);
        block[128 + half * 32 + i] |= (code >> 4) << (group * 2);
    }
    block[192..208].copy_from_slice(&scales.map(|scale| scale as u8));
    block[208..].copy_from_slice(&unit.to_le_bytes());
}

/// Tries a few grids near the plain one, and gives the least-squares scale of the one that fits best.
fn six_bit_scale(weights: &[f32]) -> f32 {
    let per_code = reciprocal(extreme(weights));
    let fits = (0..9).map(|step| {
        let inverse = -(31.0 + 0.25 * step as f32) * per_code;
        let (cross, squares) = weights.iter().fold((0.0, 0.0), |(cross, squares), &weight| {
            let code = six_bit_code(weight, inverse);
            (cross + weight * code, squares + code * code)
        });
        let scale = cross * reciprocal(squares);
        (scale, scale * cross)
    });
    fits.max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0.0, |(scale, _)| scale)
}

fn six_bit_code(weight: f32, inverse: f32) -> f32 {
    (weight * inverse).round().clamp(-32.0, 31.0)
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
        ];
        for (kind, steps) in grids {
            let error: f32 = round_trip(kind, &weights).iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
            let relative = (error / weights.iter().map(|weight| weight * weight).sum::<f32>()).sqrt();
            assert!(relative <= 0.5 / steps, "{kind}: {relative}");
        }
    }

    #[test]
    fn zeros_and_vanishing_weights_decode_to_zero() {
        for kind in [Type::Q8_0, Type::Q4_0, Type::Q6_K] {
            for weight in [0.0, 1e-42, -1e-20] {
                assert_eq!(round_trip(kind, &[weight; 256]), [0.0; 256], "{kind}");
            }
        }
    }
}
