//! Each format's bit layout, written once for every instruction set. `quant::blocks` has the scalar form.

use super::super::simd::{Integers, array, in_memory, unroll};
use super::looked_up::{self, Entries, HighBits, odd_scale, signs_of_bytes, signs_of_halves, signs_of_word, two_bytes};
use super::{Blocks, Coding, Format, Unpacked, Visitor, through};
use crate::quant::{FP4_VALUES, IQ4_VALUES, Type};

macro_rules! first {
    ($first:ident $($other:ident)?) => {
        $first
    };
}

/// `A like B` makes `B` the [`Format::Tiled`] of `A`.
macro_rules! formats {
    ($($name:ident $(like $tiled:ident)?: $coding:expr, |$s:ident, $blocks:ident, $emit:ident| $body:block)*) => {
        $(
            #[allow(non_camel_case_types)]
            pub struct $name;

            impl Format for $name {
                const KIND: Type = Type::$name;
                const CODING: Coding = $coding.of(Self::KIND);
                type Tiled = first!($($tiled)? $name);

                #[inline(always)]
                fn unpack<S: Integers>($s: S, $blocks: impl Blocks<S>, mut $emit: impl FnMut(usize, Unpacked<S>)) $body
            }
        )*

        /// Calls `visitor` with the format of `kind`.
        pub fn visit(kind: Type, visitor: impl Visitor) {
            match kind {
                $(Type::$name => visitor.visit::<$name>(),)*
                Type::F32 | Type::F16 | Type::BF16 => unreachable!("floats have no blocks"),
            }
        }
    };
}

