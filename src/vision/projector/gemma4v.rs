//! Gemma 4: an encoder in the style of its language model, which scales every image to a budget of tokens.

use anyhow::Result;

use super::tower::{self, Block};
use super::{Design, Host, Kind, Order, Reader};
use crate::model::{Attention, Axial, KeyValueSource, Layer};
use crate::vision::DEFAULT_MAX_TOKENS;
use crate::vision::merger::{Joining, Merger};
use crate::vision::pixels::Size;
use crate::vision::plan::{Plan, within};
use crate::vision::positions::Positions;
use crate::vision::resize::Filter;

pub const KIND: Kind = Kind {
    name: "gemma4v",
    families: &["gemma4"],
    placeholder: "<|image|>",
    markers: &["<|image>", "<image|>"],
    filter: Filter::Bicubic,
    merge: 3,
    load,
};

const USUAL_BUDGET: usize = 280;
/// The most that it was trained with.
const LARGEST_BUDGET: usize = 1120;

fn load(reader: &Reader, host: &Host) -> Result<Design> {
    let width = reader.width;
    let base = reader.keys.factor("rope.freq_base")?.unwrap_or(100.0);
    let side = reader.token_side();
    let usual = *reader.token_range(1..=USUAL_BUDGET)?.end();
    // llama.cpp's files do not say. The small models, which are those with per-layer embeddings, are causal.
    let two_way = reader.keys.bool("two_way")?.unwrap_or(host.model.embedding.per_layer.is_none());
    Ok(Design {
        tower: tower::model(reader, Some((Axial::HalfHeads, base.into())), |block| layer(reader, block))?,
        patches: reader.patches()?,
        levels: reader.levels()?.map(|(factor, term)| (2.0 * factor, 2.0 * term - 1.0)),
        positions: Positions::ByAxis(reader.matrix("v.position_embd.weight", width)?),
        merger: Merger {
            rescaling: Some(rescaling(reader)?),
            norm: Some(reader.bare_norm(width)),
            ..Merger::plain(Joining::Average, reader.linear("mm.input_projection", width)?)
        },
        taps: Vec::new(),
        order: if two_way { Order::TwoWay } else { Order::AsText },
        planner: Box::new(move |size, limit| {
            let asks_for_more = limit > DEFAULT_MAX_TOKENS && limit < usize::MAX;
            let budget = limit.min(if asks_for_more { LARGEST_BUDGET } else { usual });
            Plan::single("<|image>", tokens(size, side, budget).map(|tokens| tokens * side), "<image|>")
        }),
    })
}

fn layer(reader: &Reader, block: &Block) -> Result<Layer> {
    let mut attention = Attention { scale: 1.0, ..block.attention()? };
    let size = attention.head_size;
    attention.query_norm = Some(reader.rms_norm(&block.name("attn_q_norm"), size)?);
    if let KeyValueSource::Own(own) = &mut attention.source {
        own.key_norm = Some(reader.rms_norm(&block.name("attn_k_norm"), size)?);
        own.value_norm = Some(reader.bare_norm(size));
    }
    block.layer(attention, Reader::rms_norm)
}

/// `(x * √width - bias) * scale`.
fn rescaling(reader: &Reader) -> Result<Vec<(f32, f32)>> {
    let width = reader.width;
    let biases = reader.floats("v.std_bias", width)?.unwrap_or(vec![0.0; width]);
    let scales = reader.floats("v.std_scale", width)?.unwrap_or(vec![1.0; width]);
    Ok(scales.iter().zip(biases).map(|(scale, bias)| (scale * (width as f32).sqrt(), -bias * scale)).collect())
}

fn tokens(size: Size, side: usize, budget: usize) -> Size {
    let factor = ((budget * side * side) as f64 / size.area() as f64).sqrt();
    let mut tokens = size.map(|length| (factor * length as f64 / side as f64) as usize);
    if tokens.area() == 0 {
        let shorter = size.width.min(size.height);
        tokens = size.map(|length| length / shorter);
    }
    within(tokens, budget)
}
