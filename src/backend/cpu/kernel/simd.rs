//! The primitives that an instruction set supplies. Every kernel is written once, on these.
//!
//! A value of an implementing type is a token: it can only be made on a CPU that has the
//! instructions, so the methods are safe unless they take a pointer.

use super::CoarseGroup;
use super::coded::Scoring;
use super::formats::{Coding, Format, Unpacked};
use super::product::{self, DotTile, Job, Memory, Sums};
use super::{BLOCK, Quantised, Scaling};
use crate::quant::Type;

/// An index that picks a zero.
pub const NO_BYTE: u8 = 0x80;

/// Repeats the body with `$i` set to each number, so that shifts and offsets become constants.
macro_rules! unroll {
    ($i:ident in [$($n:literal),*] $body:block) => {$({
        #[allow(non_upper_case_globals)]
        const $i: usize = $n;
        $body
    })*};
}
pub(super) use unroll;

/// `std::array::from_fn` that is sure to inline, and so to be compiled for the caller's instructions.
macro_rules! array {
    ($i:ident in $n:expr => $value:expr) => {{
        let mut items = [std::mem::MaybeUninit::uninit(); $n];
        let mut $i = 0;
        while $i < $n {
            items[$i] = std::mem::MaybeUninit::new($value);
            $i += 1;
        }
        #[allow(unused_unsafe)]
        // SAFETY: the loop wrote every item.
        let items = unsafe { $crate::backend::cpu::kernel::simd::written(items) };
        items
    }};
}
pub(super) use array;

/// # Safety
/// Every item must have been written.
#[inline(always)]
pub unsafe fn written<T: Copy, const N: usize>(items: [std::mem::MaybeUninit<T>; N]) -> [T; N] {
    // SAFETY: the caller's promise; both arrays have the same layout.
    unsafe { *(&raw const items).cast() }
}

/// Has `values` stored before this point and loaded after it, which leaves the registers to something else.
#[inline(always)]
pub fn in_memory<T>(values: &mut T) -> &mut T {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", in(reg) &raw mut *values, options(nostack, preserves_flags)) };
    values
}

pub trait Floats: Copy + Send + Sync + 'static {
    const LANES: usize;
    const REGISTERS: usize;
    /// Tokens that the prefill kernel takes at once.
    const TILE: usize;
    type F: Copy;

    /// Runs `work`, which must be `#[inline(always)]`, in a function compiled for this instruction set.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    /// Loads and stores need `LANES` valid values behind the pointer, at any alignment.
    unsafe fn load(self, from: *const f32) -> Self::F;
    unsafe fn load_f16(self, from: *const u16) -> Self::F;
    unsafe fn load_bf16(self, from: *const u16) -> Self::F;
    unsafe fn load_i8(self, from: *const i8) -> Self::F;
    unsafe fn store(self, to: *mut f32, value: Self::F);
    unsafe fn store_f16(self, to: *mut u16, value: Self::F);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `max` and `min` give NaN where `b` is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Moves each lane's low bits into the exponent field.
    fn low_bits_as_exponent(self, a: Self::F) -> Self::F;
    fn sum(self, a: Self::F) -> f32;
    fn largest(self, a: Self::F) -> f32;
    /// A hint, so any address will do.
    fn prefetch(self, at: *const u8, offset: usize);

    /// One band of a quantised matrix times the activations.
    fn quantised_product(self, job: &Job, memory: &mut Memory, out: &mut [Sums]);

    /// One band of the head's coarse copy times one token.
    fn coarse_band(self, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums);

    /// Adds to each query's scores its products with a block of Q8_0 keys.
    fn score_codes(self, scoring: Scoring, scores: &mut [[f32; BLOCK]]);

    /// Puts one group of a tile in the order that this instruction set's kernel reads.
    #[inline(always)]
    fn arrange(self, _scaling: Scaling, _tile: &mut [Quantised]) {}
}

/// Integer vectors, as bytes or as 32-bit words. Word `i` belongs to weight row `i` unless said otherwise.
pub trait Integers: Floats {
    /// The dot product takes unsigned weights, as on x86, rather than signed ones.
    const UNSIGNED: bool;
    type I: Copy;

