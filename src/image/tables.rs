//! What the host works out for both back ends. OpenCL may round a division or an `exp` otherwise, which
//! would pick another pixel, or grow with the timestep.

use anyhow::Result;

use super::Filter;
use super::cpu::collect;
use super::shape::Shape;

/// Two positions on an axis of the input, and the bits of the second one's weight.
pub type Tap = [u32; 3];

/// A tap for each position on each axis of `to`, the first axis first.
pub fn taps(from: Shape, to: Shape, filter: Filter) -> Result<Vec<Tap>> {
    let along = |axis: usize| {
        let tap = if filter == Filter::Bilinear && axis < 2 { linear } else { nearest };
        let (from, to) = (from.sizes()[axis], to.sizes()[axis]);
        (0..to).map(move |at| tap(at, from, to))
    };
    collect(to.sizes().iter().sum(), (0..4).flat_map(along))
}

fn nearest(at: usize, from: usize, to: usize) -> Tap {
    // At other scales ggml's division in f32 decides the ties, so it is followed to the bit.
    let source =
        if to.is_multiple_of(from) { at / (to / from) } else { (at as f32 / (to as f32 / from as f32)) as usize };
    let source = source.min(from - 1) as u32;
    [source, source, 0]
}

fn linear(at: usize, from: usize, to: usize) -> Tap {
    let source = ((at as f64 + 0.5) * from as f64 / to as f64 - 0.5).clamp(0.0, (from - 1) as f64);
    [source.floor() as u32, source.ceil() as u32, (source.fract() as f32).to_bits()]
}

/// Of the cosines, and of the sines, of a timestep embedding.
pub fn frequencies(dim: usize, max_period: u32) -> Result<Vec<f32>> {
    let half = dim / 2;
    collect(half, (0..half).map(|j| f64::from(max_period).powf(-(j as f64) / half as f64) as f32))
}
