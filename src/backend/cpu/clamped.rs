//! Matrices with clamps. Where several read the same rows and clamp them differently, each needs an input of its own.

use super::workspace::{Factor, SharedRow, Workspace};
use crate::model::{FeedForward, Layer, Linear, Norm};

pub fn clamp(values: &mut [f32], bounds: Option<[f32; 2]>) {
    if let Some([least, most]) = bounds {
        values.iter_mut().for_each(|value| *value = value.clamp(least, most));
    }
}

/// The row that [`widen`] may need for a layer.
pub fn spare_width(layer: &Layer) -> usize {
    let clamped = layer.linears().into_iter().filter(|linear| linear.clamps.input.is_some());
    clamped.map(|linear| linear.weight.rows()).fold(0, usize::max)
}

pub fn inputs_differ(linears: &[&Linear]) -> bool {
    linears.iter().any(|linear| linear.clamps.input != linears[0].clamps.input)
}

/// Loads and projects for each in turn. `spare` is as long as `out`.
pub fn project<'a>(
    workspace: &mut Workspace,
    (values, norm): (&[f32], Option<&Norm>),
    linears: &[&Linear],
    spare: &mut [f32],
    out: &'a mut [f32],
) -> &'a mut [f32] {
    let width = SharedRow::width(linears);
    let out = &mut out[..values.len() / linears[0].weight.columns() * width];
    for (index, &linear) in linears.iter().enumerate() {
        workspace.load(values, norm, &[linear]);
        let own = &*workspace.project(&[linear], spare);
        let rows = linear.weight.rows();
        let start = SharedRow::start(linears, index);
        workspace
            .each_row(out, width, |token, row, _| row[start..][..rows].copy_from_slice(&own[token * rows..][..rows]));
    }
    out
}

/// Leaves the input of a gated block's last matrix in the workspace.
pub fn widen(
    workspace: &mut Workspace,
    (values, norm): (&[f32], Option<&Norm>),
    block: &FeedForward,
    gate: &Linear,
    spare: &mut [f32],
) {
    workspace.load(values, norm, &[&block.up]);
    let factor = Factor::Rows { values: workspace.project(&[&block.up], spare), stride: block.up.weight.rows() };
    workspace.load(values, norm, &[gate]);
    workspace.gate(gate, block.activation.into(), factor, &block.down);
}
