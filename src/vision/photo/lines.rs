//! Collects a decoder's lines as RGB over white, and averages squares of them.

use crate::vision::pixels::Size;

pub struct Lines {
    width: usize,
    /// The side of a square.
    factor: usize,
    /// Grey or RGB, and alpha if their number is even.
    channels: usize,
    /// For each square of the present line of them, the sums of its colours and the number of its pixels.
    sums: Vec<[u16; 4]>,
    summed_lines: usize,
    bytes: Vec<u8>,
}

impl Lines {
    pub fn new(size: Size, factor: usize, channels: usize) -> Lines {
        let kept = size.map(|side| side.div_ceil(factor));
        let bytes = Vec::with_capacity(3 * kept.area());
        Lines { width: size.width, factor, channels, sums: vec![[0; 4]; kept.width], summed_lines: 0, bytes }
    }

    /// Takes whole lines.
    pub fn extend(&mut self, lines: &[u8]) {
        for line in lines.chunks(self.width * self.channels) {
            if self.factor == 1 {
                self.bytes.extend(line.chunks_exact(self.channels).flat_map(over_white));
                continue;
            }
            for (sums, pixels) in self.sums.iter_mut().zip(line.chunks(self.factor * self.channels)) {
                for [red, green, blue] in pixels.chunks_exact(self.channels).map(over_white) {
                    for (sum, value) in sums.iter_mut().zip([red, green, blue, 1]) {
                        *sum += u16::from(value);
                    }
                }
            }
            self.summed_lines += 1;
            if self.summed_lines == self.factor {
                self.close_squares();
            }
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        if self.summed_lines > 0 {
            self.close_squares();
        }
        self.bytes
    }

    fn close_squares(&mut self) {
        for [colours @ .., count] in self.sums.iter_mut().map(std::mem::take) {
            self.bytes.extend(colours.map(|sum| ((sum + count / 2) / count) as u8));
        }
        self.summed_lines = 0;
    }
}

#[inline]
fn over_white(pixel: &[u8]) -> [u8; 3] {
    let blend = |value: u8, alpha: u8| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8;
    match *pixel {
        [grey] => [grey; 3],
        [grey, alpha] => [blend(grey, alpha); 3],
        [red, green, blue] => [red, green, blue],
        [red, green, blue, alpha] => [red, green, blue].map(|value| blend(value, alpha)),
        _ => unreachable!("a pixel has 1 to 4 channels"),
    }
}
