//! The steps that the types with a codebook share. An entry and its signs become nibbles, which pick the codes.

use std::marker::PhantomData;

use super::super::simd::{Integers, NO_BYTE, array, unroll};
use super::{Blocks, Format, through};
use crate::quant::Codebook;

/// The sixteen bytes at each of `places`.
#[inline(always)]
pub fn words<S: Integers, const N: usize>(s: S, b: impl Blocks<S>, places: [usize; N]) -> [[S::I; 4]; N] {
    let mut words = [[s.splat_word(0); 4]; N];
    unroll!(n in [0, 1, 2, 3, 4, 5, 6] {
        if const { n < N } {
            words[n % N] = b.words(places[n % N]);
        }
    });
    words
}

/// Which entries a block has: for each group `PAIRS` words, with a number in each half. All are stored before the first
/// is looked up, since a core is slow to load parts of a vector that it has only just stored.
pub struct Entries<S: Integers, W, const PAIRS: usize> {
    s: S,
    numbers: [[S::I; PAIRS]; 8],
    format: PhantomData<W>,
}

impl<S: Integers, W: Format, const PAIRS: usize> Entries<S, W, PAIRS> {
    const BOOK: Codebook = Codebook::of(W::KIND).expect("a type with a codebook");

    #[inline(always)]
    pub fn new(s: S) -> Self {
        Entries { s, numbers: [[s.splat_word(0); PAIRS]; 8], format: PhantomData }
    }

    /// Sets the numbers of group `g`, from as many low bits as they have.
    #[inline(always)]
    pub fn number(&mut self, g: usize, pairs: [S::I; PAIRS]) {
        let mask = self.s.splat_word((Self::BOOK.entries.len() as u32 - 1) * 0x1_0001);
        self.numbers[g] = array!(pair in PAIRS => self.s.and(pairs[pair], mask));
    }

    /// `signs` has those of eight weights in each byte of a vector.
    #[inline(always)]
    pub fn codes(&self, g: usize, signs: [S::I; 4]) -> [S::I; 8] {
        let s = self.s;
        let mut found = [[s.splat_word(0); 2]; 4];
        unroll!(pair in [0, 1, 2, 3] {
            if const { pair < PAIRS } {
                // SAFETY: the mask left no number above the last entry's.
                found[pair] = unsafe { s.look_up(Self::BOOK.entries, &self.numbers[g][pair % PAIRS]) };
            }
        });
        let found = found.as_flattened();
        let nibbles = array!(e in 4 => {
            let entry = if PAIRS == 2 { found[e] } else { s.or(found[2 * e], s.shift_left(found[2 * e + 1], 4)) };
            // Each nibble keeps its own sign, and the addition carries that to its top bit.
            let carried = s.add_bytes(s.and(signs[e], s.splat_word(0x8844_2211)), s.splat_word(0x0044_6677));
            s.or(entry, s.and(carried, s.splat_byte(0x88)))
        });
        let values = const { signed(Self::BOOK.magnitudes) };
        through::<S, W>(s, values, array!(j in 8 => s.field(nibbles[j / 2], j % 2 * 4, 4)))
    }
}

/// The first or the second two bytes of each word, a half each.
#[inline(always)]
pub fn two_bytes<S: Integers>(s: S, words: S::I, pair: usize) -> S::I {
    s.pick_bytes(words, [2 * pair as u8, NO_BYTE, 2 * pair as u8 + 1, NO_BYTE])
}

/// A byte with `width` further bits for each number of a group.
#[derive(Clone, Copy)]
pub struct HighBits<S: Integers> {
    s: S,
    twice: S::I,
    width: usize,
}

impl<S: Integers> HighBits<S> {
    #[inline(always)]
    pub fn new(s: S, words: S::I, index: usize, width: usize) -> Self {
        let byte = s.and(s.shift_right(words, 8 * index), s.splat_word(0xff));
        HighBits { s, twice: s.or(s.shift_left(byte, 8), s.shift_left(byte, 24 - width)), width }
    }

    /// Those of a pair of numbers, from bit 8 of each half on.
    #[inline(always)]
    pub fn of(self, pair: usize) -> S::I {
        self.s.and(self.s.shift_right(self.twice, 2 * self.width * pair), self.s.splat_word(0xff00_ff00))
    }
}

/// Each byte of signs, in all the bytes of a word.
#[inline(always)]
pub fn signs_of_bytes<S: Integers>(s: S, bytes: S::I) -> [S::I; 4] {
    array!(byte in 4 => s.place_byte(bytes, byte, [true; 4]))
}

/// The same from four fields of seven bits.
#[inline(always)]
pub fn signs_of_word<S: Integers>(s: S, words: S::I) -> [S::I; 4] {
    let halves = s.or(s.and(words, s.splat_word(0x3fff)), s.and(s.shift_left(words, 2), s.splat_word(0x3fff_0000)));
    let odd = s.and(s.shift_left(halves, 1), s.splat_word(0x7f00_7f00));
    signs_of_bytes(s, made_even(s, s.or(s.and(halves, s.splat_word(0x007f_007f)), odd)))
}

/// The same from the top seven bits of each half.
#[inline(always)]
pub fn signs_of_halves<S: Integers>(s: S, early: S::I, late: S::I) -> [S::I; 4] {
    let early = s.and(s.shift_right(early, 9), s.splat_word(0x007f_007f));
    let late = s.and(s.shift_right(late, 1), s.splat_word(0x7f00_7f00));
    let [first, third, second, fourth] = signs_of_bytes(s, made_even(s, s.or(early, late)));
    [first, second, third, fourth]
}

/// Sets the top bit of the bytes that have an odd number of others.
#[inline(always)]
fn made_even<S: Integers>(s: S, bytes: S::I) -> S::I {
    let odd = s.splat_bytes([0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0]);
    s.add_bytes(s.add_bytes(bytes, s.shuffle(odd, s.field(bytes, 0, 4))), s.shuffle(odd, s.field(bytes, 4, 4)))
}

/// `unit * (2n + 1)`, where `n` is the nibble at bit `from`. Nothing is rounded.
#[inline(always)]
pub fn odd_scale<S: Integers>(s: S, unit: S::F, words: S::I, from: usize) -> S::F {
    s.fma(s.to_float(s.and(s.shift_right(words, from), s.splat_word(15))), s.add(unit, unit), unit)
}

const fn signed(magnitudes: [u8; 8]) -> [i8; 16] {
    let mut values = [0; 16];
    let mut i = 0;
    while i < 8 {
        values[i] = magnitudes[i] as i8;
        values[8 + i] = -values[i];
        i += 1;
    }
    values
}
