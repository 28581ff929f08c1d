//! Results go to stdout; notes, progress and errors go to stderr.

use std::fmt;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use clap::error::ContextValue;
use indicatif::{ProgressBar, ProgressStyle};
use pudu::import::Progress;
use pudu::text::printable;
use pudu::{Placement, Setting};

/// A line on stdout.
macro_rules! say {
    ($($format:tt)*) => { $crate::cli::console::write(&(format!($($format)*) + "\n")) };
}

/// A line on stderr, unless the run is quiet.
macro_rules! note {
    ($($format:tt)*) => { $crate::cli::console::note(&format!($($format)*)) };
}

static QUIET: AtomicBool = AtomicBool::new(false);

/// The ways to end other than in success or a plain failure.
#[derive(Debug)]
pub enum Exit {
    ClosedPipe,
    Usage(&'static str),
    /// A message would be written into an input.
    StderrIsInput,
    Interrupted,
}

impl Exit {
    pub fn status(&self) -> u8 {
        match self {
            Exit::ClosedPipe => 0,
            Exit::StderrIsInput => 1,
            Exit::Usage(_) => 2,
            Exit::Interrupted => 130,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Exit::ClosedPipe => "the output was closed",
            Exit::Usage(message) => message,
            Exit::StderrIsInput => "stderr is one of the inputs",
            Exit::Interrupted => "interrupted",
        })
    }
}

impl std::error::Error for Exit {}

pub fn set_quiet(quiet: bool) {
    QUIET.store(quiet, Ordering::Relaxed);
}

pub fn write(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Exit::ClosedPipe.into()),
        outcome => outcome.context("cannot write the output"),
    }
}

pub fn note(line: &str) {
    if !QUIET.load(Ordering::Relaxed) {
        to_stderr(line);
    }
}

pub fn complain(error: &anyhow::Error) {
    to_stderr(&format!("error: {}", explain(&error.into())));
}

/// An error's message, and the flags that bear on it.
pub fn explain(error: &pudu::Error) -> String {
    let flag = |setting: &Setting| match setting {
        Setting::Context => Some("-c"),
        Setting::Batch => Some("-b"),
        Setting::Sequences => Some("-np"),
        Setting::GpuLayers => Some("-ngl"),
        Setting::CpuExperts => Some("--cpu-moe"),
        Setting::DecodeOn => Some("--decode-on"),
        Setting::Qnn => Some("--qnn-dir"),
        Setting::NoMmap => Some("--no-mmap"),
        Setting::DraftModel => Some("-md"),
        Setting::ChatTemplate => Some("--chat-template-file, --chat-template"),
        Setting::Embedder => Some("`pudu embed`"),
        Setting::Pooling => Some("--pooling"),
        Setting::Truncate => Some("--truncate"),
        Setting::Projector => Some("--mmproj"),
        Setting::ImageMaxTokens => Some("--image-max-tokens"),
        _ => None,
    };
    let flags: Vec<_> = error.settings().iter().filter_map(flag).collect();
    if flags.is_empty() { error.to_string() } else { format!("{error}: see {}", flags.join(", ")) }
}

/// Ends with clap's message, in which the user's words are escaped. Help and the version are no errors.
pub fn exit_with_usage(mut error: clap::Error) -> ! {
    if !error.use_stderr() {
        error.exit();
    }
    let context: Vec<_> = error.context().map(|(kind, value)| (kind, value.clone())).collect();
    for (kind, value) in context {
        if let ContextValue::String(word) = value {
            error.insert(kind, ContextValue::String(printable(&word)));
        }
    }
    // A tip, or a value's own parser, may quote them too.
    error.render().to_string().lines().for_each(to_stderr);
    std::process::exit(error.exit_code())
}

fn to_stderr(line: &str) {
    // There is nowhere to report that stderr is closed.
    let _ = std::io::stderr().write_all((printable(line) + "\n").as_bytes());
}

pub fn announce(placement: &Placement, notes: &[String]) {
    notes.iter().for_each(|line| note!("note: {line}"));
    note!("placement: {placement}");
}

/// A progress bar, which shows only on a terminal and leaves no trace.
#[derive(Default)]
pub struct Bar(Option<ProgressBar>);

impl Bar {
    pub fn show(&mut self, label: &str, unit: &str, done: usize, total: usize) {
        if self.0.is_none() {
            self.start(label, total as u64, &format!("{{msg}} {{wide_bar}} {{pos}}/{{len}} {unit}, {{eta}} left"));
        }
        self.0.iter().for_each(|bar| bar.set_position(done as u64));
    }

    fn start(&mut self, label: &str, total: u64, template: &str) {
        if !QUIET.load(Ordering::Relaxed) {
            let style = ProgressStyle::with_template(template).expect("a valid template");
            let bar = self.0.insert(ProgressBar::new(total).with_style(style).with_message(printable(label)));
            bar.tick();
        }
    }
}

impl Progress for Bar {
    fn begin(&mut self, label: &str, total_bytes: u64) {
        if total_bytes == 0 || !std::io::stderr().is_terminal() {
            return note(label);
        }
        self.start(label, total_bytes, "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    }

    fn advance(&mut self, bytes: u64) {
        self.0.iter().for_each(|bar| bar.inc(bytes));
    }

    fn pause(&mut self, cause: &str) {
        match &self.0 {
            Some(bar) => bar.suspend(|| note(cause)),
            None => note(cause),
        }
    }

    fn end(&mut self) {
        self.0.take().inspect(|bar| bar.finish_and_clear());
    }
}
