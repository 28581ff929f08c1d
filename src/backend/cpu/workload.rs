//! One matrix product on one thread, for counting and timing the kernels.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::activations::Scalings;
use super::kernel::Isa;
use super::topology::Topology;
use super::workspace::{Sizes, Workspace};
use crate::model::{Linear, Matrix};
use crate::quant::Type;

/// Quantises `tokens` rows and multiplies them by a random matrix, `repeats` times. Returns the shortest time.
pub fn repeat_product(isa: &str, kind: &str, [rows, columns, tokens, repeats]: [usize; 4]) -> Result<Duration> {
    let kind = Type::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(kind)).context("unknown type")?;
    let mut rng = fastrand::Rng::with_seed(0);
    let linear = Linear::from(Matrix::random(*kind, rows, columns, &mut rng));
    let (row_bytes, scalings) = (linear.weight.row_bytes(), Scalings::of([&linear]));
    let sizes = Sizes { batch: tokens, columns, projected: rows, rows: 0, row_bytes, scalings };
    let mut workspace = Workspace::new(isa.parse::<Isa>()?.kernels(), &sizes, 1, &Topology::detect())?;
    let input: Vec<_> = (0..tokens * columns).map(|_| rng.f32() - 0.5).collect();
    let mut output = vec![0.0; tokens * rows];
    let times = (0..repeats).map(|_| {
        let start = Instant::now();
        workspace.load(&input, None, &[&linear]);
        workspace.project(&[&linear], &mut output);
        start.elapsed()
    });
    times.min().context("no repeats")
}
