//! Reads a projector, which is llama.cpp's `mmproj` file: an image encoder, and what joins it to a language model.

mod reader;
mod tower;

mod gemma3;
mod gemma4v;
mod idefics3;
mod lfm2;
mod qwen3vl;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::merger::Merger;
use super::pixels::Size;
use super::plan::Plan;
use super::positions::Positions;
use super::resize::Filter;
use crate::gguf::{Gguf, Watch, quoted};
use crate::model::{Linear, Model};
use crate::text::Tokenizer;
use crate::{Error, ErrorKind, Setting};
use reader::Reader;

const KINDS: &[Kind] = &[idefics3::KIND, gemma3::KIND, gemma4v::KIND, lfm2::KIND, qwen3vl::KIND];

pub struct Kind {
    /// The value of `clip.projector_type`.
    name: &'static str,
    /// The architectures of the language models that it serves.
    families: &'static [&'static str],
    /// What the chat template writes for an image.
    pub placeholder: &'static str,
    /// Other tokens that the vocabulary must have.
    markers: &'static [&'static str],
    filter: Filter,
    /// The usual side of the square of patches that makes a token.
    merge: usize,
    load: fn(&Reader, &Host) -> Result<Design>,
}

/// What is particular to a kind of projector.
pub struct Design {
    /// The encoder's layers. It has no tokens, and its final norm is the merger's business.
    pub tower: Model,
    /// Takes a patch's pixels: the red ones line by line, then the green and the blue.
    pub patches: Linear,
    /// For each colour, the factor and the term that turn a byte into an input.
    pub levels: [(f32, f32); 3],
    pub positions: Positions,
    pub merger: Merger,
    /// Each merges the output of one of the layers, for the language model to add after one of its first.
    pub taps: Vec<(usize, Merger)>,
    pub order: Order,
    pub planner: Planner,
}

impl Design {
    /// SigLIP's encoder, whose last norm goes before `merger`.
    fn siglip(reader: &Reader, merger: Merger, order: Order, planner: Planner) -> Result<Design> {
        Ok(Design {
            tower: tower::siglip(reader)?,
            patches: reader.patches()?,
            levels: reader.levels()?,
            positions: Positions::Resized(reader.square_table()?),
            merger: Merger { patch_norm: reader.optional_layer_norm("v.post_ln", reader.width)?, ..merger },
            taps: Vec::new(),
            order,
            planner,
        })
    }
}

/// Takes an image's size, and the most tokens that it may become.
type Planner = Box<dyn Fn(Size, usize) -> Plan + Send + Sync>;

/// How a tile's tokens stand to each other in the language model.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    AsText,
    TwoWay,
    /// By line and column, for M-RoPE.
    Grid,
}

pub struct Projector {
    pub kind: &'static Kind,
    pub tower: Arc<Model>,
    pub patches: Linear,
    pub levels: [(f32, f32); 3],
    pub positions: Positions,
    pub merger: Merger,
    pub taps: Vec<(usize, Merger)>,
    pub order: Order,
    planner: Planner,
    /// Pixels on a patch's side, and patches on a token's.
    pub patch: usize,
    pub merge: usize,
    pub filter: Filter,
    pub fingerprint: [u8; 32],
    pub watch: Watch,
}

/// What a projector must know of the language model.
pub struct Host {
    pub family: String,
    pub model: Arc<Model>,
}

impl Projector {
    /// Refuses one that was made for another model than `host`.
    pub fn new(gguf: &Gguf, host: &Host, tokenizer: &Tokenizer) -> Result<Projector> {
        let kind = kind_of(gguf)?;
        if !kind.families.contains(&host.family.as_str()) {
            return Err(foreign(format!("it is for {}, and this is {}", kind.families[0], host.family)).into());
        }
        let reader = Reader::new(gguf, kind)?;
        let Design { tower, patches, levels, positions, merger, taps, order, planner } = (kind.load)(&reader, host)?;
        reader.check_all_known(tower.layers.len())?;
        tower.validate()?;
        ensure!(patches.weight.rows() == tower.width, "the patches have another width than the layers");

        let width = host.model.width;
        let other = taps.iter().map(|(_, tap)| tap).chain([&merger]).map(Merger::width).find(|&own| own != width);
        if let Some(own) = other {
            return Err(foreign(format!("its embeddings have {own} values, and this model's {width}")).into());
        }
        let taken = host.model.embedding.deepstack;
        if taps.len() != taken {
            return Err(
                foreign(format!("it feeds {} inner layers, and this model has {taken} such", taps.len())).into()
            );
        }
        let mut markers = [&kind.placeholder].into_iter().chain(kind.markers);
        if let Some(marker) = markers.find(|marker| tokenizer.marker(marker).is_none()) {
            return Err(foreign(format!("this one has no token {marker}")).into());
        }
        Ok(Projector {
            kind,
            tower: Arc::new(tower),
            patches,
            levels,
            positions,
            merger,
            taps,
            order,
            planner,
            patch: reader.patch,
            merge: reader.merge,
            filter: reader.filter()?,
            fingerprint: gguf.fingerprint(),
            watch: gguf.watch(),
        })
    }

    pub fn plan(&self, size: Size, limit: usize) -> Result<Plan> {
        let plan = (self.planner)(size, limit);
        let tokens: usize = plan.tiles.iter().map(|tile| self.tokens(tile.size).area()).sum();
        let fault = format!("this model needs {tokens} tokens for an image, more than the limit of {limit}");
        ensure!(tokens <= limit, ErrorKind::InvalidSettings.error(fault).see(&[Setting::ImageMaxTokens]));
        let longest = plan.tiles.iter().map(|tile| tile.size.width.max(tile.size.height) / self.patch).max();
        ensure!(longest <= Some(self.positions.longest_side()), "the image is too long for the projector's positions");
        Ok(plan)
    }

    pub fn grid(&self, tile: Size) -> Size {
        tile.map(|length| length / self.patch)
    }

    pub fn tokens(&self, tile: Size) -> Size {
        self.grid(tile).map(|length| length / self.merge)
    }

    /// The matrices outside the layers.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let mergers = self.taps.iter().map(|(_, tap)| tap).chain([&self.merger]);
        mergers.flat_map(Merger::linears).chain([&self.patches])
    }
}

fn kind_of(gguf: &Gguf) -> Result<&'static Kind> {
    let metadata = &gguf.metadata;
    ensure!(metadata.string("general.architecture")? == Some("clip"), "this is not a projector (mmproj)");
    ensure!(metadata.bool("clip.has_vision_encoder")? == Some(true), "this projector has no image encoder");
    // A file that also has an audio encoder names a type for each.
    let name = metadata.string("clip.vision.projector_type")?.or(metadata.string("clip.projector_type")?);
    let name = name.context("metadata clip.projector_type is missing")?;
    KINDS.iter().find(|kind| kind.name == name).with_context(|| {
        let names: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
        format!("projector type {} is not supported (pudu runs {})", quoted(name), names.join(", "))
    })
}

fn foreign(sign: String) -> Error {
    ErrorKind::InvalidSettings.error(format!("the projector is of another model: {sign}")).see(&[Setting::Projector])
}
