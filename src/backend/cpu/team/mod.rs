//! The threads that share each phase of a forward pass.
//!
//! A token has some 150 phases, too many to wake a pool for. Rayon's workers join once, and
//! between phases spin briefly, then yield, then sleep. Each thread gets a run of parts and then takes from the
//! others', which evens out unequal cores. A phase ends when its parts are done, not when every worker
//! has come by, so a preempted worker delays nobody unless it has claimed parts.
#![allow(unsafe_code)]

mod parts;
#[cfg(test)]
mod tests;
mod workers;

pub use parts::{Grid, MOST_IN_SERIES, Parts, Series, Tile};

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::topology::CoreSet;
use crate::system::affinity::{self, SavedCores};
use workers::Workers;

const SPINS: usize = 200;
/// Longer than sampling a token takes, so that workers stay awake while text is generated.
const PATIENCE: Duration = Duration::from_millis(2);

/// Does some parts, as the thread with this number.
type Phase<'a> = &'a (dyn Fn(Range<usize>, usize) + Sync);

/// Keeps a busy value on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

/// A thread's run of parts: the end in the high half, the first unclaimed one in the low half.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn set(&self, parts: Range<usize>) {
        self.0.store((parts.end as u64) << 32 | parts.start as u64, Release);
    }

    fn is_empty(&self) -> bool {
        let share = self.0.load(Relaxed);
        share as u32 == (share >> 32) as u32
    }

    /// The owner takes from the front, so that it streams through memory. The others take single parts from the back.
    ///
    /// A claim waits for the core's stores, which a short part feels. So the owner takes several, but few: of parts
    /// that cost alike, a core of a quarter of the others' speed is done with them before those are with the rest.
    fn claim(&self, own: bool, threads: usize) -> Option<Range<usize>> {
        let left = |share: u64| share as u32 as usize..(share >> 32) as usize;
        let count = |share: u64| (left(share).len() / (4 * threads)).max(1);
        let less = |share: u64| if own { share + count(share) as u64 } else { share - (1 << 32) };
        let share =
            self.0.fetch_update(AcqRel, Relaxed, |share| (!left(share).is_empty()).then(|| less(share))).ok()?;
        let Range { start, end } = left(share);
        Some(if own { start..start + count(share) } else { end - 1..end })
    }
}

#[derive(Default)]
struct Seat {
    share: Line<Share>,
    thread: OnceLock<Thread>,
    asleep: AtomicBool,
}

#[derive(Default)]
struct Board {
    finished: Line<AtomicUsize>,
    /// Points to a [`Phase`]. Only whoever holds parts that are not counted as finished may follow it.
    phase: Line<AtomicPtr<()>>,
    /// Threads that take part, the leader included.
    active: AtomicUsize,
    /// Counts the calls of [`Team::pin`].
    pinnings: AtomicUsize,
    dismissed: AtomicBool,
    /// Held through a phase, since several teams may have this board.
    leader: Mutex<()>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// The first is the leader's.
    seats: Vec<Seat>,
}

