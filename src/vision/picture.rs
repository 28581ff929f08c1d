//! An image in a prompt. All is known of it but its embeddings, which are made when a pass needs them.

use std::sync::Arc;

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::photo::Photo;
use super::plan::Plan;
use super::projector::{Order, Projector};
use crate::engine::{Arrangement, Embedded};

pub struct Picture {
    pub(super) file: Arc<[u8]>,
    pub(super) projector: Arc<Projector>,
    pub(super) plan: Plan,
    /// Covers all that the embeddings depend on, apart from the devices.
    pub(super) digest: [u8; 32],
    /// One for each tile.
    pub blocks: Vec<Arc<Embedded>>,
}

impl Picture {
    pub(super) fn new(file: &Arc<[u8]>, projector: Arc<Projector>, limit: usize) -> Result<Picture> {
        let plan = projector.plan(Photo::open(file)?.size(), limit)?;
        let digest = Sha256::new_with_prefix(projector.fingerprint).chain_update(Sha256::digest(file));
        let digest: [u8; 32] = digest.chain_update(format!("{plan:?}")).finalize().into();
        let mut blocks = Vec::new();
        for (index, tile) in plan.tiles.iter().enumerate() {
            let tokens = projector.tokens(tile.size);
            let arrangement = Arrangement {
                columns: (projector.order == Order::Grid).then_some(tokens.width),
                two_way: projector.order == Order::TwoWay,
            };
            let digest = Sha256::new_with_prefix(digest).chain_update(index.to_le_bytes()).finalize().into();
            blocks.push(Arc::new(Embedded::promised(digest, tokens.area(), projector.merger.width(), arrangement)));
        }
        Ok(Picture { file: file.clone(), projector, plan, digest, blocks })
    }

    /// What the chat template writes for it.
    pub fn placeholder(&self) -> &'static str {
        self.projector.kind.placeholder
    }

    /// What takes the place of that: the text before each block, and after the last.
    pub fn texts(&self) -> &[String] {
        &self.plan.texts
    }

    /// The steps of encoding that each block takes.
    pub fn steps(&self) -> usize {
        self.projector.tower.layers.len()
    }
}
