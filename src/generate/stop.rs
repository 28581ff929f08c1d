//! Finds stop strings in a text that arrives in pieces.

/// Collects the text, and lets out only what cannot be the start of a stop string.
pub struct StopFilter<'a> {
    stops: &'a [String],
    text: String,
    released: usize,
    stopped: bool,
}

impl<'a> StopFilter<'a> {
    /// No stop string may be empty. Nothing is allocated until the text outgrows `capacity`.
    pub fn new(stops: &'a [String], capacity: usize) -> StopFilter<'a> {
        StopFilter { stops, text: String::with_capacity(capacity), released: 0, stopped: false }
    }

    /// The text that is now safe to show.
    pub fn push(&mut self, piece: &str) -> &str {
        if self.stopped {
            return "";
        }
        self.text.push_str(piece);
        let start = self.released;
        let open = &self.text[start..];
        // The first to be complete counts, so that the result does not depend on the pieces.
        let found = self.stops.iter().filter_map(|stop| open.find(stop.as_str()).map(|at| (at + stop.len(), at))).min();
        let could_begin = |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&open[*at..]));
        let held = || open.char_indices().map(|(at, _)| at).find(could_begin).unwrap_or(open.len());
        self.released += found.map_or_else(held, |(_, at)| at);
        if found.is_some() {
            self.stopped = true;
            self.text.truncate(self.released);
        }
        &self.text[start..self.released]
    }

    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// What is being held back.
    pub fn held(&self) -> &str {
        &self.text[self.released..]
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::Utf8Stream;

    #[test]
    fn any_split_of_the_bytes_gives_the_text_before_the_first_stop() {
        let mut rng = fastrand::Rng::with_seed(4);
        let word =
            |rng: &mut fastrand::Rng, length| (0..length).map(|_| ['a', 'b', 'é', '雲'][rng.usize(..4)]).collect();
        let mut stopped = 0;
        for round in 0..2000 {
            let text: String = word(&mut rng, 24);
            let stops: Vec<String> = (0..round % 4).map(|index| word(&mut rng, 4 - index)).collect();
            let mut prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
            let cut =
                prefixes.find_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop.as_str())).min());

            let (mut filter, mut utf8) = (StopFilter::new(&stops, 0), Utf8Stream::default());
            let (mut shown, mut rest) = (String::new(), text.as_bytes());
            while let Some(piece) = rest.split_off(..rng.usize(1..9).min(rest.len().max(1))) {
                shown += filter.push(utf8.push(piece));
            }
            shown += filter.held();
            assert_eq!((&*shown, filter.stopped()), (cut.unwrap_or(&text), cut.is_some()), "{stops:?} in {text}");
            assert_eq!(filter.into_text(), shown);
            stopped += usize::from(cut.is_some());
        }
        assert!((500..1500).contains(&stopped));
    }
}
