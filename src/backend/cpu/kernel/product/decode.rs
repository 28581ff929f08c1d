//! The product for one token.

use super::super::formats::{Format, Unpacked};
use super::super::simd::{Integers, unroll};
use super::super::{BAND, Quantised};
use super::ahead::Streams;
use super::{Job, Sums, add_span};

/// Memory is the limit: blocks are unpacked in registers, straight from the file.
#[inline(always)]
pub fn decode<S: Integers, W: Format>(s: S, job: Job, out: &mut Sums) {
    if const { W::CODING.by_block } {
        return super::by_block::decode::<S, W>(s, job, out);
    }
    let coding = W::coding::<S>();
    let activations = &job.activations[..job.groups];
    for row in (0..BAND).step_by(S::LANES) {
        let mut sums = s.splat(0.0);
        let mut ahead = Streams::new::<S, W>(job, row);
        let nothing = Unpacked { codes: [s.splat_word(0); 8], scales: [s.splat(0.0); 2], minimums: [s.splat(0.0); 2] };
        let mut late = Late { dots: [s.splat_word(0); 2], weights: nothing, token: &activations[0] };
        for (block, tokens) in activations.chunks_exact(W::GROUPS).enumerate() {
            // SAFETY: `BAND` is whole vectors, and there is a block for each chunk of activations.
            let blocks = unsafe { job.blocks::<S, W>(s, row, block) };
            W::unpack(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    ahead.fetch::<S, W>(s);
                    sums = late.add_to::<W>(s, sums);
                    if W::GROUPS > 1 {
                        // Keeps a block's prefetches apart. In one burst they fill the core's queue and stall it.
                        s.settle(&mut sums);
                    }
                    let token = std::array::from_ref(&tokens[g]);
                    unroll!(span in [0, 1] {
                        if const { span < W::CODING.spans } {
                            late.dots[span] = s.dot::<W, 1, 1>(coding, span, &[group], token)[0][0];
                        }
                    });
                    (late.weights, late.token) = (group, &tokens[g]);
                },
            );
        }
        // SAFETY: the slice has `LANES` values.
        unsafe { s.store(out[row..][..S::LANES].as_mut_ptr(), late.add_to::<W>(s, sums)) };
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
