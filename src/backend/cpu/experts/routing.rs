//! Which experts take which tokens.

use std::ops::Range;

use anyhow::Result;

use super::super::buffer::Buffer;
use super::super::kernel::MAX_TILE;
use super::super::team::{Grid, Team};
use super::Demand;
use crate::model::{Experts, MAX_CHOSEN, Router, Scoring};

/// A token's turn at an expert.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Visit {
    pub token: u32,
    pub expert: u32,
    pub weight: f32,
}

/// The visits of one expert.
pub struct Group {
    pub expert: usize,
    pub visits: Range<usize>,
}

pub struct Routing {
    by_token: Vec<Visit>,
    by_expert: Vec<Visit>,
    /// For each expert, where its next visit goes.
    places: Buffer<u32>,
    /// Of the experts that were chosen, in order.
    groups: Vec<Group>,
}

impl Routing {
    pub fn new(demand: Demand) -> Result<Routing> {
        let visits = || Vec::with_capacity(demand.batch * demand.chosen);
        let groups = Vec::with_capacity(demand.experts);
        Ok(Routing { by_token: visits(), by_expert: visits(), places: Buffer::new(demand.experts)?, groups })
    }

    pub fn bytes(demand: Demand) -> usize {
        2 * demand.batch * demand.chosen * size_of::<Visit>() + demand.experts * (size_of::<Group>() + size_of::<u32>())
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub fn groups_mut(&mut self) -> &mut [Group] {
        &mut self.groups
    }

    pub fn visits(&self, group: &Group) -> &[Visit] {
        &self.by_expert[group.visits.clone()]
    }

    /// `logits` has a row for each token, and is used up.
    pub fn choose<S: Send>(&mut self, team: &mut Team<S>, experts: &Experts, logits: &mut [f32]) {
        let count = experts.each.len();
        let chosen = experts.router.chosen;
        self.by_token.resize(logits.len() / count * chosen, Visit::default());
        let parts = (Grid::rows(logits, count, MAX_TILE), Grid::rows(&mut self.by_token, chosen, MAX_TILE));
        team.for_each(parts, |(mut logits, mut visits), _| {
            for ((token, logits), (_, visits)) in logits.each_row().zip(visits.each_row()) {
                choose(&experts.router, token, logits, visits);
                visits.iter_mut().for_each(|visit| visit.weight *= experts.each[visit.expert as usize].scale);
            }
        });
        self.sort(count);
    }

    fn sort(&mut self, experts: usize) {
        let places = &mut self.places[..experts];
        places.fill(0);
        self.by_token.iter().for_each(|visit| places[visit.expert as usize] += 1);
        self.groups.clear();
        let mut start = 0;
        for (expert, place) in places.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            let end = start + *place as usize;
            self.groups.push(Group { expert, visits: start..end });
            *place = start as u32;
            start = end;
        }
        self.by_expert.resize(start, Visit::default());
        for visit in &self.by_token {
            let place = &mut places[visit.expert as usize];
            self.by_expert[*place as usize] = *visit;
            *place += 1;
        }
    }
}

/// Fills `visits`, the best first. Logits that are not finite give valid experts, with weights that are not finite.
fn choose(router: &Router, token: usize, logits: &mut [f32], visits: &mut [Visit]) {
    let scores = score(router.scoring, logits);
    let mut ranks = [0.0; MAX_CHOSEN];
    for (expert, &score) in scores.iter().enumerate() {
        let rank = router.bias.as_ref().map_or(score, |bias| score + bias[expert]);
        let mut place = expert.min(visits.len());
        while place > 0 && rank > ranks[place - 1] {
            if place < visits.len() {
                visits[place] = visits[place - 1];
                ranks[place] = ranks[place - 1];
            }
            place -= 1;
        }
        if place < visits.len() {
            visits[place] = Visit { token: token as u32, expert: expert as u32, weight: score };
            ranks[place] = rank;
        }
    }
    let sum = visits.iter().map(|visit| visit.weight).sum::<f32>().max(Router::LEAST_SUM);
    visits.iter_mut().for_each(|visit| visit.weight /= sum);
}

fn score(scoring: Scoring, logits: &mut [f32]) -> &[f32] {
    match scoring {
        Scoring::Sigmoid => logits.iter_mut().for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp())),
        Scoring::Softmax => {
            let largest = logits.iter().copied().fold(f32::MIN, f32::max);
            logits.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
            let total: f32 = logits.iter().sum();
            logits.iter_mut().for_each(|logit| *logit /= total);
        }
    }
    logits
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Matrix;
    use crate::quant::Type;

    fn chosen(scoring: Scoring, bias: Option<Vec<f32>>, mut logits: [f32; 4]) -> [(u32, f32); 2] {
        let projection = Matrix::random(Type::F32, 4, 1, &mut fastrand::Rng::with_seed(0)).into();
        let mut visits = [Visit::default(); 2];
        choose(&Router { norm: None, projection, scoring, bias, chosen: 2 }, 0, &mut logits, &mut visits);
        visits.map(|visit| (visit.expert, (visit.weight * 1000.0).round() / 1000.0))
    }

    #[test]
    fn a_bias_moves_the_choice_but_not_the_weights() {
        let logits = [0.0, 3f32.ln(), -9.0, 1.0];
        assert_eq!(chosen(Scoring::Sigmoid, Some(vec![1.0, 0.0, 0.0, 0.0]), logits), [(0, 0.4), (1, 0.6)]);
    }

    #[test]
    fn the_first_wins_a_tie_and_a_fault_shows_in_the_weights() {
        assert_eq!(chosen(Scoring::Softmax, None, [0.0, 500.0, 500.0, 500.0]), [(1, 0.5), (2, 0.5)]);
        assert!(chosen(Scoring::Softmax, None, [0.0, 1.0, 2.0, f32::NAN]).iter().all(|(_, weight)| weight.is_nan()));
    }
}
