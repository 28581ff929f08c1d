//! Asks the system for the chosen experts, while it has to read them from storage.
//!
//! A page fault reads a little and waits, where a request has all of a layer's experts under way at once. But a request
//! for what is in memory already costs time too, so none is made once the faults have stopped.

use super::super::team::{Grid, Team};
use super::routing::Group;
use crate::model::Experts;
use crate::system;

/// Passes without a fault after which the weights count as resident.
const PATIENCE: u32 = 8;

pub struct Paging {
    faults: u64,
    /// Passes for which the asking goes on.
    left: u32,
}

impl Paging {
    /// The first pass asks, since nothing is known yet.
    pub fn new() -> Paging {
        Paging { faults: system::major_faults(), left: 2 }
    }

    pub fn update(&mut self) {
        self.see(system::major_faults());
    }

    fn see(&mut self, faults: u64) {
        self.left = if faults == self.faults { self.left.saturating_sub(1) } else { PATIENCE };
        self.faults = faults;
    }

    /// The threads share it, since whoever asks has to find the free pages.
    pub fn ask<S: Send>(&self, team: &mut Team<S>, experts: &Experts, groups: &mut [Group]) {
        if self.left == 0 {
            return;
        }
        team.for_each(Grid::rows(groups, 1, 1), |mut part, _| {
            for (_, group) in part.each_row() {
                experts.each[group[0].expert].linears().iter().for_each(|linear| linear.weight.data().request());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_asking_stops_with_the_faults_and_comes_back_with_them() {
        let mut paging = Paging { faults: 5, ..Paging::new() };
        let asks = [5, 5, 6, 6, 6, 6, 6, 6, 6, 6, 6, 7].map(|faults| {
            paging.see(faults);
            u8::from(paging.left > 0)
        });
        assert_eq!(asks, [1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1]);
    }
}
