//! The product of Q1_0 and one token, where unpacking would cost more than reading does.
//!
//! One bit of each byte of a word comes out in a step or two, but those weights lie eight apart. So it is the
//! activations that are put in that order, once for the whole band.

use super::super::formats::{Blocks, Coding, Format, Q1_0, Q4_0, Unpacked};
use super::super::simd::{Integers, array, unroll};
use super::super::{BAND, Quantised};
use super::{Ahead, Job, Sums};

#[inline(always)]
pub fn decode<S: Integers>(s: S, job: Job, out: &mut Sums) {
    let coding = Coding { offset: 0, ..Q4_0::CODING };
    let mut ahead = Ahead::new(job, BAND, S::LANES, 0);
    *out = [0.0; BAND];
    for (block, tokens) in job.activations[..job.groups].as_chunks::<4>().0.iter().enumerate() {
        let totals = array!(g in 4 => tokens[g].correction(Q1_0::CODING, 0) as f32);
        let tokens = array!(g in 4 => Quantised { codes: s.by_bit(&tokens[g].codes), ..tokens[g] });
        for (v, out) in out.chunks_exact_mut(S::LANES).enumerate() {
            // SAFETY: `BAND` is whole vectors, and there is a block for each chunk of activations.
            let blocks = unsafe { job.blocks::<S, Q1_0>(s, v * S::LANES, block) };
            // SAFETY: the chunk has `LANES` values.
            let mut sums = unsafe { s.load(out.as_ptr()) };
            let d = blocks.half(0);
            let words = blocks.bytes(2);
            unroll!(g in [0, 1, 2, 3] {
                ahead.fetch::<S, Q1_0>(s, g);
                let bits = [Unpacked { codes: array!(k in 8 => s.bit(words[g], k)), scales: [d; 2], minimums: [d; 2] }];
                let [[set]] = s.dot::<Q4_0, 1, 1>(coding, 0, &bits, std::array::from_ref(&tokens[g]));
                // Twice the activations whose bit is set, less all of them. Nothing is rounded.
                let dot = s.fma(s.to_float(set), s.splat(if S::UNSIGNED { 2.0 } else { -2.0 }), s.splat(totals[g]));
                sums = s.fma(s.mul(dot, s.splat(tokens[g].scale)), d, sums);
            });
            // SAFETY: as for the load.
            unsafe { s.store(out.as_mut_ptr(), sums) };
        }
    }
}
