//! The threads that share each phase of a forward pass.
//!
//! A token has some 150 phases, too many to wake a pool for. Rayon's workers join once, claim parts
//! from a counter, and between phases spin briefly, then yield, then sleep. A phase ends when its
//! parts are done, not when every worker has come by, so a preempted worker delays nobody unless it
//! holds a part.
#![allow(unsafe_code)]

mod parts;
#[cfg(test)]
mod tests;

pub use parts::{Grid, Parts, Tile};

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::topology::CoreSet;

const SPINS: usize = 200;
/// Longer than sampling a token takes, so that workers stay awake while text is generated.
const PATIENCE: Duration = Duration::from_millis(2);

/// Does parts `from..to` as the thread with this number.
type Phase<'a> = &'a (dyn Fn(std::ops::Range<usize>, usize) + Sync);

/// Keeps a busy atomic on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Default)]
struct Seat {
    thread: OnceLock<Thread>,
    asleep: AtomicBool,
}

#[derive(Default)]
struct Board {
    /// The phase's number of parts in the high half, and the first unclaimed one in the low half.
    claims: Line<AtomicU64>,
    finished: Line<AtomicUsize>,
    /// Points to a [`Phase`]. Only whoever holds unfinished parts may follow it.
    phase: AtomicPtr<()>,
    /// Threads that take part, the leader included.
    active: AtomicUsize,
    dismissed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    seats: Vec<Seat>,
}

impl Board {
    fn has_work_for(&self, thread: usize) -> bool {
        let claims = self.claims.0.load(Relaxed);
        (claims as u32) < (claims >> 32) as u32 && thread < self.active.load(Relaxed)
    }

    /// Does parts until none is left to claim.
    fn work(&self, thread: usize) {
        let mut claims = self.claims.0.load(Relaxed);
        loop {
            let (count, next, active) = ((claims >> 32) as usize, claims as u32 as usize, self.active.load(Relaxed));
            if next >= count || thread >= active {
                return;
            }
            // Long runs first, which stream through memory; short ones last, which even out unequal cores.
            let share = (count - next).div_ceil(2 * active);
            if let Err(newer) = self.claims.0.compare_exchange_weak(claims, claims + share as u64, AcqRel, Relaxed) {
                claims = newer;
                continue;
            }
            // SAFETY: the leader keeps the phase alive until these parts are counted as finished.
            let phase = unsafe { *self.phase.load(Relaxed).cast::<Phase>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| phase(next..next + share, thread))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            self.finished.0.fetch_add(share, Release);
            claims = self.claims.0.load(Relaxed);
        }
    }

    fn serve(&self, thread: usize) {
        let seat = &self.seats[thread - 1];
        seat.thread.get_or_init(std::thread::current);
        let wanted = || self.has_work_for(thread) || self.dismissed.load(Relaxed);
        while !self.dismissed.load(Relaxed) {
            self.work(thread);
            if !wait(wanted, Some(PATIENCE)) {
                seat.asleep.store(true, SeqCst);
                // Pairs with `wake`: either the leader sees this seat asleep, or its work is seen here.
                fence(SeqCst);
                if !wanted() {
                    std::thread::park();
                }
                seat.asleep.store(false, Relaxed);
            }
        }
    }

    fn wake(&self, workers: usize) {
        fence(SeqCst);
        for seat in self.seats[..workers].iter().filter(|seat| seat.asleep.load(Acquire)) {
            seat.thread.get().expect("set before the first sleep").unpark();
        }
    }
}

/// Whether `ready` came true in time. Yielding lets a preempted thread on the same core finish.
fn wait(ready: impl Fn() -> bool, patience: Option<Duration>) -> bool {
    let mut since = None;
    loop {
        for _ in 0..if since.is_none() { SPINS } else { 1 } {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if patience.is_some_and(|patience| waited > patience) {
            return false;
        }
        std::thread::yield_now();
    }
}

/// The calling thread leads, and each thread has a scratch area of type `S`.
pub struct Team<S> {
    board: Arc<Board>,
    scratch: Vec<Line<Mutex<S>>>,
    _pool: Option<rayon::ThreadPool>,
}

impl<S: Send> Team<S> {
    /// One thread for each scratch area. Worker `i` stays on `cores(i)`, where that names any.
    pub fn new(scratch: Vec<S>, cores: impl Fn(usize) -> Option<CoreSet>) -> Result<Team<S>> {
        let workers = scratch.len() - 1;
        let seats = (0..workers).map(|_| Seat::default()).collect();
        let board = Arc::new(Board { seats, active: scratch.len().into(), ..Board::default() });
        let builder =
            rayon::ThreadPoolBuilder::new().num_threads(workers).thread_name(|i| format!("pudu-cpu-{}", i + 1));
        let pool = (workers > 0).then(|| builder.build()).transpose().context("cannot start the CPU threads")?;
        if let Some(pool) = &pool {
            let (board, cores): (_, Vec<_>) = (board.clone(), (1..=workers).map(cores).collect());
            pool.spawn_broadcast(move |context| {
                let _pinned = cores[context.index()].as_ref().map(CoreSet::pin);
                board.serve(context.index() + 1);
            });
        }
        let scratch = scratch.into_iter().map(|scratch| Line(Mutex::new(scratch))).collect();
        Ok(Team { board, scratch, _pool: pool })
    }

    pub fn threads(&self) -> usize {
        self.board.active.load(Relaxed)
    }

    /// Leaves the phases from now on to the first `threads` threads.
    pub fn use_threads(&mut self, threads: usize) {
        self.board.active.store(threads.clamp(1, self.scratch.len()), Relaxed);
    }

    /// Runs `work` on every part and returns when all are done. A panic in any thread resumes here.
    pub fn for_each<P: Parts>(&mut self, parts: P, work: impl Fn(P::Part, &mut S) + Sync) {
        let scratch = &self.scratch;
        self.run(parts.count(), &|indices, thread| {
            let mut scratch = scratch[thread].0.lock().unwrap_or_else(PoisonError::into_inner);
            for index in indices {
                // SAFETY: `run` gives out each index below the count once.
                work(unsafe { parts.take(index) }, &mut scratch);
            }
        });
    }

    fn run(&self, count: usize, phase: Phase) {
        let board = &*self.board;
        if count == 1 || self.threads() == 1 {
            return phase(0..count, 0);
        }
        board.finished.0.store(0, Relaxed);
        board.phase.store((&raw const phase).cast_mut().cast(), Relaxed);
        board.claims.0.store(u64::from(u32::try_from(count).expect("parts are rows or tokens")) << 32, Release);
        board.wake(self.threads() - 1);
        board.work(0);
        wait(|| board.finished.0.load(Acquire) == count, None);
        let panic = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl<S> Drop for Team<S> {
    fn drop(&mut self) {
        self.board.dismissed.store(true, Relaxed);
        self.board.wake(self.board.seats.len());
    }
}
