//! The product for many tokens: a register-tiled GEMM on unpacked panels.

use super::super::formats::{Coding, Format, Unpacked};
use super::super::simd::{Integers, array, unroll};
use super::super::{BAND, Quantised, Scaling};
use super::{Ahead, DotTile, Job, Multiplier, Sums, add_exact, add_group, add_minimums};
use crate::quant::GROUP;

/// Weights in a prefill panel: with their scales they stay in the first-level cache.
const PANEL_WEIGHTS: usize = 16 * 1024;
/// No tile has fewer rows.
const LEAST_STRIP: usize = 8;
/// Room for a band's panels in [`Unpacked`] form.
pub const PANEL_BYTES: usize = BAND / LEAST_STRIP * PANEL_WEIGHTS * 3 / 2;
/// Tiles of tokens that meet all of a band's panels in turn, so that they come from the second-level cache.
/// Read anew for each strip, a batch's activations would take all of a phone's memory bandwidth.
const TILES: usize = 8;

/// The bytes from one tile of activations to the next.
///
/// A batch's activations outgrow the second-level cache, and an x86 core follows no stream past the end of a page.
#[derive(Clone, Copy)]
pub struct NextTile(usize);

impl NextTile {
    /// Fetches the same group as `tokens`.
    #[inline(always)]
    pub fn fetch<S: Integers, const T: usize>(self, s: S, tokens: &[Quantised; T]) {
        if cfg!(target_arch = "x86_64") {
            for line in 0..size_of_val(tokens).div_ceil(64) {
                s.prefetch(tokens.as_ptr().cast(), self.0 + 64 * line);
            }
        }
    }
}

/// The innermost step of prefill: a strip of `P * R` vectors of rows times `T` tokens.
pub trait Tile<S: Integers, const P: usize, const R: usize, const T: usize>: Multiplier<S> {
    /// Adds the panel's products to `out[token][row..]`. Integer sums are held for `R` vectors at a time.
    #[inline(always)]
    fn multiply<W: Format>(
        s: S,
        coding: Coding,
        panel: &Panel<S, P, R>,
        (tokens, next): (&[[Quantised; T]], NextTile),
        row: usize,
        out: &mut [Sums; T],
    ) {
        assert!(row + P * R * S::LANES <= BAND);
        // SAFETY: the strip lies in the band, as just asserted.
        let mut sums = unsafe { load_strip::<S, P, R, T>(s, out, row) };
        for (weights, tokens) in panel.iter().zip(tokens) {
            next.fetch(s, tokens);
            unroll!(p in [0, 1, 2, 3] {
                if const { p < P } {
                    add_group::<S, W, _, _>(s, coding, &weights[p], tokens, &mut sums[p]);
                    if const { W::CODING.minimums || W::CODING.spans == 2 } {
                        for t in 0..T { s.settle(&mut sums[p][t][0]); }
                    }
                }
            });
        }
        // SAFETY: as for the loads.
        unsafe { store_strip(s, out, row, sums) };
    }

    /// A last change to a packed block of a coding by block.
    #[inline(always)]
    fn arrange_block<W: Format>(_s: S, _block: &mut Panel<S, P, R>) {}

    /// The exact sums of such a block, as `[p][token][r]`.
    #[inline(always)]
    fn totals<W: Format>(
        s: S,
        block: &Panel<S, P, R>,
        (tokens, next): (&[[Quantised; T]], NextTile),
    ) -> [[[S::I; R]; T]; P] {
        let mut totals = [[[s.splat_word(0); R]; T]; P];
        for (weights, tokens) in block.iter().zip(tokens) {
            next.fetch(s, tokens);
            unroll!(p in [0, 1, 2, 3] {
                if const { p < P } {
                    s.add_scaled::<W, R, T>(W::coding_for_many::<S>(), &weights[p], tokens, &mut totals[p]);
                }
            });
        }
        totals
    }

    /// As `multiply`, for a coding by block. `scales` has those of each block of the panel.
    #[inline(always)]
    fn multiply_blocks<W: Format>(
        s: S,
        (panel, scales): (&Panel<S, P, R>, &[Sums]),
        (tokens, next): (&[[Quantised; T]], NextTile),
        row: usize,
        out: &mut [Sums; T],
    ) {
        assert!(row + P * R * S::LANES <= BAND);
        for ((block, tokens), scales) in panel.chunks_exact(W::GROUPS).zip(tokens.chunks_exact(W::GROUPS)).zip(scales) {
            let totals = Self::totals::<W>(s, block, (tokens, next));
            // SAFETY: the strip lies in the band, as just asserted.
            let mut sums = unsafe { load_strip::<S, P, R, T>(s, out, row) };
            if const { W::CODING.minimums } {
                unroll!(g in [0, 1, 2, 3, 4, 5, 6, 7] {
                    for t in 0..T {
                        for v in 0..P * R {
                            let sum = &mut sums[v / R][t][v % R];
                            *sum = add_minimums(s, (W::CODING, 0), &block[g][v / R][v % R], &tokens[g][t], *sum);
                        }
                    }
                });
            }
            // SAFETY: as above.
            unsafe {
                let scales = load_strip::<S, P, R, 1>(s, std::array::from_ref(scales), row);
                let sums = array!(p in P => array!(t in T => array!(r in R => {
                    add_exact(s, totals[p][t][r], scales[p][0][r], &tokens[0][t], sums[p][t][r])
                })));
                store_strip(s, out, row, sums);
            }
        }
    }
}

