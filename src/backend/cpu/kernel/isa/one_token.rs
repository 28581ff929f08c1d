//! The single-token product on NEON's `sdot`. For one token it is cheaper to add across each row's
//! vector than to transpose the weights.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::formats::{Blocks, Coding, Format, Unpacked};
use super::super::product::{Ahead, Job, Sums, add_exact, add_minimums, add_span};
use super::super::simd::{Floats, Integers, array, unroll};
use super::super::{BAND, Quantised};
use super::dotprod::{sdot, vectors};
use super::neon::{Neon, held, widen};
use crate::quant::GROUP;

/// Four rows on their way through a single token.
#[derive(Clone, Copy)]
struct Rows {
    /// Each row's products so far, four to a vector. They may wrap: only differences are used.
    running: [int32x4_t; 4],
    /// What `running` added up to after the last span.
    before: int32x4_t,
    /// In a coding by block, the block's exact sums so far.
    block: int32x4_t,
    sums: float32x4_t,
}

impl Rows {
    /// `group` has a vector for each row. Sums run on rather than restart, which saves clearing them.
    /// The offset is taken out in assembly, because the compiler regroups it into more instructions.
    ///
    /// # Safety
    /// The CPU must have the dot product.
    #[inline(always)]
    unsafe fn add<const LEVEL: u8, W: Format>(
        &mut self,
        s: Neon<LEVEL>,
        group: &Unpacked<Neon<LEVEL>>,
        token: &Quantised,
    ) {
        let (coding, [first, second, mut fields]) = (W::coding::<Neon<LEVEL>>(), *vectors(token));
        // SAFETY: the caller's promise; the assembly touches only its registers.
        unsafe {
            // No instruction: one load serves all the fields.
            asm!("/* {:v} */", inout(vreg) fields, options(pure, nomem, nostack));
            let token = &std::mem::transmute::<[int32x4_t; 3], Quantised>([first, second, fields]);
            if const { W::CODING.by_block } {
                unroll!(half in [0, 1] {
                    self.multiply(&group.codes[4 * half..], [first, second][half]);
                    if const { W::CODING.spans == 2 || half == 1 } {
                        let after = self.totals();
                        let dots = corrected::<{ 2 + half }>(vsubq_s32(after, self.before), coding, fields);
                        self.block = s.multiply_add(dots, group.scales[half], self.block);
                        self.before = after;
                    }
                });
                self.sums = add_minimums(s, (coding, 0), group, token, self.sums);
                return;
            }
            let mut start = self.before;
            if const { W::CODING.spans == 1 } && coding.offset != 0 {
                let correction = s.splat_word(token.correction(coding, 0) as u32);
                asm!(
                    "sub {:v}.4s, {:v}.4s, {:v}.4s", lateout(vreg) start, in(vreg) self.before, in(vreg) correction,
                    options(nomem, nostack),
                );
            }
            self.multiply(&group.codes[..4], first);
            if const { W::CODING.spans == 2 } {
                start = corrected::<3>(self.totals(), coding, fields);
                self.sums = add_span(s, (coding, 0), vsubq_s32(start, self.before), group, token, self.sums);
            }
            self.multiply(&group.codes[4..], second);
            self.before = self.totals();
            let mut dots = vsubq_s32(self.before, start);
            if const { W::CODING.spans == 2 } {
                dots = corrected::<2>(dots, coding, fields);
            }
            self.sums = add_span(s, (coding, coding.spans - 1), dots, group, token, self.sums);
        }
    }

    /// # Safety
    /// The CPU must have the dot product.
    #[inline(always)]
    unsafe fn multiply(&mut self, rows: &[int32x4_t], activations: int32x4_t) {
        for row in 0..4 {
            // SAFETY: the caller's promise.
            self.running[row] = unsafe { sdot(self.running[row], rows[row], activations) };
        }
    }

    #[inline(always)]
    fn totals(&self) -> int32x4_t {
        let [a, b, c, d] = self.running;
        // SAFETY: NEON is part of the baseline.
        unsafe { vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d)) }
    }
}

