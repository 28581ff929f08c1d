//! Encodes one picture, a layer at a time, so that other answers go on and a cancelled one ends.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::photo::{MOST_KEPT, Photo};
use super::picture::Picture;
use super::pixels::{Pixels, Size};
use crate::backend::Row;
use crate::backend::cpu::Products;
use crate::engine::{Encoder, Engine};
use crate::error::Classify;
use crate::{ErrorKind, Setting};

pub struct ImageEncoder {
    picture: Arc<Picture>,
    views: Vec<Option<Pixels>>,
    layers: Encoder,
    /// For the patches and the mergers.
    products: Products,
    work: Option<Work>,
}

/// A tile on its way through the layers.
struct Work {
    tile: usize,
    layers_done: usize,
    rows: Vec<Row>,
    hidden: Vec<f32>,
    /// What each tap so far gave.
    tapped: Vec<Vec<f32>>,
}

impl ImageEncoder {
    /// The bytes that one for `picture` takes beside the mapped weights.
    pub fn memory_needed(picture: &Picture, engine: &Engine) -> u64 {
        let tower = &picture.projector.tower;
        Encoder::memory_beside(engine, tower, most_patches(picture)) + own_memory(picture, engine)
    }

    /// It runs where `engine` reads its prompts.
    pub fn new(picture: Arc<Picture>, engine: &Engine) -> Result<ImageEncoder> {
        let projector = &picture.projector;
        projector.watch.check()?;
        let own = own_memory(&picture, engine);
        let layers = Encoder::beside(engine, projector.tower.clone(), most_patches(&picture), own);
        let layers = layers.map_err(|cause| match crate::Error::from(cause.context("cannot encode the image")) {
            error if error.kind() == ErrorKind::OutOfMemory => error.see(&[Setting::ImageMaxTokens]),
            error => error,
        })?;
        let photo = Photo::open(&picture.file)?.decode().kind(ErrorKind::InvalidRequest)?;
        let views = picture.plan.render(photo, projector.filter);
        let products = layers.products(projector.linears())?;
        Ok(ImageEncoder { picture, views, layers, products, work: None })
    }

    pub fn is_for(&self, picture: &Picture) -> bool {
        self.picture.digest == picture.digest
    }

    /// What the user should know, such as a kernel that gave way to its baseline.
    pub fn notes(&self) -> &[String] {
        self.layers.notes()
    }

    /// The steps that `tile` has behind it.
    pub fn steps_done(&self, tile: usize) -> usize {
        self.work.as_ref().filter(|work| work.tile == tile).map_or(0, |work| work.layers_done)
    }

    /// Takes a tile through one more layer. The last gives its embeddings, each followed by what the taps gave for it.
    pub fn step(&mut self, tile: usize) -> Result<Option<Vec<f32>>> {
        let projector = self.picture.projector.clone();
        projector.watch.check()?;
        let grid = projector.grid(self.picture.plan.tiles[tile].size);
        let mut work = match self.work.take().filter(|work| work.tile == tile) {
            Some(work) => work,
            None => self.begin(tile, grid)?,
        };
        let layer = work.layers_done;
        self.layers.run_layer(layer, &work.rows, &mut work.hidden)?;
        work.layers_done += 1;
        // They are not needed again before the next tile, and mapping them anew costs little beside a layer.
        projector.tower.layers[layer].linears().iter().for_each(|linear| linear.weight.data().release());
        if let Some((_, tap)) = projector.taps.iter().find(|(tapped, _)| *tapped == layer) {
            work.tapped.push(tap.apply(&mut self.products, work.hidden.clone(), grid, projector.merge));
        }
        if work.layers_done < self.picture.steps() {
            self.work = Some(work);
            return Ok(None);
        }

        let embeddings = projector.merger.apply(&mut self.products, work.hidden, grid, projector.merge);
        projector.linears().for_each(|linear| linear.weight.data().release());
        projector.watch.check()?;
        let width = projector.merger.width();
        let mut values = Vec::with_capacity(embeddings.len() * (1 + work.tapped.len()));
        for start in (0..embeddings.len()).step_by(width) {
            for source in [&embeddings].into_iter().chain(&work.tapped) {
                values.extend_from_slice(&source[start..][..width]);
            }
        }
        let fault = "an image's embeddings are not finite: the projector is damaged, or a device computes wrongly";
        ensure!(values.iter().all(|value| value.is_finite()), ErrorKind::InvalidModel.error(fault));
        Ok(Some(values))
    }

    fn begin(&mut self, index: usize, grid: Size) -> Result<Work> {
        let projector = &self.picture.projector;
        let tile = self.picture.plan.tiles[index];
        let view = self.views[tile.view].as_ref().context("the tile's view is missing")?;
        let patch = Size::square(projector.patch);
        let mut inputs = vec![0.0; grid.area() * 3 * patch.area()];
        for (input, (column, line)) in inputs.chunks_mut(3 * patch.area()).zip(grid.places()) {
            for (index, (x, y)) in patch.places().enumerate() {
                let pixel = view.at(tile.left + column * patch.width + x, tile.top + line * patch.height + y);
                for (colour, (factor, term)) in projector.levels.into_iter().enumerate() {
                    input[colour * patch.area() + index] = f32::from(pixel[colour]) * factor + term;
                }
            }
        }
        let mut hidden = self.products.multiply(&inputs, None, &projector.patches, None);
        projector.positions.add_to(&mut hidden, grid);
        let rows = grid.places().map(|(column, line)| Row { token: None, rotary: [0, line as u32, column as u32] });
        Ok(Work { tile: index, layers_done: 0, rows: rows.collect(), hidden, tapped: Vec::new() })
    }
}

fn most_patches(picture: &Picture) -> usize {
    picture.plan.tiles.iter().map(|tile| picture.projector.grid(tile.size).area()).fold(1, usize::max)
}

/// The photo and its views, and the patches in the three forms that a merger has them in.
fn own_memory(picture: &Picture, engine: &Engine) -> u64 {
    let patches = 3 * most_patches(picture) * picture.projector.tower.width * size_of::<f32>();
    let products = Products::bytes(picture.projector.linears(), engine.placement().prompt_threads);
    let photo = Photo::open(&picture.file).map_or(0, |photo| photo.size().area().min(MOST_KEPT));
    (3 * (photo + picture.plan.pixels()) + patches + products) as u64
}
