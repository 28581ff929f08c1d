//! The products of one token and of a few, for codings by block. They walk the file as their siblings do.

use super::super::formats::Format;
use super::super::simd::Integers;
use super::super::{BAND, MAX_TILE};
use super::ahead::Streams;
use super::{Ahead, Job, Multiplier, Sums, add_exact, add_minimums};

#[inline(always)]
pub fn decode<S: Integers, W: Format>(s: S, job: Job, out: &mut Sums) {
    let coding = W::coding::<S>();
    for row in (0..BAND).step_by(S::LANES) {
        let mut sums = s.splat(0.0);
        let mut ahead = Streams::new::<S, W>(job, row);
        for (block, tokens) in job.activations[..job.groups].chunks_exact(W::GROUPS).enumerate() {
            // SAFETY: `BAND` is whole vectors, and there is a block for each chunk of activations.
            let blocks = unsafe { job.blocks::<S, W>(s, row, block) };
            let scales = W::block_scale(s, blocks);
            let mut totals = [[s.splat_word(0)]];
            W::unpack(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    ahead.fetch::<S, W>(s);
                    s.add_scaled::<W, 1, 1>(coding, &[group], std::array::from_ref(&tokens[g]), &mut totals);
                    s.settle_words(&mut totals[0][0]);
                    sums = add_minimums(s, (coding, 0), &group, &tokens[g], sums);
                },
            );
            sums = add_exact(s, totals[0][0], scales, &tokens[0], sums);
        }
        // SAFETY: the slice has `LANES` values.
        unsafe { s.store(out[row..][..S::LANES].as_mut_ptr(), sums) };
    }
}

#[inline(always)]
pub fn few<S: Integers, W: Format, K: Multiplier<S>>(s: S, job: Job, out: &mut [Sums]) {
    let (count, coding) = (job.tokens, W::coding_for_many::<S>());
    assert!((2..=MAX_TILE).contains(&count));
    for row in (0..BAND).step_by(S::LANES) {
        let mut sums = [s.splat(0.0); MAX_TILE];
        let mut pair_totals = [[s.splat_word(0); 2]; MAX_TILE / 2];
        let mut ahead = Ahead::new(job, row + S::LANES, S::LANES, 0);
        for (block, all) in job.activations[..job.groups * count].chunks_exact(W::GROUPS * count).enumerate() {
            // SAFETY: `BAND` is whole vectors, and there is a block for each chunk of activations.
            let blocks = unsafe { job.blocks::<S, W>(s, row, block) };
            let scales = W::block_scale(s, blocks);
            let mut odd_totals = s.splat_word(0);
            K::unpack::<W>(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    ahead.fetch::<S, W>(s, g);
                    // SAFETY: the chunk has `count` activations for each group.
                    let (pairs, odd) = unsafe { all.get_unchecked(g * count..(g + 1) * count) }.as_chunks();
                    let group = group.recoded::<W>(s, coding);
                    if let [token] = odd {
                        odd_totals = K::total_one::<W>(s, coding, &group, token, odd_totals);
                        sums[count - 1] = add_minimums(s, (coding, 0), &group, token, sums[count - 1]);
                    }
                    let group = K::arrange(coding, group);
                    for ((pair, totals), sums) in pairs.iter().zip(&mut pair_totals).zip(sums.as_chunks_mut::<2>().0) {
                        *totals = K::total_pair::<W>(s, coding, &group, pair, *totals);
                        for t in 0..2 {
                            sums[t] = add_minimums(s, (coding, 0), &group, &pair[t], sums[t]);
                        }
                    }
                },
            );
            let (pairs, odd) = all[..count].as_chunks::<2>();
            for ((pair, totals), sums) in pairs.iter().zip(&mut pair_totals).zip(sums.as_chunks_mut::<2>().0) {
                let totals = K::totals_by_token(s, std::mem::replace(totals, [s.splat_word(0); 2]));
                for t in 0..2 {
                    sums[t] = add_exact(s, totals[t], scales, &pair[t], sums[t]);
                }
            }
            if let [token] = odd {
                sums[count - 1] = add_exact(s, odd_totals, scales, token, sums[count - 1]);
            }
        }
        for (out, &sums) in out[..count].iter_mut().zip(&sums) {
            // SAFETY: the slice has `LANES` values.
            unsafe { s.store(out[row..][..S::LANES].as_mut_ptr(), sums) };
        }
    }
}
