//! Q4_K, Q5_K and Q6_K: first the best grid for each run, and then the best of the nearest that the block can store.

use std::array::from_fn;

use half::f16;

use super::search::{Grid, Runs};
use super::{extreme, reciprocal};

/// By how many codes a run's lowest and highest weights lie beyond the ends of a grid.
const OVERHANGS: [(f32, f32); 10] = [
    (0.0, 0.0),
    (-0.3, -0.3),
    (-0.3, 0.0),
    (0.0, -0.3),
    (-0.3, 0.3),
    (0.3, -0.3),
    (0.0, 0.3),
    (0.3, 0.0),
    (0.3, 0.3),
    (-0.6, -0.6),
];

/// Where a Q6_K run's extreme weight lies, in codes below zero.
const REACHES: [f32; 12] = [32.0, 32.3, 31.7, 31.4, 31.1, 30.8, 30.5, 30.2, 29.9, 29.6, 29.3, 29.0];

/// Q5_K if the block has room for the fifth bits, and else Q4_K.
pub fn with_minimums(weights: &[f32], block: &mut [u8]) {
    let (header, rest) = block.split_at_mut(16);
    let (fifth_bits, nibbles) = rest.split_at_mut(rest.len() - 128);
    let last_code = if fifth_bits.is_empty() { 15.0 } else { 31.0 };
    let runs = Runs::<8, 32>::new(weights, 0.0, last_code);
    let spanning = |(below, above): (f32, f32), run: usize| {
        let scale = (runs.highest[run] - runs.lowest[run]) / (last_code + below + above);
        Grid { scale, min: runs.lowest[run] + below * scale }
    };
    let wanted = runs.best(&OVERHANGS, spanning, |_, _, moments| {
        let grid = moments.shifted();
        (grid, moments.error(grid))
    });

    let scale_unit = unit(extreme(&wanted.map(|grid| grid.scale)) / 63.0);
    let min_unit = unit(extreme(&wanted.map(|grid| -grid.min)) / 63.0);
    let steps = |[scale_up, min_up]: [u8; 2], run: usize| {
        let below = |value: f32, unit: f32| ((value * reciprocal(unit)) as u8).min(62);
        [below(wanted[run].scale, scale_unit) + scale_up, below(-wanted[run].min, min_unit) + min_up]
    };
    let stored = |[scale, min]: [u8; 2]| Grid { scale: scale_unit * f32::from(scale), min: -min_unit * f32::from(min) };
    let ups = runs.best(
        &[[0, 0], [0, 1], [1, 0], [1, 1]],
        |ups, run| stored(steps(ups, run)),
        |ups, grid, moments| (ups, moments.error(grid)),
    );
    let chosen: [[u8; 2]; 8] = from_fn(|run| steps(ups[run], run));

    header[..2].copy_from_slice(&f16::from_f32(scale_unit).to_le_bytes());
    header[2..4].copy_from_slice(&f16::from_f32(min_unit).to_le_bytes());
    for run in 0..4 {
        let [scale, min] = chosen[run];
        let [later_scale, later_min] = chosen[run + 4];
        header[4 + run] = scale | later_scale >> 4 << 6;
        header[8 + run] = min | later_min >> 4 << 6;
        header[12 + run] = later_scale & 15 | later_min << 4;
    }
    runs.round(&chosen.map(stored), |at, codes| {
        let codes = codes.map(|code| code as u8);
        for pair in 0..4 {
            nibbles[32 * pair + at] = codes[2 * pair] & 15 | codes[2 * pair + 1] << 4;
        }
        if let Some(bits) = fifth_bits.get_mut(at) {
            *bits = (0..8).fold(0, |bits, run| bits | codes[run] >> 4 << run);
        }
    });
}

pub fn q6_k(weights: &[f32], block: &mut [u8]) {
    let runs = Runs::<16, 16>::new(weights, -32.0, 31.0);
    let extremes: [f32; 16] = from_fn(|run| extreme(&[runs.lowest[run], runs.highest[run]]));
    let reaching = |reach: f32, run: usize| Grid { scale: extremes[run] / -reach, min: 0.0 };
    let wanted = runs.best(&REACHES, reaching, |_, _, moments| {
        let grid = moments.centred();
        (grid.scale, moments.error(grid))
    });

    let unit = unit(extreme(&wanted) / -128.0);
    let step = |up: u8, run: usize| ((wanted[run] * reciprocal(unit) + 128.0) as u8).saturating_add(up) ^ 128;
    let stored = |step: u8| Grid { scale: unit * f32::from(step as i8), min: 0.0 };
    let ups = runs.best(&[0, 1], |up, run| stored(step(up, run)), |up, grid, moments| (up, moments.error(grid)));
    let chosen: [u8; 16] = from_fn(|run| step(ups[run], run));

    block.fill(0);
    runs.round(&chosen.map(stored), |at, codes| {
        for (run, code) in codes.map(|code| (code + 32.0) as u8).into_iter().enumerate() {
            let half = run / 8;
            let group = run / 2 % 4;
            let place = run % 2 * 16 + at;
            block[half * 64 + group % 2 * 32 + place] |= (code & 15) << (group / 2 * 4);
            block[128 + half * 32 + place] |= (code >> 4) << (group * 2);
        }
    });
    block[192..208].copy_from_slice(&chosen);
    block[208..].copy_from_slice(&f16::from_f32(unit).to_le_bytes());
}

/// As the block will hold it.
fn unit(value: f32) -> f32 {
    f16::from_f32(value).to_f32()
}
