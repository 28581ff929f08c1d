//! What a model reads: tokens, and blocks of ready embeddings between them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};

use crate::backend::Row;
use crate::{Error, ErrorKind};

/// Stands for a row of an [`Embedded`] block among the ids.
pub const EMBEDDED: u32 = u32::MAX;

/// Rows that a model takes in place of its tokens' embeddings, such as an image's.
#[derive(Debug)]
pub struct Embedded {
    /// A row may go on past `width`, with what [`crate::model::Embedding::deepstack`] takes.
    values: OnceLock<Arc<[f32]>>,
    rows: usize,
    width: usize,
    arrangement: Arrangement,
    digest: [u8; 32],
}

/// How the rows of an [`Embedded`] block stand to each other.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrangement {
    /// They are a grid of this many columns, and take rotary positions as M-RoPE's images do.
    pub columns: Option<usize>,
    /// Each also sees the later ones. The block must then fit in one batch.
    pub two_way: bool,
}

impl Embedded {
    /// `values` has `width` numbers for each row.
    pub fn new(values: Vec<f32>, width: usize, arrangement: Arrangement) -> Result<Embedded, Error> {
        let line = width.saturating_mul(arrangement.columns.unwrap_or(1));
        if values.is_empty() || !values.len().is_multiple_of(line) {
            return Err(ErrorKind::InvalidRequest.error(format!("{} values are not lines of {line}", values.len())));
        }
        let digest = Sha256::new_with_prefix(format!("{width} {arrangement:?}"));
        let digest = digest.chain_update(bytemuck::cast_slice(&values)).finalize().into();
        let block = Embedded::promised(digest, values.len() / width, width, arrangement);
        block.fill(values);
        Ok(block)
    }

    /// One that is known by the `digest` of what it will be made from. It can be compared at once, and needs its
    /// values only to be evaluated.
    pub(crate) fn promised(digest: [u8; 32], rows: usize, width: usize, arrangement: Arrangement) -> Embedded {
        Embedded { values: OnceLock::new(), rows, width, arrangement, digest }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.values.get().is_some()
    }

    pub(crate) fn fill(&self, values: Vec<f32>) {
        self.values.get_or_init(|| values.into());
    }

    /// Shares the values of `other` if it is the same block, and says whether it is.
    pub(crate) fn fill_from(&self, other: &Embedded) -> bool {
        let values = other.values.get().filter(|_| self.digest == other.digest);
        values.map(|values| self.values.get_or_init(|| values.clone())).is_some()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.values.get().map_or(0, |values| size_of_val(&**values))
    }

    /// The rotary positions that it takes up.
    fn extent(&self) -> usize {
        self.arrangement.columns.map_or(self.rows, |columns| columns.max(self.rows / columns))
    }
}

/// The rows of a sequence.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    ids: Vec<u32>,
    /// In order.
    blocks: Vec<Placed>,
}

/// A block's positions. They are fewer than its rows if the inputs were cut short inside it.
#[derive(Clone, Debug)]
struct Placed {
    positions: Range<usize>,
    block: Arc<Embedded>,
}

impl Placed {
    /// The first position at which the two are not the same.
    fn parting(&self, other: &Placed) -> Option<usize> {
        let alike = self.positions.start == other.positions.start && self.block.digest == other.block.digest;
        match alike {
            true if self.positions == other.positions => None,
            true if !self.block.arrangement.two_way => Some(self.positions.end.min(other.positions.end)),
            _ => Some(self.positions.start.min(other.positions.start)),
        }
    }
}

impl From<Vec<u32>> for Inputs {
    fn from(ids: Vec<u32>) -> Inputs {
        Inputs { ids, blocks: Vec::new() }
    }
}

impl Inputs {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Each row's token, or [`EMBEDDED`].
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Appends a token.
    pub fn push(&mut self, id: u32) {
        self.ids.push(id);
    }

    /// Appends a block.
    pub fn push_embedded(&mut self, block: Arc<Embedded>) {
        let start = self.len();
        self.ids.resize(start + block.rows, EMBEDDED);
        self.blocks.push(Placed { positions: start..self.len(), block });
    }

    /// Keeps the first `len` rows.
    pub fn truncate(&mut self, len: usize) {
        self.ids.truncate(len);
        self.blocks.retain(|placed| placed.positions.start < len);
        if let Some(last) = self.blocks.last_mut() {
            last.positions.end = last.positions.end.min(len);
        }
    }

    /// How many first rows the two have in common. Blocks are compared by their content.
    pub fn shared_prefix(&self, other: &Inputs) -> usize {
        let same_ids = self.ids.iter().zip(&other.ids).take_while(|(own, other)| own == other).count();
        let parting = self.blocks.iter().zip(&other.blocks).find_map(|(own, other)| own.parting(other));
        self.boundary(same_ids.min(parting.unwrap_or(usize::MAX)))
    }

    /// The last place at or before `position` where a pass can begin or end.
    pub fn boundary(&self, position: usize) -> usize {
        self.two_way_blocks().find(|block| block.contains(&position)).map_or(position, |block| block.start)
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.blocks.iter().map(|placed| placed.positions.clone())
    }

