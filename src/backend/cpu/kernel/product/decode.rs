//! The product for one to four tokens.

use super::super::formats::{Format, Unpacked};
use super::super::simd::{Integers, unroll};
use super::super::{BAND, Quantised};
use super::{Ahead, Job, Sums, add_group, add_span};
use crate::quant::GROUP;

/// For a few tokens, where memory is the limit: blocks are unpacked in registers, straight from the file.
#[inline(always)]
pub fn decode<S: Integers, W: Format, const T: usize>(s: S, job: Job, out: &mut [Sums]) {
    let (coding, per_block) = (W::coding::<S>(), W::KIND.block_len() / GROUP);
    let activations = &job.activations.as_chunks::<T>().0[..job.groups];
    for row in (0..BAND).step_by(S::LANES) {
        let (mut sums, mut ahead) = ([[s.splat(0.0)]; T], Ahead::new(job, row + S::LANES, S::LANES, 0));
        let nothing = Unpacked { codes: [s.splat_word(0); 8], scales: [s.splat(0.0); 2], minimums: [s.splat(0.0); 2] };
        let mut late = Late { dots: [s.splat_word(0); 2], weights: nothing, token: &activations[0][0] };
        for (block, tokens) in activations.chunks_exact(per_block).enumerate() {
            // SAFETY: `BAND` is whole vectors, and there is a block for each chunk of activations.
            let blocks = unsafe { job.blocks::<S, W>(s, row, block) };
            W::unpack(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    ahead.fetch::<S, W>(s, g);
                    if const { T > 1 } {
                        return add_group::<S, W, 1, T>(s, coding, &[group], &tokens[g], &mut sums);
                    }
                    sums[0][0] = late.add_to::<W>(s, sums[0][0]);
                    unroll!(span in [0, 1] {
                        if const { span < W::CODING.spans } {
                            late.dots[span] = s.dot::<W, 1, T>(coding, span, &[group], &tokens[g])[0][0];
                        }
                    });
                    (late.weights, late.token) = (group, &tokens[g][0]);
                },
            );
        }
        if const { T == 1 } {
            sums[0][0] = late.add_to::<W>(s, sums[0][0]);
        }
        for (out, [sum]) in out[..T].iter_mut().zip(sums) {
            // SAFETY: the slice has `LANES` values.
            unsafe { s.store(out[row..][..S::LANES].as_mut_ptr(), sum) };
        }
    }
}

/// A group whose float work waits until the next one is loaded. For a single token the work is one
/// long chain, and this gives the core two to interleave.
struct Late<'a, S: Integers> {
    dots: [S::I; 2],
    weights: Unpacked<S>,
    token: &'a Quantised,
}

impl<S: Integers> Late<'_, S> {
    #[inline(always)]
    fn add_to<W: Format>(&self, s: S, mut sum: S::F) -> S::F {
        for span in 0..W::CODING.spans {
            sum = add_span(s, (W::CODING, span), self.dots[span], &self.weights, self.token, sum);
        }
        sum
    }
}
