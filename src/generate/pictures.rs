//! The images of one prompt, and where their blocks lie in it.

use std::sync::Arc;

use crate::Error;
use crate::engine::Inputs;
use crate::text::{BLOCK, ImageText, Message, Part, Tokenizer};
use crate::vision::{Finder, Picture};

#[derive(Default)]
pub struct Pictures {
    all: Vec<Arc<Picture>>,
    /// For each block in turn, the position after it.
    ends: Vec<usize>,
    /// The steps that have gone into encoding them.
    pub steps_done: usize,
}

impl Pictures {
    pub fn of(messages: &[Message], finder: &Finder, tokenizer: &Tokenizer) -> Result<Pictures, Error> {
        let files = messages.iter().flat_map(|message| &message.content).filter_map(|part| match part {
            Part::Image(file) => Some(file),
            _ => None,
        });
        let all = files.map(|file| finder.picture(file, tokenizer).map(Arc::new)).collect::<Result<_, _>>()?;
        Ok(Pictures { all, ..Pictures::default() })
    }

    pub fn texts(&self) -> Vec<ImageText<'_>> {
        self.all
            .iter()
            .map(|picture| ImageText { placeholder: picture.placeholder(), texts: picture.texts() })
            .collect()
    }

    /// The prompt whose `ids` have a mark for each block.
    pub fn insert_into(&self, ids: Vec<u32>) -> Inputs {
        let mut blocks = self.all.iter().flat_map(|picture| &picture.blocks);
        let mut inputs = Inputs::default();
        for id in ids {
            match (id == BLOCK).then(|| blocks.next()).flatten() {
                Some(block) => inputs.push_embedded(block.clone()),
                None => inputs.push(id),
            }
        }
        inputs
    }

    pub fn placed_in(self, prompt: &Inputs) -> Pictures {
        let ends = if self.all.is_empty() { Vec::new() } else { prompt.blocks().map(|block| block.end).collect() };
        Pictures { ends, ..self }
    }

    /// The position after the last block.
    pub fn end(&self) -> Option<usize> {
        self.ends.last().copied()
    }

    /// The tiles that have no embeddings yet, though a slot that holds `held` rows needs them.
    pub fn lacking(&self, held: usize) -> impl Iterator<Item = (&Arc<Picture>, usize)> {
        let tiles = self.all.iter().flat_map(|picture| (0..picture.blocks.len()).map(move |tile| (picture, tile)));
        let needed = tiles.zip(&self.ends).filter(move |&(_, &end)| end > held).map(|(tile, _)| tile);
        needed.filter(|(picture, tile)| !picture.blocks[*tile].is_ready())
    }
}
