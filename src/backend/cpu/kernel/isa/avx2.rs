//! AVX2 with FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;

use super::super::coarse::{self, CoarseGroup};
use super::super::coded::Scoring;
use super::super::formats::{Coding, Format, Unpacked};
use super::super::product::{self, DotTile, Job, Memory, Sums};
use super::super::simd::{Floats, Integers, array, unroll};
use super::super::{BLOCK, Kernels, Quantised, Scaling};
use super::avx2_bits;
use super::avx2_dot::{WideTile, add_products_of_span};
use super::avx512::Avx512;

/// For `crumbs`: a byte's nibbles at the top of each half, and what makes `65 * nibble` the high part of a product.
pub const NIBBLES: u32 = 0xf000_0f00;
pub const APART: u32 = (65 << 4 << 16) | (65 << 8);

#[derive(Clone, Copy)]
pub struct Avx2(());

pub fn detect() -> Option<&'static dyn Kernels> {
    let found = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    found.then_some(&Avx2(()))
}

impl Avx2 {
    /// AVX-512 implies AVX2, FMA and F16C.
    pub fn within(_wider: Avx512) -> Avx2 {
        Avx2(())
    }

    /// The first four f16 of each 16 bytes, and the last four.
    #[inline(always)]
    pub fn widen(self, halves: __m256i) -> [__m256; 2] {
        // SAFETY: `self` proves that the CPU has AVX2 and F16C.
        unsafe {
            let apart = _mm256_permute4x64_epi64(halves, 0b11_01_10_00);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(apart)), _mm256_cvtph_ps(_mm256_extracti128_si256(apart, 1))]
        }
    }
}