/// Takes the offset out of `dots`. Lanes 2 and 3 of a token's `fields` are its `offset_sums`.
#[inline(always)]
fn corrected<const LANE: usize>(mut dots: int32x4_t, coding: Coding, fields: int32x4_t) -> int32x4_t {
    if coding.offset != 0 {
        // SAFETY: baseline instructions that touch only these registers.
        unsafe {
            let fields = if coding.offset == 4 { vshrq_n_s32(fields, 1) } else { fields };
            let factor = if coding.by_block { 1 } else { coding.offset.div_ceil(8).into() };
            asm!(
                "mla {:v}.4s, {:v}.4s, {:v}.s[{}]",
                inout(vreg) dots, in(vreg) held(factor), in(vreg) fields, const LANE,
                options(pure, nomem, nostack),
            );
        }
    }
    dots
}

#[inline(always)]
pub fn decode_one<const LEVEL: u8, W: Format>(s: Neon<LEVEL>, job: Job, out: &mut Sums) {
    // Small blocks take eight rows at once, to share the loop and the activations.
    if const { W::KIND.block_len() == GROUP } {
        rows::<LEVEL, W, 2>(s, job, out)
    } else {
        rows::<LEVEL, W, 1>(s, job, out)
    }
}

#[inline(always)]
fn rows<const LEVEL: u8, W: Format, const V: usize>(s: Neon<LEVEL>, job: Job, out: &mut Sums) {
    let zero = s.splat_word(0);
    for row in (0..BAND).step_by(4 * V) {
        let mut rows = [Rows { running: [zero; 4], before: zero, block: zero, sums: s.splat(0.0) }; V];
        let mut cursors =
            array!(v in V => array!(i in 4 => job.weights.as_ptr().wrapping_add((row + 4 * v + i) * job.stride())));
        let mut ahead = Ahead::new(job, row + 4 * V, 4 * V, 0);
        for tokens in job.activations[..job.groups].chunks_exact(W::GROUPS) {
            unroll!(v in [0, 1] {
                if const { v < V } {
                    let add = std::convert::identity(#[inline(always)] |g: usize, group| {
                        if v == 0 {
                            ahead.fetch::<_, W>(s, g);
                        }
                        // SAFETY: only levels that have the dot product come here.
                        unsafe { rows[v].add::<LEVEL, W>(s, &group, &tokens[g]) };
                        if W::CODING.by_block {
                            s.settle_words(&mut rows[v].block);
                        }
                        if V == 1 {
                            s.settle(&mut rows[v].sums);
                        }
                    });
                    // SAFETY: the cursors are on the band's rows, which have a block for each chunk of activations.
                    unsafe {
                        if const { matches!(W::KIND.block_bytes(), 18 | 34) } {
                            W::unpack(s, Loaded::next::<W>(&mut cursors[v]), add);
                        } else {
                            let blocks = ByRow { s, rows: cursors[v], stride: job.stride() };
                            let scales = if W::CODING.by_block { W::block_scale(s, blocks) } else { s.splat(0.0) };
                            W::unpack(s, blocks, add);
                            if const { W::CODING.by_block } {
                                let exact = std::mem::replace(&mut rows[v].block, zero);
                                rows[v].sums = add_exact(s, exact, scales, &tokens[0], rows[v].sums);
                            }
                            for cursor in &mut cursors[v] {
                                // In assembly, so that each row keeps a pointer, from which loads can go in pairs.
                                asm!(
                                    "add {0}, {0}, {1}", inout(reg) *cursor, const W::KIND.block_bytes(),
                                    options(pure, readonly, nostack),
                                );
                            }
                        }
                    }
                }
            });
        }
        for (out, rows) in out[row..].chunks_exact_mut(4).zip(rows) {
            // SAFETY: the chunk is one vector long.
            unsafe { s.store(out.as_mut_ptr(), rows.sums) };
        }
    }
}

/// Four rows' blocks where the file has them, a vector for each row.
#[derive(Clone, Copy)]
struct ByRow<S> {
    s: S,
    rows: [*const u8; 4],
    stride: usize,
}