formats! {
    Q4_0: Coding::centred(4, 1), |s, b, emit| {
        emit(0, group(b.nibbles(s, 2), b.half(0), s.splat(0.0)));
    }

    Q4_1: Coding::with_minimums(4, 1), |s, b, emit| {
        emit(0, group(b.nibbles(s, 4), b.half(0), b.half(2)));
    }

    Q5_0: Coding::centred(5, 1), |s, b, emit| {
        emit(0, group(five_bits(s, b, b.words(2)[0], 6), b.half(0), s.splat(0.0)));
    }

    Q5_1: Coding::with_minimums(5, 1), |s, b, emit| {
        let [floats, high, ..] = b.words(0);
        let [d, min] = s.halves(floats);
        emit(0, group(five_bits(s, b, high, 8), d, min));
    }

    Q8_0: Coding::signed(8, 1), |s, b, emit| {
        let (codes, offset) = (b.bytes32(2), s.splat_byte(Self::coding::<S>().offset));
        emit(0, group(array!(j in 8 => s.add_bytes(codes[j], offset)), b.half(0), s.splat(0.0)));
    }

    IQ4_NL like Q8_0: Coding::signed(8, 1), |s, b, emit| {
        emit(0, group(through::<S, Self>(s, IQ4_VALUES, b.nibbles(s, 2)), b.half(0), s.splat(0.0)));
    }

    IQ4_XS like Q8_0: Coding::signed(8, 1), |s, b, emit| {
        let [high, low, ..] = b.words(0);
        let [d, _] = s.halves(high);
        unroll!(g in [0, 1, 2, 3, 4, 5, 6, 7] {
            let scale = s.join((s.shift_right(low, 4 * g), 0, 4), (s.shift_right(high, 16 + 2 * g), 0, 2));
            let scale = scale_byte(s, d, s.add_bytes(scale, s.splat_byte(-32i8 as u8)), 0);
            emit(g, group(through::<S, Self>(s, IQ4_VALUES, b.nibbles(s, 8 + 16 * g)), scale, s.splat(0.0)));
        });
    }

    Q2_K: Coding::with_minimums(2, 2), |s, b, emit| {
        let (d, min, packed) = (b.half(80), s.mul(b.half(82), s.splat(-1.0)), b.words(0));
        unroll!(half in [0, 1] {
            let bytes = b.bytes32(16 + 32 * half);
            unroll!(part in [0, 1, 2, 3] {
                let g = 4 * half + part;
                emit(g, Unpacked {
                    codes: array!(j in 8 => s.field(bytes[j], 2 * part, 2)),
                    scales: span_scales(s, d, s.field(packed[g / 2], 0, 4), g),
                    minimums: span_scales(s, min, s.field(packed[g / 2], 4, 4), g),
                });
            });
        });
    }

    Q3_K: Coding::centred(3, 2), |s, b, emit| {
        let (d, packed, high) = (b.half(108), b.words(92), b.bytes32(0));
        let scales = array!(w in 4 => {
            let scales = s.join((packed[1 + w % 2], w / 2 * 4, 4), (packed[3], 2 * w, 2));
            s.add_bytes(scales, s.splat_byte(-32i8 as u8))
        });
        unroll!(half in [0, 1] {
            let low = b.bytes32(32 + 32 * half);
            unroll!(part in [0, 1, 2, 3] {
                let g = 4 * half + part;
                let codes = array!(j in 8 => s.join((low[j], 2 * part, 2), (high[j], g, 1)));
                emit(g, Unpacked { codes, scales: span_scales(s, d, scales[g / 2], g), minimums: [d; 2] });
            });
        });
    }

    Q4_K: Coding::with_minimums(4, 1), |s, b, emit| {
        let mut scales = six_bit_scales(s, b);
        let scales = in_memory(&mut scales);
        unroll!(pair in [0, 1, 2, 3] {
            let bytes = b.bytes32(16 + 32 * pair);
            unroll!(part in [0, 1] {
                let g = 2 * pair + part;
                let codes = array!(j in 8 => s.field(bytes[j], 4 * part, 4));
                emit(g, group(codes, scales[g][0], scales[g][1]));
            });
        });
    }

    Q5_K: Coding::with_minimums(5, 1), |s, b, emit| {
        let mut scales = six_bit_scales(s, b);
        let (scales, high) = (in_memory(&mut scales), b.bytes32(16));
        unroll!(pair in [0, 1, 2, 3] {
            let low = b.bytes32(48 + 32 * pair);
            unroll!(part in [0, 1] {
                let g = 2 * pair + part;
                let codes = array!(j in 8 => s.join((low[j], 4 * part, 4), (high[j], g, 1)));
                emit(g, group(codes, scales[g][0], scales[g][1]));
            });
        });
    }

    Q6_K: Coding::centred(6, 2), |s, b, emit| {
        let packed = b.words(192);
        let mut scales = [[s.splat(0.0); 2]; 8];
        unroll!(g in [0, 1, 2, 3, 4, 5, 6, 7] {
            scales[g] = array!(span in 2 => s.bits_as_float(s.integer_scale(packed[g / 2], g % 2 * 2 + span, true)));
        });
        let scales = in_memory(&mut scales);
        unroll!(half in [0, 1] {
            let (mut low, mut high) = ([[s.splat_word(0); 8]; 2], b.bytes32(128 + 32 * half));
            unroll!(part in [0, 1, 2, 3] {
                let (g, at, low) = (4 * half + part, 64 * half + 32 * (part % 2), &mut low[part % 2]);
                *low = if part < 2 { b.bytes32(at) } else { b.again(*low, at) };
                if part == 2 {
                    high = b.again(high, 128 + 32 * half);
                }
                let codes = array!(j in 8 => s.join((low[j], part / 2 * 4, 4), (high[j], 2 * part, 2)));
                emit(g, Unpacked { codes, scales: scales[g], minimums: scales[g] });
            });
        });
    }

    MXFP4 like Q5_0: Coding::signed(5, 1), |s, b, emit| {
        let power = s.bits_as_float(s.shift_right(s.shift_left(b.words(0)[0], 24), 1));
        emit(0, group(through::<S, Self>(s, FP4_VALUES, b.nibbles(s, 1)), s.mul(power, s.splat(0.5)), s.splat(0.0)));
    }

    Q1_0: Coding::signed(2, 1).offset_by(1), |s, b, emit| {
        let one = s.bits_as_float(s.integer_scale(s.splat_word(1), 0, false));
        let words = b.bytes(2);
        unroll!(g in [0, 1, 2, 3] {
            let bits = array!(byte in 4 => s.place_byte(words[g], byte, [true; 4]));
            emit(g, group(array!(j in 8 => s.units(bits[j / 2], 0x0804_0201 << (j % 2 * 4))), one, one));
        });
    }

    Q2_0 like Q4_0: Coding::centred(2, 1).offset_by(1), |s, b, emit| {
        let d = b.half(0);
        let words = b.bytes(2);
        unroll!(g in [0, 1] {
            emit(g, group(array!(j in 8 => s.crumbs(words[2 * g + j / 4], j % 4)), d, d));
        });
    }

    IQ2_XXS: Coding::signed(7, 1), |s, b, emit| {
        let unit = s.mul(b.half(0), s.splat(0.125));
        let words = looked_up::words::<S, 4>(s, b, [2, 18, 34, 50]);
        let words = words.as_flattened();
        let mut entries = Entries::<S, Self, 2>::new(s);
        for g in 0..8 {
            entries.number(g, array!(pair in 2 => two_bytes(s, words[2 * g], pair)));
        }
        for g in 0..8 {
            let codes = entries.codes(g, signs_of_word(s, words[2 * g + 1]));
            emit(g, group(codes, odd_scale(s, unit, words[2 * g + 1], 28), unit));
        }
    }

    IQ2_XS: Coding::signed(7, 2), |s, b, emit| {
        let unit = s.mul(b.half(0), s.splat(0.125));
        let words = looked_up::words::<S, 5>(s, b, [2, 18, 34, 50, 58]);
        let words = words.as_flattened();
        let mut entries = Entries::<S, Self, 2>::new(s);
        for g in 0..8 {
            entries.number(g, [words[2 * g], words[2 * g + 1]]);
        }
        for g in 0..8 {
            let codes = entries.codes(g, signs_of_halves(s, words[2 * g], words[2 * g + 1]));
            let scales = array!(span in 2 => odd_scale(s, unit, words[18 + g / 4], g % 4 * 8 + 4 * span));
            emit(g, Unpacked { codes, scales, minimums: scales });
        }
    }

    IQ2_S like IQ2_XS: Coding::signed(7, 2), |s, b, emit| {
        let unit = s.mul(b.half(0), s.splat(0.125));
        let words = looked_up::words::<S, 5>(s, b, [2, 18, 34, 50, 66]);
        let words = words.as_flattened();
        let mut entries = Entries::<S, Self, 2>::new(s);
        for g in 0..8 {
            let high = HighBits::new(s, words[16 + g / 4], g % 4, 2);
            entries.number(g, array!(pair in 2 => s.or(two_bytes(s, words[g], pair), high.of(pair))));
        }
        for g in 0..8 {
            let codes = entries.codes(g, signs_of_bytes(s, words[8 + g]));
            let scales = array!(span in 2 => odd_scale(s, unit, words[18 + g / 4], g % 4 * 8 + 4 * span));
            emit(g, Unpacked { codes, scales, minimums: scales });
        }
    }

    IQ3_XXS like IQ2_XXS: Coding::signed(7, 1), |s, b, emit| {
        let unit = s.mul(b.half(0), s.splat(0.25));
        let words = looked_up::words::<S, 6>(s, b, [2, 18, 34, 50, 66, 82]);
        let words = words.as_flattened();
        let mut entries = Entries::<S, Self, 4>::new(s);
        for g in 0..8 {
            entries.number(g, array!(pair in 4 => two_bytes(s, words[2 * g + pair / 2], pair % 2)));
        }
        for g in 0..8 {
            let codes = entries.codes(g, signs_of_word(s, words[16 + g]));
            emit(g, group(codes, odd_scale(s, unit, words[16 + g], 28), unit));
        }
    }

    IQ3_S like Q5_0: Coding::signed(5, 1), |s, b, emit| {
        let unit = b.half(0);
        let words = looked_up::words::<S, 7>(s, b, [2, 18, 34, 50, 66, 82, 94]);
        let words = words.as_flattened();
        let mut entries = Entries::<S, Self, 4>::new(s);
        for g in 0..8 {
            let high = HighBits::new(s, words[16 + g / 4], g % 4, 1);
            entries.number(g, array!(pair in 4 => s.or(two_bytes(s, words[2 * g + pair / 2], pair % 2), high.of(pair))));
        }
        for g in 0..8 {
            // The block's last 16 bytes start with a word that was read before.
            let codes = entries.codes(g, signs_of_bytes(s, words[18 + g + g / 6]));
            emit(g, group(codes, odd_scale(s, unit, words[27], 4 * g), unit));
        }
    }
}

