//! Products of several tokens on NEON's `smmla`, which multiplies two rows by two tokens, eight codes deep.
//! A vector of sums is `[row 0 token 0, row 0 token 1, row 1 token 0, row 1 token 1]`.
//! A group's codes are `[half][pair of rows][eighth]`, each vector with eight codes of two rows.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::formats::{Blocks, Coding, Format, InPlace, Unpacked};
use super::super::product::{Multiplier, NextTile, Panel, Sums, Tile, add_span};
use super::super::simd::{Floats, Integers, array, unroll};
use super::super::{Quantised, Scaling};
use super::dotprod::{sdot, vectors};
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

/// Interleaves each two tokens: their codes by eights, and if scaled by group their other fields one by one.
/// An odd token stays as it is.
#[inline(always)]
pub fn pair_tokens(scaling: Scaling, tile: &mut [Quantised]) {
    for pair in tile.as_chunks_mut::<2>().0 {
        let [a, b] = [*vectors(&pair[0]), *vectors(&pair[1])];
        // SAFETY: NEON is part of the baseline, and both types are 96 plain bytes.
        *pair = unsafe {
            let low = |i: usize| vcombine_s32(vget_low_s32(a[i]), vget_low_s32(b[i]));
            let high = |i: usize| vcombine_s32(vget_high_s32(a[i]), vget_high_s32(b[i]));
            let fields = match scaling {
                Scaling::Group => [vzip1q_s32(a[2], b[2]), vzip2q_s32(a[2], b[2])],
                Scaling::Block | Scaling::Bits => [a[2], b[2]],
            };
            let paired = [low(0), high(0), fields[0], low(1), high(1), fields[1]];
            std::mem::transmute::<[int32x4_t; 6], [Quantised; 2]>(paired)
        };
    }
}

/// Two tokens as `pair_tokens` left them.
#[derive(Clone, Copy)]
pub struct Pair([[int32x4_t; 3]; 2]);

impl Pair {
    #[inline(always)]
    pub fn load(tokens: &[Quantised]) -> Pair {
        Pair(array!(t in 2 => array!(i in 3 => vectors(&tokens[t])[i])))
    }

    #[inline(always)]
    pub fn codes(self, eighth: usize) -> int32x4_t {
        self.0[eighth / 2][eighth % 2]
    }

    /// Field `index` after the codes, of both tokens, twice.
    #[inline(always)]
    pub fn field(self, index: usize) -> int32x4_t {
        // SAFETY: NEON is part of the baseline.
        unsafe {
            let fields = vreinterpretq_s64_s32(self.0[index / 2][2]);
            vreinterpretq_s32_s64(if index.is_multiple_of(2) {
                vdupq_laneq_s64(fields, 0)
            } else {
                vdupq_laneq_s64(fields, 1)
            })
        }
    }

    /// As `Quantised::correction`, for the one offset that is ever left in the codes.
    #[inline(always)]
    fn corrections(self, coding: Coding) -> int32x4_t {
        match (coding.offset, coding.spans) {
            // SAFETY: NEON is part of the baseline.
            (0, _) => unsafe { vdupq_n_s32(0) },
            (8, 1) => self.field(2),
            _ => unreachable!("other offsets are taken out of the codes"),
        }
    }

