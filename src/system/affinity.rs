//! Which cores a thread may run on.
#![allow(unsafe_code)]

use libc::cpu_set_t;

const MAX_CORES: usize = 8 * size_of::<cpu_set_t>();

fn empty() -> cpu_set_t {
    // SAFETY: the set is plain bits, and none set is the empty set.
    unsafe { std::mem::zeroed() }
}

fn current() -> Option<cpu_set_t> {
    let mut set = empty();
    // SAFETY: the size is that of the set passed.
    (unsafe { libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &mut set) } == 0).then_some(set)
}

/// A refusal only costs speed: Android may have taken the cores away in the meantime.
fn apply(set: &cpu_set_t) {
    // SAFETY: the size is that of the set passed.
    unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), set) };
}

/// Empty if the system does not say.
pub fn allowed_cores() -> Vec<usize> {
    let set = current().unwrap_or_else(empty);
    // SAFETY: every index lies within the set.
    (0..MAX_CORES).filter(|&core| unsafe { libc::CPU_ISSET(core, &set) }).collect()
}

/// Gives the thread its former cores back when dropped.
pub struct Pinned(Option<cpu_set_t>);

pub fn pin(cores: &[usize]) -> Pinned {
    let (before, mut set) = (current(), empty());
    // SAFETY: every index lies within the set.
    cores.iter().filter(|&&core| core < MAX_CORES).for_each(|&core| unsafe { libc::CPU_SET(core, &mut set) });
    apply(&set);
    Pinned(before)
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.0.iter().for_each(apply);
    }
}

#[test]
fn pinning_lasts_until_it_is_dropped() {
    let before = allowed_cores();
    let pinned = pin(&before[..1]);
    assert_eq!(allowed_cores(), before[..1]);
    drop(pinned);
    assert_eq!(allowed_cores(), before);
}
