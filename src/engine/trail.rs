//! The hidden states that a companion may go on from.

use crate::backend::JOURNAL;

/// The latest, the one at the snapshot, and one for each row of the journal.
const PLACES: usize = JOURNAL + 2;

/// Each is that of a row of the sequence after the final norm, and is known by the position after that row.
#[derive(Default)]
pub(super) struct Trail {
    /// Of the state in each place, or 0.
    ends: [usize; PLACES],
    values: Vec<f32>,
    snapshot: usize,
}

impl Trail {
    pub fn bytes(width: usize) -> usize {
        PLACES * width * size_of::<f32>()
    }

    pub fn get(&self, end: usize) -> Option<&[f32]> {
        let width = self.values.len() / PLACES;
        self.place_of(end).map(|place| &self.values[place * width..][..width])
    }

    fn place_of(&self, end: usize) -> Option<usize> {
        self.ends.iter().position(|&known| known == end && end > 0)
    }

    pub fn put(&mut self, end: usize, hidden: &[f32]) {
        self.values.resize(PLACES * hidden.len(), 0.0);
        let kept = end.checked_sub(self.snapshot).filter(|&rows| rows <= JOURNAL);
        let place = kept.map_or(0, |rows| 1 + rows);
        self.values[place * hidden.len()..][..hidden.len()].copy_from_slice(hidden);
        self.ends[place] = end;
    }

    /// Keeps the state at `end`, which is the sequence's length, and those of the next rows.
    pub fn snapshot(&mut self, end: usize) {
        let width = self.values.len() / PLACES;
        let found = self.place_of(end);
        self.ends.fill(0);
        self.snapshot = end;
        if let Some(place) = found {
            self.values.copy_within(place * width..(place + 1) * width, width);
            self.ends[1] = end;
        }
    }

    pub fn truncate(&mut self, len: usize) {
        self.ends = self.ends.map(|end| if end <= len { end } else { 0 });
    }
}
