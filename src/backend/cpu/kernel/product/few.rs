//! The product for a few tokens: the passes of batched decoding and of speculation.

use super::super::formats::{Coding, Format};
use super::super::simd::Integers;
use super::super::{BAND, MAX_TILE};
use super::{Ahead, Job, Multiplier, Sums};

/// A group is unpacked once and stays in registers while the tokens go by in pairs, whose sums wait in the
/// first-level cache. One loop thus serves every number of tokens, and the next rows arrive during its arithmetic.
#[inline(always)]
pub fn few<S: Integers, W: Format, K: Multiplier<S>>(s: S, job: Job, out: &mut [Sums]) {
    if const { W::CODING.by_block } {
        return super::by_block::few::<S, W, K>(s, job, out);
    }
    let (count, coding) = (job.tokens, coding::<S, W>());
    assert!((2..=MAX_TILE).contains(&count));
    let activations = &job.activations[..job.groups * count];
    for row in (0..BAND).step_by(S::LANES) {
        let mut pair_sums = [[s.splat(0.0); 2]; MAX_TILE / 2];
        let mut odd_sums = s.splat(0.0);
        let mut ahead = Ahead::new(job, row + S::LANES, S::LANES, 0);
        let mut later = activations;
        for block in 0..job.groups / W::GROUPS {
            // SAFETY: `BAND` is whole vectors, and the block lies in the row.
            let blocks = unsafe { job.blocks::<S, W>(s, row, block) };
            K::unpack::<W>(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    ahead.fetch::<S, W>(s, g);
                    let tokens;
                    // SAFETY: there are `count` activations for each group of the row.
                    (tokens, later) = unsafe { later.split_at_unchecked(count) };
                    let (pairs, odd) = tokens.as_chunks();
                    let group = group.recoded::<W>(s, coding);
                    if let [token] = odd {
                        odd_sums = K::add_one::<W>(s, coding, &group, token, odd_sums);
                    }
                    let group = K::arrange(coding, group);
                    for (pair, sums) in pairs.iter().zip(&mut pair_sums) {
                        *sums = K::add_pair::<W>(s, coding, &group, pair, *sums);
                    }
                },
            );
        }
        let (pairs, odd) = out[..count].as_chunks_mut();
        // SAFETY: each slice has `LANES` values.
        unsafe {
            for ([first, second], &sums) in pairs.iter_mut().zip(&pair_sums) {
                let sums = K::by_token(sums);
                s.store(first[row..][..S::LANES].as_mut_ptr(), sums[0]);
                s.store(second[row..][..S::LANES].as_mut_ptr(), sums[1]);
            }
            if let [last] = odd {
                s.store(last[row..][..S::LANES].as_mut_ptr(), odd_sums);
            }
        }
    }
}

/// The activations carry what an offset of 8 adds to a sum. Any other is cheaper to take out of the codes.
#[inline(always)]
fn coding<S: Integers, W: Format>() -> Coding {
    if W::CODING.offset == 8 { W::CODING } else { W::coding_for_many::<S>() }
}