impl Floats for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const TILE: usize = 6;
    type F = __m256;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        #[unsafe] fn load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        #[unsafe] fn load_f16(from: *const u16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        #[unsafe] fn load_bf16(from: *const u16) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())), 16));
        #[unsafe] fn load_i8(from: *const i8) -> __m256 =
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        #[unsafe] fn store(to: *mut f32, value: __m256) = _mm256_storeu_ps(to, value);
        #[unsafe] fn store_f16(to: *mut u16, value: __m256) =
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn low_bits_as_exponent(a: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
        fn sum(a: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn largest(a: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        fn prefetch(at: *const u8, offset: usize) = _mm_prefetch(at.wrapping_add(offset).cast(), _MM_HINT_T0);
    }

    #[rustfmt::skip]
    fn coarse_band(self, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums) {
        self.enter(#[inline(always)] || coarse::product::<Self, 4>(self, groups, token, out));
    }

    #[rustfmt::skip]
    fn score_codes(self, scoring: Scoring, scores: &mut [[f32; BLOCK]]) {
        self.enter(#[inline(always)] || scoring.run(self, scores));
    }

    fn quantised_product(self, job: &Job, memory: &mut Memory, out: &mut [Sums]) {
        product::run(self, job, memory, out);
    }

    /// The two 16-bit sums of a word start from the correction. Q6_K's is split, so that each can hold a whole span.
    /// Q1_0's goes to the first alone.
    #[inline(always)]
    fn arrange(self, scaling: Scaling, tile: &mut [Quantised]) {
        match scaling {
            Scaling::Group => return,
            Scaling::Bits => return tile.iter_mut().for_each(|token| token.offset_sums[0] &= 0xffff),
            Scaling::Block => {}
        }
        for token in tile {
            // SAFETY: `self` proves that the CPU has AVX2, and the codes are one vector.
            token.offset_sums = unsafe {
                let two = _mm256_maddubs_epi16(_mm256_set1_epi8(32), _mm256_loadu_si256(token.codes.as_ptr().cast()));
                let four = _mm256_add_epi16(two, _mm256_bsrli_epi128(two, 8));
                let eight = _mm256_add_epi16(four, _mm256_bsrli_epi128(four, 4));
                let negated = _mm256_sub_epi16(_mm256_setzero_si256(), eight);
                [_mm256_extract_epi32(negated, 0), _mm256_extract_epi32(negated, 4)]
            };
        }
    }
}

impl Integers for Avx2 {
    const UNSIGNED: bool = true;
    type I = __m256i;

    intrinsics! {
        fn splat_word(value: u32) -> __m256i = _mm256_set1_epi32(value as i32);
        #[unsafe] fn load_rows(first: *const u8, stride: usize) -> [__m256i; 4] =
            array!(j in 4 => _mm256_loadu2_m128i(first.add((j + 4) * stride).cast(), first.add(j * stride).cast()));
        fn transpose(v: [__m256i; 4]) -> [__m256i; 4] = {
            let (a, b) = (_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpacklo_epi32(v[2], v[3]));
            let (c, d) = (_mm256_unpackhi_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[2], v[3]));
            [
                _mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b),
                _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d),
            ]
        };
        #[unsafe] fn gather_f16(first: *const u8, stride: usize) -> __m256 =
            _mm256_cvtph_ps(gather_halves(first, stride));
        fn halves(words: __m256i) -> [__m256; 2] = {
            let low = _mm256_and_si256(words, _mm256_set1_epi32(0xffff));
            Avx2(()).widen(_mm256_packus_epi32(low, _mm256_srli_epi32(words, 16)))
        };
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn add_bytes(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi8(a, b);
        fn set_where(bytes: __m256i, flag: u8, bits: __m256i, test: u32) -> __m256i = {
            let test = _mm256_set1_epi32(test as i32);
            let set = _mm256_cmpeq_epi8(_mm256_and_si256(bits, test), test);
            _mm256_or_si256(bytes, _mm256_and_si256(set, _mm256_set1_epi8(flag as i8)))
        };
        fn shift_left(words: __m256i, bits: usize) -> __m256i = _mm256_sll_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(words: __m256i, bits: usize) -> __m256i =
            _mm256_srl_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn splat_bytes(bytes: [u8; 16]) -> __m256i =
            _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast()));
        fn first_bytes(bytes: __m256i) -> [u8; 16] = std::mem::transmute::<__m128i, _>(_mm256_castsi256_si128(bytes));
        fn shuffle(bytes: __m256i, indices: __m256i) -> __m256i = _mm256_shuffle_epi8(bytes, indices);
        fn to_float(words: __m256i) -> __m256 = _mm256_cvtepi32_ps(words);
        fn float_bits(floats: __m256) -> __m256i = _mm256_castps_si256(floats);
        fn bits_as_float(words: __m256i) -> __m256 = _mm256_castsi256_ps(words);
        // Here each word is two 16-bit sums, and each scale is there twice.
        fn multiply_add(words: __m256i, scales: __m256, totals: __m256i) -> __m256i =
            _mm256_add_epi32(_mm256_madd_epi16(words, _mm256_castps_si256(scales)), totals);
        fn settle(sums: &mut __m256) = settle(sums);
    }

    #[inline(always)]
    fn units(self, bits: __m256i, test: u32) -> __m256i {
        // Where the tested bit is the top one, it negates.
        let twos = self.splat_word(0x0202_0202 | ((test & 0x8080_8080) / 0x80 * 0xfc));
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { _mm256_sign_epi8(twos, self.and(bits, self.splat_word(test))) }
    }

    /// Each half takes a nibble, and a multiplication moves its two fields a byte apart.
    #[inline(always)]
    fn crumbs(self, words: __m256i, index: usize) -> __m256i {
        let nibbles = self.and(self.place_byte(words, index, [false, true, false, true]), self.splat_word(NIBBLES));
        // SAFETY: `self` proves that the CPU has AVX2.
        self.field(unsafe { _mm256_mulhi_epu16(nibbles, self.splat_word(APART)) }, 0, 2)
    }

    /// Not by the gather instruction, which is slow on many of the cores that have no more than AVX2.
    #[inline(always)]
    unsafe fn look_up(self, table: &[u32], halves: &__m256i) -> [__m256i; 2] {
        // SAFETY: `self` proves that the CPU has AVX2, the vector is four such words, and the caller vouches for the indices.
        unsafe {
            // Loads are the limit, so each takes four indices.
            let words = array!(word in 4 => (&raw const *halves).cast::<u64>().add(word).read_volatile());
            let mut found = [[_mm_setzero_si128(); 2]; 2];
            unroll!(row in [0, 1, 2, 3, 4, 5, 6, 7] {
                found[row / 4] = array!(half in 2 => {
                    let index = (words[row / 2] >> (row % 2 * 32 + half * 16)) as u16;
                    insert::<{ row % 4 }>(found[row / 4][half], table.as_ptr(), index.into())
                });
            });
            array!(half in 2 => _mm256_set_m128i(found[1][half], found[0][half]))
        }
    }

    #[inline(always)]
    fn integer_scale(self, words: __m256i, index: usize, signed: bool) -> __m256i {
        let placed = self.place_byte(words, index, [!signed, signed, !signed, signed]);
        // SAFETY: `self` proves that the CPU has AVX2.
        if signed { unsafe { _mm256_srai_epi16(placed, 8) } } else { placed }
    }

    #[inline(always)]
    fn dot<W: Format, const R: usize, const T: usize>(
        self,
        coding: Coding,
        span: usize,
        weights: &[Unpacked<Self>; R],
        tokens: &[Quantised; T],
    ) -> [[__m256i; R]; T] {
        let mut sums = array!(t in T => [self.splat_word(tokens[t].correction(coding, span) as u32); R]);
        // Two products of whole bytes overflow 16 bits, so their nibbles go one after the other.
        add_products_of_span::<W, R, T, 0>(self, span, weights, tokens, &mut sums);
        if const { W::CODING.bits == 8 } {
            add_products_of_span::<W, R, T, 4>(self, span, weights, tokens, &mut sums);
        }
        sums
    }

    #[inline(always)]
    fn add_scaled<W: Format, const R: usize, const T: usize>(
        self,
        _coding: Coding,
        weights: &[Unpacked<Self>; R],
        tokens: &[Quantised; T],
        totals: &mut [[__m256i; R]; T],
    ) {
        add_products_of_span::<W, R, T, 0>(self, 0, weights, tokens, totals);
        if const { W::CODING.spans == 2 } {
            add_products_of_span::<W, R, T, 0>(self, 1, weights, tokens, totals);
        }
    }

    #[rustfmt::skip]
    fn decode_bits(self, job: &Job, memory: &mut Memory, out: &mut Sums) {
        self.enter(#[inline(always)] || avx2_bits::decode(self, *job, memory, out));
    }

    fn prefill<W: Format>(self, job: Job, panel: &mut [u8], out: &mut [Sums]) {
        if const { WideTile::suits(W::Tiled::CODING) } {
            product::prefill::<Self, W, WideTile, 1, 2, { Self::TILE }>(self, job, panel, out);
        } else {
            product::prefill::<Self, W, DotTile, 1, 1, { Self::TILE }>(self, job, panel, out);
        }
    }
}

/// Sets word `WORD` to `table[index]`, which must be readable. The first word starts a new vector.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn insert<const WORD: usize>(mut words: __m128i, table: *const u32, index: usize) -> __m128i {
    // SAFETY: the caller's promise.
    unsafe {
        if WORD == 0 {
            return _mm_cvtsi32_si128(*table.add(index) as i32);
        }
        // In assembly, which keeps the compiler from loading all the entries first.
        asm!(
            "vpinsrd {0}, {0}, dword ptr [{1} + 4 * {2}], {3}", inout(xmm_reg) words, in(reg) table, in(reg) index,
            const WORD, options(pure, readonly, nostack, preserves_flags),
        );
    }
    words
}

/// Two bytes from each of eight rows, which must be readable.
#[inline(always)]
pub unsafe fn gather_halves(first: *const u8, stride: usize) -> __m128i {
    // SAFETY: the caller's promise.
    unsafe {
        let [a, b, c, d, e, f, g, h] = array!(row in 8 => first.add(row * stride).cast::<i16>().read_unaligned());
        _mm_setr_epi16(a, b, c, d, e, f, g, h)
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle(sums: &mut __m256) {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) * sums, options(nomem, nostack, preserves_flags)) };
}
