//! Rows are read side by side, which hardware prefetchers follow badly. So the kernels fetch later rows themselves,
//! at the pace at which the present ones are used.

use super::super::BAND;
use super::super::formats::Format;
use super::super::simd::Integers;
use super::Job;
use crate::quant::GROUP;

/// Two streams that are shorter than this together gain nothing over one.
const SHORTEST_STREAMS: usize = 16 << 10;
/// A smaller band is fetched in one stream: a thread has so few bytes in a row that two would hardly get going.
const SMALLEST_HALVED: usize = 20 << 10;
/// One stream is overtaken by the reads unless it runs about this far ahead.
const LEAD: usize = 4 << 10;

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
        let (share, groups) = (self.rows * W::KIND.block_bytes(), W::KIND.block_len() / GROUP);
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

/// For a single token. A core gets more from memory in two streams than in one, so this fetches both halves of the
/// next few strips by turns.
#[derive(Clone, Copy)]
pub struct Streams {
    next: *const u8,
    other: *const u8,
    advance: usize,
}

impl Streams {
    /// While the vector of rows at `row` is read.
    #[inline(always)]
    pub fn new<S: Integers, W: Format>(job: Job, row: usize) -> Streams {
        let stride = job.stride();
        let step = Streams::step::<S, W>();
        if BAND * stride < SMALLEST_HALVED {
            let strips = if S::LANES * stride < LEAD { 2 } else { 1 };
            let next = job.address((row + strips * S::LANES) * stride);
            return Streams { next, other: next.wrapping_add(step), advance: 2 * step };
        }
        let mut rows = S::LANES;
        while rows * stride < SHORTEST_STREAMS {
            rows *= 2;
        }
        let done = row & (rows - 1);
        let next = job.address((row - done + rows) * stride + done * stride / 2);
        Streams { next, other: next.wrapping_add(rows * stride / 2), advance: step }
    }

    /// To be called for each group.
    #[inline(always)]
    pub fn fetch<S: Integers, W: Format>(&mut self, s: S) {
        for line in 0..Streams::step::<S, W>().div_ceil(64) {
            s.prefetch(self.next, 64 * line);
        }
        *self = Streams { next: self.other, other: self.next.wrapping_add(self.advance), ..*self };
    }

    /// The bytes of one group of a vector of rows.
    #[inline(always)]
    const fn step<S: Integers, W: Format>() -> usize {
        S::LANES * W::KIND.block_bytes() * GROUP / W::KIND.block_len()
    }
}