    fn splat_word(self, value: u32) -> Self::I;
    /// 16 bytes of each of `LANES` rows: vector `j` holds rows `j`, `j + 4`, and so on.
    unsafe fn load_rows(self, first: *const u8, stride: usize) -> [Self::I; 4];
    /// Turns the result of `load_rows` so that vector `j` holds word `j` of every row.
    fn transpose(self, rows: [Self::I; 4]) -> [Self::I; 4];
    /// One f16 of each of `LANES` rows.
    unsafe fn gather_f16(self, first: *const u8, stride: usize) -> Self::F;
    /// The two f16 of each word.
    fn halves(self, words: Self::I) -> [Self::F; 2];
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_bytes(self, a: Self::I, b: Self::I) -> Self::I;
    /// Sets `flag`, so far clear, in those bytes where `bits` has the single bit of the same byte of `test`.
    fn set_where(self, bytes: Self::I, flag: u8, bits: Self::I, test: u32) -> Self::I;
    fn shift_left(self, words: Self::I, bits: usize) -> Self::I;
    fn shift_right(self, words: Self::I, bits: usize) -> Self::I;
    fn splat_bytes(self, bytes: [u8; 16]) -> Self::I;
    fn first_bytes(self, bytes: Self::I) -> [u8; 16];
    /// Picks bytes within each 16; an index from 0x80 up gives zero.
    fn shuffle(self, bytes: Self::I, indices: Self::I) -> Self::I;
    /// The codes of 1 in those bytes where `bits` has the single bit of the same byte of `test`, and of -1 elsewhere.
    /// Unsigned ones have an offset of 1.
    fn units(self, bits: Self::I, test: u32) -> Self::I;
    /// The four two-bit fields of each word's byte `index`, a byte each.
    fn crumbs(self, words: Self::I, index: usize) -> Self::I;
    /// The entries at the low half of each word, and those at its high half. All must be in the table.
    unsafe fn look_up(self, table: &[u32], halves: &Self::I) -> [Self::I; 2];
    fn to_float(self, words: Self::I) -> Self::F;
    /// The same bits as the other type.
    fn float_bits(self, floats: Self::F) -> Self::I;
    fn bits_as_float(self, words: Self::I) -> Self::F;
    /// Byte `index` of each word, as a scale for `multiply_add` and `add_scaled`.
    fn integer_scale(self, words: Self::I, index: usize, signed: bool) -> Self::I;
    /// `words * scales + totals`, where `scales` has the bits of such a scale.
    fn multiply_add(self, words: Self::I, scales: Self::F, totals: Self::I) -> Self::I;

    /// For each token and each vector of rows, the exact sums of `(code - offset) * activation` over one span.
    fn dot<W: Format, const R: usize, const T: usize>(
        self,
        coding: Coding,
        span: usize,
        weights: &[Unpacked<Self>; R],
        tokens: &[Quantised; T],
    ) -> [[Self::I; R]; T];

    /// Adds to `totals` what `dot` gives for each span of a group, times the span's integer scale.
    #[inline(always)]
    fn add_scaled<W: Format, const R: usize, const T: usize>(
        self,
        coding: Coding,
        weights: &[Unpacked<Self>; R],
        tokens: &[Quantised; T],
        totals: &mut [[Self::I; R]; T],
    ) {
        unroll!(span in [0, 1] {
            if const { span < W::CODING.spans } {
                let dots = self.dot::<W, R, T>(coding, span, weights, tokens);
                for t in 0..T {
                    for r in 0..R {
                        let scales = if const { matches!(W::KIND, Type::Q1_0) } {
                            // As a constant, this spares AVX-512 its slow multiplication.
                            self.bits_as_float(self.integer_scale(self.splat_word(1), 0, false))
                        } else {
                            weights[r].scales[span]
                        };
                        totals[t][r] = self.multiply_add(dots[t][r], scales, totals[t][r]);
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn splat_byte(self, value: u8) -> Self::I {
        self.splat_word(u32::from(value) * 0x0101_0101)
    }

    /// Copies each word's byte `index` to the word's `places`, and clears the others.
    #[inline(always)]
    fn place_byte(self, words: Self::I, index: usize, places: [bool; 4]) -> Self::I {
        self.pick_bytes(words, array!(i in 4 => if places[i] { index as u8 } else { NO_BYTE }))
    }

    /// Makes each word of the bytes that it has at `indices`.
    #[inline(always)]
    fn pick_bytes(self, words: Self::I, indices: [u8; 4]) -> Self::I {
        let first = u32::from_le_bytes(indices);
        let indices = array!(word in 4 => first + 0x0404_0404 * word as u32);
        self.shuffle(words, self.splat_bytes(bytemuck::cast(indices)))
    }

    /// `width` bits of each byte, from bit `from` up.
    #[inline(always)]
    fn field(self, bytes: Self::I, from: usize, width: usize) -> Self::I {
        self.and(self.shift_right(bytes, from), self.splat_byte((1 << width) - 1))
    }

    /// Two fields, each given as for `field`, with the second above the first. The first has 2 or 4 bits.
    #[inline(always)]
    fn join(self, low: (Self::I, usize, usize), high: (Self::I, usize, usize)) -> Self::I {
        self.or(self.field(low.0, low.1, low.2), self.shift_left(self.field(high.0, high.1, high.2), low.2))
    }

    /// Finishes `sums` before the work after it, which the compiler would otherwise be free to move up.
    fn settle(self, sums: &mut Self::F);

    #[inline(always)]
    fn settle_words(self, totals: &mut Self::I) {
        let mut bits = self.bits_as_float(*totals);
        self.settle(&mut bits);
        *totals = self.float_bits(bits);
    }

    /// The prefill kernel, with this instruction set's register tile.
    fn prefill<W: Format>(self, job: Job, panel: &mut [u8], out: &mut [Sums]);

    /// The kernel for a single token.
    #[inline(always)]
    fn decode_one<W: Format>(self, job: Job, out: &mut Sums) {
        product::decode::<Self, W>(self, job, out);
    }

    /// The same for Q1_0.
    fn decode_bits(self, job: &Job, memory: &mut Memory, out: &mut Sums);

    /// The kernel for a few tokens.
    #[inline(always)]
    fn few<W: Format>(self, job: Job, out: &mut [Sums]) {
        product::few::<Self, W, DotTile>(self, job, out);
    }
}
