//! Runs the binary, and knows the tiny models.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

/// `models/tiny/NAME.gguf`, as in `tiny("arch/llama")`.
pub fn tiny(name: &str) -> String {
    format!("{}/models/tiny/{name}.gguf", env!("CARGO_MANIFEST_DIR"))
}

/// The words that start the binary: under cargo's runner, such as qemu, if this target has one.
pub fn launcher() -> Vec<String> {
    let prefix = format!("CARGO_TARGET_{}_", std::env::consts::ARCH.to_uppercase());
    let runner = std::env::vars().find(|(name, _)| name.starts_with(&prefix) && name.ends_with("_RUNNER"));
    let runner = runner.map(|(_, words)| words).unwrap_or_default();
    runner.split_whitespace().chain([env!("CARGO_BIN_EXE_pudu")]).map(String::from).collect()
}

/// The cache that tests share, so that each OpenCL program is built once. No test saves a plan in it.
pub fn shared_cache() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")
}

/// The binary with these arguments, and nothing on stdin.
pub fn command(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let launcher = launcher();
    let mut command = Command::new(&launcher[0]);
    command.args(&launcher[1..]).args(arguments).env("PUDU_CACHE", shared_cache());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn pudu(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Run {
    Run::of(&mut command(arguments))
}

/// A finished process.
#[derive(Debug)]
pub struct Run {
    /// `None` if a signal killed it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Run {
    fn from(output: std::process::Output) -> Run {
        let text = |bytes| String::from_utf8(bytes).expect("pudu prints UTF-8");
        Run { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Run {
        command.output().expect("the binary starts").into()
    }

    pub fn with_input(command: &mut Command, input: &[u8]) -> Run {
        let mut child = command.stdin(Stdio::piped()).spawn().expect("the binary starts");
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(self) -> Run {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    /// Asserts exit status 1, and one line on stderr that holds `cause`.
    #[track_caller]
    pub fn fails_with(&self, cause: &str) {
        assert_eq!((self.status, self.stderr.lines().count()), (Some(1), 1), "{self:?}");
        assert!(self.stderr.contains(cause), "expected {cause:?} in {self:?}");
    }

    /// The lines of stdout, as JSON.
    #[track_caller]
    pub fn records(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// The one line of a run that succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        let [record] = self.ok().records().try_into().expect("one line");
        record
    }
}

/// A temporary folder.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Scratch {
        Scratch(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// Writes a file, and returns its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name)
    }
}

/// A line of `models/tiny/logits.jsonl`: a model, some ids, and llama.cpp's logits for them.
#[derive(serde::Deserialize)]
pub struct Case {
    pub name: String,
    pub tolerance: f64,
    pub ids: Vec<u32>,
}

impl Case {
    pub fn all() -> Vec<Case> {
        let lines = include_str!("../../models/tiny/logits.jsonl").lines();
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn named(name: &str) -> Case {
        Case::all().into_iter().find(|case| case.name == name).expect(name)
    }

    /// Runs `pudu logits` with `flags` and `variables`, asserts that every row is within the tolerance,
    /// and returns the run and the logits.
    #[track_caller]
    pub fn check(&self, flags: &[&str], variables: &[(&str, &str)]) -> (Run, Vec<f32>) {
        let (scratch, model) = (Scratch::new(), tiny(&self.name));
        let (out, ids) = (scratch.path("out.npy"), self.ids.iter().map(u32::to_string).collect::<Vec<_>>().join(","));
        let mut logits = command(["logits", "-m", &model, "--ids", &ids, "-c", "256", "-o", &out]);
        let run = Run::of(logits.args(flags).envs(variables.iter().copied())).ok();
        let (got, expected) = (read_npy(out.as_ref()), read_npy(&Path::new(&model).with_extension("npy")));
        assert_eq!(got.len(), expected.len());
        let vocab = got.len() / self.ids.len();
        for (row, (got, expected)) in got.chunks(vocab).zip(expected.chunks(vocab)).enumerate() {
            let distance: f64 = got.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            let error = (distance / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt();
            assert!(error <= self.tolerance, "{} {flags:?}: row {row} is off by {error:.4}", self.name);
        }
        (run, got)
    }
}

pub fn read_npy(path: &Path) -> Vec<f32> {
    let bytes = std::fs::read(path).unwrap();
    assert!(bytes.starts_with(b"\x93NUMPY\x01"));
    let start = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
    bytes[start..].as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw)).collect()
}

/// A chat template for the tiny models, which have none.
pub const TEMPLATE: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]";

/// A seeded run of a tiny model on one thread that never ends by itself, with these further flags.
pub fn generation(model: &str, flags: &[&str]) -> Command {
    let mut command = command(["-m", &tiny(model), "-t", "1", "-s", "1", "-n", "24", "--ignore-eos"]);
    command.args(flags);
    command
}

/// The JSON record of [`generation`].
#[track_caller]
pub fn answer(model: &str, flags: &[&str]) -> Value {
    Run::of(generation(model, flags).arg("--json")).json()
}

/// Sends a signal, such as `INT`, to a process.
pub fn signal(process: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status().unwrap().success());
}
