//! The part of a layer that lets tokens see each other.

use arrayvec::ArrayVec;

use super::{Linear, Norm};

#[allow(clippy::large_enum_variant)]
pub enum Mixer {
    Attention(Attention),
    ShortConv(ShortConv),
    DeltaNet(DeltaNet),
}

/// Query head `h` reads key and value head `h / (heads / kv_heads)`.
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    /// Length of a query, key or value head.
    pub head_size: usize,
    pub query: Linear,
    /// Each head of `query` is followed by as many gate values; the head's output is multiplied by their sigmoid.
    pub gated: bool,
    /// Applied to each head, before the rotation.
    pub query_norm: Option<Norm>,
    pub source: KeyValueSource,
    /// Index into [`super::Model::ropes`].
    pub rope: Option<usize>,
    /// Multiplies `q · k`.
    pub scale: f32,
    /// A token sees this many positions, its own included.
    pub window: Option<usize>,
    /// A token sees no later one, even in a two-way block.
    pub always_causal: bool,
    pub tweaks: Tweaks,
    pub output: Linear,
}

/// Changes to attention's scores that few families make.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tweaks {
    pub temperature: Option<Temperature>,
    /// A score becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// For each head, one more score in its softmax, which has no value.
    pub sinks: Option<Vec<f32>>,
}

/// Multiplies a query by `1 + scale * ln(1 + ⌊place / period⌋)`, where `place` is the token's in its sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Temperature {
    pub scale: f32,
    pub period: usize,
}

impl Temperature {
    pub fn at(self, place: usize) -> f32 {
        1.0 + self.scale * ((place / self.period) as f32).ln_1p()
    }
}

#[allow(clippy::large_enum_variant)]
pub enum KeyValueSource {
    Own(KeyValue),
    /// Reads the cache of this earlier layer, which has the same head shape and window.
    Shared(usize),
}

pub struct KeyValue {
    pub key: Linear,
    pub value: Linear,
    /// Applied to each head; the key's before its rotation.
    pub key_norm: Option<Norm>,
    pub value_norm: Option<Norm>,
}

/// Rotates pair `i` of a head by `position * frequencies[i]` and multiplies it by `magnitude`.
/// Values past the last pair stay as they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub pairing: Pairing,
    /// Radians a position, with every kind of scaling folded in.
    pub frequencies: Vec<f64>,
    /// LongRoPE: the frequencies for a run whose context is longer than the number given.
    pub long: Option<(usize, Vec<f64>)>,
    pub magnitude: f32,
    /// M-RoPE: pairs are dealt in turn to time, height and width, as many to each as this says. With zeros,
    /// all go by time.
    pub sections: [usize; 3],
    /// For an image's patches, in place of `sections`.
    pub axial: Option<Axial>,
}

/// How the pairs are shared between a patch's height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axial {
    /// The first half of them turn by height.
    Pairs,
    /// The first half turn by width, and each half of the head is paired within itself.
    HalfHeads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Pair `i` is values `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is values `i` and `i + pairs`.
    Halves,
}

impl Rope {
    /// Which of a row's three positions turns `pair`.
    pub fn axis(&self, pair: usize) -> usize {
        let half = 2 * pair / self.frequencies.len();
        match self.axial {
            Some(Axial::Pairs) => 1 + half,
            Some(Axial::HalfHeads) => 2 - half,
            None if pair / 3 < self.sections[pair % 3] => pair % 3,
            None => 0,
        }
    }

    /// The equal parts of a head that are each paired within themselves.
    pub fn parts(&self) -> usize {
        if self.axial == Some(Axial::HalfHeads) { 2 } else { 1 }
    }

    pub fn frequencies_for(&self, context: usize) -> &[f64] {
        match &self.long {
            Some((limit, long)) if context > *limit => long,
            _ => &self.frequencies,
        }
    }
}

/// `[b, c, v] = input(x)`, each of the model's width; the result is `output(c * conv(b * v))`.
pub struct ShortConv {
    pub input: Linear,
    /// Causal and per channel: `taps` weights for each channel, the last for the current token.
    pub kernel: Vec<f32>,
    pub taps: usize,
    pub output: Linear,
}

/// Gated delta net. `[q, k, v] = silu(conv(qkv(x)))`; value head `h` uses key head `h % key_heads`:
///
/// ```text
/// q, k = q / √(|q|² + epsilon) / √head_size, k / √(|k|² + epsilon)     (epsilon is the norm's)
/// S *= exp(decay[h] * softplus(alpha(x)[h] + alpha_bias[h]))
/// S += k ⊗ (v - kᵀS) * sigmoid(beta(x)[h])
/// y[h] = norm(qᵀS) * silu(gate(x)[h])
/// ```
///
/// The result is `output(y)`.
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    pub qkv: Linear,
    pub gate: Linear,
    pub alpha: Linear,
    pub beta: Linear,
    pub alpha_bias: Vec<f32>,
    pub decay: Vec<f32>,
    /// As in [`ShortConv`], over the channels of `qkv`.
    pub kernel: Vec<f32>,
    pub taps: usize,
    pub norm: Norm,
    pub output: Linear,
}

impl Mixer {
    /// The earlier layer whose cache this one reads, if it has none of its own.
    pub fn shared_cache(&self) -> Option<usize> {
        match self {
            Mixer::Attention(Attention { source: KeyValueSource::Shared(layer), .. }) => Some(*layer),
            _ => None,
        }
    }

    /// The projections of the mixer's input.
    pub fn inputs(&self) -> ArrayVec<&Linear, 4> {
        match self {
            Mixer::Attention(Attention { query, source: KeyValueSource::Own(own), .. }) => {
                ArrayVec::from_iter([query, &own.key, &own.value])
            }
            Mixer::Attention(attention) => ArrayVec::from_iter([&attention.query]),
            Mixer::ShortConv(conv) => ArrayVec::from_iter([&conv.input]),
            Mixer::DeltaNet(net) => ArrayVec::from([&net.qkv, &net.gate, &net.alpha, &net.beta]),
        }
    }

    pub fn output(&self) -> &Linear {
        match self {
            Mixer::Attention(Attention { output, .. })
            | Mixer::ShortConv(ShortConv { output, .. })
            | Mixer::DeltaNet(DeltaNet { output, .. }) => output,
        }
    }
}
