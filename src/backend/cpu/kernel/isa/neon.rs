//! NEON. Its three levels share everything but their integer dot products.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::super::coarse::{self, CoarseGroup};
use super::super::coded::Scoring;
use super::super::formats::{Coding, Format, Unpacked};
use super::super::product::{self, DotTile, Job, Memory, Sums};
use super::super::simd::{Floats, Integers, array};
use super::super::{BLOCK, Kernels, Quantised, Scaling};
use super::sme::{self, Sme};
use super::{dotprod, i8mm, neon_bits, one_token};

pub const PLAIN: u8 = 0;
pub const DOTPROD: u8 = 1;
pub const I8MM: u8 = 2;

#[derive(Clone, Copy)]
pub struct Neon<const LEVEL: u8>(Sme);

pub fn detect<const LEVEL: u8>() -> Option<&'static dyn Kernels> {
    let found = (LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod"))
        && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"));
    found.then_some(&Neon::<LEVEL>(Sme::Never))
}

pub fn detect_sme<const ALWAYS: bool>() -> Option<&'static dyn Kernels> {
    detect::<I8MM>()?;
    sme::works().then_some(if ALWAYS { &Neon::<I8MM>(Sme::Always) } else { &Neon::<I8MM>(Sme::WhereFaster) })
}

