//! NEON's `sdot`. Its intrinsics are not stable.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::Quantised;
use super::super::formats::Format;
use super::super::simd::unroll;

/// Adds to each lane the dot product of its four bytes of `a` and of `b`.
#[inline]
#[target_feature(enable = "dotprod")]
pub fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack),
        )
    };
    sums
}

/// The same, with word `WORD` of `b` for every lane.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_word<const WORD: usize>(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) a, in(vreg) b, const WORD,
            options(pure, nomem, nostack),
        )
    };
    sums
}

/// One span of transposed codes times one token, added to `sums`.
///
/// # Safety
/// The CPU must have the dot product.
#[inline(always)]
pub unsafe fn dot<W: Format>(mut sums: int32x4_t, span: usize, codes: &[int32x4_t; 8], token: &Quantised) -> int32x4_t {
    for half in 0..2 / W::CODING.spans {
        let half = span + half;
        unroll!(j in [0, 1, 2, 3] {
            // SAFETY: the caller's promise.
            sums = unsafe { sdot_word::<j>(sums, codes[4 * half + j], vectors(token)[half]) };
        });
    }
    sums
}

/// The codes, in two vectors, and the fields after them.
#[inline(always)]
pub fn vectors(token: &Quantised) -> &[int32x4_t; 3] {
    // SAFETY: both are 48 plain bytes, aligned to 16.
    unsafe { &*(&raw const *token).cast() }
}