    /// As `Quantised::total`.
    #[inline(always)]
    pub fn totals(self, coding: Coding, span: usize) -> float32x4_t {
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

/// Blocks whose codes are read in `smmla`'s order, which takes half the steps of a transposition.
#[derive(Clone, Copy)]
struct PairedRows<const LEVEL: u8>(InPlace<Neon<LEVEL>>);

impl<const LEVEL: u8> Blocks<Neon<LEVEL>> for PairedRows<LEVEL> {
    #[inline(always)]
    fn bytes(self, at: usize) -> [int32x4_t; 4] {
        let rows = self.0.rows(at);
        // SAFETY: NEON is part of the baseline.
        array!(j in 4 => unsafe {
            let first = vreinterpretq_s64_s32(rows[j / 2 * 2]);
            let second = vreinterpretq_s64_s32(rows[j / 2 * 2 + 1]);
            vreinterpretq_s32_s64(if j % 2 == 0 { vzip1q_s64(first, second) } else { vzip2q_s64(first, second) })
        })
    }

    #[inline(always)]
    fn words(self, at: usize) -> [int32x4_t; 4] {
        self.0.words(at)
    }

    #[inline(always)]
    fn half(self, at: usize) -> float32x4_t {
        self.0.half(at)
    }
}

#[inline(always)]
fn codes_of<const LEVEL: u8>(group: &Unpacked<Neon<LEVEL>>, rows: usize, eighth: usize) -> int32x4_t {
    group.codes[eighth / 2 * 4 + 2 * rows + eighth % 2]
}

/// An arranged group's scales or minimums for one span and one pair of rows, each twice.
#[inline(always)]
fn doubled(coding: Coding, all: &[float32x4_t; 2], span: usize, rows: usize) -> float32x4_t {
    if coding.spans == 1 { all[rows] } else { zip(all[span], all[span])[rows] }
}

/// The same for the integer scales of a coding by block.
#[inline(always)]
fn integer_scales<const LEVEL: u8>(group: &Unpacked<Neon<LEVEL>>, span: usize, rows: usize) -> float32x4_t {
    if span == 0 { group.scales[rows] } else { group.minimums[rows] }
}

/// One span times a token without a partner, on `sdot`, which leaves each row's sum in two lanes.
#[inline(always)]
fn dot_one<const LEVEL: u8, W: Format>(
    coding: Coding,
    span: usize,
    group: &Unpacked<Neon<LEVEL>>,
    token: &Quantised,
) -> int32x4_t {
    // SAFETY: only the level that has `smmla` uses this tile, and it has `sdot` too. A token has four eighths.
    unsafe {
        let mut dots = [vdupq_n_s32(0); 2];
        for eighth in 2 * span..2 * span + 4 / W::CODING.spans {
            let twice = vreinterpretq_s32_s64(vld1q_dup_s64(token.codes.as_ptr().cast::<i64>().add(eighth)));
            dots = array!(rows in 2 => sdot(dots[rows], codes_of(group, rows, eighth), twice));
        }
        vaddq_s32(vpaddq_s32(dots[0], dots[1]), vdupq_n_s32(token.correction(coding, span)))
    }
}

/// Adds to `dots` one span of one pair of rows times one pair of tokens.
#[inline(always)]
fn dot_pair<const LEVEL: u8, W: Format>(
    mut dots: int32x4_t,
    span: usize,
    group: &Unpacked<Neon<LEVEL>>,
    rows: usize,
    tokens: Pair,
) -> int32x4_t {
    for eighth in 2 * span..2 * span + 4 / W::CODING.spans {
        // SAFETY: only the level that has `smmla` uses this tile.
        dots = unsafe { smmla(dots, codes_of(group, rows, eighth), tokens.codes(eighth)) };
    }
    dots
}

pub struct MatrixTile;

impl<const LEVEL: u8> Multiplier<Neon<LEVEL>> for MatrixTile {
    const SPREADS_SCALES: bool = true;

    #[inline(always)]
    fn unpack<W: Format>(
        s: Neon<LEVEL>,
        blocks: InPlace<Neon<LEVEL>>,
        mut emit: impl FnMut(usize, Unpacked<Neon<LEVEL>>),
    ) {
        if const { W::ANY_ORDER } {
            return W::unpack(s, PairedRows(blocks), emit);
        }
        W::unpack(
            s,
            blocks,
            #[inline(always)]
            |g, group| {
                let codes = array!(j in 8 => {
                    let words = &group.codes[j / 4 * 4 + j % 2 * 2..];
                    // SAFETY: NEON is part of the baseline.
                    unsafe { if j % 4 < 2 { vzip1q_s32(words[0], words[1]) } else { vzip2q_s32(words[0], words[1]) } }
                });
                emit(g, Unpacked { codes, ..group });
            },
        );
    }

    #[inline(always)]
    fn add_one<W: Format>(
        s: Neon<LEVEL>,
        coding: Coding,
        group: &Unpacked<Neon<LEVEL>>,
        token: &Quantised,
        mut sums: float32x4_t,
    ) -> float32x4_t {
        for span in 0..W::CODING.spans {
            sums = add_span(s, (coding, span), dot_one::<LEVEL, W>(coding, span, group, token), group, token, sums);
        }
        sums
    }

    /// Doubles the scales where there is room. By block the minimums stay, or a second span takes their place.
    #[inline(always)]
    fn arrange(coding: Coding, mut group: Unpacked<Neon<LEVEL>>) -> Unpacked<Neon<LEVEL>> {
        if coding.by_block {
            if coding.spans == 2 {
                group.minimums = zip(group.scales[1], group.scales[1]);
            }
            group.scales = zip(group.scales[0], group.scales[0]);
        } else if coding.spans == 1 {
            group.scales = zip(group.scales[0], group.scales[0]);
            group.minimums = zip(group.minimums[0], group.minimums[0]);
        }
        group
    }

    #[inline(always)]
    fn add_pair<W: Format>(
        s: Neon<LEVEL>,
        coding: Coding,
        group: &Unpacked<Neon<LEVEL>>,
        tokens: &[Quantised; 2],
        sums: [float32x4_t; 2],
    ) -> [float32x4_t; 2] {
        array!(rows in 2 => add_group::<LEVEL, W>(s, coding, group, rows, Pair::load(tokens), sums[rows]))
    }

    #[inline(always)]
    fn by_token([first, second]: [float32x4_t; 2]) -> [float32x4_t; 2] {
        // SAFETY: NEON is part of the baseline.
        unsafe { [vuzp1q_f32(first, second), vuzp2q_f32(first, second)] }
    }

    #[inline(always)]
    fn total_one<W: Format>(
        s: Neon<LEVEL>,
        coding: Coding,
        group: &Unpacked<Neon<LEVEL>>,
        token: &Quantised,
        mut totals: int32x4_t,
    ) -> int32x4_t {
        for span in 0..W::CODING.spans {
            totals = s.multiply_add(dot_one::<LEVEL, W>(coding, span, group, token), group.scales[span], totals);
        }
        totals
    }

    #[inline(always)]
    fn total_pair<W: Format>(
        s: Neon<LEVEL>,
        _coding: Coding,
        group: &Unpacked<Neon<LEVEL>>,
        tokens: &[Quantised; 2],
        mut totals: [int32x4_t; 2],
    ) -> [int32x4_t; 2] {
        for span in 0..W::CODING.spans {
            for rows in 0..2 {
                let dots = dot_pair::<LEVEL, W>(s.splat_word(0), span, group, rows, Pair::load(tokens));
                totals[rows] = s.multiply_add(dots, integer_scales(group, span, rows), totals[rows]);
            }
        }
        totals
    }
}

impl<const LEVEL: u8, const P: usize> Tile<Neon<LEVEL>, P, 1, 4> for MatrixTile {
    #[inline(always)]
    fn multiply<W: Format>(
        s: Neon<LEVEL>,
        coding: Coding,
        panel: &Panel<Neon<LEVEL>, P, 1>,
        (tokens, _): (&[[Quantised; 4]], NextTile),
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
                            let (sums, pair) = (&mut sums[p][t][rows], Pair::load(&tokens[2 * t..]));
                            *sums = add_group::<LEVEL, W>(s, coding, &weights[p][0], rows, pair, *sums);
                        }
                    });
                }
            });
        }
        for p in 0..P {
            for t in 0..2 {
                let sums = <Self as Multiplier<Neon<LEVEL>>>::by_token(sums[p][t]);
                // SAFETY: as for the loads.
                unsafe {
                    s.store(out[2 * t].as_mut_ptr().add(4 * p), sums[0]);
                    s.store(out[2 * t + 1].as_mut_ptr().add(4 * p), sums[1]);
                }
            }
        }
    }

    /// Takes from each span's scale that of the next, for `totals`.
    #[inline(always)]
    fn arrange_block<W: Format>(s: Neon<LEVEL>, block: &mut Panel<Neon<LEVEL>, P, 1>) {
        for p in 0..P {
            let mut next = [s.splat_word(0); 2];
            for groups in block.iter_mut().rev() {
                for span in (0..W::CODING.spans).rev() {
                    let scales = if span == 0 { &mut groups[p][0].scales } else { &mut groups[p][0].minimums };
                    for rows in 0..2 {
                        let own = s.float_bits(scales[rows]);
                        // SAFETY: NEON is part of the baseline.
                        scales[rows] = s.bits_as_float(unsafe { vsubq_s32(own, next[rows]) });
                        next[rows] = own;
                    }
                }
            }
        }
    }

    /// Sums by parts: the dot products run on through the block, which saves clearing them for each span, and are
    /// multiplied by the differences of the scales. The totals may wrap on the way.
    #[inline(always)]
    fn totals<W: Format>(
        s: Neon<LEVEL>,
        block: &Panel<Neon<LEVEL>, P, 1>,
        (tokens, _): (&[[Quantised; 4]], NextTile),
    ) -> [[[int32x4_t; 1]; 4]; P] {
        const { assert!(P == 2) };
        // Indexed by pair of rows and pair of tokens.
        let mut running = [[s.splat_word(0); 2]; 4];
        let mut totals = running;
        unroll!(g in [0, 1, 2, 3, 4, 5, 6, 7] { if const { g < W::GROUPS } {
            let pairs = array!(t in 2 => Pair::load(&tokens[g][2 * t..]));
            unroll!(strip in [0, 1, 2, 3] {
                let (weights, rows) = (&block[g][strip / 2][0], strip % 2);
                for span in 0..W::CODING.spans {
                    let scales = integer_scales(weights, span, rows);
                    for t in 0..2 {
                        let (dots, totals) = (&mut running[strip][t], &mut totals[strip][t]);
                        *dots = dot_pair::<LEVEL, W>(*dots, span, weights, rows, pairs[t]);
                        *totals = if g + span == 0 {
                            // SAFETY: NEON is part of the baseline.
                            unsafe { vmulq_s32(*dots, s.float_bits(scales)) }
                        } else {
                            s.multiply_add(*dots, scales, *totals)
                        };
                    }
                }
                for totals in &mut totals[strip] {
                    s.settle_words(totals);
                }
            });
        }});
        array!(p in P => array!(t in 4 => {
            [Self::totals_by_token(s, [totals[2 * p][t / 2], totals[2 * p + 1][t / 2]])[t % 2]]
        }))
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
        let dots = dot_pair::<LEVEL, W>(tokens.corrections(coding), span, weights, rows, tokens);
        let scaled = s.mul(s.to_float(dots), s.bits_as_float(tokens.field(0)));
        sums = s.fma(scaled, doubled(coding, &weights.scales, span, rows), sums);
        if coding.minimums {
            sums = s.fma(tokens.totals(coding, span), doubled(coding, &weights.minimums, span, rows), sums);
        }
    }
    sums
}
