//! Lays a transient stage's segments side by side in its one cache, so that short ones share a phase.

use std::ops::Range;

use super::kernel::BLOCK;
use crate::backend::Segment;

/// Where a row lies in the cache, and the places that it sees unless a window hides them.
pub struct Spot {
    pub place: usize,
    pub sight: Range<usize>,
}

/// Gives each row its spot, and returns the runs of rows that fit in `capacity` places together. A segment starts on
/// a block, so its result does not depend on the segments before it.
pub fn pack(segments: &[Segment], capacity: usize, spots: &mut Vec<Spot>) -> Vec<Segment> {
    let mut runs: Vec<Segment> = Vec::new();
    let mut start = 0;
    spots.clear();
    for segment in segments {
        match runs.last_mut() {
            Some(run) if start + segment.rows.len() <= capacity => run.rows.end = segment.rows.end,
            _ => {
                runs.push(segment.clone());
                start = 0;
            }
        }
        let end = start + segment.rows.len();
        let spot = |place| Spot { place, sight: start..if segment.two_way { end } else { place + 1 } };
        spots.extend((start..end).map(spot));
        start = end.next_multiple_of(BLOCK);
    }
    runs
}
