//! A feed-forward block that is a mixture of experts.

use super::{Activation, FeedForward, Linear, Norm};

/// ```text
/// routed = Σ weight[e] * each[e].scale * each[e](norm(x))      over the experts e that the router chooses
/// result = post_norm(routed) + shared(x)
/// ```
///
/// `x` is the residual. Wherever a part has no norm of its own, it reads `x` through the layer's `ffn_norm`.
pub struct Experts {
    pub router: Router,
    /// All have the same shapes and types.
    pub each: Vec<Expert>,
    pub gating: Gating,
    pub norm: Option<Norm>,
    pub post_norm: Option<Norm>,
    pub shared: Option<SharedExpert>,
}

/// Takes the `chosen` experts with the highest `score + bias`, the first in a tie. An expert's weight is its score
/// divided by the sum of those chosen, which counts as at least [`Router::LEAST_SUM`].
pub struct Router {
    pub norm: Option<Norm>,
    /// Gives a logit for each expert.
    pub projection: Linear,
    pub scoring: Scoring,
    pub bias: Option<Vec<f32>>,
    pub chosen: usize,
}

impl Router {
    pub const LEAST_SUM: f32 = 1.0 / 16384.0;
}

/// How logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// `down(gating(gate(x), up(x)))`.
pub struct Expert {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `activation(gate) * up`.
    Plain(Activation),
    /// `g * sigmoid(slope * g) * (u + 1)`, where `g` is the gate up to `limit`, and `u` is up within `±limit`.
    Clamped { slope: f32, limit: f32 },
}

/// What every token takes: `sigmoid(gate(x)) * post_norm(block(x))`.
pub struct SharedExpert {
    pub block: FeedForward,
    /// Has one row.
    pub gate: Option<Linear>,
    pub post_norm: Option<Norm>,
}

impl Expert {
    pub fn linears(&self) -> [&Linear; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl Experts {
    /// Of the routed experts' weights.
    pub fn bytes(&self) -> usize {
        self.each.len() * self.bytes_of_one()
    }

    /// Of those that one token reads.
    pub fn bytes_chosen(&self) -> usize {
        self.router.chosen * self.bytes_of_one()
    }

    /// Of those that so many `tokens` read, if each chooses at random.
    pub fn bytes_for(&self, tokens: usize) -> f64 {
        let passed_over = 1.0 - self.router.chosen as f64 / self.each.len() as f64;
        (1.0 - passed_over.powf(tokens as f64)) * self.bytes() as f64
    }

    fn bytes_of_one(&self) -> usize {
        self.each[0].linears().iter().map(|linear| linear.weight.data().len()).sum()
    }
}
