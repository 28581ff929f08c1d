//! Gemma 3: one square, whose tokens see each other both ways.

use anyhow::{Result, ensure};

use super::reader::{decoded, matrix_of};
use super::{Design, Host, Kind, Order, Reader};
use crate::model::Matrix;
use crate::vision::merger::{Joining, Merger};
use crate::vision::pixels::Size;
use crate::vision::plan::Plan;
use crate::vision::resize::Filter;

pub const KIND: Kind = Kind {
    name: "gemma3",
    families: &["gemma3"],
    placeholder: "<start_of_image>",
    markers: &["<end_of_image>"],
    filter: Filter::Bilinear,
    merge: 4,
    load,
};

fn load(reader: &Reader, _: &Host) -> Result<Design> {
    let size = Size::square(reader.side("image_size", None)?);
    let merger = Merger {
        norm: Some(reader.rms_norm("mm.soft_emb_norm", reader.width)?),
        ..Merger::plain(Joining::Average, projection(reader)?.into())
    };
    let planner = move |_, _| Plan::single("\n\n<start_of_image>", size, "<end_of_image>\n\n");
    Design::siglip(reader, merger, Order::TwoWay, Box::new(planner))
}

/// The file has it transposed.
fn projection(reader: &Reader) -> Result<Matrix> {
    let outputs = reader.columns("mm.input_projection")?;
    let stored = reader.matrix("mm.input_projection.weight", outputs)?;
    ensure!(stored.rows() == reader.width, "the projection has {} inputs, not {}", stored.rows(), reader.width);
    let values = decoded(&stored);
    let transposed = (0..outputs).flat_map(|output| values[output..].iter().step_by(outputs));
    matrix_of(transposed.copied(), outputs, reader.width)
}
