//! Finds a model's companion: Qwen3.5's MTP block, in its file or in another, or Gemma 4's assistant.

use anyhow::{Context, Result, ensure};

use super::{Family, Loader, family, gemma4_assistant, unread};
use crate::gguf::{Gguf, quoted};
use crate::model::{Companion, Model};

/// Whether the file holds a companion, and no model that runs alone.
pub fn is_companion(gguf: &Gguf) -> bool {
    let has = |part: &str| gguf.tensors().any(|tensor| tensor.name.contains(part));
    is_assistant(gguf) || has(".nextn.") && !has("blk.0.")
}

fn is_assistant(gguf: &Gguf) -> bool {
    architecture(gguf) == gemma4_assistant::FAMILY.name
}

fn architecture(gguf: &Gguf) -> &str {
    gguf.metadata.string("general.architecture").ok().flatten().unwrap_or_default()
}

/// The companion that the model's own file holds, if it has one of a kind that pudu runs.
pub fn own_companion(gguf: &Gguf, target: &Model) -> Result<Option<Companion>> {
    let family = family(gguf)?;
    let block = format!("blk.{}.", target.layers.len());
    let is_there = family.companion.is_some() && gguf.tensors().any(|tensor| tensor.name.starts_with(&block));
    is_there.then(|| load(gguf, family, target)).transpose()
}

/// The companion in a file of its own, for the model `target` of the file `beside`.
pub fn separate_companion(gguf: &Gguf, beside: &Gguf, target: &Model) -> Result<Companion> {
    let targets_family = family(beside)?;
    let (family, fit) = match is_assistant(gguf) {
        true => (&gemma4_assistant::FAMILY, gemma4_assistant::TARGET),
        false => (targets_family, architecture(gguf)),
    };
    ensure!(fit == targets_family.name, "it drafts for a {} model, and this is {}", quoted(fit), targets_family.name);
    load(gguf, family, target)
}

fn load(gguf: &Gguf, family: &'static Family, target: &Model) -> Result<Companion> {
    let load = family.companion.with_context(|| format!("pudu runs no MTP block of the {} family", family.name))?;
    let loader = Loader::with_drafting_blocks(gguf, family)?;
    let companion = load(&loader, target)?;
    loader.weights.check_all_known()?;
    unread::check(&loader, &companion.model)?;
    companion.validate(target)?;
    Ok(companion)
}
