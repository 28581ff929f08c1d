//! The prompt cache: the engine's state in a file. docs/cli.md gives the format.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use sha2::{Digest, Sha256};

use super::Engine;
use super::rewind::{CHECKPOINTS, Checkpoint, Memory};
use crate::backend::LayerState;
use crate::gguf::Gguf;
use crate::mapping::Bytes;
use crate::system;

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
    ensure!(ours, "{} is not a pudu prompt cache, and is left as it is: name another file", path.display());
    Ok(())
}

impl Engine {
    /// Takes on the state in a cache file. After an error the engine is empty.
    pub fn load_cache(&mut self, path: &Path, gguf: &Gguf) -> Result<()> {
        self.truncate(0);
        let bytes = Bytes::map(&File::open(path)?)?;
        let saved = parse(&bytes, &self.binding(gguf), &self.memories, self.layout.batch)?;
        self.admit(&saved.tokens)?;
        for (layer, raw) in saved.whole {
            self.stages.stage_of(layer).import(layer, 0..saved.tokens.len(), &attention_state(raw))?;
        }
        self.tokens.extend(saved.tokens);
        self.checkpoints = saved.checkpoints;
        self.restore(self.checkpoints.len() - 1).inspect_err(|_| self.truncate(0))
    }

    /// Saves the state at the last checkpoint, if there is one.
    pub fn save_cache(&mut self, path: &Path, gguf: &Gguf) -> Result<()> {
        let Some(end) = self.checkpoints.last().map(|last| last.position) else { return Ok(()) };
        check_ours(path)?;
        system::write_atomically(path, true, |out| {
            let mut out = Summed { out, sum: crc32fast::Hasher::new() };
            out.put(MAGIC)?;
            out.put(&[VERSION])?;
            out.put(&self.binding(gguf))?;
            out.put(&[end as u32, self.checkpoints.len() as u32])?;
            out.put(&self.tokens[..end])?;
            for checkpoint in &self.checkpoints {
                out.put(&[checkpoint.earliest as u32, checkpoint.position as u32])?;
                checkpoint.layers.iter().try_for_each(|(_, state)| out.put_state(state))?;
            }
            for (layer, memory) in self.memories.iter().enumerate() {
                if let Memory::Whole { .. } = memory {
                    out.put_state(&self.stages.stage_of(layer).export(layer, 0..end)?)?;
                }
            }
            out.put(&[out.sum.clone().finalize()])
        })
    }

    /// Covers all that the state's numbers depend on, so that a cache never changes an answer.
    fn binding(&self, gguf: &Gguf) -> [u8; 32] {
        let layout = &self.layout;
        let gpu = layout.gpu.as_ref().map(|gpu| (gpu.cut, gpu.device.identity()));
        let settings = (env!("CARGO_PKG_VERSION"), layout.context, layout.batch, layout.isa.to_string(), gpu);
        Sha256::new().chain_update(gguf.fingerprint()).chain_update(format!("{settings:?}")).finalize().into()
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

    fn put_state(&mut self, state: &LayerState) -> Result<()> {
        match state {
            LayerState::Shared => Ok(()),
            LayerState::Attention { keys, values } => self.put(keys).and_then(|()| self.put(values)),
            LayerState::Recurrent { conv, matrices } => self.put(conv).and_then(|()| self.put(matrices)),
        }
    }
}

/// A file's content, with every size as the layers need it.
struct Saved<'a> {
    tokens: Vec<u32>,
    /// In order; the last is at the end of `tokens`.
    checkpoints: Vec<Checkpoint>,
    /// The whole attention caches, which are large and so are copied one at a time.
    whole: Vec<(usize, &'a [u8])>,
}

fn parse<'a>(bytes: &'a [u8], binding: &[u8; 32], memories: &[Memory], batch: usize) -> Result<Saved<'a>> {
    let (body, sum) = bytes.split_last_chunk().context(DAMAGED)?;
    let mut rest = Reader(body);
    ensure!(rest.take(MAGIC.len(), 1)? == MAGIC, DAMAGED);
    ensure!(rest.number()? == VERSION as usize, "it is of another version");
    ensure!(rest.take(binding.len(), 1)? == binding, "it is for another model or other settings");

    ensure!(crc32fast::hash(body) == u32::from_le_bytes(*sum), DAMAGED);

    let (end, count) = (rest.number()?, rest.number()?);
    ensure!(count <= CHECKPOINTS, DAMAGED);
    let mut saved = Saved { tokens: values(rest.take(end, 4)?), checkpoints: Vec::new(), whole: Vec::new() };
    let mut previous = 0;
    for _ in 0..count {
        let (earliest, position) = (rest.number()?, rest.number()?);
        ensure!(earliest <= position && previous < position, DAMAGED);
        previous = position;
        let mut layers = Vec::new();
        for (layer, &memory) in memories.iter().enumerate() {
            let state = match memory {
                Memory::Ring { width, window } => {
                    let positions = memory.positions(earliest, position).len();
                    ensure!(positions <= window + batch, DAMAGED);
                    attention_state(rest.take(positions, attention_bytes(width))?)
                }
                Memory::Recurrent { conv, matrices } => LayerState::Recurrent {
                    conv: values(rest.take(conv, 4)?),
                    matrices: values(rest.take(matrices, 4)?),
                },
                Memory::Shared | Memory::Whole { .. } => continue,
            };
            layers.push((layer, state));
        }
        saved.checkpoints.push(Checkpoint { earliest, position, layers });
    }
    for (layer, memory) in memories.iter().enumerate() {
        if let Memory::Whole { width } = *memory {
            saved.whole.push((layer, rest.take(end, attention_bytes(width))?));
        }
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

    fn number(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.take(1, 4)?.try_into()?) as usize)
    }
}

/// Of one position's keys and values.
fn attention_bytes(width: usize) -> usize {
    2 * width * size_of::<f16>()
}

fn attention_state(raw: &[u8]) -> LayerState {
    let (first, second) = raw.split_at(raw.len() / 2);
    LayerState::Attention { keys: values(first), values: values(second) }
}

fn values<T: Pod>(raw: &[u8]) -> Vec<T> {
    let mut values = vec![T::zeroed(); raw.len() / size_of::<T>()];
    cast_slice_mut(&mut values).copy_from_slice(raw);
    values
}

/// Reads `body`, the part of a file after its binding, for a model with a layer of each kind.
#[cfg(any(test, fuzzing))]
pub fn fuzz(body: &[u8]) -> Result<()> {
    let memories = [
        Memory::Ring { width: 1, window: 2 },
        Memory::Whole { width: 2 },
        Memory::Recurrent { conv: 1, matrices: 2 },
        Memory::Shared,
    ];
    let mut file = [MAGIC, &VERSION.to_le_bytes(), &[0; 32], body].concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    parse(&file, &[0; 32], &memories, 3).map(drop)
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