impl Board {
    /// Does the thread's own parts, then whatever is left of the others'.
    fn work(&self, thread: usize) {
        let active = self.active.load(Relaxed);
        for owner in (thread..active).chain(0..thread.min(active)) {
            let mut done = 0;
            while let Some(parts) = self.seats[owner].share.0.claim(owner == thread, active) {
                // SAFETY: the leader keeps the phase alive until these parts are counted as finished.
                let phase = unsafe { *self.phase.0.load(Relaxed).cast::<Phase>() };
                done += parts.len();
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| phase(parts, thread))) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                }
            }
            if done > 0 {
                self.finished.0.fetch_add(done, Release);
            }
        }
    }

    fn serve(&self, thread: usize, cores: Option<CoreSet>) {
        let seat = &self.seats[thread];
        seat.thread.get_or_init(std::thread::current);
        let wanted = || !seat.share.0.is_empty() || self.dismissed.load(Relaxed);
        let mut pinned = 0;
        while !self.dismissed.load(Relaxed) {
            if wait(wanted, Some(PATIENCE)) {
                // Pairs with `Share::set`, so that a pinning before it is seen.
                fence(Acquire);
                if let Some(cores) = &cores
                    && pinned != self.pinnings.load(Relaxed)
                {
                    pinned = self.pinnings.load(Relaxed);
                    cores.enter();
                }
                self.work(thread);
                continue;
            }
            seat.asleep.store(true, SeqCst);
            // Pairs with `wake`: either the leader sees this seat asleep, or its share is seen here.
            fence(SeqCst);
            if !wanted() {
                std::thread::park();
            }
            seat.asleep.store(false, Relaxed);
        }
    }

    fn wake(&self, threads: usize) {
        fence(SeqCst);
        for seat in self.seats[..threads].iter().filter(|seat| seat.asleep.load(Acquire)) {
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

/// The workers of a team, or of several that take turns. They end with the last of those.
pub struct Crew {
    board: Arc<Board>,
    workers: Option<Workers>,
}

/// The calling thread leads, and each thread has a scratch area of type `S`.
pub struct Team<S> {
    crew: Arc<Crew>,
    scratch: Vec<Line<Mutex<S>>>,
    /// The leader's.
    cores: Option<CoreSet>,
    /// How many cores the latest pinning gave.
    room: usize,
}

impl<S: Send> Team<S> {
    /// One thread for each scratch area, or as many as the system allows: results do not depend on their number.
    /// [`Team::pin`] puts thread `i` on `cores(i)`, where that names any.
    pub fn new(scratch: Vec<S>, cores: impl Fn(usize) -> Option<CoreSet>) -> Team<S> {
        let seats = scratch.iter().map(|_| Seat::default()).collect();
        let board = Arc::new(Board { seats, ..Board::default() });
        let workers = Workers::hire(scratch.len() - 1);
        let threads = 1 + workers.as_ref().map_or(0, Workers::count);
        if let Some(workers) = &workers {
            let board = board.clone();
            let cores: Vec<_> = (0..threads).map(&cores).collect();
            workers.start(move |worker| board.serve(worker + 1, cores[worker + 1].clone()));
        }
        let scratch: Vec<_> = scratch.into_iter().take(threads).map(|one| Line(Mutex::new(one))).collect();
        board.active.store(scratch.len(), Relaxed);
        Team { crew: Arc::new(Crew { board, workers }), scratch, cores: cores(0), room: usize::MAX }
    }

    pub fn crew(&self) -> &Arc<Crew> {
        &self.crew
    }

    /// Lets its own workers go for those of another team of its size. Otherwise each team's would be waiting, on the
    /// cores that the other's need, just as those are woken.
    pub fn share(&mut self, crew: &Arc<Crew>) {
        if crew.size() == self.crew.size() {
            self.crew = crew.clone();
        }
    }

    /// Puts the threads on their cores: the leader until the result is dropped. Each pass does this anew, since Android
    /// takes cores away and resets affinities as an app leaves the foreground and returns.
    pub fn pin(&mut self) -> Option<SavedCores> {
        let cores = self.cores.as_ref()?;
        let saved = SavedCores::of_this_thread();
        cores.enter();
        self.room = affinity::allowed_count().max(1);
        self.crew.board.pinnings.fetch_add(1, Relaxed);
        Some(saved)
    }

    /// A team of a thread a core shrinks with its cores. One that was asked to be larger stays so.
    fn threads_at_work(&self) -> usize {
        match &self.cores {
            Some(cores) if self.threads() <= cores.fast.len() => self.threads().min(self.room),
            _ => self.threads(),
        }
    }

    pub fn threads(&self) -> usize {
        self.crew.board.active.load(Relaxed)
    }

    /// Leaves the phases from now on to the first `threads` threads.
    pub fn use_threads(&mut self, threads: usize) {
        self.crew.board.active.store(threads.clamp(1, self.scratch.len()), Relaxed);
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
        let board = &*self.crew.board;
        let threads = self.threads_at_work().min(count);
        if threads <= 1 {
            return phase(0..count, 0);
        }
        assert!(u32::try_from(count).is_ok());
        let leading = board.leader.lock().unwrap_or_else(PoisonError::into_inner);
        board.finished.0.store(0, Relaxed);
        board.phase.0.store((&raw const phase).cast_mut().cast(), Relaxed);
        for (thread, seat) in board.seats[..threads].iter().enumerate().rev() {
            seat.share.0.set((count * thread).div_ceil(threads)..(count * (thread + 1)).div_ceil(threads));
        }
        board.wake(threads);
        board.work(0);
        wait(|| board.finished.0.load(Acquire) == count, None);
        let panic = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(leading);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Crew {
    fn size(&self) -> usize {
        self.workers.as_ref().map_or(0, Workers::count)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.dismissed.store(true, Relaxed);
        self.board.wake(self.board.seats.len());
        drop(self.workers.take());
    }
}
