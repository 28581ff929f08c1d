//! Numbers as large as Gemma's stay right wherever the layers run. `conformance` and `opencl` cover the other cuts.

use crate::support::Case;

#[test]
fn a_large_residual_reaches_a_head_that_is_alone_on_opencl() {
    for name in ["variant/loud-f16", "variant/loud-mixed"] {
        for batch in ["1", "512"] {
            let (run, _) = Case::named(name).check(&["-ngl", "1", "-b", batch, "-t", "1"], &[]);
            assert!(run.stderr.contains("), the head on OpenCL"), "{run:?}");
        }
    }
}
