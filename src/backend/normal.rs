//! The normal distribution's share below a point, by which exact GELU multiplies.

/// The share is `sigmoid(x * p(x²))`, where `p` has these terms, the constant first. They are a minimax fit that
/// leaves GELU within 4e-6. `kernels/include/finish.cl` has them too.
pub const LOGIT: [f32; 5] = [1.595_704, 0.072_878_65, -2.286_72e-4, -6.386_518e-5, 2.346_696e-6];

/// By its series, for checks.
pub fn share(x: f64) -> f64 {
    let x = x.clamp(-8.0, 8.0);
    let mut term = x * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    let mut sum = 0.5;
    for odd in (3..300).step_by(2) {
        sum += term;
        term *= x * x / f64::from(odd);
    }
    sum
}
