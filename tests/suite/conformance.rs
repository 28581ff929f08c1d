//! Every tiny model's logits against llama.cpp's, on the CPU.

use pudu::Isa;

use crate::support::Case;

#[test]
fn every_model_on_every_instruction_set_of_the_cpu() {
    for isa in Isa::available().iter().map(Isa::to_string) {
        for case in Case::all() {
            let (run, _) = case.check(&["-ngl", "0", "-t", "1", "--isa", &isa], &[]);
            assert!(run.stderr.contains(&format!("on the CPU ({isa}, 1 thread)")), "{run:?}");
        }
    }
}

#[test]
fn batches_and_threads_change_no_bit() {
    for case in Case::all() {
        let [whole, single, odd] = [["512", "1"], ["1", "1"], ["7", "3"]]
            .map(|[batch, threads]| case.check(&["-ngl", "0", "-b", batch, "-t", threads], &[]).1);
        assert!(whole == single && whole == odd, "{}", case.name);
    }
}
