use super::*;

fn team(threads: usize) -> Team<()> {
    Team::new(vec![(); threads], |_| None)
}

#[test]
fn every_cell_is_visited_once_whatever_the_tiles_and_threads() {
    let (mut rng, mut team) = (fastrand::Rng::with_seed(1), team(5));
    for _ in 0..300 {
        let (rows, columns) = (rng.usize(1..20), rng.usize(1..50));
        let mut table = vec![0; rows * columns];
        team.use_threads(rng.usize(1..=5));
        team.for_each(Grid::new(&mut table, columns, rng.usize(1..8), rng.usize(1..20)), |mut tile, _| {
            let first = tile.columns().start;
            for (row, cells) in tile.each_row() {
                cells.iter_mut().enumerate().for_each(|(i, cell)| *cell += 1 + row * columns + first + i);
            }
        });
        assert!(table.iter().copied().eq(1..=rows * columns));
    }
}

#[test]
fn claims_from_both_ends_meet_and_the_owner_leaves_most_to_the_others() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (count, threads) in [(1, 2), (7, 2), (500, 2), (500, 8)] {
        let (share, mut left) = (Share::default(), 3..3 + count);
        share.set(left.clone());
        while !left.is_empty() {
            let own = rng.bool();
            let parts = share.claim(own, threads).unwrap();
            assert!(parts.len() == 1 || own && !parts.is_empty() && 4 * threads * parts.len() <= left.len());
            assert!(if own { parts.start == left.start } else { parts.end == left.end });
            left = if own { parts.end..left.end } else { left.start..parts.start };
        }
        assert!(share.is_empty() && share.claim(true, threads).is_none() && share.claim(false, threads).is_none());
    }
}

#[test]
fn a_workers_panic_reaches_the_leader_and_the_team_goes_on() {
    let (mut team, leader, failed) = (team(3), std::thread::current().id(), AtomicBool::new(false));
    let mut cells = [0; 64];
    let panic = catch_unwind(AssertUnwindSafe(|| {
        team.for_each(Grid::rows(&mut cells, 1, 1), |_, _| {
            if std::thread::current().id() != leader {
                failed.store(true, SeqCst);
                panic!("from a worker");
            }
            wait(|| failed.load(SeqCst), None);
        })
    }));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"from a worker"));
    team.for_each(Grid::rows(&mut cells, 1, 1), |mut tile, _| tile.each_row().for_each(|(_, cell)| cell[0] = 7));
    assert_eq!(cells, [7; 64]);
}

#[test]
fn idle_workers_sleep_and_wake_for_the_next_phase() {
    let mut team = team(3);
    for _ in 0..2 {
        let all_asleep = || team.crew.board.seats[1..].iter().all(|seat| seat.asleep.load(SeqCst));
        assert!(wait(all_asleep, Some(Duration::from_secs(20))));
        let barrier = std::sync::Barrier::new(3);
        team.for_each(Grid::rows(&mut [0; 3], 1, 1), |_, _| _ = barrier.wait());
    }
}

#[test]
fn teams_that_share_a_crew_have_the_same_workers_and_keep_them() {
    let workers = |team: &mut Team<()>| {
        let barrier = std::sync::Barrier::new(2);
        let seen = Mutex::new(std::collections::HashSet::new());
        team.for_each(Grid::rows(&mut [0; 2], 1, 1), |_, _| {
            barrier.wait();
            seen.lock().unwrap().insert(std::thread::current().id());
        });
        seen.into_inner().unwrap()
    };
    let [mut first, mut second, larger] = [2, 2, 3].map(team);
    let firsts = workers(&mut first);
    assert_ne!(workers(&mut second), firsts);
    second.share(first.crew());
    second.share(larger.crew());
    drop(first);
    assert_eq!(workers(&mut second), firsts);
}

/// A core that no machine here has, and so plays one that is off or withheld.
const ABSENT: usize = 1000;

/// The cores that each of two threads may run on. Afterwards they are moved to `next`, as by the system.
fn cores_of_both(team: &mut Team<()>, next: &[usize]) -> Vec<Vec<usize>> {
    let barrier = std::sync::Barrier::new(2);
    let mut found = vec![Vec::new(); 2];
    let seen = Mutex::new(found.iter_mut());
    let _pinned = team.pin();
    team.for_each(Grid::rows(&mut [0; 2], 1, 1), |_, _| {
        barrier.wait();
        *seen.lock().unwrap().next().unwrap() = affinity::allowed_cores();
        affinity::keep_on(next);
    });
    found
}

#[test]
fn each_pass_returns_to_the_fast_cores_or_takes_all_while_those_are_away() {
    let all = affinity::allowed_cores();
    let last = all[all.len() - 1];
    for (fast, expected) in [(all[0], &all[..1]), (ABSENT, &all[..])] {
        let mut team = Team::new(vec![(); 2], |_| Some(CoreSet { fast: vec![fast], all: all.clone() }));
        for _ in 0..3 {
            assert_eq!(cores_of_both(&mut team, &[last]), [expected, expected]);
            assert_eq!(affinity::allowed_cores(), all);
        }
    }
}

#[test]
fn a_team_shrinks_to_the_cores_that_it_can_have() {
    let all = affinity::allowed_cores();
    let mut team = Team::new(vec![(); 3], |_| Some(CoreSet { fast: vec![all[0], ABSENT], all: all.clone() }));
    let _pinned = team.pin();
    assert_eq!(team.threads_at_work(), 3);
    team.use_threads(2);
    assert_eq!(team.threads_at_work(), 1);
}
