//! Zeroed, page-aligned memory that costs nothing until it is touched.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::MmapMut;

pub struct Buffer<T> {
    pages: MmapMut,
    item: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> Result<Buffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let pages =
            MmapMut::map_anon(bytes).with_context(|| format!("cannot reserve {} MiB of memory", bytes >> 20))?;
        Ok(Buffer { pages, item: PhantomData })
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.pages)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.pages)
    }
}
