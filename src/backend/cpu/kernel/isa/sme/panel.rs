//! Lays weights and activations out for the tile. NEON does this, since streaming mode has no gathers.

use std::arch::aarch64::*;

use super::super::super::formats::{self, Coding, Format, Unpacked, Visitor};
use super::super::super::product::{Ahead, Job, Sums};
use super::super::super::quantise::BLOCK_GROUPS;
use super::super::super::simd::{Floats, Integers};
use super::super::super::{BAND, Quantised};
use super::super::i8mm::Pair;
use super::super::neon::{I8MM, Neon};
use super::tile::{self, Line, Step};
use crate::quant::{GROUP, Type};

/// Tokens in a panel: a line has a word for each.
pub const TOKENS: usize = BAND;
/// Groups in a panel.
const DEPTH: usize = 2 * BLOCK_GROUPS;
/// Words of four codes in a group.
const QUADS: usize = GROUP / 4;

type Simd = Neon<I8MM>;

/// # Safety
/// The CPU must have SME.
pub unsafe fn multiply(s: Simd, job: Job, scratch: &mut [u8], out: &mut [Sums]) {
    // SAFETY: vectors are valid with any bits.
    let (_, lines, _) = unsafe { scratch.align_to_mut::<Line>() };
    let (weights, tokens) = lines.split_at_mut(lines.len() / 2);
    let out = &mut out[..job.tokens];
    out.fill([0.0; BAND]);
    let tiles = &job.activations.as_chunks::<{ Simd::TILE }>().0[..job.tokens.div_ceil(Simd::TILE) * job.groups];
    for first in (0..job.groups).step_by(DEPTH) {
        let depth = DEPTH.min(job.groups - first);
        let mut packer = Packer { s, job, first, depth, lines: weights, coding: None };
        formats::visit(job.kind, &mut packer);
        let coding = packer.coding.expect("the visit sets it");
        let step = step_of(job.kind, coding);
        for (out, tiles) in out.chunks_mut(TOKENS).zip(tiles.chunks(TOKENS / Simd::TILE * job.groups)) {
            let mut panel = Panel { lines: tokens, step, planes: 1 };
            for (vector, groups) in tiles.chunks_exact(job.groups).enumerate() {
                for (group, tile) in groups[first..][..depth].iter().enumerate() {
                    panel.put_tokens(s, coding, group, vector, tile);
                }
            }
            // SAFETY: the caller's promise.
            unsafe { tile::accumulate(step, depth * QUADS / step.quads, weights, tokens, out) };
        }
    }
}

/// In a coding by block the integer scales go into the weights, so that a whole block is one exact sum.
fn step_of(kind: Type, coding: Coding) -> Step {
    let minimums = usize::from(coding.minimums);
    if coding.by_block {
        let groups = kind.block_len() / GROUP;
        // Q1_0's integer scales are all 1, so its products fit one plane.
        let planes = if kind == Type::Q1_0 { 1 } else { 2 };
        Step { quads: groups * QUADS, planes, early: groups * minimums, late: 0 }
    } else {
        Step { quads: QUADS / coding.spans, planes: 1, early: 0, late: minimums }
    }
}

/// Unpacks `depth` groups of a band, from group `first` on.
struct Packer<'a> {
    s: Simd,
    job: Job<'a>,
    first: usize,
    depth: usize,
    lines: &'a mut [Line],
    coding: Option<Coding>,
}

impl Visitor for &mut Packer<'_> {
    fn visit<W: Format>(self) {
        let Packer { s, job, first, depth, .. } = *self;
        let coding = *self.coding.insert(W::coding_for_many::<Simd>());
        let step = step_of(W::KIND, coding);
        let mut panel = Panel { lines: self.lines, step, planes: step.planes };
        for vector in 0..BAND / Simd::LANES {
            let row = vector * Simd::LANES;
            let mut ahead = Ahead::new(job, row + BAND, Simd::LANES, first / W::GROUPS);
            for start in (0..depth).step_by(W::GROUPS) {
                // SAFETY: the rows lie in the band, and the panel within them.
                let blocks = unsafe { job.blocks::<Simd, W>(s, row, (first + start) / W::GROUPS) };
                if const { W::CODING.by_block } {
                    panel.scales(start * QUADS)[vector] = s.float_bits(W::block_scale(s, blocks));
                }
                W::unpack(s, blocks, |g, group| {
                    ahead.fetch::<Simd, W>(s, g);
                    panel.put_weights(s, coding, start + g, vector, &group.recoded::<W>(s, coding));
                });
            }
        }
    }
}