impl<const LEVEL: u8> Blocks<Neon<LEVEL>> for ByRow<Neon<LEVEL>> {
    #[inline(always)]
    fn bytes(self, at: usize) -> [int32x4_t; 4] {
        // SAFETY: the formats read only within their block.
        array!(row in 4 => unsafe { vreinterpretq_s32_u8(vld1q_u8(self.rows[row].add(at))) })
    }

    /// In assembly, which keeps the loads in pairs and in their place.
    #[inline(always)]
    fn bytes32(self, at: usize) -> [int32x4_t; 8] {
        let mut bytes = [self.s.splat_word(0); 8];
        unroll!(row in [0, 1, 2, 3] {
            macro_rules! at_offsets {
                ($($known:literal)*) => {
                    match at {
                        $($known => asm!(
                            "ldp {:q}, {:q}, [{}, {}]",
                            lateout(vreg) bytes[row], lateout(vreg) bytes[4 + row],
                            in(reg) self.rows[row], const $known,
                            options(readonly, nostack, preserves_flags),
                        ),)*
                        _ => unreachable!("codes start at a multiple of 16"),
                    }
                };
            }
            // SAFETY: the formats read only within their block.
            unsafe { at_offsets!(0 16 32 48 64 80 96 112 128 144 160) }
        });
        bytes
    }

    #[inline(always)]
    fn again(self, _loaded: [int32x4_t; 8], at: usize) -> [int32x4_t; 8] {
        self.bytes32(at)
    }

    #[inline(always)]
    fn words(self, at: usize) -> [int32x4_t; 4] {
        self.s.transpose(self.bytes(at))
    }

    #[inline(always)]
    fn half(self, at: usize) -> float32x4_t {
        // SAFETY: as in `bytes`.
        unsafe { self.s.gather_f16(self.rows[0].add(at), self.stride) }
    }
}

/// Four rows' blocks of one f16 and 16 or 32 bytes, read with two instructions a row and no address arithmetic.
#[derive(Clone, Copy)]
pub struct Loaded {
    pub scales: uint16x4_t,
    pub bytes: [[int32x4_t; 4]; 2],
}

impl Loaded {
    /// # Safety
    /// Each cursor must point to a block of format `W`, and is moved past it.
    #[inline(always)]
    pub unsafe fn next<W: Format>(cursors: &mut [*const u8; 4]) -> Loaded {
        // SAFETY: reads exactly the blocks.
        unsafe {
            let (mut scales, mut bytes) = (vdup_n_u16(0), [[vdupq_n_s32(0); 4]; 2]);
            unroll!(row in [0, 1, 2, 3] {
                let at = &mut cursors[row];
                if row == 0 {
                    asm!("ldr {:h}, [{}], #2", lateout(vreg) scales, inout(reg) *at, options(pure, readonly, nostack));
                } else {
                    asm!(
                        "ld1 {{{:v}.h}}[{}], [{}], #2", inout(vreg) scales, const row, inout(reg) *at,
                        options(pure, readonly, nostack),
                    );
                }
                let [first, second] = &mut bytes;
                if const { W::KIND.block_bytes() == 18 } {
                    asm!(
                        "ldr {:q}, [{}], #16", lateout(vreg) first[row], inout(reg) *at,
                        options(pure, readonly, nostack),
                    );
                } else {
                    asm!(
                        "ldp {:q}, {:q}, [{}], #32", out(vreg) first[row], out(vreg) second[row], inout(reg) *at,
                        options(pure, readonly, nostack),
                    );
                }
            });
            Loaded { scales, bytes }
        }
    }
}

impl<const LEVEL: u8> Blocks<Neon<LEVEL>> for Loaded {
    #[inline(always)]
    fn bytes(self, at: usize) -> [int32x4_t; 4] {
        self.bytes[at / 16]
    }

    fn words(self, _at: usize) -> [int32x4_t; 4] {
        unreachable!("these formats have no packed scales")
    }

    #[inline(always)]
    fn half(self, _at: usize) -> float32x4_t {
        widen(self.scales)
    }
}
