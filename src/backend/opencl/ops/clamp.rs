//! Moves some columns of rows into others, clamped.

use std::sync::Arc;

use anyhow::Result;

use super::product::{Finish, finishing_of};
use super::{Pass, Step};
use crate::backend::opencl::buffer::{Buffer, Rows};
use crate::backend::opencl::kernel::{Kernel, arguments};
use crate::backend::opencl::program::Program;

pub struct Clamp<'a> {
    pub x: &'a Rows,
    /// Where the first token of a pass lies in `x`.
    pub first: fn(&Pass) -> usize,
    /// The first that is read, the first that is written, and their number.
    pub columns: [usize; 3],
    pub bounds: Option<[f32; 2]>,
}

impl Clamp<'_> {
    /// All of `x`.
    pub fn whole(x: &Rows, bounds: Option<[f32; 2]>) -> Clamp<'_> {
        Clamp { x, first: |pass| pass.rows.start, columns: [0, 0, x.width], bounds }
    }

    pub fn bind(self, program: &Arc<Program>, finish: Finish, out: &Rows) -> Result<Step> {
        let Clamp { x, first, columns: [from, to, count], bounds } = self;
        let [least, most] = bounds.unwrap_or([f32::MIN, f32::MAX]);
        let mut fixed = arguments![x, x.stride(), from, least, most].to_vec();
        fixed.extend(finishing_of(&(to..to + count), arguments![None::<&Buffer>, 0usize, 0usize], finish, out));
        let mut kernel = Kernel::new(program, &fixed)?;
        Ok(Box::new(move |pass| kernel.launch([first(pass), pass.rows.start], [pass.rows.len(), 1])))
    }
}
