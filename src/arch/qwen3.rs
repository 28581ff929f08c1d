//! Qwen3, dense and with experts.

use anyhow::Result;

use super::block::Block;
use super::{Family, Loader, USUAL, experts};
use crate::model::Experts;

pub const FAMILY: Family = Family { name: "qwen3", head_norms: true, ..USUAL };
pub const WITH_EXPERTS: Family = Family { name: "qwen3moe", experts: Some(experts), ..FAMILY };

fn experts(loader: &Loader, block: &Block) -> Result<Option<Experts>> {
    experts::routed(loader, block, experts::size_or_share(loader, block)?).map(Some)
}
