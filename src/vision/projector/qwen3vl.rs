//! Qwen3-VL and Qwen3.5: an image keeps its size within limits, and inner layers may feed the language model too.

use anyhow::{Result, ensure};

use super::reader::{decoded, matrix_of};
use super::{Design, Host, Kind, Order, Reader, tower};
use crate::model::{Axial, Linear, Norm};
use crate::vision::merger::{Joining, Merger};
use crate::vision::plan::{Plan, fit, rounded};
use crate::vision::positions::Positions;
use crate::vision::resize::Filter;

pub const KIND: Kind = Kind {
    name: "qwen3vl_merger",
    families: &["qwen3vl", "qwen35", "qwen35moe"],
    placeholder: "<|image_pad|>",
    markers: &["<|vision_start|>", "<|vision_end|>"],
    filter: Filter::Bicubic,
    merge: 2,
    load,
};

fn load(reader: &Reader, _: &Host) -> Result<Design> {
    let base = reader.keys.factor("rope.freq_base")?.unwrap_or(10_000.0);
    let rotation = Some((Axial::Pairs, base.into()));
    let tower = tower::model(reader, rotation, |block| block.layer(block.attention()?, Reader::layer_norm))?;
    let mut taps = Vec::new();
    for layer in (0..tower.layers.len()).filter(|layer| reader.has(&format!("v.deepstack.{layer}.fc1"))) {
        let [norm, first, second] = ["norm", "fc1", "fc2"].map(|stem| format!("v.deepstack.{layer}.{stem}"));
        taps.push((layer, merger(reader, Some(reader.layer_norm(&norm, reader.joined_width())?), &first, &second)?));
    }
    let side = reader.token_side();
    let usual = reader.token_range(64..=16_384)?;
    Ok(Design {
        tower,
        patches: patches(reader)?,
        levels: reader.levels()?,
        positions: Positions::Stretched(reader.square_table()?),
        merger: Merger {
            patch_norm: Some(reader.layer_norm("v.post_ln", reader.width)?),
            ..merger(reader, None, "mm.0", "mm.2")?
        },
        taps,
        order: Order::Grid,
        // The template writes the markers.
        planner: Box::new(move |size, limit| {
            Plan::single("", fit(size, rounded(size, side), side, &usual, limit).map(|tokens| tokens * side), "")
        }),
    })
}

fn merger(reader: &Reader, norm: Option<Norm>, first: &str, second: &str) -> Result<Merger> {
    let first = reader.linear(first, reader.joined_width())?;
    let second = Some(reader.linear(second, first.weight.rows())?);
    Ok(Merger { norm, second, ..Merger::plain(Joining::SideBySide, first) })
}

/// There is a kernel for each of two frames of a video, and a photo is both.
fn patches(reader: &Reader) -> Result<Linear> {
    let first = reader.patches()?;
    let second = reader.matrix("v.patch_embd.weight.1", first.weight.columns())?;
    ensure!(second.rows() == first.weight.rows(), "the two kernels for the patches differ in size");
    let sums = decoded(&first.weight).into_iter().zip(decoded(&second)).map(|(first, second)| first + second);
    Ok(Linear { weight: matrix_of(sums, second.rows(), second.columns())?, ..first })
}
