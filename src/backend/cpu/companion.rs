//! The ends of a companion, which the CPU works out wherever its layers run: they are look-ups, and small.

use anyhow::Result;

use super::activations::Scalings;
use super::kernel::{Isa, MAX_TILE, vector};
use super::topology::Topology;
use super::workspace::{Sizes, Workspace};
use crate::backend::ranking;
use crate::model::{Clusters, Companion, Linear};

pub struct Ends {
    /// Of one thread.
    workspace: Workspace,
    scores: Vec<f32>,
    best: Vec<(f32, u32)>,
    ids: Vec<u32>,
}

impl Ends {
    pub fn new(companion: &Companion, isa: Isa) -> Result<Ends> {
        let clusters = companion.clusters.as_ref();
        let scored = clusters.map_or(0, Clusters::scored);
        Ok(Ends {
            workspace: Workspace::new(isa.kernels(), &Ends::sizes(companion), 1, &Topology::detect())?,
            scores: vec![0.0; clusters.map_or(0, |clusters| clusters.centroids.weight.rows()).max(scored)],
            best: Vec::with_capacity(ranking::room_for(clusters.map_or(0, |clusters| clusters.chosen))),
            ids: Vec::with_capacity(scored),
        })
    }

    fn sizes(companion: &Companion) -> Sizes {
        let sparse = companion.clusters.iter().flat_map(|clusters| [&clusters.centroids, &clusters.head]);
        let linears = sparse.chain(&companion.output);
        let row_bytes = linears.clone().map(|linear| linear.weight.row_bytes()).fold(0, usize::max);
        let columns = companion.model.width;
        Sizes { batch: 1, columns, projected: 0, rows: MAX_TILE * columns, row_bytes, scalings: Scalings::of(linears) }
    }

    pub fn bytes(companion: &Companion) -> usize {
        // The table of tokens is in memory too.
        let tables = companion.clusters.as_ref().map_or(0, |clusters| clusters.tokens.len() + 2 * clusters.scored());
        Workspace::bytes(&Ends::sizes(companion), 1) + tables * size_of::<u32>()
    }

    /// Makes `row` the input for a token, or else for the ready embedding that its first half holds. Its second half
    /// holds the hidden state.
    pub fn join(&self, companion: &Companion, token: Option<u32>, row: &mut [f32]) {
        let (embedding, hidden) = row.split_at_mut(row.len() / 2);
        if let Some(id) = token {
            companion.tokens.decode_row(id as usize, embedding);
            vector::scale(embedding, companion.scale);
        }
        for (norm, half) in [(&companion.token_norm, embedding), (&companion.hidden_norm, hidden)] {
            if let Some(norm) = norm {
                self.workspace.kernels.normalise(norm, half);
            }
        }
    }

    pub fn project(&mut self, linear: &Linear, normed: &[f32], out: &mut [f32]) {
        self.workspace.load(normed, None, &[linear]);
        self.workspace.project(&[linear], out);
    }

    /// Gives the tokens of the best centroids their logits, and all others the lowest that there is.
    pub fn score(&mut self, clusters: &Clusters, normed: &[f32], logits: &mut [f32]) {
        let Ends { workspace, scores, best, ids } = self;
        workspace.load(normed, None, &[&clusters.centroids, &clusters.head]);
        ranking::top(workspace.project(&[&clusters.centroids], scores), clusters.chosen, best);
        ids.clear();
        for &(_, centroid) in best.iter() {
            ids.extend_from_slice(&clusters.tokens[centroid as usize * clusters.size()..][..clusters.size()]);
        }
        workspace.project_rows(&clusters.head, ids, &mut scores[..ids.len()]);
        logits.fill(f32::MIN);
        for (&id, &score) in ids.iter().zip(scores.iter()) {
            logits[id as usize] = score;
        }
    }
}
