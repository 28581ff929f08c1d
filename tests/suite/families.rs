//! Numbers as large as Gemma's stay right wherever the layers run. `conformance` covers the CPU alone.

use crate::support::Case;

#[test]
fn large_activations_cross_every_split_with_opencl() {
    for (name, splits) in [("variant/loud-f16", &["1", "2", "99"][..]), ("variant/loud-mixed", &["1", "2", "3", "99"])]
    {
        for layers in splits {
            for batch in ["1", "512"] {
                let (run, _) = Case::named(name).check(&["-ngl", layers, "-b", batch, "-t", "1"], &[]);
                assert!(run.stderr.contains("on OpenCL"), "{run:?}");
            }
        }
    }
}
