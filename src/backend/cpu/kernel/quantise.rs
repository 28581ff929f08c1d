//! Activations as int8, with one f32 scale for each group of 32 or for each block of the weights that they meet.

use half::f16;

use super::formats::Coding;
use super::simd::{Floats, array, in_memory};
use crate::quant::{GROUP, Type};

/// The most groups that share a scale.
pub const BLOCK_GROUPS: usize = 8;

/// Which activations share a scale.
#[derive(Clone, Copy, PartialEq)]
pub enum Scaling {
    Group,
    /// The weights' own scales within a block are integers, so the whole block adds up exactly, and only then in floats.
    Block,
    /// As `Block`, for Q1_0. The scale is also so large that the magnitudes of each four codes add up within a byte.
    Bits,
}

impl Scaling {
    pub const ALL: [Scaling; 3] = [Scaling::Group, Scaling::Block, Scaling::Bits];

    /// What a quantised matrix of `kind` reads.
    #[inline(always)]
    pub const fn of(kind: Type) -> Scaling {
        match kind {
            Type::Q4_K | Type::Q5_K | Type::Q6_K => Scaling::Block,
            Type::Q1_0 => Scaling::Bits,
            _ => Scaling::Group,
        }
    }

    /// How many share a scale.
    #[inline(always)]
    pub const fn groups(self) -> usize {
        match self {
            Scaling::Group => 1,
            Scaling::Block => BLOCK_GROUPS,
            Scaling::Bits => Type::Q1_0.block_len() / GROUP,
        }
    }
}

/// One group of one token's activations.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(16))]
pub struct Quantised {
    pub(super) codes: [i8; GROUP],
    pub(super) scale: f32,
    /// `scale * sum(codes)`, which a weight minimum multiplies.
    pub(super) scaled_sum: f32,
    /// What the weights' offset adds to a dot product. Scaled by group: `-8 * sum(codes)` for Q4_0, of the whole
    /// group and of its first half. For Q6_K: `-32 * sum(codes)` of each half. For Q1_0: `-sum(codes)`.
    pub(super) offset_sums: [i32; 2],
}

// SAFETY: only integers and floats, in 48 bytes with no padding.
unsafe impl bytemuck::Zeroable for Quantised {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Quantised {}

impl Quantised {
    #[inline(always)]
    fn new(values: &[f32; GROUP], scale: f32, scaling: Scaling) -> Quantised {
        // Adding this leaves the nearest integer in a float's low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
        let mut codes = [0; GROUP];
        for i in 0..GROUP {
            codes[i] = (values[i] * inverse + ROUNDER).to_bits() as i8;
        }
        let (mut first, mut second) = (0, 0);
        for i in 0..GROUP / 2 {
            first += i32::from(codes[i]);
            second += i32::from(codes[GROUP / 2 + i]);
        }
        if scaling == Scaling::Bits {
            // Left to regroup the two sums, the compiler takes the codes one at a time.
            [first, second] = *in_memory(&mut [first, second]);
        }
        let sum = first + second;
        let offset_sums = match scaling {
            Scaling::Group => [-8 * sum, -8 * first],
            Scaling::Block => [-32 * first, -32 * second],
            Scaling::Bits => [-sum, 0],
        };
        Quantised { codes, scale, scaled_sum: scale * sum as f32, offset_sums }
    }

    /// What it stands for. Only a tile of one token has its codes in order on every instruction set.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        self.codes.iter().map(|&code| f32::from(code) * self.scale)
    }

    /// Four consecutive codes.
    #[inline(always)]
    pub(super) fn word(&self, index: usize) -> u32 {
        // SAFETY: the codes are eight aligned words.
        unsafe { *self.codes.as_ptr().cast::<u32>().add(index % 8) }
    }

    /// `-8 * sum(codes)` over one span.
    #[inline(always)]
    fn offset_sum(&self, coding: Coding, span: usize) -> i32 {
        match (coding.spans, span) {
            (1, _) => self.offset_sums[0],
            (_, 0) => self.offset_sums[1],
            _ => self.offset_sums[0].wrapping_sub(self.offset_sums[1]),
        }
    }

