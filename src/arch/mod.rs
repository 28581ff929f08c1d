//! Turns a GGUF file into a [`Model`], reading each family as llama.cpp does.

mod adapters;
mod block;
mod companion;
mod experts;
mod keys;
mod loader;
mod pooler;
mod rope;
#[cfg(test)]
mod tests;
mod unread;
mod weights;

mod bert;
mod gemma2;
mod gemma3;
mod gemma4;
mod gemma4_assistant;
mod gemma_embedding;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen35_mtp;
mod qwen3vl;
mod smollm3;

pub use adapters::Adapters;
pub use companion::{is_companion, own_companion, separate_companion};

use anyhow::{Context, Result, bail, ensure};

use crate::gguf::{Gguf, quoted};
use crate::model::{Activation, Companion, Experts, Model, Pairing};
use crate::{ErrorKind, Setting};
use block::Block;
pub(crate) use keys::Keys;
use loader::Loader;

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral3::FAMILY,
    gpt2::FAMILY,
    gpt_oss::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3::WITH_EXPERTS,
    qwen3vl::FAMILY,
    qwen35::FAMILY,
    qwen35::WITH_EXPERTS,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    phi3::FAMILY,
    smollm3::FAMILY,
    granite::FAMILY,
    granite::WITH_EXPERTS,
    lfm2::FAMILY,
    lfm2::WITH_EXPERTS,
    bert::FAMILY,
    bert::NOMIC,
    gemma_embedding::FAMILY,
];

/// What the shared loader must know of a family. Whatever else sets it apart is in its `load`.
struct Family {
    /// The value of `general.architecture`, and the prefix of the family's keys.
    name: &'static str,
    load: fn(&Loader) -> Result<Model>,
    /// Reads the blocks that only draft, for a target.
    companion: Option<fn(&Loader, &Model) -> Result<Companion>>,
    pairing: Pairing,
    /// Whether the file may hold tensors of factors for the RoPE frequencies.
    rope_factors: bool,
    /// Whether `rope.scaling.yarn_log_multiplier` counts.
    yarn_multiplier: bool,
    /// Whether `attention.sliding_window` is passed over, as in llama.cpp.
    window_ignored: bool,
    /// Layer norm with a bias, rather than RMS norm.
    centred_norms: bool,
    /// Norms on each query and key head.
    head_norms: bool,
    /// Whether a layer without value weights uses its key weights for both.
    values_optional: bool,
    /// Norms after the mixer and after the feed-forward block.
    post_norms: bool,
    activation: Activation,
    gate: Gate,
    experts: Option<LoadExperts>,
    /// The projections that may have a bias, besides queries, keys and values, which always may.
    biased: &'static [&'static str],
    mixer_norm: &'static str,
    ffn_norm: &'static str,
    output_norm: &'static str,
    /// Whether its tokens see the later ones too, so that it can only embed.
    two_way: bool,
}

/// Gives a layer's experts, or `None` if that layer is dense.
type LoadExperts = fn(&Loader, &Block) -> Result<Option<Experts>>;

/// Where the feed-forward block's gate is.
enum Gate {
    Separate,
    /// In the first half of `ffn_up`.
    Fused,
    Absent,
}

/// What most families share.
const USUAL: Family = Family {
    name: "",
    load: |loader| loader.plain_model(),
    companion: None,
    pairing: Pairing::Halves,
    rope_factors: false,
    yarn_multiplier: false,
    window_ignored: false,
    centred_norms: false,
    head_norms: false,
    values_optional: false,
    post_norms: false,
    activation: Activation::Silu,
    gate: Gate::Separate,
    experts: None,
    biased: &[],
    mixer_norm: "attn_norm",
    ffn_norm: "ffn_norm",
    output_norm: "output_norm",
    two_way: false,
};

/// The result has passed [`Model::validate`], and accounts for every tensor and every key of RoPE and attention.
pub fn load(gguf: &Gguf) -> Result<Model> {
    load_adapted(gguf, Adapters::default())
}

/// The same, and it accounts for every tensor of the `adapters` too.
pub fn load_adapted(gguf: &Gguf, adapters: Adapters) -> Result<Model> {
    let family = family(gguf)?;
    ensure!(gguf.tensors().next().is_some(), "the file holds no weights, at most a vocabulary");
    let mut loader = Loader::new(gguf, family)?;
    loader.weights.adapters = adapters.into();
    let mut model = (family.load)(&loader)?;
    pooler::attach(&loader, &mut model)?;
    loader.weights.check_all_known()?;
    loader.weights.check_adapters()?;
    unread::check(&loader, &model)?;
    model.validate()?;
    Ok(model)
}

/// Refuses what is no model of a family that pudu runs. It needs only the metadata.
#[cfg(feature = "hub")]
pub fn check_family(gguf: &Gguf) -> Result<()> {
    family(gguf).map(drop)
}

/// Whether the file's model embeds texts. It needs only the metadata.
pub fn makes_embeddings(gguf: &Gguf) -> bool {
    let is_wanted = |family: &Family| pooler::is_wanted(family, &keys::Keys::new(&gguf.metadata, family.name));
    family(gguf).and_then(is_wanted).unwrap_or(false)
}

fn family(gguf: &Gguf) -> Result<&'static Family> {
    let name = gguf.metadata.string("general.architecture")?;
    match (gguf.metadata.string("general.type")?, name) {
        (Some("mmproj" | "clip-vision" | "projector"), _) | (_, Some("clip")) => {
            bail!("this is a vision projector (mmproj), not a language model: use the model file published beside it")
        }
        (Some("adapter"), _) => bail!("this is a LoRA adapter, not a model: give it as an adapter to its base model"),
        (Some("imatrix"), _) => bail!("this is an importance matrix for quantising, not a model"),
        _ if is_companion(gguf) => {
            let fault = "this file only drafts for another model: run that one, with this as its draft model";
            bail!(ErrorKind::InvalidModel.error(fault).see(&[Setting::DraftModel]))
        }
        _ => {}
    }
    let name = name.context("metadata general.architecture is missing")?;
    FAMILIES.iter().find(|family| family.name == name).with_context(|| {
        let names: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
        format!("architecture {} is not supported (pudu runs {})", quoted(name), names.join(", "))
    })
}
