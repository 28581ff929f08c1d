//! Uploads matrices in the layout of `kernels/include/weights.cl`. The bits are only moved about,
//! so the weights stay as exact and as small as in the file.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::buffer::{Buffer, Rows, UNIT};
use super::context::Context;
use crate::model::{Linear, Matrix};
use crate::quant::{Codebook, Type};

/// Rows that are interleaved.
pub const TILE: usize = 32;
const WORD: usize = 16;

/// How a type's block is taken apart. For floats, a block is one unit.
pub struct Layout {
    weights: usize,
    bytes: usize,
    /// The bytes that hold the codes; the others are the tail.
    codes: Range<usize>,
    kind: Type,
}

impl Layout {
    pub fn of(kind: Type) -> Layout {
        let weights = kind.block_len().max(UNIT);
        let bytes = weights / kind.block_len() * kind.block_bytes();
        let codes = match kind {
            Type::F32 | Type::F16 | Type::BF16 => 0..bytes,
            Type::Q4_0 | Type::Q4_1 | Type::Q5_0 | Type::Q5_1 | Type::IQ4_NL => bytes - 16..bytes,
            Type::MXFP4 | Type::Q1_0 | Type::Q2_0 => bytes - 16..bytes,
            // They have only numbers of entries, signs and scales, which are read two bytes at a time.
            Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S | Type::IQ3_XXS | Type::IQ3_S => 0..0,
            Type::Q8_0 => 2..bytes,
            Type::IQ4_XS => 8..bytes,
            Type::Q4_K | Type::Q5_K => 16..bytes,
            Type::Q2_K => 16..80,
            Type::Q3_K => 0..96,
            Type::Q6_K => 0..192,
        };
        Layout { weights, bytes, codes, kind }
    }

    pub fn defines(kind: Type) -> [(&'static str, usize); 5] {
        let Layout { weights, bytes, codes, .. } = Layout::of(kind);
        [
            (kind.name(), 1),
            ("BLOCK_UNITS", weights / UNIT),
            ("WORDS", codes.len() / WORD),
            ("TAIL_BYTES", bytes - codes.len()),
            ("BOOK_WORDS", codebook(kind).len() / WORD),
        ]
    }

    fn tile_bytes(&self, columns: usize) -> usize {
        TILE * columns.div_ceil(self.weights) * self.bytes
    }

    /// Interleaves up to [`TILE`] rows. Missing rows and columns become zeros.
    fn pack(&self, rows: &[&[u8]], tile: &mut [u8]) {
        let mut padded = [0; 256];
        for (index, planes) in tile.chunks_exact_mut(TILE * self.bytes).enumerate() {
            let (words, tails) = planes.split_at_mut(TILE * self.codes.len());
            let words = words.as_chunks_mut::<WORD>().0;
            for lane in 0..TILE {
                let rest = rows.get(lane).map_or(&[][..], |row| &row[index * self.bytes..]);
                let block = rest.get(..self.bytes).unwrap_or_else(|| {
                    padded.fill(0);
                    padded[..rest.len()].copy_from_slice(rest);
                    &padded[..self.bytes]
                });
                let codes: &[u8] = match self.kind {
                    Type::Q6_K => &regroup_six_bits(block),
                    Type::Q1_0 => &regroup_runs::<1>(&block[self.codes.clone()]),
                    Type::Q2_0 => &regroup_runs::<2>(&block[self.codes.clone()]),
                    _ => &block[self.codes.clone()],
                };
                for (plane, word) in codes.as_chunks().0.iter().enumerate() {
                    words[plane * TILE + lane] = *word;
                }
                let (before, single) = block[..self.codes.start].as_chunks::<2>();
                for (plane, pair) in before.iter().chain(block[self.codes.end..].as_chunks().0).enumerate() {
                    tails.as_chunks_mut().0[plane * TILE + lane] = *pair;
                }
                if let &[byte] = single {
                    tails[2 * before.len() * TILE + lane] = byte;
                }
            }
        }
    }
}

/// A Q6_K block's codes with each unit's bits together. In the file they lie in four words, at shifts that vary.
///
/// Word `u` has the low bits of unit `u`, as in Q4_0. Then come four bytes for each run, where bits `2q` and `2q + 1`
/// of byte `b` are the high bits of weight `4q + b`.
fn regroup_six_bits(block: &[u8]) -> [u8; 192] {
    const BYTES: u128 = u128::MAX / 255;
    let word = |index: usize| u128::from_le_bytes(block.as_chunks().0[index]);
    let mut codes = [0; 192];
    let (lows, highs) = codes.split_at_mut(8 * WORD);
    for (unit, (low, high)) in lows.chunks_mut(WORD).zip(highs.chunks_mut(8)).enumerate() {
        let [early, late] =
            [0, 1].map(|run| word(unit / 4 * 4 + unit % 2 * 2 + run) >> ((unit & 2) * 2) & (15 * BYTES));
        low.copy_from_slice(&(early | late << 4).to_le_bytes());
        for (run, high) in high.chunks_mut(4).enumerate() {
            let bits = word(8 + unit / 4 * 2 + run) >> (unit % 4 * 2) & (3 * BYTES);
            high.copy_from_slice(&((bits | bits >> 30 | bits >> 60 | bits >> 90) as u32).to_le_bytes());
        }
    }
    codes
}

/// A word of codes of `WIDTH` bits, with weight `i` of run `r` in byte `i`, from bit `WIDTH * r` on. The file has them
/// in order.
fn regroup_runs<const WIDTH: usize>(codes: &[u8]) -> [u8; WORD] {
    let mut word = [0; WORD];
    for (run, codes) in codes.chunks_exact(2 * WIDTH).enumerate() {
        let codes = codes.iter().rev().fold(0, |codes, &byte| codes << 8 | u32::from(byte));
        for (i, byte) in word.iter_mut().enumerate() {
            *byte |= ((codes >> (WIDTH * i)) as u8 & ((1 << WIDTH) - 1)) << (WIDTH * run);
        }
    }
    word
}

/// What a buffer of `kind` starts with: each entry's magnitudes, plus 128. A table in the kernel's source would be
/// constant memory, which is slow where items read different places.
fn codebook(kind: Type) -> Vec<u8> {
    let Some(book) = Codebook::of(kind) else { return Vec::new() };
    (0..book.entries.len() * book.weights)
        .map(|at| 128 + book.magnitude(at / book.weights, at % book.weights))
        .collect()
}

pub fn device_bytes(matrix: &Matrix) -> usize {
    let tiles = matrix.rows().div_ceil(TILE) * Layout::of(matrix.kind()).tile_bytes(matrix.columns());
    // Up to four matrices share a launch, and there each has room for the ranks of all.
    let added = matrix.low_rank().map_or(0, |change| device_bytes(&change.down) + 4 * change.up.data().len());
    codebook(matrix.kind()).len() + tiles + added
}

/// Rows of one type in one buffer: what one launch multiplies.
#[derive(Clone)]
pub struct Part {
    pub kind: Type,
    /// Which rows of all that were uploaded together.
    pub rows: Range<usize>,
    pub weights: Buffer,
    pub bias: Option<Buffer>,
    /// In place of `bias`, a bias for each token, and for all the rows that were uploaded together.
    pub token_biases: Option<Rows>,
}

/// The order in which the rows of several matrices with the same columns become one matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Stacked,
    /// For matrices of one type and size.
    Interleaved,
}

