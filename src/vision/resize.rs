//! Resizes as the makers' processors do: with antialiasing, across and then down, and rounded to bytes after each.

use std::f64::consts::PI;

use super::pixels::{Pixels, Size, Turn};
use crate::system::spread;

/// Lines that are resized across together, each in lanes of its own.
const STRIP: usize = 16;
/// The bytes of a strip's column.
const LANES: usize = 3 * STRIP;

#[derive(Clone, Copy, Debug)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// The weights of consecutive inputs, for one output.
pub struct Taps<T> {
    pub first: usize,
    pub weights: Vec<T>,
}

impl Filter {
    pub fn named(name: &str) -> Option<Filter> {
        match name {
            "bilinear" => Some(Filter::Bilinear),
            "bicubic" => Some(Filter::Bicubic),
            "lanczos" => Some(Filter::Lanczos),
            _ => None,
        }
    }

    fn radius(self) -> f64 {
        match self {
            Filter::Bilinear => 1.0,
            Filter::Bicubic => 2.0,
            Filter::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Filter::Bilinear, x) => 1.0 - x,
            (Filter::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Filter::Bicubic, x) => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            (Filter::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For each of `to` outputs that span `from` inputs.
    pub fn taps(self, from: usize, to: usize) -> Vec<Taps<f64>> {
        let step = from as f64 / to as f64;
        let stretch = step.max(1.0);
        let reach = self.radius() * stretch;
        let of_output = |output: usize| {
            let centre = (output as f64 + 0.5) * step;
            let inputs = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
            let raw = inputs.clone().map(|input| self.weight((input as f64 + 0.5 - centre) / stretch));
            let total: f64 = raw.clone().sum();
            Taps { first: inputs.start, weights: raw.map(|weight| weight / total).collect() }
        };
        (0..to).map(of_output).collect()
    }
}

/// One axis's weights in fixed point, with as many bits as the largest leaves.
struct Axis {
    taps: Vec<Taps<i16>>,
    bits: u32,
}

impl Axis {
    fn new(filter: Filter, from: usize, to: usize) -> Axis {
        let exact = filter.taps(from, to);
        let largest = exact.iter().flat_map(|taps| &taps.weights).copied().fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let bits = (1..=22).rev().find(|&bits| fixed(largest, bits) <= f64::from(i16::MAX)).unwrap_or(1);
        let rounded = |Taps { first, weights }: Taps<f64>| Taps {
            first,
            weights: weights.into_iter().map(|weight| fixed(weight, bits) as i16).collect(),
        };
        Axis { taps: exact.into_iter().map(rounded).collect(), bits }
    }

    /// One output, from inputs that lie `stride` apart.
    #[inline]
    fn blend(&self, output: usize, inputs: &[u8], stride: usize) -> [u8; LANES] {
        let Taps { first, weights } = &self.taps[output];
        let mut sums = [1 << (self.bits - 1); LANES];
        for (input, &weight) in (*first..).zip(weights) {
            for (sum, &value) in sums.iter_mut().zip(&inputs[input * stride..][..LANES]) {
                // Wrapping, only so that a build with overflow checks still vectorises it.
                *sum = i32::from(weight).wrapping_mul(value.into()).wrapping_add(*sum);
            }
        }
        sums.map(|sum| (sum >> self.bits).clamp(0, 255) as u8)
    }
}

pub fn resize(image: &Pixels, size: Size, filter: Filter) -> Pixels {
    let from = image.size;
    let stride = (3 * size.width).next_multiple_of(LANES);
    let across = Axis::new(filter, from.width, size.width);
    let mut lines = vec![0; from.height * stride];
    spread(lines.chunks_mut(STRIP * stride).enumerate(), |(strip, lines)| {
        let mut columns = vec![[[0; 3]; STRIP]; from.width];
        for (x, column) in columns.iter_mut().enumerate() {
            for (line, pixel) in column[..lines.len() / stride].iter_mut().enumerate() {
                *pixel = image.at(x, strip * STRIP + line);
            }
        }
        for x in 0..size.width {
            let column = across.blend(x, columns.as_flattened().as_flattened(), LANES);
            for (line, pixel) in lines.chunks_mut(stride).zip(column.as_chunks::<3>().0) {
                line[3 * x..][..3].copy_from_slice(pixel);
            }
        }
    });

    let down = Axis::new(filter, from.height, size.height);
    let mut bytes = vec![0; 3 * size.area()];
    spread(bytes.chunks_mut(3 * size.width).enumerate(), |(y, line)| {
        for (part, out) in line.chunks_mut(LANES).enumerate() {
            out.copy_from_slice(&down.blend(y, &lines[part * LANES..], stride)[..out.len()]);
        }
    });
    Pixels::new(size, bytes, Turn::default())
}
