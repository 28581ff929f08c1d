//! A band of quantised rows times int8 activations.
//!
//! Every kernel here gives the scalar one's bits: a span's integer sum is exact, and each output
//! takes its spans in order, as `sum = fma(dot * activation scale, weight scale, sum)`.

use super::formats::{self, Coding, Format, InPlace, Unpacked, Visitor};
use super::simd::{Integers, array, unroll};
use super::{BAND, DECODE_TOKENS, Quantised};
use crate::quant::{GROUP, Type};

/// One token's outputs for a band.
pub type Sums = [f32; BAND];

/// Weights in a prefill panel: with their scales they stay in the first-level cache.
const PANEL_WEIGHTS: usize = 16 * 1024;
/// Room for a panel in [`Unpacked`] form.
pub const PANEL_BYTES: usize = PANEL_WEIGHTS * 3 / 2;

/// Inputs whose sizes agree, which is what the kernels' pointer reads rest on.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub(super) kind: Type,
    /// `BAND` whole rows.
    pub(super) weights: &'a [u8],
    /// `[tile][group][token]`.
    pub(super) activations: &'a [Quantised],
    pub(super) groups: usize,
    pub(super) tokens: usize,
}

impl<'a> Job<'a> {
    pub fn new(kind: Type, columns: usize, weights: &'a [u8], activations: &'a [Quantised], tokens: usize) -> Self {
        assert_eq!(kind.bytes_for(columns).map(|row| row * BAND), Some(weights.len()));
        Job { kind, weights, activations, groups: columns / GROUP, tokens }
    }

    #[inline(always)]
    pub(super) fn stride(&self) -> usize {
        self.weights.len() / BAND
    }

    /// Block `block` of the vector of rows that starts at `row`.
    ///
    /// # Safety
    /// `W` must be the job's format, and the rows and the block must lie in the band.
    #[inline(always)]
    unsafe fn blocks<S: Integers, W: Format>(&self, s: S, row: usize, block: usize) -> InPlace<S> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut first = self.weights.as_ptr().add(row * self.stride() + block * W::KIND.block_bytes());
            // No instruction. Left to itself the compiler steps a pointer for each row, more than there are registers.
            std::arch::asm!("/* {} */", inout(reg) first, options(pure, readonly, nostack));
            InPlace::new(s, first, self.stride())
        }
    }
}

/// Rows are read side by side, which hardware prefetchers follow badly. This fetches the next
/// strip of rows in address order, at the pace at which the present one is used.
#[derive(Clone, Copy)]
pub struct Ahead {
    next: *const u8,
    rows: usize,
}

impl Ahead {
    /// For the strip of `rows` rows that starts at `row`, read from `block` on.
    #[inline(always)]
    pub fn new(job: Job, row: usize, rows: usize, block: usize) -> Ahead {
        let start = (row + rows) * job.stride() + block * rows * job.kind.block_bytes();
        Ahead { next: job.weights.as_ptr().wrapping_add(start), rows }
    }

    /// To be called for each group of each block in turn.
    #[inline(always)]
    pub fn fetch<S: Integers, W: Format>(&mut self, s: S, group: usize) {
        let (share, groups) = (self.rows * W::KIND.block_bytes(), W::KIND.block_len() / GROUP);
        let lines = share.div_ceil(64);
        for line in group * lines / groups..(group + 1) * lines / groups {
            s.prefetch(self.next, 64 * line);
        }
        if group + 1 == groups {
            self.next = self.next.wrapping_add(share);
        }
    }
}

