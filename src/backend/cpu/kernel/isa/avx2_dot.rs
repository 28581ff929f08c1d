//! AVX2's integer products, which add up in 16 bits for as long as they cannot overflow, and only then widen.

use std::arch::asm;
use std::arch::x86_64::*;

use super::super::formats::{Coding, Format, Unpacked};
use super::super::product::{self, Multiplier, NextTile, Panel, Sums, Tile};
use super::super::simd::{Floats, Integers, array, in_memory, unroll};
use super::super::{BAND, Quantised};
use super::avx2::Avx2;

const TILE: usize = Avx2::TILE;

/// Such sums start from their corrections, and may wrap on the way.
const fn is_centred(coding: Coding) -> bool {
    coding.by_block && coding.offset != 0
}

/// Words of codes whose products fit in 16 bits.
const fn run_length(coding: Coding) -> usize {
    if coding.bits > 4 && coding.bits < 8 && !is_centred(coding) { 128 >> coding.bits } else { 8 / coding.spans }
}

/// Gives `widen` the 16-bit sums of each run of a span. Of codes that are whole bytes, it takes the nibble at `SHIFT`.
#[inline(always)]
fn each_run<W: Format, const R: usize, const T: usize, const SHIFT: usize>(
    s: Avx2,
    span: usize,
    weights: &[Unpacked<Avx2>; R],
    tokens: &[Quantised; T],
    mut widen: impl FnMut([[__m256i; R]; T]),
) {
    let mut pairs = array!(t in T => [s.splat_word(tokens[t].correction(W::CODING, span) as u32); R]);
    unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
        if const { step < 8 / W::CODING.spans } {
            let codes = array!(r in R => {
                let codes = weights[r].codes[4 * span + step];
                if const { W::CODING.bits == 8 } { s.field(codes, SHIFT, 4) } else { codes }
            });
            for t in 0..T {
                let x = s.splat_word(tokens[t].word(4 * span + step));
                for r in 0..R {
                    // SAFETY: `s` proves that the CPU has AVX2.
                    pairs[t][r] = unsafe {
                        if const { step.is_multiple_of(run_length(W::CODING)) && !is_centred(W::CODING) } {
                            _mm256_maddubs_epi16(codes[r], x)
                        } else if const { T == TILE } {
                            add_products(pairs[t][r], codes[r], x)
                        } else {
                            _mm256_add_epi16(pairs[t][r], _mm256_maddubs_epi16(codes[r], x))
                        }
                    };
                }
            }
            if const { (step + 1).is_multiple_of(run_length(W::CODING)) } {
                widen(pairs);
            }
        }
    });
}

/// Adds a span's products to `sums`, times their integer scales in a coding by block.
#[inline(always)]
pub fn add_products_of_span<W: Format, const R: usize, const T: usize, const SHIFT: usize>(
    s: Avx2,
    span: usize,
    weights: &[Unpacked<Avx2>; R],
    tokens: &[Quantised; T],
    sums: &mut [[__m256i; R]; T],
) {
    each_run::<W, R, T, SHIFT>(
        s,
        span,
        weights,
        tokens,
        #[inline(always)]
        |pairs| {
            for t in 0..T {
                for r in 0..R {
                    let scales = if W::CODING.by_block { weights[r].scales[span] } else { unit(s, SHIFT) };
                    sums[t][r] = s.multiply_add(pairs[t][r], scales, sums[t][r]);
                }
            }
        },
    );
}

/// The integer scale of `1 << shift`.
#[inline(always)]
fn unit(s: Avx2, shift: usize) -> __m256 {
    s.bits_as_float(s.splat_word(0x1_0001 << shift))
}

/// Two vectors of rows. Their 16-bit sums take all the registers that there are, so the wider ones stay in memory.
/// Left to itself, the compiler would move both back and forth.
pub struct WideTile;

impl WideTile {
    /// Wider codes take several runs for a span, which only totals can add up.
    pub const fn suits(coding: Coding) -> bool {
        coding.by_block || coding.bits <= 4
    }
}

impl Multiplier<Avx2> for WideTile {}

impl Tile<Avx2, 1, 2, TILE> for WideTile {
    #[inline(always)]
    fn multiply<W: Format>(
        s: Avx2,
        coding: Coding,
        panel: &Panel<Avx2, 1, 2>,
        (tokens, next): (&[[Quantised; TILE]], NextTile),
        row: usize,
        out: &mut [Sums; TILE],
    ) {
        for ([weights], tokens) in panel.iter().zip(tokens) {
            next.fetch(s, tokens);
            unroll!(span in [0, 1] {
                if const { span < W::CODING.spans } {
                    each_run::<W, 2, TILE, 0>(s, span, weights, tokens, #[inline(always)] |pairs| {
                        add_to_band(s, (coding, span), pairs, weights, tokens, row, in_memory(out));
                    });
                }
            });
        }
    }

    #[inline(always)]
    fn totals<W: Format>(
        s: Avx2,
        block: &Panel<Avx2, 1, 2>,
        (tokens, next): (&[[Quantised; TILE]], NextTile),
    ) -> [[[__m256i; 2]; TILE]; 1] {
        let mut totals = [[s.splat_word(0); 2]; TILE];
        for ([weights], tokens) in block.iter().zip(tokens) {
            next.fetch(s, tokens);
            unroll!(span in [0, 1] {
                if const { span < W::CODING.spans } {
                    each_run::<W, 2, TILE, 0>(s, span, weights, tokens, #[inline(always)] |pairs| {
                        let totals = in_memory(&mut totals);
                        for t in 0..TILE {
                            for r in 0..2 {
                                totals[t][r] = s.multiply_add(pairs[t][r], weights[r].scales[span], totals[t][r]);
                            }
                        }
                    });
                }
            });
        }
        [*in_memory(&mut totals)]
    }
}

/// Adds a whole span, whose 16-bit sums are `pairs`, to the two vectors of rows at `row`.
#[inline(always)]
fn add_to_band(
    s: Avx2,
    (coding, span): (Coding, usize),
    pairs: [[__m256i; 2]; TILE],
    &weights: &[Unpacked<Avx2>; 2],
    tokens: &[Quantised; TILE],
    row: usize,
    out: &mut [Sums; TILE],
) {
    assert!(row + 2 * Avx2::LANES <= BAND);
    for t in 0..TILE {
        // Copies, like `weights`: the originals would be loaded anew after each store.
        let token = tokens[t];
        let correction = s.splat_word(token.correction(coding, span) as u32);
        for r in 0..2 {
            let dot = s.multiply_add(pairs[t][r], unit(s, 0), correction);
            // SAFETY: the rows lie in the band, as asserted.
            unsafe {
                let sums = out[t].as_mut_ptr().add(row + r * Avx2::LANES);
                s.store(sums, product::add_span(s, (coding, span), dot, &weights[r], &token, s.load(sums)));
            }
        }
    }
}

/// In assembly, because the compiler otherwise regroups the additions until the registers run out.
#[inline]
#[target_feature(enable = "avx2")]
fn add_products(mut pairs: __m256i, codes: __m256i, x: __m256i) -> __m256i {
    // SAFETY: touches only these registers.
    unsafe {
        asm!(
            "vpmaddubsw {products}, {codes}, {x}",
            "vpaddw {pairs}, {pairs}, {products}",
            pairs = inout(ymm_reg) pairs, codes = in(ymm_reg) codes, x = in(ymm_reg) x, products = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    pairs
}
