//! How a model that embeds texts makes one vector of a text's rows.

use serde::Deserialize;

use super::Linear;

/// The result is `dense` in turn, applied to the pooled rows after the final norm, and then cut to length 1.
#[derive(Default)]
pub struct Pooler {
    /// A file need not say.
    pub pooling: Option<Pooling>,
    /// Whether a token sees the later ones too.
    pub two_way: bool,
    pub dense: Vec<Linear>,
    /// The most tokens that its makers give it, where that is less than the trained context.
    pub usual_length: Option<usize>,
}

/// Which of a text's tokens its embedding comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Pooling {
    /// The mean of all.
    Mean,
    /// The first, which is BERT's `[CLS]`.
    Cls,
    /// The last.
    Last,
}