/// A group of one span.
#[inline(always)]
fn group<S: Integers>(codes: [S::I; 8], scale: S::F, minimum: S::F) -> Unpacked<S> {
    Unpacked { codes, scales: [scale; 2], minimums: [minimum; 2] }
}

/// `d` times the signed byte `index` of each word. Scaling `d` by a power of two is exact, and saves a shift.
#[inline(always)]
fn scale_byte<S: Integers>(s: S, d: S::F, words: S::I, index: usize) -> S::F {
    let top = s.place_byte(words, index, [false, false, false, true]);
    s.mul(s.mul(d, s.splat(1.0 / (1 << 24) as f32)), s.to_float(top))
}

/// The two scales of group `g`, from the word that holds those of two groups.
#[inline(always)]
fn span_scales<S: Integers>(s: S, d: S::F, word: S::I, g: usize) -> [S::F; 2] {
    array!(span in 2 => scale_byte(s, d, word, g % 2 * 2 + span))
}

/// The nibbles at `at`, each below its bit of the word `high`.
#[inline(always)]
fn five_bits<S: Integers>(s: S, b: impl Blocks<S>, high: S::I, at: usize) -> [S::I; 8] {
    let (low, mut codes) = (b.nibbles(s, at), [high; 8]);
    unroll!(byte in [0, 1, 2, 3] {
        let bits = s.place_byte(high, byte, [true; 4]);
        codes[2 * byte] = s.set_where(low[2 * byte], 16, bits, 0x0804_0201);
        codes[2 * byte + 1] = s.set_where(low[2 * byte + 1], 16, bits, 0x8040_2010);
    });
    codes
}

/// Each group's integer scale and its minimum, from the header that Q4_K and Q5_K share.
#[inline(always)]
fn six_bit_scales<S: Integers>(s: S, b: impl Blocks<S>) -> [[S::F; 2]; 8] {
    let [floats, scales, minimums, rest] = b.words(0);
    let min = s.mul(s.halves(floats)[1], s.splat(-1.0));
    let scales = [s.field(scales, 0, 6), s.join((rest, 0, 4), (scales, 6, 2))];
    let minimums = [s.field(minimums, 0, 6), s.join((rest, 4, 4), (minimums, 6, 2))];
    let mut all = [[min; 2]; 8];
    unroll!(g in [0, 1, 2, 3, 4, 5, 6, 7] {
        let scale = s.integer_scale(scales[g / 4], g % 4, false);
        all[g] = [s.bits_as_float(scale), scale_byte(s, min, minimums[g / 4], g % 4)];
    });
    all
}
