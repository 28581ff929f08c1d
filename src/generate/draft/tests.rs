//! The gate, with the lookup and with made-up drafters.

use super::*;
use crate::engine::EMBEDDED;

fn guesses(speculator: &mut Speculator, history: &[u32], most: usize) -> Vec<u32> {
    let mut draft = Vec::new();
    speculator.look_up(history, most, &mut draft).unwrap();
    draft
}

/// The tokens drafted while `answer` is generated, where a pass takes `cost(drafted)` milliseconds.
fn drafted(prompt: &[u32], answer: &[u32], mut cost: impl FnMut(usize) -> u64) -> usize {
    let mut history = prompt.to_vec();
    let mut speculator = Speculator::new(&history);
    let mut total = 0;
    speculator.timed(0, Duration::from_millis(cost(0)));
    for &id in answer {
        let count = guesses(&mut speculator, &history, usize::MAX).len();
        speculator.timed(count, Duration::from_millis(cost(count)));
        total += count;
        history.push(id);
        speculator.observe(&history);
    }
    total
}

#[test]
fn a_draft_continues_the_longest_match() {
    let three = |history: &[u32]| guesses(&mut Speculator::new(history), history, 3);
    assert_eq!(three(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 0, 1, 2, 3, 4, 5, 6]), [7, 8, 9]);
    assert_eq!(three(&[7, 8].repeat(4)), [7, 8, 7]);
    assert_eq!(three(&[1, 2, 3, 4, 5, 6, 7, EMBEDDED, 1, 2, 3, 4, 5, 6]), [7]);
}

#[test]
fn it_backs_off_when_guesses_are_wrong_or_passes_are_dear() {
    let mut rng = fastrand::Rng::with_seed(5);
    let noise: Vec<u32> = (0..1000).map(|_| rng.u32(..40)).collect();
    let (prompt, other) = noise.split_at(500);
    let cheap = |drafted| 10 + drafted as u64;
    assert!(drafted(prompt, prompt, cheap) > 3000);
    assert!(drafted(prompt, other, cheap) < 50);
    assert!(drafted(prompt, prompt, |drafted| 10 * (1 + drafted as u64)) < 300);
}

#[test]
fn one_preempted_pass_does_not_end_it() {
    let text: Vec<u32> = (0..500).collect();
    let mut unlucky = true;
    let cost = |drafted| if drafted > 0 && std::mem::take(&mut unlucky) { 1000 } else { 10 + drafted as u64 };
    assert!(drafted(&text, &text, cost) > 3000);
}

/// Its guesses turn out to have these odds, in turn.
struct Dear<'a> {
    cost: f32,
    odds: &'a [f32],
    made: usize,
}

impl Drafter for Dear<'_> {
    fn prospect(&self, _: usize) -> (f32, f32) {
        (self.cost, 0.8)
    }

    fn guess(&mut self, _: &[u32]) -> Result<Option<(u32, f32)>> {
        self.made += 1;
        Ok(Some((0, self.odds[self.made - 1])))
    }
}

#[test]
fn guesses_that_cost_time_are_made_only_while_they_promise_a_gain() {
    let gate = Gate { costs: std::array::from_fn(|drafted| 1.0 + 0.1 * drafted as f32), margin: 1.1 };
    let made_and_kept = |cost, odds: &[f32]| {
        let mut drafter = Dear { cost, odds, made: 0 };
        let mut draft = Vec::new();
        gate.fill(&mut drafter, usize::MAX, &mut draft).unwrap();
        (drafter.made, draft.len())
    };
    assert_eq!(made_and_kept(0.1, &[1.0; 7]), (7, 7));
    assert_eq!(made_and_kept(0.1, &[0.9, 0.9, 0.05]), (3, 2));
    assert_eq!(made_and_kept(0.1, &[0.01]), (1, 0));
    assert_eq!(made_and_kept(0.6, &[]), (0, 0));
}

#[test]
fn a_lookup_gives_way_to_a_network_that_promises_more() {
    let history = [1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4];
    let mut speculator = Speculator::new(&history);
    assert!(!guesses(&mut speculator, &history, 3).is_empty());
    speculator.networks_rate = speculator.gate(1.0).best_rate(&Dear { cost: 0.05, odds: &[], made: 0 });
    assert!(guesses(&mut speculator, &history, 3).is_empty());
}

#[test]
fn slow_first_passes_and_one_slow_size_are_forgotten() {
    let mut speculator = Speculator::new(&[]);
    speculator.timed(0, Duration::from_millis(40));
    speculator.timed(3, Duration::from_millis(120));
    (0..60).for_each(|_| speculator.timed(2, Duration::from_millis(12)));
    assert!(speculator.single < 0.0121 && speculator.cost(3) < 1.2, "{} {}", speculator.single, speculator.cost(3));
}
