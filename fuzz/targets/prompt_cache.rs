#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(pudu::fuzzing::prompt_cache(input)));
