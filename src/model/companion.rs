//! A few layers that guess a model's later tokens from its hidden state.

use super::{Experts, KeyValueSource, Linear, Matrix, Mixer, Model, Norm};

/// With `h` the target's hidden state after its final norm, and `id` the token that was chosen from it:
///
/// ```text
/// x = input([token_norm(tokens[id] * scale), hidden_norm(h)])
/// y = final_norm(layers(x))
/// ```
///
/// The head turns `y` into the logits of the token after `id`, and `output(y)` is `h` for the guess after that.
pub struct Companion {
    /// Its layers either all have a cache, which is numbered on from the target's layers, or all read the target's.
    /// Its embedding is never looked up. It has no head if it has `clusters`.
    pub model: Model,
    pub tokens: Matrix,
    pub scale: f32,
    pub token_norm: Option<Norm>,
    pub hidden_norm: Option<Norm>,
    pub input: Linear,
    pub output: Option<Linear>,
    /// Its head is the target's, so a device keeps one copy for both.
    pub shares_head: bool,
    pub clusters: Option<Clusters>,
}

/// A sparse head: only the tokens of the `chosen` best centroids get a logit.
pub struct Clusters {
    pub centroids: Linear,
    /// Equally many for each centroid, in their order.
    pub tokens: Vec<u32>,
    pub chosen: usize,
    pub head: Linear,
}

impl Companion {
    /// If it has, it needs the target's hidden state of every row.
    pub fn has_cache(&self) -> bool {
        self.borrowed_caches().next().is_none()
    }

    /// The target's layers whose caches it reads.
    pub fn borrowed_caches(&self) -> impl Iterator<Item = usize> {
        self.model.layers.iter().filter_map(|layer| layer.mixer.shared_cache())
    }

    /// Its model, if that has a whole head that is not the target's.
    pub fn with_own_head(&self) -> Option<&Model> {
        Some(&self.model).filter(|model| model.head.is_some() && !self.shares_head)
    }

    /// What its stage multiplies, but for a head that is the target's.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let head = self.model.head.iter().filter(|_| !self.shares_head).map(|head| &head.output);
        self.model.layers.iter().flat_map(|layer| layer.linears()).chain([&self.input]).chain(head)
    }

    /// Of the weights that are its own, but for a table of tokens and routed experts.
    pub fn bytes(&self) -> usize {
        let sparse = self.clusters.iter().flat_map(|clusters| [&clusters.centroids, &clusters.head]);
        self.linears().chain(&self.output).chain(sparse).map(|linear| linear.weight.data().len()).sum()
    }

    /// Bytes of weights that one guess reads, if its head is read whole.
    pub fn read_per_guess(&self) -> usize {
        let shared = self.model.head.iter().filter(|_| self.shares_head).map(|head| &head.output);
        let whole = self.linears().chain(shared).chain(&self.output).map(|linear| linear.weight.data().len());
        let sparse = self.clusters.as_ref().map(|clusters| {
            clusters.centroids.weight.data().len() + clusters.scored() * clusters.head.weight.row_bytes()
        });
        whole.chain(sparse).chain(self.model.experts().map(Experts::bytes_chosen)).sum()
    }
}

impl Clusters {
    pub fn size(&self) -> usize {
        self.tokens.len() / self.centroids.weight.rows()
    }

    /// How many tokens get a logit.
    pub fn scored(&self) -> usize {
        self.chosen * self.size()
    }
}

impl Model {
    /// From now on the two have one list of rotations, so a stage needs only one table of angles.
    pub fn adopt(&mut self, mut companion: Companion) {
        for layer in &mut companion.model.layers {
            let Mixer::Attention(attention) = &mut layer.mixer else { continue };
            let Some(index) = &mut attention.rope else { continue };
            let rope = &companion.model.ropes[*index];
            *index = self.ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
                self.ropes.push(rope.clone());
                self.ropes.len() - 1
            });
        }
        companion.model.ropes.clone_from(&self.ropes);
        self.companion = Some(Box::new(companion));
    }

    /// The layer whose cache the last attention layer with, or without, a window reads.
    pub fn last_cache(&self, windowed: bool) -> Option<usize> {
        self.layers.iter().enumerate().rev().find_map(|(index, layer)| match &layer.mixer {
            Mixer::Attention(attention) if attention.window.is_some() == windowed => match attention.source {
                KeyValueSource::Own(_) => Some(index),
                KeyValueSource::Shared(owner) => Some(owner),
            },
            _ => None,
        })
    }
}
