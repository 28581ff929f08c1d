//! Prefill on SME's matrix unit, to the bits of the other kernels. Cores share the unit, so one thread at a time
//! takes its band there, and the others go on with NEON.

mod panel;
mod tile;

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::super::MAX_TILE;
use super::super::product::{self, Job, Memory, Sums};
use super::neon::{I8MM, Neon};
use crate::quant::Type;

/// When a band goes to the unit.
#[derive(Clone, Copy, PartialEq)]
pub enum Sme {
    Never,
    Always,
    WhereFaster,
}

static UNIT: Mutex<()> = Mutex::new(());
/// For each type, whether the unit beat NEON on the first band that it got.
static IS_FASTER: [OnceLock<bool>; Type::ALL.len()] = [const { OnceLock::new() }; Type::ALL.len()];

pub fn works() -> bool {
    const SME: libc::c_ulong = 1 << 23;
    const SME_I8I32: libc::c_ulong = 1 << 26;
    // SAFETY: it only reads what the kernel left for the process.
    let features = unsafe { libc::getauxval(libc::AT_HWCAP2) };
    // SAFETY: the CPU has just said that it has SME.
    features & (SME | SME_I8I32) == SME | SME_I8I32 && unsafe { tile::is_free() && tile::gives_a_times_table() }
}

/// Multiplies the band, unless that is left to NEON.
///
/// # Safety
/// The CPU must have SME, unless `when` is never.
pub unsafe fn multiply(s: Neon<I8MM>, when: Sme, job: &Job, memory: &mut Memory, out: &mut [Sums]) -> bool {
    // SAFETY: the caller's promise.
    if when == Sme::Never || job.tokens <= MAX_TILE || unsafe { !tile::is_free() } {
        return false;
    }
    let verdict = &IS_FASTER[Type::ALL.iter().position(|&kind| kind == job.kind).expect("all types are listed")];
    // A timing holds only for batches that fill a panel.
    if when == Sme::WhereFaster && (job.tokens < panel::TOKENS || verdict.get() == Some(&false)) {
        return false;
    }
    let Ok(_unit) = UNIT.try_lock() else { return false };
    if when == Sme::WhereFaster {
        verdict.get_or_init(|| {
            let neon = best_time(|| product::run(s, job, memory, out));
            // SAFETY: the caller's promise.
            let unit = best_time(|| unsafe { panel::multiply(s, *job, &mut memory.panel, out) });
            unit < neon.mul_f32(0.9)
        });
    }
    // SAFETY: the caller's promise.
    unsafe { panel::multiply(s, *job, &mut memory.panel, out) };
    true
}

/// The first run also fetches the weights, and any may be preempted.
fn best_time(mut work: impl FnMut()) -> Duration {
    (0..3).fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        work();
        best.min(start.elapsed())
    })
}
