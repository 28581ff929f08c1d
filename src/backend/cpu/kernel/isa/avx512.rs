//! AVX-512 with VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::super::coarse::{self, CoarseGroup};
use super::super::coded::Scoring;
use super::super::formats::{Coding, Format, Unpacked};
use super::super::product::{self, DotTile, Job, Memory, Sums};
use super::super::simd::{Floats, Integers, array};
use super::super::{BLOCK, Kernels, Quantised};
use super::avx2::{APART, Avx2, NIBBLES, gather_halves};

#[derive(Clone, Copy)]
pub struct Avx512(());

pub fn detect() -> Option<&'static dyn Kernels> {
    let found = is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vnni");
    found.then_some(&Avx512(()))
}

impl Floats for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const TILE: usize = 6;
    type F = __m512;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512bw,avx512vl,avx512vnni")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        #[unsafe] fn load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        #[unsafe] fn load_f16(from: *const u16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        #[unsafe] fn load_bf16(from: *const u16) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())), 16));
        #[unsafe] fn load_i8(from: *const i8) -> __m512 =
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        #[unsafe] fn store(to: *mut f32, value: __m512) = _mm512_storeu_ps(to, value);
        #[unsafe] fn store_f16(to: *mut u16, value: __m512) =
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn low_bits_as_exponent(a: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
        fn sum(a: __m512) -> f32 = _mm512_reduce_add_ps(a);
        fn largest(a: __m512) -> f32 = _mm512_reduce_max_ps(a);
        fn prefetch(at: *const u8, offset: usize) = _mm_prefetch(at.wrapping_add(offset).cast(), _MM_HINT_T1);
    }

    #[rustfmt::skip]
    fn coarse_band(self, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums) {
        self.enter(#[inline(always)] || coarse::product::<Self, 2>(self, groups, token, out));
    }

    #[rustfmt::skip]
    fn score_codes(self, scoring: Scoring, scores: &mut [[f32; BLOCK]]) {
        self.enter(#[inline(always)] || scoring.run(self, scores));
    }

    fn quantised_product(self, job: &Job, memory: &mut Memory, out: &mut [Sums]) {
        product::run(self, job, memory, out);
    }
}

impl Integers for Avx512 {
    const UNSIGNED: bool = true;
    type I = __m512i;

    intrinsics! {
        fn splat_word(value: u32) -> __m512i = _mm512_set1_epi32(value as i32);
        #[unsafe] fn load_rows(first: *const u8, stride: usize) -> [__m512i; 4] = array!(j in 4 => {
            let rows = array!(i in 4 => _mm_loadu_si128(first.add((j + 4 * i) * stride).cast()));
            let two = _mm512_inserti32x4(_mm512_castsi128_si512(rows[0]), rows[1], 1);
            _mm512_inserti32x4(_mm512_inserti32x4(two, rows[2], 2), rows[3], 3)
        });
        fn transpose(v: [__m512i; 4]) -> [__m512i; 4] = {
            let (a, b) = (_mm512_unpacklo_epi32(v[0], v[1]), _mm512_unpacklo_epi32(v[2], v[3]));
            let (c, d) = (_mm512_unpackhi_epi32(v[0], v[1]), _mm512_unpackhi_epi32(v[2], v[3]));
            [
                _mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b),
                _mm512_unpacklo_epi64(c, d), _mm512_unpackhi_epi64(c, d),
            ]
        };
        #[unsafe] fn gather_f16(first: *const u8, stride: usize) -> __m512 = {
            let (low, high) = (gather_halves(first, stride), gather_halves(first.add(8 * stride), stride));
            _mm512_cvtph_ps(_mm256_set_m128i(high, low))
        };
        fn halves(words: __m512i) -> [__m512; 2] = [
            _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words)),
            _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_srli_epi32(words, 16))),
        ];
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn add_bytes(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi8(a, b);
        fn set_where(bytes: __m512i, flag: u8, bits: __m512i, test: u32) -> __m512i = {
            let set = _mm512_test_epi8_mask(bits, _mm512_set1_epi32(test as i32));
            _mm512_mask_add_epi8(bytes, set, bytes, _mm512_set1_epi8(flag as i8))
        };
        fn shift_left(words: __m512i, bits: usize) -> __m512i = _mm512_sll_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(words: __m512i, bits: usize) -> __m512i =
            _mm512_srl_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn splat_bytes(bytes: [u8; 16]) -> __m512i = _mm512_broadcast_i32x4(_mm_loadu_si128(bytes.as_ptr().cast()));
        fn first_bytes(bytes: __m512i) -> [u8; 16] = std::mem::transmute::<__m128i, _>(_mm512_castsi512_si128(bytes));
        fn shuffle(bytes: __m512i, indices: __m512i) -> __m512i = _mm512_shuffle_epi8(bytes, indices);
        fn to_float(words: __m512i) -> __m512 = _mm512_cvtepi32_ps(words);
        fn float_bits(floats: __m512) -> __m512i = _mm512_castps_si512(floats);
        fn bits_as_float(words: __m512i) -> __m512 = _mm512_castsi512_ps(words);
        fn multiply_add(words: __m512i, scales: __m512, totals: __m512i) -> __m512i =
            _mm512_add_epi32(_mm512_mullo_epi32(words, _mm512_castps_si512(scales)), totals);
        fn settle(sums: &mut __m512) = settle(sums);
    }

    #[inline(always)]
    fn units(self, bits: __m512i, test: u32) -> __m512i {
        // SAFETY: `self` proves that the CPU has AVX-512.
        unsafe { _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(bits, self.splat_word(test)), self.splat_byte(2)) }
    }

    /// As AVX2's.
    #[inline(always)]
    fn crumbs(self, words: __m512i, index: usize) -> __m512i {
        let nibbles = self.and(self.place_byte(words, index, [false, true, false, true]), self.splat_word(NIBBLES));
        // SAFETY: `self` proves that the CPU has AVX-512.
        self.field(unsafe { _mm512_mulhi_epu16(nibbles, self.splat_word(APART)) }, 0, 2)
    }

    #[inline(always)]
    unsafe fn look_up(self, table: &[u32], &halves: &__m512i) -> [__m512i; 2] {
        let indices = [self.and(halves, self.splat_word(0xffff)), self.shift_right(halves, 16)];
        // SAFETY: `self` proves that the CPU has AVX-512, and the caller vouches for the indices.
        array!(half in 2 => unsafe { _mm512_i32gather_epi32(indices[half], table.as_ptr().cast(), 4) })
    }

    #[inline(always)]
    fn integer_scale(self, words: __m512i, index: usize, signed: bool) -> __m512i {
        let placed = self.place_byte(words, index, [!signed, false, false, signed]);
        // SAFETY: `self` proves that the CPU has AVX-512.
        if signed { unsafe { _mm512_srai_epi32(placed, 24) } } else { placed }
    }

    #[inline(always)]
    fn dot<W: Format, const R: usize, const T: usize>(
        self,
        coding: Coding,
        span: usize,
        weights: &[Unpacked<Self>; R],
        tokens: &[Quantised; T],
    ) -> [[__m512i; R]; T] {
        let mut sums = array!(t in T => [self.splat_word(tokens[t].correction(coding, span) as u32); R]);
        for j in 0..8 / W::CODING.spans {
            let j = span * 4 + j;
            for t in 0..T {
                let x = self.splat_word(tokens[t].word(j));
                for r in 0..R {
                    // SAFETY: `self` proves that the CPU has VNNI.
                    sums[t][r] = unsafe { _mm512_dpbusd_epi32(sums[t][r], weights[r].codes[j], x) };
                }
            }
        }
        sums
    }

    /// That kernel takes a row for each byte, and a band has no more rows than AVX2's vectors have bytes.
    fn decode_bits(self, job: &Job, memory: &mut Memory, out: &mut Sums) {
        Avx2::within(self).decode_bits(job, memory, out);
    }

    fn prefill<W: Format>(self, job: Job, panel: &mut [u8], out: &mut [Sums]) {
        product::prefill::<Self, W, DotTile, 1, 2, { Self::TILE }>(self, job, panel, out);
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle(sums: &mut __m512) {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) * sums, options(nomem, nostack, preserves_flags)) };
}
