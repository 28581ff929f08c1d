//! The prompt cache: a sequence's state in a file. docs/cli.md gives the format.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, cast_slice};
use sha2::{Digest, Sha256};

use super::sequence::{CHECKPOINTS, Checkpoint};
use super::{Arrangement, Bounds, EMBEDDED, Embedded, Engine, Inputs};
use crate::backend::StateShape;
use crate::gguf::Gguf;
use crate::mapping::Bytes;
use crate::{ErrorKind, system};

const MAGIC: &[u8] = b"pudu prompt cache\n";
const VERSION: u32 = 1;

/// Refuses a path that holds something else than a prompt cache, be it a cut one.
pub fn check_ours(path: &Path) -> Result<()> {
    let Ok(facts) = path.metadata() else { return Ok(()) };
    let mut start = Vec::new();
    if facts.is_file() {
        let read = File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
        read.with_context(|| format!("cannot read {}", path.display()))?;
    }
    let ours = facts.is_file() && MAGIC.starts_with(&start);
    let fault = format!("{} is not a pudu prompt cache, and is left as it is: name another file", path.display());
    ensure!(ours, ErrorKind::InvalidRequest.error(fault));
    Ok(())
}

impl Engine {
    /// Takes on the state in a cache file. After an error the slot is empty.
    pub fn load_cache(&mut self, slot: usize, path: &Path, gguf: &Gguf) -> Result<()> {
        self.sequences[slot].truncate(0);
        let bytes = Bytes::map(&File::open(path)?)?;
        let spare = self.spare_memory().saturating_sub(self.growth(slot, self.layout.context));
        let affordable = spare.checked_div(self.checkpoint_bytes()).map_or(CHECKPOINTS, |count| count.max(1) as usize);
        let saved = parse(&bytes, &self.binding(gguf), &self.shapes, self.bounds(), affordable)?;
        self.bounds().admit(&saved.inputs)?;
        for (layer, state) in saved.whole {
            self.import(slot, layer, 0..saved.inputs.len(), state)?;
        }
        self.restore(slot, saved.checkpoints.last().context(DAMAGED)?)?;
        let sequence = &mut self.sequences[slot];
        sequence.inputs = saved.inputs;
        sequence.checkpoints = saved.checkpoints.into_iter().map(Arc::new).collect();
        Ok(())
    }

    /// Saves the slot's state at its last checkpoint.
    pub fn save_cache(&mut self, slot: usize, path: &Path, gguf: &Gguf) -> Result<()> {
        let checkpoints = self.sequences[slot].checkpoints.clone();
        let end = checkpoints.last().context("there was no memory for a copy of the state")?.position;
        let mut inputs = self.inputs(slot).clone();
        inputs.truncate(end);
        check_ours(path)?;
        system::write_atomically(path, true, |out| {
            let mut out = Summed { out, sum: crc32fast::Hasher::new() };
            out.put(MAGIC)?;
            out.put(&[VERSION])?;
            out.put(&self.binding(gguf))?;
            out.put(&[end as u32, checkpoints.len() as u32])?;
            out.put(inputs.ids())?;
            for (positions, two_way, digest) in inputs.identities() {
                out.put(&[positions.len() as u32, two_way.into()])?;
                out.put(&digest)?;
            }
            for checkpoint in &checkpoints {
                out.put(&[checkpoint.earliest as u32, checkpoint.position as u32])?;
                checkpoint.layers.iter().try_for_each(|(_, state)| out.put(state))?;
            }
            for (layer, _) in self.layers(StateShape::is_whole).collect::<Vec<_>>() {
                out.put(&self.export(slot, layer, 0..end)?)?;
            }
            out.put(&[out.sum.clone().finalize()])
        })
    }

    /// Covers all that the state's numbers depend on, so that a cache never changes an answer.
    fn binding(&self, gguf: &Gguf) -> [u8; 32] {
        let mut hash = Sha256::new().chain_update(gguf.fingerprint()).chain_update(self.layout.arithmetic());
        if self.model.companion.as_ref().is_some_and(|companion| companion.has_cache()) {
            hash.update(self.companions_file.unwrap_or_default());
        }
        hash.chain_update(&self.adapters_digest).finalize().into()
    }
}

struct Summed<'a> {
    out: &'a mut dyn Write,
    sum: crc32fast::Hasher,
}

impl Summed<'_> {
    fn put<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.sum.update(cast_slice(values));
        Ok(self.out.write_all(cast_slice(values))?)
    }
}

/// A file's content, with every size as the layers need it.
struct Saved<'a> {
    inputs: Inputs,
    /// In order; the last is at the end of `inputs`.
    checkpoints: Vec<Checkpoint>,
    /// The whole attention caches, which are large and so are copied one at a time.
    whole: Vec<(usize, &'a [u8])>,
}