impl<const LEVEL: u8> Floats for Neon<LEVEL> {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const TILE: usize = 4;
    type F = float32x4_t;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn plain<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has the features of its level.
        unsafe {
            if const { LEVEL == I8MM } {
                with_i8mm(work)
            } else if const { LEVEL == DOTPROD } {
                with_dotprod(work)
            } else {
                plain(work)
            }
        }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        #[unsafe] fn load(from: *const f32) -> float32x4_t = vld1q_f32(from);
        #[unsafe] fn load_f16(from: *const u16) -> float32x4_t = widen(vld1_u16(from));
        #[unsafe] fn load_bf16(from: *const u16) -> float32x4_t =
            vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
        #[unsafe] fn load_i8(from: *const i8) -> float32x4_t = {
            // Each byte goes to the top of a word, which converts as a fixed-point number.
            const TOPS: [u32; 4] = [0x00ff_ffff, 0x01ff_ffff, 0x02ff_ffff, 0x03ff_ffff];
            let floats;
            asm!(
                "tbl {floats:v}.16b, {{{bytes:v}.16b}}, {tops:v}.16b",
                "scvtf {floats:v}.4s, {floats:v}.4s, #24",
                floats = lateout(vreg) floats, bytes = in(vreg) from.cast::<f32>().read_unaligned(),
                tops = in(vreg) vld1q_u32(TOPS.as_ptr()), options(pure, nomem, nostack),
            );
            floats
        };
        #[unsafe] fn store(to: *mut f32, value: float32x4_t) = vst1q_f32(to, value);
        #[unsafe] fn store_f16(to: *mut u16, value: float32x4_t) = {
            let halves;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) value, options(pure, nomem, nostack));
            vst1_u16(to, halves)
        };
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn fma(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        fn low_bits_as_exponent(a: float32x4_t) -> float32x4_t =
            vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
        fn sum(a: float32x4_t) -> f32 = vaddvq_f32(a);
        fn largest(a: float32x4_t) -> f32 = vmaxvq_f32(a);
        fn prefetch(at: *const u8, offset: usize) = prefetch(at, offset);
    }

    #[rustfmt::skip]
    fn coarse_band(self, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums) {
        self.enter(#[inline(always)] || coarse::product::<Self, 8>(self, groups, token, out));
    }

    #[rustfmt::skip]
    fn score_codes(self, scoring: Scoring, scores: &mut [[f32; BLOCK]]) {
        self.enter(#[inline(always)] || scoring.run(self, scores));
    }

    fn quantised_product(self, job: &Job, memory: &mut Memory, out: &mut [Sums]) {
        // SAFETY: only `detect_sme` makes a token that uses the unit.
        let is_done = LEVEL == I8MM && unsafe { sme::multiply(Neon(self.0), self.0, job, memory, out) };
        if !is_done {
            product::run(self, job, memory, out);
        }
    }

    #[inline(always)]
    fn arrange(self, scaling: Scaling, tile: &mut [Quantised]) {
        if const { LEVEL == I8MM } {
            i8mm::pair_tokens(scaling, tile);
        }
    }
}

impl<const LEVEL: u8> Integers for Neon<LEVEL> {
    const UNSIGNED: bool = false;
    type I = int32x4_t;

    intrinsics! {
        fn splat_word(value: u32) -> int32x4_t = vdupq_n_s32(value as i32);
        #[unsafe] fn load_rows(first: *const u8, stride: usize) -> [int32x4_t; 4] =
            array!(row in 4 => as_words(vld1q_u8(first.add(row * stride))));
        fn transpose(v: [int32x4_t; 4]) -> [int32x4_t; 4] = {
            let (a, b) = (vzip1q_s32(v[0], v[2]), vzip1q_s32(v[1], v[3]));
            let (c, d) = (vzip2q_s32(v[0], v[2]), vzip2q_s32(v[1], v[3]));
            [vzip1q_s32(a, b), vzip2q_s32(a, b), vzip1q_s32(c, d), vzip2q_s32(c, d)]
        };
        #[unsafe] fn gather_f16(first: *const u8, stride: usize) -> float32x4_t = {
            let halves;
            asm!(
                "ld1 {{{v:v}.h}}[0], [{at}], {stride}",
                "ld1 {{{v:v}.h}}[1], [{at}], {stride}",
                "ld1 {{{v:v}.h}}[2], [{at}], {stride}",
                "ld1 {{{v:v}.h}}[3], [{at}]",
                v = inout(vreg) vdup_n_u16(0) => halves, at = inout(reg) first => _, stride = in(reg) stride,
                options(pure, readonly, nostack),
            );
            widen(halves)
        };
        fn halves(words: int32x4_t) -> [float32x4_t; 2] =
            [widen(vmovn_u32(vreinterpretq_u32_s32(words))), widen(vshrn_n_u32(vreinterpretq_u32_s32(words), 16))];
        fn settle(sums: &mut float32x4_t) =
            asm!("/* {:v} */", inout(vreg) *sums, options(nomem, nostack, preserves_flags));
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        fn add_bytes(a: int32x4_t, b: int32x4_t) -> int32x4_t = as_words(vaddq_u8(as_bytes(a), as_bytes(b)));
        fn set_where(bytes: int32x4_t, flag: u8, bits: int32x4_t, test: u32) -> int32x4_t = {
            let mut result = bytes;
            asm!(
                "cmtst {set:v}.16b, {:v}.16b, {:v}.16b",
                "bit {result:v}.16b, {set:v}.16b, {:v}.16b",
                in(vreg) bits, in(vreg) held(test as i32), in(vreg) held(0x0101_0101 * i32::from(flag)),
                set = out(vreg) _, result = inout(vreg) result, options(pure, nomem, nostack),
            );
            result
        };
        fn shift_left(words: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(words, vdupq_n_s32(bits as i32));
        fn shift_right(words: int32x4_t, bits: usize) -> int32x4_t =
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(words), vdupq_n_s32(-(bits as i32))));
        fn splat_bytes(bytes: [u8; 16]) -> int32x4_t = as_words(vld1q_u8(bytes.as_ptr()));
        fn first_bytes(bytes: int32x4_t) -> [u8; 16] = std::mem::transmute::<int32x4_t, _>(bytes);
        fn shuffle(bytes: int32x4_t, indices: int32x4_t) -> int32x4_t =
            as_words(vqtbl1q_u8(as_bytes(bytes), as_bytes(indices)));
        fn to_float(words: int32x4_t) -> float32x4_t = vcvtq_f32_s32(words);
        fn float_bits(floats: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(floats);
        fn bits_as_float(words: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(words);
        fn multiply_add(words: int32x4_t, scales: float32x4_t, totals: int32x4_t) -> int32x4_t = {
            // In assembly, because the compiler regroups a block's sums into multiplications and additions.
            let mut result = totals;
            asm!(
                "mla {:v}.4s, {:v}.4s, {:v}.4s", inout(vreg) result, in(vreg) words, in(vreg) scales,
                options(pure, nomem, nostack),
            );
            result
        };

        // Bytes shift on their own here, and a shift can insert, which saves most masks.
        fn field(bytes: int32x4_t, from: usize, width: usize) -> int32x4_t = {
            let shifted = shift_bytes(bytes, from as i8);
            as_words(if from + width == 8 { shifted } else { vandq_u8(shifted, vdupq_n_u8((1 << width) - 1)) })
        };
        fn join(low: (int32x4_t, usize, usize), high: (int32x4_t, usize, usize)) -> int32x4_t = {
            let ((low, from, bits), (high, high_from, width)) = (low, high);
            let low = shift_bytes(low, from as i8);
            as_words(if from + bits == 8 {
                let high = shift_bytes(high, high_from as i8 - bits as i8);
                vaddq_u8(vandq_u8(high, as_bytes(held(0x0101_0101 * (((1 << width) - 1) << bits)))), low)
            } else {
                let high = shift_bytes(high, high_from as i8);
                let both = if bits == 2 { vsliq_n_u8(low, high, 2) } else { vsliq_n_u8(low, high, 4) };
                let mask = as_bytes(held(0x0101_0101 * ((1 << (bits + width)) - 1)));
                if high_from + width == 8 { both } else { vandq_u8(both, mask) }
            })
        };
    }

    #[inline(always)]
    fn units(self, bits: int32x4_t, test: u32) -> int32x4_t {
        let codes;
        // SAFETY: baseline instructions that touch only these registers.
        unsafe {
            asm!(
                "cmtst {codes:v}.16b, {:v}.16b, {:v}.16b",
                "bsl {codes:v}.16b, {:v}.16b, {:v}.16b",
                in(vreg) bits, in(vreg) held(test as i32), in(vreg) held(0x0101_0101), in(vreg) held(-1),
                codes = out(vreg) codes, options(pure, nomem, nostack),
            );
        }
        codes
    }

    #[inline(always)]
    fn crumbs(self, words: int32x4_t, index: usize) -> int32x4_t {
        let shifts = held(i32::from_le_bytes([0, -2i8 as u8, -4i8 as u8, -6i8 as u8]));
        let bytes = as_bytes(self.place_byte(words, index, [true; 4]));
        // SAFETY: NEON is part of the baseline.
        self.field(as_words(unsafe { vshlq_u8(bytes, vreinterpretq_s8_s32(shifts)) }), 0, 2)
    }

    #[inline(always)]
    unsafe fn look_up(self, table: &[u32], halves: &int32x4_t) -> [int32x4_t; 2] {
        // SAFETY: all three types are 16 plain bytes, and the caller vouches for the indices.
        unsafe {
            let halves = &*(&raw const *halves).cast::<[[u16; 2]; 4]>();
            array!(half in 2 => {
                let entries = array!(row in 4 => *table.get_unchecked(usize::from(halves[row][half])));
                std::mem::transmute::<[u32; 4], int32x4_t>(entries)
            })
        }
    }

    #[inline(always)]
    fn integer_scale(self, words: int32x4_t, index: usize, signed: bool) -> int32x4_t {
        if signed {
            // SAFETY: NEON is part of the baseline.
            unsafe { vshrq_n_s32(self.shift_left(words, 24 - 8 * index), 24) }
        } else {
            self.place_byte(words, index, [true, false, false, false])
        }
    }

    #[inline(always)]
    fn dot<W: Format, const R: usize, const T: usize>(
        self,
        coding: Coding,
        span: usize,
        weights: &[Unpacked<Self>; R],
        tokens: &[Quantised; T],
    ) -> [[int32x4_t; R]; T] {
        array!(t in T => array!(r in R => {
            let start = self.splat_word(tokens[t].correction(coding, span) as u32);
            if const { LEVEL >= DOTPROD } {
                // SAFETY: `self` proves that the CPU has the dot product.
                unsafe { dotprod::dot::<W>(start, span, &weights[r].codes, &tokens[t]) }
            } else {
                widening_dot::<W>(start, span, &weights[r].codes, &tokens[t])
            }
        }))
    }

    #[rustfmt::skip]
    fn decode_bits(self, job: &Job, memory: &mut Memory, out: &mut Sums) {
        self.enter(#[inline(always)] || neon_bits::decode(self, *job, memory.tables.of(self, *job), out));
    }

    fn prefill<W: Format>(self, job: Job, panel: &mut [u8], out: &mut [Sums]) {
        if const { LEVEL == I8MM } {
            product::prefill::<Self, W, i8mm::MatrixTile, 2, 1, 4>(self, job, panel, out);
        } else {
            product::prefill::<Self, W, DotTile, 2, 1, 4>(self, job, panel, out);
        }
    }

    #[inline(always)]
    fn decode_one<W: Format>(self, job: Job, out: &mut Sums) {
        if const { LEVEL >= DOTPROD && W::ANY_ORDER } {
            one_token::decode_one::<LEVEL, W>(self, job, out);
        } else {
            product::decode::<Self, W>(self, job, out);
        }
    }

    #[inline(always)]
    fn few<W: Format>(self, job: Job, out: &mut [Sums]) {
        if const { LEVEL == I8MM } {
            product::few::<Self, W, i8mm::MatrixTile>(self, job, out);
        } else {
            product::few::<Self, W, DotTile>(self, job, out);
        }
    }
}

/// The dot product of ARMv8.0: products add up in 16 bits for as long as they cannot overflow.
#[inline(always)]
fn widening_dot<W: Format>(start: int32x4_t, span: usize, codes: &[int32x4_t; 8], token: &Quantised) -> int32x4_t {
    let words = 8 / W::CODING.spans;
    let run = (256 >> W::CODING.bits).clamp(2, words);
    // SAFETY: NEON is part of the baseline.
    unsafe {
        let mut wide = [vdupq_n_s32(0); 2];
        for first in 0..words / run {
            let mut narrow = [vdupq_n_s16(0); 2];
            for j in 0..run {
                let j = span * words + first * run + j;
                let (w, x) = (vreinterpretq_s8_s32(codes[j]), vreinterpretq_s8_u32(vdupq_n_u32(token.word(j))));
                narrow = [vmlal_s8(narrow[0], vget_low_s8(w), vget_low_s8(x)), vmlal_high_s8(narrow[1], w, x)];
            }
            wide = [vpadalq_s16(wide[0], narrow[0]), vpadalq_s16(wide[1], narrow[1])];
        }
        vaddq_s32(start, vpaddq_s32(wide[0], wide[1]))
    }
}

/// The f16 intrinsics are not stable.
#[inline(always)]
pub fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: a baseline instruction that touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

/// Small constant offsets go into the instruction.
#[inline(always)]
fn prefetch(at: *const u8, offset: usize) {
    macro_rules! at_offsets {
        ($($known:literal)*) => {
            match offset {
                $($known => asm!(
                    "prfm pldl1keep, [{}, {}]", in(reg) at.addr(), const $known,
                    options(nomem, nostack, preserves_flags),
                ),)*
                _ => asm!(
                    "prfm pldl1keep, [{}, {}]", in(reg) at.addr(), in(reg) offset,
                    options(nomem, nostack, preserves_flags),
                ),
            }
        };
    }
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe { at_offsets!(0 64 128 192 256 320 384 448 512 576 640 704 768 832) }
}

/// A constant that stays in its register: one that the compiler knows, it makes anew for every use.
#[inline(always)]
pub fn held(word: i32) -> int32x4_t {
    // SAFETY: NEON is part of the baseline, and the assembly has no instruction.
    unsafe {
        let mut words = vdupq_n_s32(word);
        asm!("/* {:v} */", inout(vreg) words, options(pure, nomem, nostack));
        words
    }
}

#[inline(always)]
fn shift_bytes(bytes: int32x4_t, right: i8) -> uint8x16_t {
    // SAFETY: NEON is part of the baseline.
    if right == 0 { as_bytes(bytes) } else { unsafe { vshlq_u8(as_bytes(bytes), vdupq_n_s8(-right)) } }
}

#[inline(always)]
fn as_bytes(words: int32x4_t) -> uint8x16_t {
    // SAFETY: NEON is part of the baseline.
    unsafe { vreinterpretq_u8_s32(words) }
}

#[inline(always)]
fn as_words(bytes: uint8x16_t) -> int32x4_t {
    // SAFETY: NEON is part of the baseline.
    unsafe { vreinterpretq_s32_u8(bytes) }
}
