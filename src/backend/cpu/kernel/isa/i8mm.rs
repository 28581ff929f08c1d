//! The prefill tile for NEON's `smmla`, which multiplies two rows by two tokens, eight codes deep.
//! A vector of sums is `[row 0 token 0, row 0 token 1, row 1 token 0, row 1 token 1]`.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::Quantised;
use super::super::formats::{Coding, Format, Unpacked};
use super::super::product::{Panel, Sums, Tile};
use super::super::simd::{Floats, array, unroll};
use super::dotprod::vectors;
use super::neon::Neon;

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, rows: int32x4_t, tokens: int32x4_t) -> int32x4_t {
    // SAFETY: touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) rows, in(vreg) tokens,
            options(pure, nomem, nostack),
        )
    };
    sums
}

/// Interleaves each two tokens: their codes by eights, and their other fields one by one.
#[inline(always)]
pub fn pair_tokens(tile: &mut [Quantised]) {
    for pair in tile.as_chunks_mut::<2>().0 {
        let [a, b] = [*vectors(&pair[0]), *vectors(&pair[1])];
        // SAFETY: NEON is part of the baseline, and both types are 96 plain bytes.
        *pair = unsafe {
            let low = |i: usize| vcombine_s32(vget_low_s32(a[i]), vget_low_s32(b[i]));
            let high = |i: usize| vcombine_s32(vget_high_s32(a[i]), vget_high_s32(b[i]));
            let paired = [low(0), high(0), vzip1q_s32(a[2], b[2]), low(1), high(1), vzip2q_s32(a[2], b[2])];
            std::mem::transmute::<[int32x4_t; 6], [Quantised; 2]>(paired)
        };
    }
}

/// Two tokens as `pair_tokens` left them.
#[derive(Clone, Copy)]
struct Pair<'a>(&'a [Quantised]);

impl Pair<'_> {
    #[inline(always)]
    fn codes(self, eighth: usize) -> int32x4_t {
        vectors(&self.0[eighth / 2])[eighth % 2]
    }

    /// Field `index` after the codes, of both tokens, twice.
    #[inline(always)]
    fn field(self, index: usize) -> int32x4_t {
        // SAFETY: NEON is part of the baseline.
        unsafe {
            let fields = vreinterpretq_s64_s32(vectors(&self.0[index / 2])[2]);
            vreinterpretq_s32_s64(if index.is_multiple_of(2) {
                vdupq_laneq_s64(fields, 0)
            } else {
                vdupq_laneq_s64(fields, 1)
            })
        }
    }

    /// As `Quantised::total`.
    #[inline(always)]
    fn totals(self, coding: Coding, span: usize) -> float32x4_t {
        // SAFETY: NEON is part of the baseline.
        unsafe {
            if coding.spans == 1 {
                return vreinterpretq_f32_s32(self.field(1));
            }
            let offset_sums = if span == 0 { self.field(3) } else { vsubq_s32(self.field(2), self.field(3)) };
            vmulq_f32(vreinterpretq_f32_s32(self.field(0)), vcvtq_f32_s32(vnegq_s32(vshrq_n_s32(offset_sums, 3))))
        }
    }
}

/// The lanes of `a` and `b` in turn: from their first halves, and from their second.
#[inline(always)]
fn zip(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
    // SAFETY: NEON is part of the baseline.
    unsafe { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
}

pub struct MatrixTile;

impl<const LEVEL: u8, const P: usize> Tile<Neon<LEVEL>, P, 1, 4> for MatrixTile {
    /// Codes become `[pair of rows][eighth]`. A format of one span has room to keep its scales doubled.
    #[inline(always)]
    fn arrange(coding: Coding, mut group: Unpacked<Neon<LEVEL>>) -> Unpacked<Neon<LEVEL>> {
        let words = group.codes;
        for eighth in 0..4 {
            let (a, b) = (words[2 * eighth], words[2 * eighth + 1]);
            // SAFETY: NEON is part of the baseline.
            (group.codes[eighth], group.codes[4 + eighth]) = unsafe { (vzip1q_s32(a, b), vzip2q_s32(a, b)) };
        }
        if coding.spans == 1 {
            group.scales = zip(group.scales[0], group.scales[0]);
            group.minimums = zip(group.minimums[0], group.minimums[0]);
        }
        group
    }

    #[inline(always)]
    fn multiply<W: Format>(
        s: Neon<LEVEL>,
        coding: Coding,
        panel: &Panel<Neon<LEVEL>, P, 1>,
        tokens: &[[Quantised; 4]],
        row: usize,
        out: &mut [Sums; 4],
    ) {
        let out = &mut out.each_mut().map(|out| &mut out[row..][..4 * P]);
        // Indexed by vector of rows, pair of tokens and pair of rows.
        // SAFETY: each token's slice has `P` vectors.
        let mut sums = array!(p in P => array!(t in 2 => unsafe {
            zip(s.load(out[2 * t].as_ptr().add(4 * p)), s.load(out[2 * t + 1].as_ptr().add(4 * p)))
        }));
        for (weights, tokens) in panel.iter().zip(tokens) {
            unroll!(p in [0, 1, 2, 3] {
                if const { p < P } {
                    unroll!(rows in [0, 1] {
                        for t in 0..2 {
                            let (sums, pair) = (&mut sums[p][t][rows], Pair(&tokens[2 * t..]));
                            *sums = add_group::<LEVEL, W>(s, coding, &weights[p][0], rows, pair, *sums);
                        }
                    });
                }
            });
        }
        for p in 0..P {
            for t in 0..2 {
                // SAFETY: as for the loads.
                unsafe {
                    s.store(out[2 * t].as_mut_ptr().add(4 * p), vuzp1q_f32(sums[p][t][0], sums[p][t][1]));
                    s.store(out[2 * t + 1].as_mut_ptr().add(4 * p), vuzp2q_f32(sums[p][t][0], sums[p][t][1]));
                }
            }
        }
    }
}

/// One pair of rows times one pair of tokens, in the order of `product::add_span`.
#[inline(always)]
fn add_group<const LEVEL: u8, W: Format>(
    s: Neon<LEVEL>,
    coding: Coding,
    weights: &Unpacked<Neon<LEVEL>>,
    rows: usize,
    tokens: Pair,
    mut sums: float32x4_t,
) -> float32x4_t {
    for span in 0..W::CODING.spans {
        let doubled =
            |all: &[float32x4_t; 2]| if coding.spans == 1 { all[rows] } else { zip(all[span], all[span])[rows] };
        // SAFETY: only the level that has `smmla` uses this tile.
        unsafe {
            let mut dots = vdupq_n_s32(0);
            for eighth in 0..4 / W::CODING.spans {
                dots = smmla(dots, weights.codes[4 * rows + 2 * span + eighth], tokens.codes(2 * span + eighth));
            }
            sums = s.fma(
                s.mul(vcvtq_f32_s32(dots), vreinterpretq_f32_s32(tokens.field(0))),
                doubled(&weights.scales),
                sums,
            );
        }
        if coding.minimums {
            sums = s.fma(tokens.totals(coding, span), doubled(&weights.minimums), sums);
        }
    }
    sums
}
