//! A model as plain data. Back ends run this description and never see a family's name.

mod companion;
mod experts;
mod low_rank;
mod matrix;
mod mixer;
mod pooler;
mod validate;

pub use companion::{Clusters, Companion};
pub use experts::{Expert, Experts, Gating, Router, Scoring, SharedExpert};
pub use low_rank::LowRank;
pub use matrix::{Clamps, Linear, Matrix};
pub use mixer::{
    Attention, Axial, DeltaNet, KeyValue, KeyValueSource, Mixer, Pairing, Rope, ShortConv, Temperature, Tweaks,
};
pub use pooler::{Pooler, Pooling};
pub use validate::{MAX_CHOSEN, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, MAX_SIZE};

pub struct Model {
    /// Length of a token's hidden state.
    pub width: usize,
    /// The context that the model was trained for.
    pub trained_context: usize,
    pub embedding: Embedding,
    pub layers: Vec<Layer>,
    /// The few distinct rotations, which attention layers name by index.
    pub ropes: Vec<Rope>,
    pub final_norm: Norm,
    /// An encoder has none: its output is the normed hidden state.
    pub head: Option<Head>,
    /// Only guesses, and changes none of the model's outputs.
    pub companion: Option<Box<Companion>>,
    /// Only a model that embeds texts has one, and it has no head.
    pub pooler: Option<Pooler>,
}

/// `x = tokens[id] * scale + bias + positions[position]`.
pub struct Embedding {
    pub tokens: Matrix,
    pub scale: f32,
    pub bias: Option<Vec<f32>>,
    /// Learned positions. Their number bounds the context.
    pub positions: Option<Matrix>,
    pub per_layer: Option<PerLayerEmbedding>,
    /// After each of so many first layers, a ready embedding adds a further row of its own to `x`.
    pub deepstack: usize,
}

/// Gives each layer `l` an input of `size` values for each token:
/// `(norm(projection · x / √width)[l] + tokens[id][l] * √size) / √2`.
pub struct PerLayerEmbedding {
    pub size: usize,
    pub tokens: Matrix,
    pub projection: Linear,
    pub norm: Norm,
}

/// ```text
/// x += residual_scale * mixer_post_norm(mixer(mixer_norm(x)))
/// x += residual_scale * ffn_post_norm(ffn(ffn_norm(x)))
/// x += per_layer(x)
/// x *= output_scale
/// ```
pub struct Layer {
    /// The results of `mixer_norm` and `ffn_norm` also replace `x`. That describes a model which norms its embedding
    /// and then each sum, as BERT does: every norm is counted to the block after it, and the last is the final norm.
    pub norms_replace: bool,
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub mixer_post_norm: Option<Norm>,
    pub ffn_norm: Norm,
    pub ffn: Ffn,
    pub ffn_post_norm: Option<Norm>,
    pub residual_scale: f32,
    pub per_layer: Option<PerLayerBlock>,
    pub output_scale: f32,
}

#[allow(clippy::large_enum_variant)]
pub enum Ffn {
    Dense(FeedForward),
    Experts(Experts),
}

impl From<FeedForward> for Ffn {
    fn from(block: FeedForward) -> Ffn {
        Ffn::Dense(block)
    }
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate.
pub struct FeedForward {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
    /// `x` times the normal distribution's share below it.
    GeluExact,
}

/// `norm(projection(gelu(gate(x)) * input))`, with this layer's input from [`PerLayerEmbedding`].
pub struct PerLayerBlock {
    pub gate: Linear,
    pub projection: Linear,
    pub norm: Norm,
}

/// `x / √(mean(x²) + epsilon) * weight + bias`, over as many values as `weight` has.
#[derive(Clone)]
pub struct Norm {
    /// Subtract the mean first: layer norm rather than RMS norm.
    pub centred: bool,
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
}

/// `logits = output(final_norm(x)) * scale`, then `cap * tanh(logits / cap)` where there is a cap.
pub struct Head {
    pub output: Linear,
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

impl Model {
    pub fn vocab(&self) -> usize {
        self.embedding.tokens.rows()
    }

    /// Per-layer input values for one token, all layers together.
    pub fn per_layer_width(&self) -> usize {
        self.embedding.per_layer.as_ref().map_or(0, |input| input.size * self.layers.len())
            + self.embedding.deepstack * self.width
    }

    /// Of the layers that have any.
    pub fn experts(&self) -> impl Iterator<Item = &Experts> {
        self.layers.iter().filter_map(Layer::experts)
    }

    /// Bytes of weights, without the tables that are read by row and the routed experts.
    pub fn read_by_every_token(&self) -> usize {
        let projection = self.embedding.per_layer.iter().map(|input| &input.projection);
        let head = self.head.iter().map(|head| &head.output);
        let layers = self.layers.iter().flat_map(|layer| layer.linears());
        layers.chain(projection).chain(head).map(|linear| linear.weight.data().len()).sum()
    }

    /// The bytes of weights to expect of a pass over so many `tokens`.
    pub fn read_for(&self, tokens: usize) -> f64 {
        self.read_by_every_token() as f64 + self.experts().map(|experts| experts.bytes_for(tokens)).sum::<f64>()
    }

    /// The last layer that remembers tokens. Once it has stored a token, the rest of the pass only
    /// feeds that token's logits, and is skipped if nobody asked for them.
    pub fn last_stateful_layer(&self) -> usize {
        self.layers.iter().rposition(|layer| layer.mixer.shared_cache().is_none()).unwrap_or(0)
    }
}

impl Layer {
    pub fn experts(&self) -> Option<&Experts> {
        match &self.ffn {
            Ffn::Dense(_) => None,
            Ffn::Experts(experts) => Some(experts),
        }
    }

    /// The projections that every token goes through: all but the routed experts'.
    pub fn linears(&self) -> Vec<&Linear> {
        let mut all = self.mixer.inputs().to_vec();
        all.push(self.mixer.output());
        let block = match &self.ffn {
            Ffn::Dense(block) => Some(block),
            Ffn::Experts(Experts { router, shared, .. }) => {
                all.push(&router.projection);
                all.extend(shared.iter().flat_map(|shared| &shared.gate));
                shared.as_ref().map(|shared| &shared.block)
            }
        };
        all.extend(block.into_iter().flat_map(|block| block.gate.iter().chain([&block.up, &block.down])));
        all.extend(self.per_layer.iter().flat_map(|block| [&block.gate, &block.projection]));
        all
    }
}
