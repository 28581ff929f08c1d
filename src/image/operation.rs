//! What each operation accepts, and the shape that it gives. The back ends trust what passes here.

use std::array::from_fn;

use anyhow::{Result, ensure};

use super::Filter;
use super::shape::Shape;

/// An operation without its parameters: a kernel, and a row of `pudu check`.
#[derive(Clone, Copy)]
pub enum Kind {
    Concat,
    Pad,
    Repeat,
    Upscale,
    Tanh,
    TimestepEmbedding,
    GroupNorm,
}

impl Kind {
    pub const ALL: [Kind; 7] =
        [Kind::Concat, Kind::Pad, Kind::Repeat, Kind::Upscale, Kind::Tanh, Kind::TimestepEmbedding, Kind::GroupNorm];

    pub fn name(self) -> &'static str {
        match self {
            Kind::Concat => "concat",
            Kind::Pad => "pad",
            Kind::Repeat => "repeat",
            Kind::Upscale => "upscale",
            Kind::Tanh => "tanh",
            Kind::TimestepEmbedding => "timestep_embedding",
            Kind::GroupNorm => "group_norm",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    Concat { other: Shape, axis: usize },
    Pad { before: [usize; 4], after: [usize; 4] },
    Repeat { to: Shape },
    Upscale { to: Shape, filter: Filter },
    Tanh,
    TimestepEmbedding { dim: usize, max_period: u32 },
    GroupNorm { groups: usize, epsilon: f32 },
}

/// An operation that fits its input.
pub struct Job {
    pub operation: Operation,
    pub from: Shape,
    pub to: Shape,
}

impl Operation {
    pub fn kind(self) -> Kind {
        match self {
            Operation::Concat { .. } => Kind::Concat,
            Operation::Pad { .. } => Kind::Pad,
            Operation::Repeat { .. } => Kind::Repeat,
            Operation::Upscale { .. } => Kind::Upscale,
            Operation::Tanh => Kind::Tanh,
            Operation::TimestepEmbedding { .. } => Kind::TimestepEmbedding,
            Operation::GroupNorm { .. } => Kind::GroupNorm,
        }
    }

    pub fn on(self, from: Shape) -> Result<Job> {
        let mut sizes = from.sizes();
        let to = match self {
            Operation::Concat { other, axis } => {
                ensure!(axis < 4, "the axis must be 0 to 3, not {axis}");
                let agree = (0..4).all(|each| each == axis || sizes[each] == other.sizes()[each]);
                ensure!(agree, "the shapes {from} and {other} may differ on axis {axis} only");
                sizes[axis] += other.sizes()[axis];
                Shape::new(&sizes)?
            }
            Operation::Pad { before, after } => {
                Shape::new(&from_fn::<_, 4, _>(|i| sizes[i].saturating_add(before[i]).saturating_add(after[i])))?
            }
            Operation::Repeat { to } => {
                let whole = to.sizes().iter().zip(sizes).all(|(to, from)| to.is_multiple_of(from));
                ensure!(whole, "the shape {to} is not a multiple of {from}");
                to
            }
            Operation::Upscale { to, .. } => to,
            Operation::Tanh => from,
            Operation::TimestepEmbedding { dim, max_period } => {
                ensure!(from.count() == sizes[0], "the timesteps must have one dimension, not the shape {from}");
                ensure!(max_period > 0, "max_period must be at least 1");
                Shape::new(&[dim, sizes[0]])?
            }
            Operation::GroupNorm { groups, epsilon } => {
                ensure!(groups > 0, "there must be at least one group");
                ensure!(
                    epsilon.is_finite() && epsilon >= 0.0,
                    "epsilon must be finite and not negative, not {epsilon}"
                );
                from
            }
        };
        Ok(Job { operation: self, from, to })
    }
}