/// The lines of one side of the product. Columns are counted in quads, and four rows or tokens make a vector.
struct Panel<'a> {
    lines: &'a mut [Line],
    step: Step,
    planes: usize,
}

impl Panel<'_> {
    /// The lines of the step that has `quad`.
    fn step_at(&mut self, quad: usize) -> &mut [Line] {
        &mut self.lines[quad / self.step.quads * self.step.lines(self.planes)..]
    }

    fn codes(&mut self, quad: usize) -> &mut [Line] {
        let first = quad % self.step.quads * self.planes;
        &mut self.step_at(quad)[first..]
    }

    fn scales(&mut self, quad: usize) -> &mut Line {
        let line = self.step.quads * self.planes + self.step.early;
        &mut self.step_at(quad)[line]
    }

    fn minimums(&mut self, quad: usize) -> &mut Line {
        let line = self.step.quads * self.planes + if self.step.late > 0 { 1 } else { quad % self.step.quads / QUADS };
        &mut self.step_at(quad)[line]
    }

    #[inline(never)]
    fn put_weights(&mut self, s: Simd, coding: Coding, group: usize, vector: usize, weights: &Unpacked<Simd>) {
        for (span, codes) in weights.codes.chunks_exact(QUADS / coding.spans).enumerate() {
            let quad = group * QUADS + span * codes.len();
            let scales = s.float_bits(weights.scales[span]);
            if self.planes == 2 {
                for (&codes, planes) in codes.iter().zip(self.codes(quad).as_chunks_mut::<2>().0) {
                    [planes[0][vector], planes[1][vector]] = scaled(codes, s.place_byte(scales, 0, [true; 4]));
                }
            } else {
                for (&codes, line) in codes.iter().zip(self.codes(quad)) {
                    line[vector] = codes;
                }
            }
            if !coding.by_block {
                self.scales(quad)[vector] = scales;
            }
            if coding.minimums {
                self.minimums(quad)[vector] = s.float_bits(weights.minimums[span]);
            }
        }
    }

    /// `tile` is in the pairs that `smmla` reads.
    #[inline(always)]
    fn put_tokens(&mut self, s: Simd, coding: Coding, group: usize, vector: usize, tile: &[Quantised; Simd::TILE]) {
        let [early, late] = [&tile[..2], &tile[2..]].map(Pair::load);
        // SAFETY: NEON is part of the baseline, and each load has four values.
        unsafe {
            let join = |early: int32x4_t, late: int32x4_t| vcombine_s32(vget_low_s32(early), vget_low_s32(late));
            let eighths = QUADS / 2 / coding.spans;
            for span in 0..coding.spans {
                let quad = group * QUADS + 2 * span * eighths;
                for (eighth, lines) in (span * eighths..).zip(&mut self.codes(quad).as_chunks_mut::<2>().0[..eighths]) {
                    lines[0][vector] = vuzp1q_s32(early.codes(eighth), late.codes(eighth));
                    lines[1][vector] = vuzp2q_s32(early.codes(eighth), late.codes(eighth));
                }
                self.scales(quad)[vector] = if coding.by_block {
                    s.float_bits(s.load(tile.map(|token| token.scale).as_ptr()))
                } else {
                    join(early.field(0), late.field(0))
                };
                if coding.minimums {
                    self.minimums(quad)[vector] = if coding.by_block {
                        s.float_bits(s.load(tile.map(|token| token.scaled_sum).as_ptr()))
                    } else {
                        join(s.float_bits(early.totals(coding, span)), s.float_bits(late.totals(coding, span)))
                    };
                }
            }
        }
    }
}

/// Each byte's product as `low + 256 * high`, both signed.
#[inline(always)]
fn scaled(codes: int32x4_t, scales: int32x4_t) -> [int32x4_t; 2] {
    // SAFETY: NEON is part of the baseline.
    unsafe {
        let codes = vreinterpretq_s8_s32(codes);
        let scales = vreinterpretq_s8_s32(scales);
        let first = vrshrn_n_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(scales)), 8);
        let high = vrshrn_high_n_s16(first, vmull_high_s8(codes, scales), 8);
        [vreinterpretq_s32_s8(vmulq_s8(codes, scales)), vreinterpretq_s32_s8(high)]
    }
}
