//! Q1_0 times one token on NEON, by [tables](super::super::product::one_bit). `tbl` reads two tables at once, so a row
//! has two bytes of a vector, and one instruction adds both picks to its sum.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::BAND;
use super::super::formats::Q1_0;
use super::super::product::one_bit::Tables;
use super::super::product::{Ahead, Job, Sums};
use super::super::simd::{Floats, array, unroll};
use super::neon::{Neon, held, widen};
use super::one_token::Loaded;

const ROWS: usize = 8;

#[inline(always)]
pub fn decode<const LEVEL: u8>(s: Neon<LEVEL>, job: Job, tables: &[Tables], out: &mut Sums) {
    // A row's second byte picks from the second table. An insert reads its register, so two sets take turns.
    let mut indices = [[held(0x1000_1000); 2]; 2];
    for (strip, out) in out.chunks_exact_mut(ROWS).enumerate() {
        let first = job.weights[strip * ROWS * job.stride()..].as_ptr();
        let mut cursors = array!(v in 2 => array!(row in 4 => first.wrapping_add((4 * v + row) * job.stride())));
        let mut ahead = Ahead::new(job, strip * ROWS + BAND, ROWS, 0);
        let mut sums = [s.splat(0.0); 2];
        for tables in tables {
            // SAFETY: the cursors are on the strip's rows, which have a block for each of the tables.
            let blocks = array!(v in 2 => unsafe { Loaded::next::<Q1_0>(&mut cursors[v]) });
            let pairs = transpose(array!(row in ROWS => blocks[row / 4].bytes[0][row % 4]));
            let agreeing = look_up(s, tables, pairs, &mut indices, &mut ahead);
            sums = array!(v in 2 => tables.add(s, agreeing[v], widen(blocks[v].scales), sums[v]));
        }
        for (out, sums) in out.chunks_exact_mut(4).zip(sums) {
            // SAFETY: the chunk is one vector long.
            unsafe { s.store(out.as_mut_ptr(), sums) };
        }
    }
}

/// The sum of each row's 32 picks.
#[inline(always)]
fn look_up<const LEVEL: u8>(
    s: Neon<LEVEL>,
    tables: &Tables,
    pairs: [uint16x8_t; 8],
    indices: &mut [[int32x4_t; 2]; 2],
    ahead: &mut Ahead,
) -> [int32x4_t; 2] {
    // SAFETY: NEON is part of the baseline, and a table is one vector long.
    unsafe {
        let mut sums = [vdupq_n_u16(0); 2];
        unroll!(pair in [0, 1, 2, 3, 4, 5, 6, 7] {
            if pair.is_multiple_of(2) {
                ahead.fetch::<_, Q1_0>(s, pair / 2);
            }
            let indices = &mut indices[pair % 2];
            insert_nibbles(indices, pairs[pair]);
            let four = array!(nibble in 4 => vld1q_u8(tables.agreeing[4 * pair + nibble].as_ptr()));
            for half in 0..2 {
                let picks = vqtbl2q_u8(uint8x16x2_t(four[half], four[2 + half]), vreinterpretq_u8_s32(indices[half]));
                sums[half] = vpadalq_u8(sums[half], picks);
            }
        });
        let [low, high] = sums;
        [vaddl_u16(vget_low_u16(low), vget_low_u16(high)), vaddl_high_u16(low, high)].map(|v| vreinterpretq_s32_u32(v))
    }
}

/// Puts the low and the high nibbles of `bytes` in the low nibbles of the two, whose high ones stay.
#[inline(always)]
fn insert_nibbles([low, high]: &mut [int32x4_t; 2], bytes: uint16x8_t) {
    // SAFETY: baseline instructions that touch only these registers.
    unsafe {
        asm!(
            "bit {:v}.16b, {bytes:v}.16b, {:v}.16b",
            "sri {:v}.16b, {bytes:v}.16b, #4",
            inout(vreg) *low, in(vreg) held(0x0f0f_0f0f), inout(vreg) *high, bytes = in(vreg) bytes,
            options(nomem, nostack, preserves_flags),
        );
    }
}

/// Vector `j` of the result has bytes `2j` and `2j + 1` of every row.
#[inline(always)]
fn transpose(rows: [int32x4_t; 8]) -> [uint16x8_t; 8] {
    // SAFETY: NEON is part of the baseline.
    unsafe {
        let mut pairs = array!(row in 8 => vreinterpretq_u16_s32(rows[row]));
        for _ in 0..3 {
            pairs = array!(j in 8 => {
                let (a, b) = (pairs[j / 2], pairs[j / 2 + 4]);
                if j % 2 == 0 { vzip1q_u16(a, b) } else { vzip2q_u16(a, b) }
            });
        }
        pairs
    }
}
