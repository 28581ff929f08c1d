//! The sizes of a dense tensor.

use std::fmt;

use anyhow::{Result, ensure};

/// Kernels index in 32 bits, and round the count up to whole work-groups.
const MOST_VALUES: usize = i32::MAX as usize;

/// Four sizes, the fastest axis first, that hold 1 to [`MOST_VALUES`] values.
#[derive(Clone, Copy)]
pub struct Shape([usize; 4]);

impl Shape {
    pub fn new(sizes: &[usize]) -> Result<Shape> {
        ensure!((1..=4).contains(&sizes.len()), "a tensor has 1 to 4 dimensions, not {}", sizes.len());
        let count = sizes.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        ensure!(count > 0, "the shape {sizes:?} is empty");
        ensure!(count <= MOST_VALUES, "the shape {sizes:?} has more than {MOST_VALUES} values");
        Ok(Shape(std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1))))
    }

    pub fn sizes(self) -> [usize; 4] {
        self.0
    }

    pub fn count(self) -> usize {
        self.span(3)
    }

    /// The values that one pass along `axis` covers.
    pub fn span(self, axis: usize) -> usize {
        self.0[..=axis].iter().product()
    }

    /// The values in a whole one of `groups` groups of channels.
    pub fn group_span(self, groups: usize) -> usize {
        self.span(1) * self.0[2].div_ceil(groups)
    }

    /// The position on each axis of the value at `index`.
    pub fn place(self, index: usize) -> [usize; 4] {
        [index % self.0[0], index / self.span(0) % self.0[1], index / self.span(1) % self.0[2], index / self.span(2)]
    }

    /// The reverse of `place`. `None` outside the tensor.
    pub fn index(self, place: [usize; 4]) -> Option<usize> {
        place.into_iter().zip(self.0).try_rfold(0, |index, (at, size)| (at < size).then(|| index * size + at))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