/// Picks the kernel for the job's format and number of tokens.
pub fn run<S: Integers>(s: S, job: Job, panel: &mut [u8], out: &mut [Sums]) {
    struct Run<'a, S>(S, Job<'a>, &'a mut [u8], &'a mut [Sums]);
    impl<S: Integers> Visitor for Run<'_, S> {
        #[rustfmt::skip]
        fn visit<W: Format>(self) {
            let Run(s, job, panel, out) = self;
            match job.tokens {
                1 => s.enter(#[inline(always)] || s.decode_one::<W>(job, out)),
                2 => s.enter(#[inline(always)] || decode::<S, W, 2>(s, job, out)),
                3..=DECODE_TOKENS => s.enter(#[inline(always)] || decode::<S, W, DECODE_TOKENS>(s, job, out)),
                _ => s.prefill::<W>(job, panel, out),
            }
        }
    }
    formats::visit(job.kind, Run(s, job, panel, out));
}

/// Adds one span, whose integer sums are `dot`, to `sum`.
#[inline(always)]
pub fn add_span<S: Integers>(
    s: S,
    (coding, span): (Coding, usize),
    dot: S::I,
    weights: &Unpacked<S>,
    token: &Quantised,
    sum: S::F,
) -> S::F {
    let sum = s.fma(s.mul(s.to_float(dot), s.splat(token.scale)), weights.scales[span], sum);
    if coding.minimums { s.fma(s.splat(token.total(coding, span)), weights.minimums[span], sum) } else { sum }
}

/// Adds one group of `R` vectors of rows and `T` tokens to `sums`.
#[inline(always)]
fn add_group<S: Integers, W: Format, const R: usize, const T: usize>(
    s: S,
    coding: Coding,
    weights: &[Unpacked<S>; R],
    tokens: &[Quantised; T],
    sums: &mut [[S::F; R]; T],
) {
    unroll!(span in [0, 1] {
    if const { span < W::CODING.spans } {
            let dots = s.dot::<W, R, T>(coding, span, weights, tokens);
            for t in 0..T {
                for r in 0..R {
                    sums[t][r] = add_span(s, (coding, span), dots[t][r], &weights[r], &tokens[t], sums[t][r]);
                }
            }
        }
    });
}

/// For a few tokens, where memory is the limit: blocks are unpacked in registers, straight from the file.
#[inline(always)]
pub fn decode<S: Integers, W: Format, const T: usize>(s: S, job: Job, out: &mut [Sums]) {
    let (coding, per_block) = (W::coding::<S>(), W::KIND.block_len() / GROUP);
    let activations = &job.activations.as_chunks::<T>().0[..job.groups];
    for row in (0..BAND).step_by(S::LANES) {
        let (mut sums, mut ahead) = ([[s.splat(0.0)]; T], Ahead::new(job, row, S::LANES, 0));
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

/// The innermost step of prefill: a strip of `P * R` vectors of rows times `T` tokens.
pub trait Tile<S: Integers, const P: usize, const R: usize, const T: usize> {
    /// A last change to a group on its way into the panel.
    #[inline(always)]
    fn arrange(_coding: Coding, group: Unpacked<S>) -> Unpacked<S> {
        group
    }

    /// Adds the panel's products to `out[token][row..]`. Integer sums are held for `R` vectors at a time.
    #[inline(always)]
    fn multiply<W: Format>(
        s: S,
        coding: Coding,
        panel: &Panel<S, P, R>,
        tokens: &[[Quantised; T]],
        row: usize,
        out: &mut [Sums; T],
    ) {
        assert!(row + P * R * S::LANES <= BAND);
        let at = |p: usize, r: usize| row + (p * R + r) * S::LANES;
        let mut sums = array!(p in P => array!(t in T => array!(r in R => {
            // SAFETY: the strip lies in the band, as just asserted.
            unsafe { s.load(out[t].as_ptr().add(at(p, r))) }
        })));
        for (weights, tokens) in panel.iter().zip(tokens) {
            unroll!(p in [0, 1, 2, 3] {
                if const { p < P } {
                    add_group::<S, W, _, _>(s, coding, &weights[p], tokens, &mut sums[p]);
                    if const { W::CODING.minimums || W::CODING.spans == 2 } {
                        for t in 0..T { s.settle(&mut sums[p][t][0]); }
                    }
                }
            });
        }
        for (p, sums) in sums.iter().enumerate() {
            for (out, sums) in out.iter_mut().zip(sums) {
                for (r, &sum) in sums.iter().enumerate() {
                    // SAFETY: as for the loads.
                    unsafe { s.store(out.as_mut_ptr().add(at(p, r)), sum) };
                }
            }
        }
    }
}

/// Consecutive groups of a strip of rows.
pub type Panel<S, const P: usize, const R: usize> = [[[Unpacked<S>; R]; P]];

/// The tile that is built on [`Integers::dot`].
pub struct DotTile;

impl<S: Integers, const P: usize, const R: usize, const T: usize> Tile<S, P, R, T> for DotTile {}

/// For many tokens, where arithmetic is the limit: a panel is unpacked once and meets every token.
#[inline(always)]
pub fn prefill<S: Integers, W: Format, K: Tile<S, P, R, T>, const P: usize, const R: usize, const T: usize>(
    s: S,
    job: Job,
    panel: &mut [u8],
    out: &mut [Sums],
) {
    const { assert!(T == S::TILE && P <= 4) };
    let strip = P * R * S::LANES;
    let depth = PANEL_WEIGHTS / GROUP / strip;
    // SAFETY: vectors are valid with any bits.
    let (_, panel, _) = unsafe { panel.align_to_mut::<[[Unpacked<S>; R]; P]>() };
    let out = &mut out.as_chunks_mut::<T>().0[..job.tokens.div_ceil(T)];
    let activations = &job.activations.as_chunks::<T>().0[..out.len() * job.groups];
    out.fill([[0.0; BAND]; T]);
    for row in (0..BAND).step_by(strip) {
        for first in (0..job.groups).step_by(depth) {
            let panel = &mut panel[..depth.min(job.groups - first)];
            s.enter(
                #[inline(always)]
                || pack::<S, W, K, P, R, T>(s, job, row, first, panel),
            );
            s.enter(
                #[inline(always)]
                || {
                    for (out, tokens) in out.iter_mut().zip(activations.chunks_exact(job.groups)) {
                        K::multiply::<W>(s, panel_coding::<S, W>(), panel, &tokens[first..], row, out);
                    }
                },
            );
        }
    }
}

/// Signed instructions take the offset out of the codes once, rather than out of every sum.
#[inline(always)]
fn panel_coding<S: Integers, W: Format>() -> Coding {
    if S::UNSIGNED { W::coding::<S>() } else { Coding { offset: 0, ..W::coding::<S>() } }
}

/// Unpacks the strip at `row`, from group `first` on, until the panel is full.
#[inline(always)]
fn pack<S: Integers, W: Format, K: Tile<S, P, R, T>, const P: usize, const R: usize, const T: usize>(
    s: S,
    job: Job,
    row: usize,
    first: usize,
    panel: &mut Panel<S, P, R>,
) {
    let (coding, per_block) = (W::coding::<S>(), W::KIND.block_len() / GROUP);
    let shift = s.splat_byte(panel_coding::<S, W>().offset.wrapping_sub(coding.offset));
    let mut ahead = Ahead::new(job, row, P * R * S::LANES, first / per_block);
    for (index, groups) in panel.chunks_exact_mut(per_block).enumerate() {
        let block = first / per_block + index;

        for v in 0..P * R {
            // SAFETY: `prefill` keeps the strip in the band and the panel within the row.
            let blocks = unsafe { job.blocks::<S, W>(s, row + v * S::LANES, block) };
            W::unpack(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    if v == 0 {
                        ahead.fetch::<S, W>(s, g);
                    }
                    let codes = array!(j in 8 => s.add_bytes(group.codes[j], shift));
                    let (group, slot) = (K::arrange(coding, Unpacked { codes, ..group }), &mut groups[g][v / R][v % R]);
                    (slot.codes, slot.scales) = (group.codes, group.scales);
                    if coding.minimums {
                        slot.minimums = group.minimums;
                    }
                },
            );
        }
    }
}
