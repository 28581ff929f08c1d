//! Rows are read side by side, which hardware prefetchers follow badly. So the kernels fetch later rows themselves,
//! at the pace at which the present ones are used.

use super::super::BAND;
use super::super::formats::Format;
use super::super::simd::{Integers, array};
use super::Job;
use crate::quant::GROUP;

const MOST_STREAMS: usize = 4;
/// A stream is no shorter, unless the band is too small.
const SHORTEST_STREAM: usize = 8 << 10;
/// A smaller band is fetched in one stream, since several would hardly get going.
const SMALLEST_DIVIDED: usize = 20 << 10;
/// Below this size, a single stream runs two strips ahead, or the reads would overtake it.
const SMALL_STRIP: usize = 4 << 10;

/// Fetches a later strip of rows in address order.
#[derive(Clone, Copy)]
pub struct Ahead {
    next: *const u8,
    rows: usize,
}

impl Ahead {
    /// Fetches the strip of `rows` rows that starts at `row`, while the present one is read from `block` on.
    #[inline(always)]
    pub fn new(job: Job, row: usize, rows: usize, block: usize) -> Ahead {
        let start = row * job.stride() + block * rows * job.kind.block_bytes();
        Ahead { next: job.address(start), rows }
    }

    /// To be called for each group of each block in turn.
    #[inline(always)]
    pub fn fetch<S: Integers, W: Format>(&mut self, s: S, group: usize) {
        let (share, groups) = (self.rows * W::KIND.block_bytes(), W::GROUPS);
        if W::ROLLED {
            for line in 0..(share / groups).div_ceil(64) {
                s.prefetch(self.next, 64 * line);
            }
            self.next = self.next.wrapping_add(share / groups);
            return;
        }
        let lines = share.div_ceil(64);
        for line in group * lines / groups..(group + 1) * lines / groups {
            s.prefetch(self.next, 64 * line);
        }
        if group + 1 == groups {
            self.next = self.next.wrapping_add(share);
        }
    }
}

/// For a single token. A core gets more from memory in several streams than in one, so this fetches the parts of the
/// next stretch of rows by turns. Where the turns do not come out even, a few lines are left to the reads.
#[derive(Clone, Copy)]
pub struct Streams {
    /// Where each goes on, in the order of their turns.
    next: [*const u8; MOST_STREAMS],
    advance: usize,
}

impl Streams {
    /// While the vector of rows at `row` is read.
    #[inline(always)]
    pub fn new<S: Integers, W: Format>(job: Job, row: usize) -> Streams {
        let stride = job.stride();
        let (step, count) = (Streams::step::<S, W>(), Streams::count::<W>());
        let (first, apart, advance) = if BAND * stride < SMALLEST_DIVIDED {
            let strips = if S::LANES * stride < SMALL_STRIP { 2 } else { 1 };
            ((row + strips * S::LANES) * stride, step, count * step)
        } else {
            let mut rows = S::LANES;
            while rows < BAND && rows * stride < count * SHORTEST_STREAM {
                rows *= 2;
            }
            let done = row & (rows - 1);
            ((row - done + rows) * stride + done * stride / count, rows * stride / count, step)
        };
        let first = job.address(first);
        Streams { next: array!(stream in MOST_STREAMS => first.wrapping_add(stream * apart)), advance }
    }

    /// To be called for each group.
    #[inline(always)]
    pub fn fetch<S: Integers, W: Format>(&mut self, s: S) {
        for line in 0..Streams::step::<S, W>().div_ceil(64) {
            s.prefetch(self.next[0], 64 * line);
        }
        self.next[0] = self.next[0].wrapping_add(self.advance);
        self.next = array!(stream in MOST_STREAMS => self.next[(stream + 1) % Streams::count::<W>()]);
    }

    /// The kernels of larger blocks measured slower with more than two.
    #[inline(always)]
    const fn count<W: Format>() -> usize {
        if W::KIND.block_len() == GROUP { MOST_STREAMS } else { 2 }
    }

    /// The bytes of one group of a vector of rows.
    #[inline(always)]
    const fn step<S: Integers, W: Format>() -> usize {
        S::LANES * W::KIND.block_bytes() * GROUP / W::KIND.block_len()
    }
}
