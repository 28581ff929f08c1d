//! What the targets in `fuzz/` call. Any input may be refused, and none may panic.

use anyhow::Result;

pub use crate::engine::prompt_cache::fuzz as prompt_cache;
use crate::gguf::Gguf;
use crate::text::Tokenizer;

/// An input need only be a header, so that mutations are not wasted on weights: what it lacks is filled in,
/// with bytes that are a small positive number in every float format.
fn open(input: &[u8]) -> Result<Gguf> {
    Gguf::from_bytes(input.to_vec().into()).or_else(|_| {
        let mut file = vec![0x3c; input.len() + (1 << 20)];
        file[..input.len()].copy_from_slice(input);
        Gguf::from_bytes(file.into())
    })
}

pub fn model(input: &[u8]) -> Result<()> {
    let gguf = open(input)?;
    for (_, value) in gguf.metadata.iter() {
        std::hint::black_box(value.to_string());
    }
    crate::arch::load(&gguf).map(drop)
}

pub fn tokenizer(input: &[u8]) -> Result<()> {
    let tokenizer = Tokenizer::new(&open(input)?)?;
    for id in tokenizer.encode("<s>the  cat's <|end|> 1234\n\n<u>é猫<|endoftext|>", true)? {
        assert!((id as usize) < tokenizer.len(), "token {id} is outside the vocabulary");
        std::hint::black_box(tokenizer.bytes(id));
    }
    Ok(())
}

#[test]
fn kept_inputs_do_not_panic() {
    type Target = fn(&[u8]) -> Result<()>;
    let targets: [(&str, Target); 3] = [("model", model), ("tokenizer", tokenizer), ("prompt_cache", prompt_cache)];
    for (name, target) in targets {
        let folder = std::fs::read_dir(format!("{}/fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let accepted = folder.filter(|entry| target(&std::fs::read(entry.as_ref().unwrap().path()).unwrap()).is_ok());
        assert!(accepted.count() > 0, "no input reaches the end of {name}, so fuzzing would start from nothing");
    }
}
