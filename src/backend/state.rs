//! What a layer remembers of a sequence. The back ends, rewinding, the prompt cache and the memory budget all
//! derive from this one description.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Span;
use crate::model::{Attention, Mixer};
use crate::quant::{GROUP, Type};

/// Where there is one thing for a cache's keys and one for its values, these are their indices.
pub const KEYS: usize = 0;
pub const VALUES: usize = 1;

/// No back end pads a head to more than a multiple of this or of a type's block, nor its bytes beyond a word.
const HEAD_PADDING: usize = 16;
/// Nor holds more than this many positions beyond those in use: caches are touched, or grown, in steps.
const GROWTH: usize = 256;

/// A recurrent layer keeps its inputs for this many rows after a snapshot, and so can come back to any of them.
pub const JOURNAL: usize = 8;

/// How a cache stores its keys, or its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CacheType {
    /// Half precision.
    #[default]
    F16,
    /// A byte a value and a scale for each 32, which is 53% of the size.
    #[cfg_attr(feature = "cli", value(name = "q8_0"))]
    Q8_0,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StateShape {
    /// The layer reads another's cache.
    Shared,
    Attention(CacheShape),
    /// Floats: the convolution's past inputs, the delta net's matrices, and the most for a row of the [`JOURNAL`].
    Recurrent {
        conv: usize,
        matrices: usize,
        row: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheShape {
    pub heads: usize,
    pub head_size: usize,
    /// Of the keys and of the values.
    pub types: [CacheType; 2],
    /// Positions that the cache holds.
    pub capacity: usize,
    /// The window, if the cache is a ring that is shorter than the context.
    pub ring: Option<usize>,
}

impl StateShape {
    pub fn of(mixer: &Mixer, span: &Span) -> StateShape {
        let row = mixer.inputs().iter().map(|input| input.weight.rows().next_multiple_of(GROUP)).sum();
        match mixer {
            _ if mixer.shared_cache().is_some() => StateShape::Shared,
            Mixer::Attention(attention) => StateShape::Attention(CacheShape::of(attention, span)),
            Mixer::ShortConv(conv) => {
                StateShape::Recurrent { conv: (conv.taps - 1) * conv.output.weight.columns(), matrices: 0, row }
            }
            Mixer::DeltaNet(net) => StateShape::Recurrent {
                conv: (net.taps - 1) * net.qkv.weight.rows(),
                matrices: net.value_heads * net.head_size * net.head_size,
                row,
            },
        }
    }

    pub fn is_recurrent(self) -> bool {
        matches!(self, StateShape::Recurrent { .. })
    }

    pub fn ring(self) -> Option<usize> {
        if let StateShape::Attention(cache) = self { cache.ring } else { None }
    }

    /// Whether later tokens destroy what earlier ones left.
    pub fn is_volatile(self) -> bool {
        self.is_recurrent() || self.ring().is_some()
    }

    /// Whether it is a cache of every position.
    pub fn is_whole(self) -> bool {
        self != StateShape::Shared && !self.is_volatile()
    }

    /// The positions that the layer needs to go on from anywhere between `earliest` and `end`.
    pub fn needed(self, earliest: usize, end: usize) -> Range<usize> {
        self.ring().map_or(0, |window| earliest.saturating_sub(window))..end
    }

    /// The length of the exported state of so many positions, which has one form on every device. For attention
    /// it is the rotated keys and then the values, each `[position][head][index]` in its type, with zeros to fill a
    /// head's last block. A recurrent layer has its convolution's inputs as `[taps - 1][channel]`, oldest first, and
    /// then its matrices as `[value head][key index][value index]`, all f32.
    pub fn bytes(self, positions: usize) -> usize {
        match self {
            StateShape::Shared => 0,
            StateShape::Attention(cache) => {
                positions.saturating_mul(cache.heads * (cache.head_bytes(KEYS) + cache.head_bytes(VALUES)))
            }
            StateShape::Recurrent { conv, matrices, .. } => (conv + matrices) * size_of::<f32>(),
        }
    }

    pub fn journal_bytes(self) -> usize {
        if let StateShape::Recurrent { row, .. } = self { JOURNAL * row * size_of::<f32>() } else { 0 }
    }

    /// The most memory that a slot takes for this layer once it has held `tokens`.
    pub fn held(self, tokens: usize) -> usize {
        match self {
            _ if tokens == 0 => 0,
            StateShape::Attention(cache) => {
                let padding = cache.types.iter().map(|kind| kind.format().block_len()).fold(HEAD_PADDING, usize::max);
                let size = cache.head_size.next_multiple_of(padding);
                let head: usize = cache.types.iter().map(|kind| kind.bytes(size).next_multiple_of(4)).sum();
                tokens.next_multiple_of(GROWTH).min(cache.capacity).saturating_mul(cache.heads * head)
            }
            // With its snapshot.
            _ => 2 * self.bytes(tokens) + self.journal_bytes(),
        }
    }
}

impl CacheShape {
    /// Of the cache that the layer reads, be it another's.
    pub fn of(attention: &Attention, span: &Span) -> CacheShape {
        // A batch of slack: a batch does not overwrite what its first row reads, and a short rewind loses nothing.
        let ring = attention.window.filter(|window| window + span.batch < span.context && !span.transient);
        let whole = if span.transient { span.batch } else { span.context };
        CacheShape {
            heads: attention.kv_heads,
            head_size: attention.head_size,
            types: span.cache,
            capacity: ring.map_or(whole, |window| window + span.batch),
            ring,
        }
    }

    /// Of one head's key, or its value.
    pub fn head_bytes(self, side: usize) -> usize {
        self.types[side].bytes(self.head_size)
    }
}

impl CacheType {
    fn format(self) -> Type {
        match self {
            CacheType::F16 => Type::F16,
            CacheType::Q8_0 => Type::Q8_0,
        }
    }

    /// What a head of `size` values takes.
    pub(crate) fn bytes(self, size: usize) -> usize {
        size.div_ceil(self.format().block_len()) * self.format().block_bytes()
    }

    /// The exported form of some heads, by the plain code that kernels are checked against.
    pub(crate) fn encode(self, heads: &[f32], size: usize) -> Vec<u8> {
        let mut padded = vec![0.0; size.next_multiple_of(self.format().block_len())];
        let mut bytes = vec![0; heads.len() / size * self.bytes(size)];
        for (head, out) in heads.chunks(size).zip(bytes.chunks_mut(self.bytes(size))) {
            padded[..size].copy_from_slice(head);
            self.format().encode(&padded, out);
        }
        bytes
    }

    /// The reverse of `encode`.
    pub(crate) fn decode(self, bytes: &[u8], size: usize) -> Vec<f32> {
        let padded = size.next_multiple_of(self.format().block_len());
        let mut values = vec![0.0; bytes.len() / self.bytes(size) * padded];
        self.format().decode(bytes, &mut values);
        values.chunks(padded).flat_map(|head| &head[..size]).copied().collect()
    }
}

impl std::fmt::Display for CacheType {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&self.format().name().to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::CacheType::{F16, Q8_0};
    use super::*;

    #[test]
    fn q8_0_takes_34_bytes_for_each_32_values_or_part_of_them() {
        let shape = |head_size, types| {
            StateShape::Attention(CacheShape { heads: 1, head_size, types, capacity: 512, ring: None })
        };
        for (types, bytes) in [([F16, F16], 256), ([Q8_0, F16], 196), ([F16, Q8_0], 196), ([Q8_0, Q8_0], 136)] {
            assert_eq!([shape(64, types).bytes(1), shape(64, types).held(512) / 512], [bytes; 2]);
        }
        assert_eq!(shape(80, [Q8_0, F16]).bytes(1), 102 + 160);
    }
}