/// Uploads `linears` in as few parts as their types and a buffer of `cap` bytes allow, and lets go of their pages.
pub fn upload(context: &Arc<Context>, linears: &[&Linear], order: Order, cap: usize) -> Result<Vec<Part>> {
    let mut rows: Vec<_> =
        linears.iter().flat_map(|&linear| (0..linear.weight.rows()).map(move |row| (linear, row))).collect();
    if order == Order::Interleaved {
        rows.sort_by_key(|&(_, row)| row);
    }
    upload_rows(context, linears, &rows, cap)
}

/// The same for these `rows` of `linears`.
pub fn upload_rows(
    context: &Arc<Context>,
    linears: &[&Linear],
    rows: &[(&Linear, usize)],
    cap: usize,
) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for alike in rows.chunk_by(|a, b| a.0.weight.kind() == b.0.weight.kind()) {
        let (kind, columns) = (alike[0].0.weight.kind(), alike[0].0.weight.columns());
        let layout = Layout::of(kind);
        let tile_bytes = layout.tile_bytes(columns);
        let book = codebook(kind);
        let cap = cap.saturating_sub(book.len());
        ensure!(tile_bytes <= cap, "rows of {columns} weights are too long for a buffer of {}", context.info.name);
        for rows in alike.chunks(cap / tile_bytes * TILE) {
            let weights = Buffer::filled(context, book.len() + rows.len().div_ceil(TILE) * tile_bytes, |memory| {
                let (start, memory) = memory.split_at_mut(book.len());
                start.copy_from_slice(&book);
                crate::system::spread(memory.chunks_mut(tile_bytes).zip(rows.chunks(TILE)), |(tile, rows)| {
                    layout.pack(&rows.iter().map(|(linear, row)| linear.weight.row(*row)).collect::<Vec<_>>(), tile);
                });
            })?;
            linears.iter().for_each(|linear| linear.weight.data().release());
            // The kernels read biases in pairs, hence one to spare.
            let biases =
                rows.iter().map(|(linear, row)| linear.bias.as_ref().map_or(0.0, |bias| bias[*row])).chain([0.0]);
            let biased = rows.iter().any(|(linear, _)| linear.bias.is_some());
            let bias = biased.then(|| Buffer::of(context, &biases.collect::<Vec<f32>>())).transpose()?;
            let first = parts.last().map_or(0, |part: &Part| part.rows.end);
            parts.push(Part { kind, rows: first..first + rows.len(), weights, bias, token_biases: None });
        }
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::{Device, Options};
    use super::*;
    use crate::mapping::Bytes;

    /// The kilobytes that are resident of the mapping that starts at `address`.
    fn resident(address: *const u8) -> usize {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut lines = maps.lines().skip_while(|line| !line.starts_with(&format!("{:x}-", address as usize)));
        lines.find_map(|line| line.strip_prefix("Rss:")?.trim_end_matches("kB").trim().parse().ok()).unwrap()
    }

    #[test]
    fn an_upload_is_no_larger_than_the_file_and_lets_go_of_its_pages() {
        let (mut file, bytes) = (tempfile::tempfile().unwrap(), Type::Q6_K.random(1 << 20, &mut fastrand::Rng::new()));
        file.write_all(&bytes).unwrap();
        let data = Bytes::map(&file).unwrap();
        assert!(*data == bytes && resident(data.as_ptr()) > 0);
        let linear = Matrix::new(Type::Q6_K, 1024, 1024, data.clone()).unwrap().into();
        let device = Device::open(&Options::default()).unwrap();
        let parts = upload(&device.context, &[&linear], Order::Stacked, bytes.len() / 2).unwrap();
        assert_eq!(parts.iter().map(|part| part.weights.bytes()).collect::<Vec<_>>(), [bytes.len() / 2; 2]);
        assert_eq!(resident(data.as_ptr()), 0);
    }
}
