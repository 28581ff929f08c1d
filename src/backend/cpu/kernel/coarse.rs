//! A band of the head's coarse copy times one token. The copy is pudu's own, so a lane is a row already.

use super::formats::{Format, Q4_0, Unpacked};
use super::simd::{Integers, array, unroll};
use super::{BAND, Quantised, Sums};
use crate::quant::GROUP;

/// 32 codes of 3 bits for each row: three planes, of four bytes a row. Byte `b` of plane `p` has the codes
/// `8p + b` and `8p + 4 + b` in its low six bits. The top two of the first two planes begin the codes `24 + b` and
/// `28 + b`, and those of the third end them.
pub type CoarseGroup = [[[u8; 4]; BAND]; 3];

/// How far ahead of its reads the kernel fetches.
const AHEAD: usize = 2048;

pub fn pack(codes: &[u8; GROUP], row: usize, group: &mut CoarseGroup) {
    for byte in 0..4 {
        let last = [codes[24 + byte], codes[28 + byte]];
        let tops = [last[0] & 3, last[1] & 3, last[0] >> 2 | last[1] >> 2 << 1];
        for plane in 0..3 {
            group[plane][row][byte] = codes[8 * plane + byte] | codes[8 * plane + 4 + byte] << 3 | tops[plane] << 6;
        }
    }
}

fn code(group: &CoarseGroup, row: usize, index: usize) -> u8 {
    let plane = |plane: usize| group[plane][row][index % 4];
    match index / 4 {
        word @ 0..6 => plane(word / 2) >> (word % 2 * 3) & 7,
        word => plane(word - 6) >> 6 | (plane(2) >> word & 1) << 2,
    }
}

/// Each row's sum of `code * activation`, one value at a time.
pub fn scalar(groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums) {
    *out = [0.0; BAND];
    for (group, x) in groups.iter().zip(token) {
        for row in 0..BAND {
            let dot: i32 = (0..GROUP).map(|index| i32::from(code(group, row, index)) * i32::from(x.codes[index])).sum();
            out[row] = (dot as f32).mul_add(x.scale, out[row]);
        }
    }
}

/// The same bits, on `V` vectors of rows.
#[inline(always)]
pub fn product<S: Integers, const V: usize>(s: S, groups: &[CoarseGroup], token: &[Quantised], out: &mut Sums) {
    const { assert!(V * S::LANES == BAND && size_of::<S::I>() == 4 * S::LANES) };
    let mut coding = Q4_0::CODING;
    coding.offset = 0;
    let unused = [s.splat(0.0); 2];
    let mut sums = [s.splat(0.0); V];
    for (group, x) in groups.iter().zip(token) {
        for line in 0..size_of::<CoarseGroup>() / 64 {
            s.prefetch(group.as_ptr().cast::<u8>().wrapping_add(AHEAD), 64 * line);
        }
        unroll!(v in [0, 1, 2, 3, 4, 5, 6, 7] {
            if const { v < V } {
                let planes = array!(p in 3 => {
                    // SAFETY: a vector has a word for each of its rows, all in the band, and is valid with any bits.
                    unsafe { group[p].as_ptr().add(v * S::LANES).cast::<S::I>().read_unaligned() }
                });
                let codes = array!(word in 8 => match word {
                    0..6 => s.field(planes[word / 2], word % 2 * 3, 3),
                    _ => s.set_where(s.field(planes[word - 6], 6, 2), 4, planes[2], 0x0101_0101 << word),
                });
                let weights = [Unpacked { codes, scales: unused, minimums: unused }];
                let [[dot]] = s.dot::<Q4_0, 1, 1>(coding, 0, &weights, std::array::from_ref(x));
                sums[v] = s.fma(s.to_float(dot), s.splat(x.scale), sums[v]);
            }
        });
    }
    for v in 0..V {
        // SAFETY: the slice has `LANES` values.
        unsafe { s.store(out[v * S::LANES..][..S::LANES].as_mut_ptr(), sums[v]) };
    }
}
