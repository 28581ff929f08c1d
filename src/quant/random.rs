//! Random weights in any format, for the kernels' self-checks.

use half::{bf16, f16};

use super::Type;

impl Type {
    /// Where a block keeps its floats, and the largest integer that they multiply.
    pub fn floats(self) -> (&'static [usize], f32) {
        match self {
            Type::F32 | Type::F16 | Type::BF16 => (&[0], 1.0),
            Type::Q4_0 => (&[0], 8.0),
            Type::Q5_0 => (&[0], 16.0),
            Type::Q4_1 | Type::Q5_1 => (&[0, 2], 16.0),
            Type::Q8_0 | Type::IQ4_NL => (&[0], 128.0),
            Type::Q2_K => (&[80, 82], 32.0),
            Type::Q3_K => (&[108], 128.0),
            Type::Q4_K | Type::Q5_K => (&[0, 2], 1024.0),
            Type::Q6_K => (&[208], 4096.0),
            Type::IQ4_XS => (&[0], 4096.0),
            Type::MXFP4 => (&[0], 6.0),
            Type::Q1_0 => (&[0], 1.0),
            Type::Q2_0 => (&[0], 2.0),
            Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S => (&[0], 128.0),
            Type::IQ3_XXS | Type::IQ3_S => (&[0], 512.0),
        }
    }

    /// Writes one of those floats, as nearly as the type can hold it.
    pub fn set_float(self, block: &mut [u8], at: usize, value: f32) {
        match self {
            Type::F32 => block.copy_from_slice(&value.to_le_bytes()),
            Type::BF16 => block.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Type::MXFP4 => block[at] = (value.to_bits() >> 23) as u8,
            _ => block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        }
    }

    /// `weights` values, whole blocks of them, of magnitude near 1 and with every code in use.
    pub fn random(self, weights: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = vec![0; weights / self.block_len() * self.block_bytes()];
        rng.fill(&mut bytes);
        let (floats, range) = self.floats();
        for block in bytes.chunks_exact_mut(self.block_bytes()) {
            for &at in floats {
                self.set_float(block, at, (rng.f32() * 2.0 - 1.0) / range);
            }
        }
        bytes
    }
}
