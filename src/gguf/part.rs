//! Reads one file's header, and checks every range that it names.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::cursor::Cursor;
use super::{DEFAULT_ALIGNMENT, Declaration, Metadata, Tensor, Value, limit, mistakes, quoted};
use crate::mapping::Bytes;
use crate::quant::Type;

/// ggml's type for lists of tokens. They are read as F32, which holds any id exactly.
const I32: u32 = 26;

/// A tensor, its place after the header, and whether it is stored as [`I32`].
type Entry = (Declaration, Range<usize>, bool);

pub struct Header {
    pub metadata: Metadata,
    entries: Vec<Entry>,
    /// Where the tensors' data starts.
    start: usize,
}

pub fn header(file: &Bytes) -> Result<Header> {
    mistakes::check_start(file)?;
    let mut cursor = Cursor::new(file);
    cursor.take(8)?;
    let tensor_count = cursor.count("the number of tensors", limit::TENSORS)?;
    let key_count = cursor.count("the number of metadata keys", limit::KEYS)?;

    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = cursor.name()?;
        let value = Value::read(file, &mut cursor).with_context(|| format!("metadata {}", quoted(key)))?;
        ensure!(metadata.set(key, value).is_none(), "metadata {} occurs twice", quoted(key));
    }

    let alignment = alignment(&metadata)?;
    let mut entries = Vec::new();
    for _ in 0..tensor_count {
        let name = cursor.name()?;
        entries.push(entry(name, alignment, &mut cursor).with_context(|| format!("tensor {}", quoted(name)))?);
    }
    Ok(Header { metadata, entries, start: cursor.position().next_multiple_of(alignment) })
}

pub fn read(file: &Bytes) -> Result<(Metadata, Vec<Tensor>)> {
    let Header { metadata, entries, start } = header(file)?;
    let alignment = alignment(&metadata)?;
    let end = data_end(&entries)?;
    let tensors = entries.into_iter().map(|(Declaration { name, dims, kind }, range, is_i32)| {
        let data = file.slice(start + range.start..start + range.end).with_context(|| {
            let expected = start + end.next_multiple_of(alignment);
            format!("the file is cut short: expected {expected} bytes, found {}; download it again", file.len())
        })?;
        Ok(Tensor { name, dims, kind, data: if is_i32 { as_floats(&data) } else { data } })
    });
    Ok((metadata, tensors.collect::<Result<_>>()?))
}

fn as_floats(integers: &[u8]) -> Bytes {
    let floats = integers.as_chunks().0.iter().flat_map(|&raw| (i32::from_le_bytes(raw) as f32).to_le_bytes());
    floats.collect::<Vec<_>>().into()
}

pub fn alignment(metadata: &Metadata) -> Result<usize> {
    let alignment = metadata.uint("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT as u64);
    let valid = alignment.is_power_of_two() && alignment <= limit::ALIGNMENT as u64;
    ensure!(valid, "general.alignment is {alignment}, not a power of two up to {}", limit::ALIGNMENT);
    Ok(alignment as usize)
}

/// A tensor's description, and its place after the header. The place ends below `isize::MAX`, so the
/// header's size can be added to it.
fn entry(name: &str, alignment: usize, cursor: &mut Cursor) -> Result<Entry> {
    let rank = cursor.u32()? as usize;
    ensure!(rank <= limit::DIMENSIONS, "it has {rank} dimensions, over the limit of {}", limit::DIMENSIONS);
    let dims = (0..rank).map(|_| cursor.count("a dimension", limit::DIMENSION)).collect::<Result<_>>()?;
    let id = cursor.u32()?;
    let is_i32 = id == I32 && rank == 1;
    let kind = Type::from_id(id).or(is_i32.then_some(Type::F32)).with_context(|| mistakes::unsupported_type(id))?;
    let declaration = Declaration { name: name.to_owned(), dims, kind };
    let size = declaration.size()?;
    let offset = cursor.u64()?;
    ensure!(offset.is_multiple_of(alignment as u64), "its offset {offset} is not a multiple of {alignment}");
    let end = offset.checked_add(size as u64).and_then(|end| isize::try_from(end).ok());
    let end = end.with_context(|| format!("its {size} bytes at offset {offset} lie beyond any file"))?;
    Ok((declaration, offset as usize..end as usize, is_i32))
}

/// Tensors may not overlap, or a small file could describe a model that takes any amount of memory to load.
fn data_end(entries: &[Entry]) -> Result<usize> {
    let mut in_order: Vec<_> = entries.iter().collect();
    in_order.sort_by_key(|(_, range, _)| (range.start, range.end));
    for pair in in_order.windows(2) {
        let (declaration, range, _) = pair[0];
        let early_end = range.start + range.len() / 18 * 17;
        let is_early = declaration.kind == Type::Q2_0 && (early_end..range.end).contains(&pair[1].1.start);
        ensure!(!is_early, mistakes::EARLY_Q2_0);
    }
    in_order.iter().try_fold(0, |end, (declaration, range, _)| {
        ensure!(range.start >= end, "tensor {} overlaps another", quoted(&declaration.name));
        Ok(range.end)
    })
}