    /// All that blocks are compared by: the positions, whether it is two-way, and the digest.
    pub(super) fn identities(&self) -> impl Iterator<Item = (Range<usize>, bool, [u8; 32])> {
        self.blocks().zip(&self.blocks).map(|(at, Placed { block, .. })| (at, block.arrangement.two_way, block.digest))
    }

    pub(crate) fn two_way_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.blocks.iter().filter(|placed| placed.block.arrangement.two_way).map(|placed| placed.positions.clone())
    }

    /// So that growing to `len` allocates nothing.
    pub(crate) fn reserve(&mut self, len: usize) {
        self.ids.reserve_exact(len.saturating_sub(self.len()));
    }

    /// Goes on as `longer` does, up to `end`.
    pub(super) fn extend_to(&mut self, longer: &Inputs, end: usize) {
        self.ids.extend_from_slice(&longer.ids[self.len()..end]);
        self.blocks.clone_from(&longer.blocks);
        self.truncate(end);
    }

    /// Refuses rows from `first` on that a model of this vocabulary and width cannot read.
    pub(super) fn check(&self, first: usize, vocab: usize, width: usize) -> Result<(), Error> {
        for position in first..self.len() {
            let fault = match (self.ids[position] as usize, self.block_at(position).map(|placed| placed.block.width)) {
                (_, Some(own)) if own != width => format!("an embedding has {own} values, not {width}"),
                (id, None) if id >= vocab => format!("token {id} is not in the vocabulary of {vocab}"),
                _ => continue,
            };
            return Err(ErrorKind::InvalidRequest.error(fault));
        }
        Ok(())
    }

    fn block_at(&self, position: usize) -> Option<&Placed> {
        self.blocks.iter().find(|placed| placed.positions.contains(&position))
    }

    /// Whether the blocks that reach past `first` have their values.
    pub(super) fn is_ready_from(&self, first: usize) -> bool {
        self.blocks.iter().all(|placed| placed.positions.end <= first || placed.block.is_ready())
    }

    pub(super) fn embedding(&self, position: usize) -> Option<&[f32]> {
        let Placed { positions, block } = self.block_at(position)?;
        let values = block.values.get()?;
        values.chunks(values.len() / block.rows).nth(position - positions.start)
    }

    pub(super) fn row(&self, position: usize) -> Row {
        // A grid takes fewer rotary positions than places in the cache.
        let mut saved = 0;
        for Placed { positions, block } in self.blocks.iter().take_while(|placed| placed.positions.start <= position) {
            let first = positions.start - saved;
            let index = position - positions.start;
            if index < positions.len() {
                let offsets =
                    block.arrangement.columns.map_or([index; 3], |columns| [0, index / columns, index % columns]);
                return Row { token: None, rotary: offsets.map(|offset| (first + offset) as u32) };
            }
            saved += positions.len().saturating_sub(block.extent());
        }
        Row { token: Some(self.ids[position]), rotary: [(position - saved) as u32; 3] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn around(value: f32, arrangement: Arrangement) -> Inputs {
        let mut inputs = Inputs::from(vec![7, 8]);
        inputs.push_embedded(Arc::new(Embedded::new(vec![value; 12], 2, arrangement).unwrap()));
        inputs.push(9);
        inputs
    }

    #[test]
    fn a_grid_turns_by_row_and_column_and_text_goes_on_after_its_longer_side() {
        let inputs = around(0.0, Arrangement { columns: Some(3), two_way: false });
        let rotary: Vec<_> = (1..9).map(|position| inputs.row(position).rotary).collect();
        assert_eq!(rotary, [[1; 3], [2, 2, 2], [2, 2, 3], [2, 2, 4], [2, 3, 2], [2, 3, 3], [2, 3, 4], [5; 3]]);
        assert_eq!([1, 2, 7, 8].map(|position| inputs.row(position).token), [Some(8), None, None, Some(9)]);
    }

    #[test]
    fn what_follows_a_cut_inside_a_block_is_not_taken_for_its_rest() {
        let whole = around(1.0, Arrangement { columns: Some(3), two_way: false });
        let mut cut = whole.clone();
        cut.truncate(4);
        let mut with_token = cut.clone();
        with_token.push(5);
        assert_eq!((with_token.row(4).token, with_token.embedding(4)), (Some(5), None));
        cut.push_embedded(whole.blocks[0].block.clone());
        assert_eq!((cut.shared_prefix(&whole), cut.row(4).rotary), (4, [4; 3]));
    }

    #[test]
    fn one_block_never_passes_for_another() {
        let two_way = Arrangement { columns: None, two_way: true };
        let first = around(1.0, two_way);
        assert_eq!(first.shared_prefix(&around(1.0, two_way)), 9);
        assert_eq!(first.shared_prefix(&around(2.0, two_way)), 2);
        assert_eq!(first.shared_prefix(&around(1.0, Arrangement::default())), 2);
        assert_eq!([1, 2, 3, 7, 8].map(|position| first.boundary(position)), [1, 2, 2, 2, 8]);
        assert!(first.check(0, 10, 2).is_ok() && first.check(0, 10, 3).is_err() && first.check(0, 9, 2).is_err());
        assert!(Inputs::from(first.ids.clone()).check(0, 10, 2).is_err());
    }
}
