//! Names what a user has, when it is not a GGUF file that we read.

use std::path::Path;

use anyhow::{Result, bail};

use super::MAGIC;
use crate::quant::Type;

/// How much of a file [`check_start`] wants to see.
pub const SNIFF_BYTES: u64 = 512;

/// Passes the start of a little-endian GGUF file of version 2 or 3.
pub fn check_start(start: &[u8]) -> Result<()> {
    let Some(rest) = start.strip_prefix(MAGIC) else { bail!(foreign(start)) };
    match rest.first_chunk().map(|&version| u32::from_le_bytes(version)) {
        // The reader reports a file that ends here, with its size.
        None | Some(2 | 3) => Ok(()),
        Some(1) => bail!("this is GGUF version 1, and pudu reads versions 2 and 3: get a newer file"),
        Some(version) if (1..=3).contains(&version.swap_bytes()) => {
            bail!("this GGUF file is big-endian: get the little-endian one")
        }
        Some(version) => bail!("this is GGUF version {version}, and pudu reads versions 2 and 3"),
    }
}

fn foreign(start: &[u8]) -> &'static str {
    let text = String::from_utf8_lossy(&start[..start.len().min(SNIFF_BYTES as usize)]).to_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    match start {
        [] => "the file is empty: download it again",
        _ if MAGIC.starts_with(start) => "the file is cut short, within its first 4 bytes: download it again",
        // "ggml", "ggmf", "ggjt" and "ggla", written as little-endian numbers.
        [b'l' | b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] | [b'a', b'l', b'g', b'g', ..] => {
            "this is in the old GGML format, from before GGUF: get a GGUF file of the model"
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "this is a safetensors file, not GGUF: run `pudu convert` on the folder that holds it"
        }
        [b'P', b'K', 3, 4, ..] => "this is a zip archive or a PyTorch checkpoint, not a GGUF file",
        _ if text.starts_with("version https://git-lfs") => {
            "this is a Git LFS pointer, not the model: run `git lfs pull`, or download the file itself"
        }
        _ if text.starts_with('<') => "this is an HTML page, not a model: download the file itself, not its page",
        _ => "this is not a GGUF file",
    }
}

pub fn not_a_file(path: &Path) -> String {
    let Ok(entries) = std::fs::read_dir(path) else { return "this is not a regular file".to_owned() };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    files.sort();
    let find = |extension: &str| files.iter().find(|file| file.extension().is_some_and(|found| found == extension));
    match (find("gguf"), find("safetensors")) {
        (Some(file), _) => format!("this is a folder: name a GGUF file in it, such as {file:?}"),
        (None, Some(_)) => "this is a folder of safetensors: run `pudu convert` on it to make a GGUF file".to_owned(),
        (None, None) => "this is a folder, not a GGUF file".to_owned(),
    }
}

/// The first ternary Bonsai files gave Q2_0's number to blocks of 128 weights, which take less room.
pub const EARLY_Q2_0: &str = "its Q2_0 has blocks of 128 weights, not of 64: take the file with g64 in its name";

/// Says which of ggml's other types `id` is.
pub fn unsupported_type(id: u32) -> String {
    #[rustfmt::skip]
    const NAMES: &[(u32, &str)] = &[
        (4, "Q4_2"), (5, "Q4_3"), (9, "Q8_1"), (15, "Q8_K"), (19, "IQ1_S"), (24, "I8"), (25, "I16"), (26, "I32"),
        (27, "I64"), (28, "F64"), (29, "IQ1_M"), (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"), (34, "TQ1_0"),
        (35, "TQ2_0"), (36, "IQ4_NL_4_4"), (37, "IQ4_NL_4_8"), (38, "IQ4_NL_8_8"), (40, "NVFP4"), (142, "PQ2_0"),
        (143, "PTQ1_0"),
    ];
    let name = NAMES.iter().find(|(known, _)| *known == id).map_or(id.to_string(), |(_, name)| (*name).to_owned());
    let supported: Vec<_> = Type::ALL.iter().map(|kind| kind.name()).collect();
    format!("type {name} is not supported (pudu runs {})", supported.join(", "))
}
