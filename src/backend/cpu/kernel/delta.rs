//! One token's step of a gated delta net head.

pub struct DeltaStep<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub decay: f32,
    pub beta: f32,
}

/// Updates `state`, which is `[key index][value index]`, and writes `qᵀS`.
#[inline(always)]
pub fn step(input: &DeltaStep, state: &mut [f32], out: &mut [f32]) {
    const WIDE: usize = 32;
    let whole = out.len() / WIDE * WIDE;
    for at in (0..whole).step_by(WIDE) {
        columns::<WIDE>(input, at, state, out);
    }
    for at in whole..out.len() {
        columns::<1>(input, at, state, out);
    }
}

/// Columns do not affect each other, so `N` of them go through both passes in registers.
#[inline(always)]
fn columns<const N: usize>(input: &DeltaStep, at: usize, state: &mut [f32], out: &mut [f32]) {
    let size = out.len();
    let mut recalled = [0.0; N];
    for (row, key) in state.chunks_exact(size).zip(input.key) {
        let row = &row[at..][..N];
        for i in 0..N {
            recalled[i] = key.mul_add(row[i], recalled[i]);
        }
    }
    let (value, mut change, mut result) = (&input.value[at..][..N], [0.0; N], [0.0; N]);
    for i in 0..N {
        change[i] = (value[i] - input.decay * recalled[i]) * input.beta;
    }
    for (row, (key, query)) in state.chunks_exact_mut(size).zip(input.key.iter().zip(input.query)) {
        let row = &mut row[at..][..N];
        for i in 0..N {
            row[i] = key.mul_add(change[i], input.decay * row[i]);
            result[i] = query.mul_add(row[i], result[i]);
        }
    }
    out[at..][..N].copy_from_slice(&result);
}