fn parse<'a>(
    bytes: &'a [u8],
    binding: &[u8; 32],
    shapes: &[StateShape],
    Bounds { batch, width, .. }: Bounds,
    most_checkpoints: usize,
) -> Result<Saved<'a>> {
    let (body, sum) = bytes.split_last_chunk().context(DAMAGED)?;
    let mut rest = Reader(body);
    ensure!(rest.take(MAGIC.len(), 1)? == MAGIC, DAMAGED);
    ensure!(rest.number()? == VERSION as usize, "it is of another version");
    ensure!(rest.take(binding.len(), 1)? == binding, "it is for another model or other settings");

    ensure!(crc32fast::hash(body) == u32::from_le_bytes(*sum), DAMAGED);

    let (end, count) = (rest.number()?, rest.number()?);
    ensure!(count <= CHECKPOINTS, DAMAGED);
    let ids: Vec<u32> = rest.take(end, 4)?.as_chunks().0.iter().map(|&raw| u32::from_le_bytes(raw)).collect();
    let mut saved = Saved { inputs: rest.blocks(&ids, width)?, checkpoints: Vec::new(), whole: Vec::new() };
    let mut previous = 0;
    for later in (0..count).rev() {
        let (earliest, position) = (rest.number()?, rest.number()?);
        ensure!(earliest <= position && previous < position, DAMAGED);
        previous = position;
        let mut layers = Vec::new();
        for (layer, shape) in shapes.iter().enumerate().filter(|(_, shape)| shape.is_volatile()) {
            let positions = shape.needed(earliest, position).len();
            ensure!(shape.ring().is_none_or(|window| positions <= window + batch), DAMAGED);
            layers.push((layer, rest.take(shape.bytes(positions), 1)?));
        }
        if later < most_checkpoints {
            let layers = layers.into_iter().map(|(layer, state)| (layer, state.to_vec())).collect();
            saved.checkpoints.push(Checkpoint { earliest, position, layers });
        }
    }
    for (layer, shape) in shapes.iter().enumerate().filter(|(_, shape)| shape.is_whole()) {
        saved.whole.push((layer, rest.take(shape.bytes(end), 1)?));
    }
    ensure!(end > 0 && previous == end && rest.0.is_empty(), DAMAGED);
    Ok(saved)
}

const DAMAGED: &str = "it is damaged";

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize, size: usize) -> Result<&'a [u8]> {
        let Some(taken) = count.checked_mul(size).and_then(|bytes| self.0.split_off(..bytes)) else { bail!(DAMAGED) };
        Ok(taken)
    }

    /// The inputs with these `ids`. Blocks are saved without their values, since the state has taken those in.
    fn blocks(&mut self, ids: &[u32], width: usize) -> Result<Inputs> {
        let mut inputs = Inputs::default();
        while let Some(&id) = ids.get(inputs.len()) {
            if id != EMBEDDED {
                inputs.push(id);
                continue;
            }
            let rows = self.number()?;
            let arrangement = Arrangement { columns: None, two_way: self.number()? != 0 };
            let covered = ids[inputs.len()..].get(..rows).unwrap_or_default();
            ensure!(!covered.is_empty() && covered.iter().all(|&id| id == EMBEDDED), DAMAGED);
            inputs.push_embedded(Arc::new(Embedded::promised(self.take(32, 1)?.try_into()?, rows, width, arrangement)));
        }
        Ok(inputs)
    }

    fn number(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.take(1, 4)?.try_into()?) as usize)
    }
}

/// Reads `body`, the part of a file after its binding, for a model with a layer of each kind.
#[cfg(any(test, fuzzing))]
pub fn fuzz(body: &[u8]) -> Result<()> {
    use crate::backend::CacheShape;
    let cache = CacheShape { heads: 1, head_size: 2, types: Default::default(), capacity: 9, ring: None };
    let shapes = [
        StateShape::Attention(CacheShape { head_size: 1, capacity: 5, ring: Some(2), ..cache }),
        StateShape::Attention(cache),
        StateShape::Recurrent { conv: 1, matrices: 2, row: 0 },
        StateShape::Shared,
    ];
    let mut file = [MAGIC, &VERSION.to_le_bytes(), &[0; 32], body].concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    parse(&file, &[0; 32], &shapes, Bounds { context: 9, batch: 3, vocab: 9, width: 2 }, CHECKPOINTS).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_checked_even_under_a_right_checksum() {
        // Two tokens and a checkpoint, then the ring, the recurrent state and the whole cache.
        let whole: Vec<u32> = [&[2, 1, 7, 8, 0, 2][..], &[0; 2], &[0; 3], &[0; 4]].concat();
        fuzz(cast_slice(&whole)).unwrap();
        for length in 0..whole.len() {
            fuzz(cast_slice(&whole[..length])).unwrap_err();
        }
        fuzz(cast_slice(&[&whole[..], &[0]].concat())).unwrap_err();
        for (index, wrong) in [0, 1, 4, 5].into_iter().flat_map(|index| [(index, 3), (index, u32::MAX)]) {
            let mut changed = whole.clone();
            changed[index] = wrong;
            fuzz(cast_slice(&changed)).unwrap_err();
        }
    }
}