/// Each token's values for the strip at `row`, as `[p][token][r]`.
///
/// # Safety
/// The strip must lie in the band.
#[inline(always)]
unsafe fn load_strip<S: Integers, const P: usize, const R: usize, const T: usize>(
    s: S,
    from: &[Sums; T],
    row: usize,
) -> [[[S::F; R]; T]; P] {
    // SAFETY: the caller's promise.
    array!(p in P => array!(t in T => array!(r in R => unsafe {
        s.load(from[t].as_ptr().add(row + (p * R + r) * S::LANES))
    })))
}

/// # Safety
/// As for [`load_strip`].
#[inline(always)]
unsafe fn store_strip<S: Integers, const P: usize, const R: usize, const T: usize>(
    s: S,
    to: &mut [Sums; T],
    row: usize,
    sums: [[[S::F; R]; T]; P],
) {
    for v in 0..P * R {
        for t in 0..T {
            // SAFETY: the caller's promise.
            unsafe { s.store(to[t].as_mut_ptr().add(row + v * S::LANES), sums[v / R][t][v % R]) };
        }
    }
}

/// Consecutive groups of a strip of rows.
pub type Panel<S, const P: usize, const R: usize> = [[[Unpacked<S>; R]; P]];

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
    let (_, panels, _) = unsafe { panel.align_to_mut::<[[Unpacked<S>; R]; P]>() };
    let panels = &mut panels[..BAND / strip * depth];
    let out = &mut out.as_chunks_mut::<T>().0[..job.tokens.div_ceil(T)];
    let activations = &job.activations.as_chunks::<T>().0[..out.len() * job.groups];
    let mut block_scales = [[0.0; BAND]; PANEL_WEIGHTS / GROUP / Scaling::Bits.groups() / LEAST_STRIP];
    out.fill([[0.0; BAND]; T]);
    for first in (0..job.groups).step_by(depth) {
        let (depth, strips) = (depth.min(job.groups - first), (0..BAND).step_by(strip));
        for (row, panel) in strips.clone().zip(panels.chunks_exact_mut(depth)) {
            s.enter(
                #[inline(always)]
                || pack::<S, W, K, P, R, T>(s, job, row, first, panel, &mut block_scales),
            );
        }
        for (out, tiles) in out.chunks_mut(TILES).zip(activations.chunks(TILES * job.groups)) {
            for (row, panel) in strips.clone().zip(panels.chunks_exact(depth)) {
                multiply_tiles::<S, W::Tiled, K, P, R, T>(
                    s,
                    (panel, &block_scales),
                    tiles,
                    [first, job.groups],
                    row,
                    out,
                );
            }
        }
    }
}

/// Takes a panel through some tiles of `groups` groups each, from group `first` on.
#[inline(always)]
fn multiply_tiles<S: Integers, W: Format, K: Tile<S, P, R, T>, const P: usize, const R: usize, const T: usize>(
    s: S,
    (panel, block_scales): (&Panel<S, P, R>, &[Sums]),
    tiles: &[[Quantised; T]],
    [first, groups]: [usize; 2],
    row: usize,
    out: &mut [[Sums; T]],
) {
    s.enter(
        #[inline(always)]
        || {
            for (out, tokens) in out.iter_mut().zip(tiles.chunks_exact(groups)) {
                let tokens = (&tokens[first..], NextTile(size_of_val(tokens)));
                if const { W::CODING.by_block } {
                    K::multiply_blocks::<W>(s, (panel, block_scales), tokens, row, out);
                } else {
                    K::multiply::<W>(s, W::coding_for_many::<S>(), panel, tokens, row, out);
                }
            }
        },
    );
}

/// Unpacks the strip at `row`, from group `first` on, until the panel is full.
#[inline(always)]
fn pack<S: Integers, W: Format, K: Tile<S, P, R, T>, const P: usize, const R: usize, const T: usize>(
    s: S,
    job: Job,
    row: usize,
    first: usize,
    panel: &mut Panel<S, P, R>,
    block_scales: &mut [Sums],
) {
    let coding = W::Tiled::coding_for_many::<S>();
    let mut ahead = Ahead::new(job, row + BAND, P * R * S::LANES, first / W::GROUPS);
    for (index, groups) in panel.chunks_exact_mut(W::GROUPS).enumerate() {
        let block = first / W::GROUPS + index;

        for v in 0..P * R {
            // SAFETY: `prefill` keeps the strip in the band and the panel within the row.
            let blocks = unsafe { job.blocks::<S, W>(s, row + v * S::LANES, block) };
            if const { W::CODING.by_block } {
                let scales = &mut block_scales[index][row + v * S::LANES..][..S::LANES];
                // SAFETY: the slice has `LANES` values.
                unsafe { s.store(scales.as_mut_ptr(), W::block_scale(s, blocks)) };
            }
            K::unpack::<W>(
                s,
                blocks,
                #[inline(always)]
                |g, group| {
                    if v == 0 {
                        ahead.fetch::<S, W>(s, g);
                    }
                    let group = K::arrange(coding, group.recoded::<W>(s, coding));
                    let slot = &mut groups[g][v / R][v % R];
                    (slot.codes, slot.scales) = (group.codes, group.scales);
                    if coding.minimums || K::SPREADS_SCALES && coding.by_block {
                        slot.minimums = group.minimums;
                    }
                },
            );
        }
        if const { W::CODING.by_block } {
            K::arrange_block::<W>(s, groups);
        }
    }
}
