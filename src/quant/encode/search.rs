//! Finds the grid that fits each run of a block of 256 best.
//!
//! The runs are the lanes of every loop, so that nothing is summed across lanes and the compiler can use vectors.

use std::array::from_fn;

use super::reciprocal;

/// A weight becomes `scale * code + min`.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub scale: f32,
    pub min: f32,
}

/// The moments of a run's values and of their codes, each term times its importance.
#[derive(Clone, Copy)]
pub struct Moments {
    total: f32,
    values: f32,
    codes: f32,
    squares: f32,
    cross: f32,
}

impl Moments {
    /// The squared error of these codes on `grid`, less a term that is the same for all codes and grids.
    pub fn error(&self, Grid { scale, min }: Grid) -> f32 {
        scale * (scale * self.squares + 2.0 * (min * self.codes - self.cross))
            + min * (min * self.total - 2.0 * self.values)
    }

    /// The best grid through zero for these codes.
    pub fn centred(&self) -> Grid {
        Grid { scale: self.cross * reciprocal(self.squares), min: 0.0 }
    }

    /// The best grid for these codes whose minimum is not positive.
    pub fn shifted(&self) -> Grid {
        let spread = self.total * self.squares - self.codes * self.codes;
        let scale = (self.total * self.cross - self.values * self.codes) * reciprocal(spread);
        let min = (self.values - scale * self.codes) * reciprocal(self.total);
        if scale >= 0.0 && min <= 0.0 { Grid { scale, min } } else { self.centred() }
    }
}

/// `RUNS` runs of `LEN` weights.
pub struct Runs<const RUNS: usize, const LEN: usize> {
    values: [[f32; RUNS]; LEN],
    /// A large weight counts for more than its share, so that the grid does not cut it off.
    importance: [[f32; RUNS]; LEN],
    total: [f32; RUNS],
    weighted: [f32; RUNS],
    pub lowest: [f32; RUNS],
    pub highest: [f32; RUNS],
    first_code: f32,
    last_code: f32,
}

impl<const RUNS: usize, const LEN: usize> Runs<RUNS, LEN> {
    pub fn new(weights: &[f32], first_code: f32, last_code: f32) -> Self {
        let values: [[f32; RUNS]; LEN] = from_fn(|at| from_fn(|run| weights[run * LEN + at]));
        let fold = |step: &dyn Fn(f32, usize, usize) -> f32| -> [f32; RUNS] {
            (0..LEN).fold([0.0; RUNS], |all, at| from_fn(|run| step(all[run], at, run)))
        };
        let typical = fold(&|sum, at, run| sum + values[at][run].powi(2)).map(|sum| (sum / LEN as f32).sqrt());
        let importance: [[f32; RUNS]; LEN] = values.map(|row| from_fn(|run| typical[run] + row[run].abs()));
        Runs {
            total: fold(&|sum, at, run| sum + importance[at][run]),
            weighted: fold(&|sum, at, run| sum + importance[at][run] * values[at][run]),
            lowest: fold(&|lowest, at, run| lowest.min(values[at][run])),
            highest: fold(&|highest, at, run| highest.max(values[at][run])),
            values,
            importance,
            first_code,
            last_code,
        }
    }

    /// Calls `each` with a place in the runs, and the nearest codes there.
    #[inline(always)]
    pub fn round(&self, grids: &[Grid; RUNS], mut each: impl FnMut(usize, [f32; RUNS])) {
        /// Adding this leaves no bits for a fraction. It rounds where the processor has no instruction for that.
        const ROUNDER: f32 = 12_582_912.0;
        let inverses = grids.map(|grid| reciprocal(grid.scale));
        let mins = grids.map(|grid| grid.min);
        for (at, values) in self.values.iter().enumerate() {
            let mut codes = [0.0; RUNS];
            for run in 0..RUNS {
                let code = (values[run] - mins[run]) * inverses[run];
                let code = if code > self.first_code { code } else { self.first_code };
                codes[run] = (if code < self.last_code { code } else { self.last_code } + ROUNDER) - ROUNDER;
            }
            each(at, codes);
        }
    }

    fn moments(&self, grids: &[Grid; RUNS]) -> [Moments; RUNS] {
        let [mut codes, mut squares, mut cross] = [[0.0; RUNS]; 3];
        self.round(grids, |at, nearest| {
            for run in 0..RUNS {
                let weighted = self.importance[at][run] * nearest[run];
                codes[run] += weighted;
                squares[run] += weighted * nearest[run];
                cross[run] += weighted * self.values[at][run];
            }
        });
        from_fn(|run| Moments {
            total: self.total[run],
            values: self.weighted[run],
            codes: codes[run],
            squares: squares[run],
            cross: cross[run],
        })
    }

    /// Rounds each run to the `grid` of each trial. `judge` gives what follows from that, and its error. The best is kept.
    pub fn best<Trial: Copy, Outcome: Copy + Default>(
        &self,
        trials: &[Trial],
        grid: impl Fn(Trial, usize) -> Grid,
        judge: impl Fn(Trial, Grid, &Moments) -> (Outcome, f32),
    ) -> [Outcome; RUNS] {
        let mut best = [(Outcome::default(), f32::INFINITY); RUNS];
        for &trial in trials {
            let grids = from_fn(|run| grid(trial, run));
            for (run, moments) in self.moments(&grids).iter().enumerate() {
                let outcome = judge(trial, grids[run], moments);
                best[run] = if outcome.1 < best[run].1 { outcome } else { best[run] };
            }
        }
        best.map(|(outcome, _)| outcome)
    }
}
