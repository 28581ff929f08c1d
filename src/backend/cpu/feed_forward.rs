//! The feed-forward half of a layer.

use super::kernel::{Curve, vector};
use super::pass::Pass;
use super::workspace::{Factor, Workspace};
use crate::model::{Experts, FeedForward, Layer, Norm, SharedExpert};

/// All of `block` but its last projection, whose input it leaves in the workspace.
pub fn widen(workspace: &mut Workspace, block: &FeedForward, norm: Option<&Norm>, hidden: &[f32]) {
    let first = block.gate.as_ref().unwrap_or(&block.up);
    let factor = if block.gate.is_some() { Factor::Product(&block.up) } else { Factor::One };
    workspace.load(hidden, norm, &[first, &block.up]);
    workspace.gate(first, block.activation.into(), factor, &block.down);
}

impl Pass {
    /// Adds the layer's mixture of experts to the residual.
    pub fn add_experts(&mut self, layer: &Layer, experts: &Experts, hidden: &mut [f32]) {
        let Pass { workspace, routed, projected, mixed, .. } = self;
        let kernels = workspace.kernels;
        let width = layer.ffn_norm.weight.len();
        let routed = routed.as_mut().expect("made for a stage with experts");
        let routed = &*routed.run(workspace, experts, &layer.ffn_norm, hidden);
        if let Some(SharedExpert { block, gate, .. }) = &experts.shared {
            if let Some(gate) = gate {
                workspace.load(hidden, Some(&layer.ffn_norm), &[gate]);
                kernels.activate(Curve::Sigmoid, workspace.project(&[gate], mixed));
            }
            widen(workspace, block, Some(&layer.ffn_norm), hidden);
            workspace.project(&[&block.down], projected);
        }
        let normalise = |norm: &Option<Norm>, values: &mut [f32]| {
            if let Some(norm) = norm {
                kernels.normalise(norm, values);
            }
        };
        workspace.each_row(hidden, width, |token, row, spare| {
            let (change, term) = spare[..2 * width].split_at_mut(width);
            change.copy_from_slice(&routed[token * width..][..width]);
            normalise(&experts.post_norm, change);
            if let Some(shared) = &experts.shared {
                term.copy_from_slice(&projected[token * width..][..width]);
                normalise(&shared.post_norm, term);
                vector::scale(term, if shared.gate.is_some() { mixed[token] } else { 1.0 });
                vector::add(change, term);
            }
            normalise(&layer.ffn_post_norm, change);
            vector::scale(change, layer.residual_scale);
            vector::add(row, change);
        });
    }
}
