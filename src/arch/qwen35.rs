//! Qwen3.5: gated delta nets, and gated attention in every few layers.

use anyhow::{Result, ensure};

use super::block::Block;
use super::keys::Keys;
use super::{Family, Loader, USUAL, experts, rope};
use crate::model::{DeltaNet, Experts, Mixer, Model, Rope, SharedExpert};

pub const FAMILY: Family = Family {
    name: "qwen35",
    load,
    companion: Some(super::qwen35_mtp::load),
    head_norms: true,
    ffn_norm: "post_attention_norm",
    ..USUAL
};
pub const WITH_EXPERTS: Family = Family { name: "qwen35moe", experts: Some(experts), ..FAMILY };

fn load(loader: &Loader) -> Result<Model> {
    let recurrent = loader.keys.pattern("attention.recurrent_layers", "full_attention_interval", 4, loader.layers)?;
    loader.model(vec![text_rope(loader)?], |block| {
        block.layer(match recurrent[block.index] {
            true => Mixer::DeltaNet(delta_net(loader, block)?),
            false => Mixer::Attention(block.own_attention(loader.head_size, true)?),
        })
    })
}

/// Pairs are dealt in turn to time, height and width, as many to each as its section says. For text all
/// three are the token's position, and a pair that is dealt to none of them stays still.
pub fn text_rope(loader: &Loader) -> Result<Rope> {
    const KEY: &str = "rope.dimension_sections";
    let sections = loader.keys.required(KEY, |keys, key| keys.sizes(key, 4))?;
    let total: usize = sections.iter().sum();
    ensure!(total > 0, "metadata {} is all 0", loader.keys.full(KEY));
    let mut rope = Rope { sections: [sections[0], sections[1], sections[2]], ..rope::full(loader)? };
    for (frequency, place) in rope.frequencies.iter_mut().zip((0..total).cycle()) {
        if place / 3 >= sections[place % 3] {
            *frequency = 0.0;
        }
    }
    Ok(rope)
}

fn delta_net(loader: &Loader, block: &Block) -> Result<DeltaNet> {
    let (weights, width) = (&block.weights, loader.width);
    let size = |key| loader.keys.required(key, Keys::size);
    let (key_heads, value_heads) = (size("ssm.group_count")?, size("ssm.time_step_rank")?);
    let (head_size, values, taps) = (size("ssm.state_size")?, size("ssm.inner_size")?, size("ssm.conv_kernel")?);
    let alike = values == value_heads * head_size;
    ensure!(
        alike,
        "a delta net with key heads of {head_size} and {values} values in {value_heads} heads is not supported"
    );
    let channels = 2 * key_heads * head_size + values;
    Ok(DeltaNet {
        key_heads,
        value_heads,
        head_size,
        qkv: weights.matrix("attn_qkv", channels, width)?.into(),
        gate: weights.linear("attn_gate", values, width)?,
        alpha: weights.linear("ssm_alpha", value_heads, width)?,
        beta: weights.linear("ssm_beta", value_heads, width)?,
        alpha_bias: weights.floats("ssm_dt.bias", &[value_heads])?,
        decay: weights.floats("ssm_a", &[value_heads])?,
        kernel: weights.floats("ssm_conv1d.weight", &[taps, channels])?,
        taps,
        norm: weights.norm("ssm_norm", head_size)?,
        output: weights.linear("ssm_out", width, values)?,
    })
}

fn experts(loader: &Loader, block: &Block) -> Result<Option<Experts>> {
    let size = loader.keys.nonzero(experts::SHARED_SIZE)?.unwrap_or(loader.ffn_sizes[block.index]);
    let gate = block.weights.linear("ffn_gate_inp_shexp", 1, loader.width)?;
    let shared = SharedExpert { gate: Some(gate), ..experts::shared(loader, block, size)? };
    let routed = experts::routed(loader, block, experts::size_or_share(loader, block)?)?;
    Ok(Some(Experts { shared: Some(shared), ..routed }))
}
