//! `pudu inspect`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use indicatif::{HumanBytes, HumanCount};
use pudu::engine::Weights;
use pudu::gguf::Gguf;
use pudu::text::{ChatTemplate, Tokenizer, printable};

use super::flags::Source;
use super::process;

/// Of a metadata value, since a file may hold a whole licence or tokenizer in one.
const LONGEST_VALUE: usize = 8192;

pub fn run(source: Source) -> Result<()> {
    let gguf = Gguf::open(&source.path()?, true)?;
    say!("metadata:")?;
    for (key, value) in gguf.metadata.iter() {
        let line = format!("{key} = {value}");
        let shown = &line[..line.floor_char_boundary(LONGEST_VALUE)];
        say!("  {}{}", printable(shown), if shown.len() < line.len() { "..." } else { "" })?;
    }
    say!("tensors:")?;
    let (mut parameters, mut by_type) = (0, BTreeMap::new());
    for tensor in gguf.tensors() {
        say!("  {:40} {:7} {:?}", printable(&tensor.name), tensor.kind, tensor.dims)?;
        parameters += tensor.dims.iter().product::<usize>() as u64;
        let (count, bytes) = by_type.entry(tensor.kind).or_insert((0, 0));
        (*count, *bytes) = (*count + 1, *bytes + tensor.data.len() as u64);
    }
    say!("{} parameters:", HumanCount(parameters))?;
    for (kind, (count, bytes)) in by_type {
        say!("  {kind:7} {count:4} tensors, {}", HumanBytes(bytes))?;
    }
    match verdict(gguf) {
        Ok(verdict) => say!("{}", printable(&verdict)),
        Err(cause) => say!("cannot be run: {}", printable(&format!("{cause:#}"))),
    }
}

fn verdict(gguf: Gguf) -> Result<String> {
    let Weights { gguf, model, .. } = Weights::of(gguf)?;
    let vocab = model.vocab();
    let tokenizer = Tokenizer::new(&gguf)?;
    ensure!(tokenizer.len() <= vocab, "the tokenizer has {} tokens, and the model only {vocab}", tokenizer.len());
    if model.pooler.is_some() {
        let layers = model.layers.len();
        return Ok(format!(
            "embeds with {layers} layers of width {}, and a context of {}",
            model.width, model.trained_context
        ));
    }
    let template = ChatTemplate::new(&gguf, &tokenizer, None, process::sandbox());
    let fault = template.err().map(|cause| format!(", but only without its template: {cause:#}")).unwrap_or_default();
    let experts = model.experts().next();
    let experts =
        experts.map(|experts| format!(" that choose {} of {} experts", experts.router.chosen, experts.each.len()));
    let experts = experts.unwrap_or_default();
    Ok(format!(
        "runs as {} layers of width {}{experts}, with {vocab} tokens and a context of {}{fault}",
        model.layers.len(),
        model.width,
        model.trained_context
    ))
}