    /// What turns a dot product of raw codes into one of `code - offset`.
    #[inline(always)]
    pub(super) fn correction(&self, coding: Coding, span: usize) -> i32 {
        match coding.offset {
            0 => 0,
            _ if coding.by_block => self.offset_sums[span],
            1 => self.offset_sum(coding, span) >> 3,
            4 => self.offset_sum(coding, span) >> 1,
            offset => self.offset_sum(coding, span).wrapping_mul(i32::from(offset / 8)),
        }
    }

    /// The sum of one span's activations.
    #[inline(always)]
    pub(super) fn total(&self, coding: Coding, span: usize) -> f32 {
        if coding.spans == 1 { self.scaled_sum } else { self.scale * (-(self.offset_sum(coding, span) >> 3)) as f32 }
    }
}

/// Quantises the rows of `values`, one for each token of a tile, into `out[group][token]`.
#[inline(always)]
pub fn quantise<S: Floats>(s: S, values: &[f32], tile: usize, scaling: Scaling, out: &mut [Quantised]) {
    match scaling {
        Scaling::Group => quantise_runs::<S, 1>(s, values, tile, Scaling::Group, out),
        Scaling::Block => quantise_runs::<S, BLOCK_GROUPS>(s, values, tile, Scaling::Block, out),
        Scaling::Bits => quantise_runs::<S, { Scaling::Bits.groups() }>(s, values, tile, Scaling::Bits, out),
    }
}

/// Each `RUN` groups share a scale.
#[inline(always)]
fn quantise_runs<S: Floats, const RUN: usize>(
    s: S,
    values: &[f32],
    tile: usize,
    scaling: Scaling,
    out: &mut [Quantised],
) {
    let runs_in_row = out.len() / tile / RUN;
    let runs = values.as_chunks::<GROUP>().0.as_chunks::<RUN>().0;
    for (index, out) in out.chunks_exact_mut(RUN * tile).enumerate() {
        for token in 0..tile {
            let Some(run) = runs.get(token * runs_in_row + index) else { break };
            let mut scale = largest_magnitude(run.as_flattened()) / 127.0;
            if scaling == Scaling::Bits {
                // Rounding adds at most 2 to four codes.
                scale = largest_magnitude(&[scale, largest_of_fours(run.as_flattened()) / 253.0]);
            }
            for g in 0..RUN {
                out[g * tile + token] = Quantised::new(&run[g], scale, scaling);
            }
        }
        for g in 0..RUN {
            s.arrange(scaling, &mut out[g * tile..][..tile]);
        }
    }
}

/// Q8_0 blocks, the last filled with zeros.
#[inline(always)]
pub fn q8_0(values: &[f32], out: &mut [u8]) {
    for (values, block) in values.chunks(GROUP).zip(out.chunks_exact_mut(Type::Q8_0.block_bytes())) {
        let mut whole = [0.0; GROUP];
        whole[..values.len()].copy_from_slice(values);
        let group = Quantised::new(&whole, largest_magnitude(&whole) / 127.0, Scaling::Group);
        block[..2].copy_from_slice(&f16::from_f32(group.scale).to_le_bytes());
        block[2..].copy_from_slice(bytemuck::cast_slice(&group.codes));
    }
}

/// The largest sum of the magnitudes of four.
#[inline(always)]
fn largest_of_fours(values: &[f32]) -> f32 {
    const LEN: usize = Scaling::Bits.groups() * GROUP;
    let mut twos = array!(i in LEN / 2 => values[2 * i].abs() + values[2 * i + 1].abs());
    let twos = in_memory(&mut twos);
    largest_magnitude(&array!(i in LEN / 4 => twos[2 * i] + twos[2 * i + 1]))
}

/// Compared as integers NaN is the largest, so it reaches the scale and then the logits.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.to_bits() & 0x7fff_ffff);
    }
    f32::from_bits(largest)
}
