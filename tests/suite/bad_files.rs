//! Files that are not what they should be: one line that names the cause, and status 1.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::{Run, Scratch, command, launcher, pudu, tiny};

fn run(model: &str, flags: &[&str]) -> Run {
    Run::of(command(["-m", model, "-p", "a", "-n", "1"]).args(flags))
}

fn run_under(wrapper: &[&str], model: &str) -> Run {
    Run::of(Command::new(wrapper[0]).args(&wrapper[1..]).args(launcher()).args(["-m", model, "-p", "a"]))
}

fn llama() -> Vec<u8> {
    fs::read(tiny("arch/llama")).unwrap()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn header(version: [u8; 4], tensors: u64, keys: u64) -> Vec<u8> {
    [&b"GGUF"[..], &version, &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
}

const V3: [u8; 4] = 3u32.to_le_bytes();
const STRING: [u8; 4] = 8u32.to_le_bytes();

/// A file with only these keys.
fn described(keys: &[(&str, &str)]) -> Vec<u8> {
    let entries = keys.iter().flat_map(|(key, value)| [string(key), STRING.to_vec(), string(value)].concat());
    header(V3, 0, keys.len() as u64).into_iter().chain(entries).collect()
}

/// The tiny Llama with `new` written over what follows the first `marker`, `skip` bytes on.
fn patched(marker: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let mut file = llama();
    let found = file.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap();
    file[found + marker.len() + skip..][..new.len()].copy_from_slice(new);
    file
}

#[test]
fn ordinary_mistakes_are_named() {
    let whole = llama();
    let cut = format!("cut short: expected {} bytes, found 100000", whole.len());
    let cases: [(&[u8], &str); 16] = [
        (&whole[..100_000], &cut),
        (&whole[..3000], "found 3000"),
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (&string(r#"{"__metadata__":{}}"#), "safetensors file, not GGUF: run `pudu convert`"),
        (b"tjgg\x03\0\0\0", "old GGML format"),
        (b"lmgg\0\x7d\0\0", "old GGML format"),
        (b"a shopping list", "not a GGUF file"),
        (&header(3u32.to_be_bytes(), 0, 0), "big-endian"),
        (&header(1u32.to_le_bytes(), 0, 0), "GGUF version 1"),
        (&described(&[("general.architecture", "clip")]), "vision projector"),
        (&described(&[("general.architecture", "llama"), ("general.type", "adapter")]), "LoRA adapter"),
        (&described(&[("general.architecture", "\x1b[2J\nmamba")]), r#"architecture "\u{1b}[2J\nmamba" is not"#),
        (&patched("token_embd.weight", 4 + 2 * 8, &[19]), "type IQ1_S is not supported"),
        (&patched("blk.1.attn_", 0, b"x"), "is missing"),
    ];
    let scratch = Scratch::new();
    for (content, cause) in cases {
        let path = scratch.file("model.gguf", content);
        for flags in [&[][..], &["--no-mmap"]] {
            let run = run(&path, flags);
            run.fails_with(cause);
            assert_eq!(run.stderr.matches(&path).count(), 1, "{run:?}");
        }
    }
}

#[test]
fn paths_that_are_not_readable_files_are_named() {
    let scratch = Scratch::new();
    run(&scratch.path("absent.gguf"), &[]).fails_with("absent.gguf: No such file");
    run(&scratch.path(""), &[]).fails_with("a folder, not a GGUF file");
    scratch.file("model.safetensors", "");
    run(&scratch.path(""), &[]).fails_with("folder of safetensors: run `pudu convert`");
    assert!(Command::new("mkfifo").arg(scratch.path("pipe")).status().unwrap().success());
    run(&scratch.path("pipe"), &[]).fails_with("not a regular file");

    let locked = scratch.file("locked.gguf", llama());
    fs::set_permissions(&locked, Permissions::from_mode(0o000)).unwrap();
    // Root reads any file, unless it gives up that right.
    let is_root = File::open(&locked).is_ok();
    let wrapper = if is_root { &["setpriv", "--bounding-set=-dac_override,-dac_read_search"][..] } else { &["env"] };
    run_under(wrapper, &locked).fails_with("locked.gguf: Permission denied");
}

#[test]
fn huge_claims_are_refused_quickly_and_in_4_gib() {
    let array = [string("k"), 9u32.to_le_bytes().to_vec(), STRING.to_vec(), (1u64 << 22).to_le_bytes().to_vec()];
    let cases = [
        (header(V3, 1 << 60, 0), "over the limit"),
        (
            [header(V3, 0, 1), string("k"), STRING.to_vec(), (3u64 << 30).to_le_bytes().to_vec()].concat(),
            "over the limit",
        ),
        ([header(V3, 0, 1 << 16), array.concat()].concat(), "occurs twice"),
        (patched("llama.block_count", 4, &[0xff; 4]), "llama.block_count is 4294967295"),
        (patched("llama.attention.key_length", 4, &[0xff; 4]), "key_length is 4294967295"),
    ];
    let scratch = Scratch::new();
    for (content, cause) in cases {
        let path = scratch.file("model.gguf", content);
        // Sparse, so that the claims are not simply past the end of the file.
        File::options().append(true).open(&path).unwrap().set_len(2 << 30).unwrap();
        let start = Instant::now();
        run_under(&["prlimit", "--as=4294967296"], &path).fails_with(cause);
        // The promise is a second for a release build; this may be a debug build under emulation.
        assert!(start.elapsed() < Duration::from_secs(10), "{cause}");
    }
}

#[test]
fn a_file_that_shrinks_in_use_gets_a_message() {
    let scratch = Scratch::new();
    let path = scratch.file("model.gguf", llama());
    let flags = ["-m", &path, "-p", "a", "-c", "100000", "--ignore-eos", "-q", "-t", "2"];
    let mut child = command(flags).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    File::create(&path).unwrap();
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), stderr.matches("the model file shrank").count()), (Some(1), 1), "{stderr}");
}

#[test]
fn inspect_escapes_control_characters() {
    let scratch = Scratch::new();
    let path = scratch.file("model.gguf", described(&[("general.name", "\x1b]0;title\x07"), ("key\x1b[2J", "")]));
    let shown = pudu(["inspect", "-m", &path]).ok().stdout;
    assert!(shown.contains("]0;title") && !shown.contains(['\x1b', '\x07']), "{shown:?}");
}
