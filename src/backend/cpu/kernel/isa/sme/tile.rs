//! The `smopa` tile. It needs no SME2, and takes any vector length.
//!
//! A row of a ZA tile is a token, and a column is a row of weights. ZA0 and ZA2 hold a step's integer sums, and ZA1 the
//! float sums. Those are added by `fmopa` on one column at a time, which rounds as `product::add_exact` does.

use std::arch::aarch64::int32x4_t;
use std::arch::asm;

use super::super::super::{BAND, Sums};

/// A word for each row of a band, or for as many tokens.
pub type Line = [int32x4_t; BAND / 4];

/// The lines for the columns that make one exact sum: codes, early minimums, scales and late minimums, in this order.
/// Where the weights have a minimum, the tokens have the sum that it multiplies.
#[derive(Clone, Copy)]
pub struct Step {
    /// Words of four codes.
    pub quads: usize,
    /// The weights' lines for each quad. A second one counts 256 times.
    pub planes: usize,
    pub early: usize,
    pub late: usize,
}

impl Step {
    pub fn lines(self, planes: usize) -> usize {
        self.quads * planes + self.early + 1 + self.late
    }
}

/// False if a caller has left values in ZA, which the ABI would have this code save for it.
///
/// # Safety
/// The CPU must have SME.
pub unsafe fn is_free() -> bool {
    let save_area: usize;
    // SAFETY: the caller's promise.
    unsafe { asm!(".arch_extension sme", "mrs {}, tpidr2_el0", out(reg) save_area, options(nomem, nostack)) };
    save_area == 0
}

/// Adds the products of `steps` steps to each token's sums.
///
/// # Safety
/// The CPU must have SME.
pub unsafe fn accumulate(step: Step, steps: usize, weights: &[Line], tokens: &[Line], out: &mut [Sums]) {
    assert!(steps > 0 && step.quads > 0 && matches!(step.planes, 1 | 2) && out.len() <= BAND);
    assert!(weights.len() >= steps * step.lines(step.planes) && tokens.len() >= steps * step.lines(1));
    let vector_bytes: usize;
    // SAFETY: the caller's promise.
    unsafe { asm!(".arch_extension sme", "rdsvl {}, #1", out(reg) vector_bytes, options(nomem, nostack)) };
    let lanes = (vector_bytes / 4).min(BAND);
    for (chunk, out) in out.chunks_mut(lanes).enumerate() {
        for row in (0..BAND).step_by(lanes) {
            // SAFETY: a vector length is a power of two, so `lanes` words from these places lie in a line and in a
            // token's sums, and the lines were counted above. No compiled code runs in streaming mode, and entering it
            // clears only registers that are declared.
            unsafe {
                asm!(
                    ".arch_extension sme",
                    ".macro next_lines",
                    "   ld1w {{z0.s}}, p1/z, [x1]",
                    "   ld1w {{z1.s}}, p1/z, [x0]",
                    "   add x1, x1, #{line}",
                    "   add x0, x0, #{line}",
                    ".endm",
                    ".macro each_token move:vararg",
                    "   mov x10, x2",
                    "   mov w12, #0",
                    "8: \\move",
                    "   add x10, x10, #{line}",
                    "   add w12, w12, #1",
                    "   cmp w12, w3",
                    "   b.lo 8b",
                    ".endm",
                    ".macro add_minimums count",
                    "   cbz \\count, 9f",
                    "   mov x10, \\count",
                    "8: next_lines",
                    "   fmopa za1.s, p1/m, p1/m, z0.s, z1.s",
                    "   subs x10, x10, #1",
                    "   b.ne 8b",
                    "9:",
                    ".endm",

                    "   smstart",
                    "   ptrue p0.b",
                    "   whilelo p1.s, xzr, x9",
                    "   each_token ld1w {{za1h.s[w12, 0]}}, p1/z, [x10]",
                    // A step: its integer sums.
                    "2: zero {{za0.s, za2.s}}",
                    "   mov x10, x5",
                    "3: next_lines",
                    "   smopa za0.s, p0/m, p0/m, z0.b, z1.b",
                    "   tbz x6, #1, 4f",
                    "   ld1w {{z2.s}}, p1/z, [x0]",
                    "   add x0, x0, #{line}",
                    "   smopa za2.s, p0/m, p0/m, z0.b, z2.b",
                    "4: subs x10, x10, #1",
                    "   b.ne 3b",
                    "   add_minimums x7",
                    // The scales, for one row of weights after another.
                    "   next_lines",
                    "   pfalse p2.b",
                    "   mov w12, #0",
                    "5: pnext p2.s, p1, p2.s",
                    "   mova z2.s, p0/m, za0v.s[w12, 0]",
                    "   tbz x6, #1, 6f",
                    "   mova z3.s, p0/m, za2v.s[w12, 0]",
                    "   lsl z3.s, z3.s, #8",
                    "   add z2.s, z2.s, z3.s",
                    "6: scvtf z2.s, p0/m, z2.s",
                    "   fmul z2.s, z2.s, z0.s",
                    "   fmopa za1.s, p1/m, p2/m, z2.s, z1.s",
                    "   add w12, w12, #1",
                    "   cmp w12, w9",
                    "   b.lo 5b",
                    "   add_minimums x8",
                    "   subs x4, x4, #1",
                    "   b.ne 2b",
                    "   each_token st1w {{za1h.s[w12, 0]}}, p1, [x10]",
                    "   smstop",

                    ".purgem next_lines",
                    ".purgem each_token",
                    ".purgem add_minimums",
                    line = const size_of::<Line>(),
                    in("x0") weights.as_ptr().cast::<u32>().add(row),
                    in("x1") tokens.as_ptr().cast::<u32>().add(chunk * lanes),
                    in("x2") out.as_mut_ptr().cast::<f32>().add(row),
                    in("x3") out.len(),
                    in("x4") steps,
                    in("x5") step.quads,
                    in("x6") step.planes,
                    in("x7") step.early,
                    in("x8") step.late,
                    in("x9") lanes,
                    clobber_abi("C"),
                    options(nostack),
                );
            }
        }
    }
}

/// Older versions of qemu offer SME, but get `smopa` wrong.
///
/// # Safety
/// The CPU must have SME.
pub unsafe fn gives_a_times_table() -> bool {
    let codes: [u32; BAND] = std::array::from_fn(|index| index as u32);
    // SAFETY: both are plain words.
    let lines: [Line; 2] = unsafe { std::mem::transmute([codes, [1f32.to_bits(); BAND]]) };
    let mut table = [[0.0; BAND]; BAND];
    // SAFETY: the caller's promise.
    unsafe { accumulate(Step { quads: 1, planes: 1, early: 0, late: 0 }, 1, &lines, &lines, &mut table) };
    table == std::array::from_fn(|token| std::array::from_fn(|row| (token * row) as f32))
}
