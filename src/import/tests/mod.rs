//! Downloads from a loopback server, and conversions of made-up checkpoints.

mod checkpoint;
mod conversions;
mod disk;
mod downloads;
mod projectors;
mod server;

use super::Progress;

/// Each task's label, total, and the sum of its advances.
#[derive(Default)]
struct Tasks(Vec<(String, u64, u64)>);

impl Progress for Tasks {
    fn begin(&mut self, label: &str, total_bytes: u64) {
        self.0.push((label.to_owned(), total_bytes, 0));
    }

    fn advance(&mut self, bytes: u64) {
        self.0.last_mut().unwrap().2 += bytes;
    }

    fn end(&mut self) {}

    fn pause(&mut self, cause: &str) {
        self.0.push((cause.to_owned(), 0, 0));
    }
}

#[track_caller]
fn assert_fails<T>(result: anyhow::Result<T>, phrase: &str) {
    let message = format!("{:#}", result.err().unwrap_or_else(|| panic!("expected an error about {phrase}")));
    assert!(message.contains(phrase) && !message.contains(char::is_control), "{phrase:?} is not in {message:?}");
}
