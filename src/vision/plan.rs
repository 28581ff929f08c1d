//! How an image of some size is shown to a model: its resizings, its tiles and the text around them.

use std::ops::RangeInclusive;

use super::pixels::{Pixels, Size};
use super::resize::{Filter, resize};

#[derive(Debug)]
pub struct Plan {
    /// Each view's size, and the earlier view that it is made from, if not from the photo.
    views: Vec<(Size, Option<usize>)>,
    pub tiles: Vec<Tile>,
    /// What the prompt has before each tile, and after the last. Markers in it are tokens.
    pub texts: Vec<String>,
}

/// What the encoder sees at once. It becomes one block of embeddings.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub view: usize,
    pub left: usize,
    pub top: usize,
    pub size: Size,
}

impl Plan {
    pub fn new() -> Plan {
        Plan { views: Vec::new(), tiles: Vec::new(), texts: vec![String::new()] }
    }

    /// The whole photo at one size, between two texts.
    pub fn single(before: &str, size: Size, after: &str) -> Plan {
        let mut plan = Plan::new();
        let view = plan.view(size, None);
        plan.write(before);
        plan.show(view, (0, 0), size);
        plan.write(after);
        plan
    }

    pub fn view(&mut self, size: Size, source: Option<usize>) -> usize {
        self.views.push((size, source));
        self.views.len() - 1
    }

    pub fn write(&mut self, text: &str) {
        self.texts[self.tiles.len()].push_str(text);
    }

    /// Adds the tile in this column and row of a view.
    pub fn show(&mut self, view: usize, (column, row): (usize, usize), size: Size) {
        self.tiles.push(Tile { view, left: column * size.width, top: row * size.height, size });
        self.texts.push(String::new());
    }

    /// Of all the views together.
    pub fn pixels(&self) -> usize {
        self.views.iter().map(|(size, _)| size.area()).sum()
    }

    /// Each view that has a tile.
    pub fn render(&self, photo: Pixels, filter: Filter) -> Vec<Option<Pixels>> {
        let mut views: Vec<Pixels> = Vec::new();
        for &(size, source) in &self.views {
            views.push(resize(source.map_or(&photo, |view| &views[view]), size, filter));
        }
        let is_shown = |view: usize| self.tiles.iter().any(|tile| tile.view == view);
        views.into_iter().enumerate().map(|(view, pixels)| is_shown(view).then_some(pixels)).collect()
    }
}

/// The nearest whole numbers of squares of `side` pixels.
pub fn rounded(size: Size, side: usize) -> Size {
    size.map(|length| (length as f64 / side as f64).round_ties_even() as usize)
}

/// The tokens, each a square of `side` pixels, of an image that keeps its aspect. `nearest` serves if its number is
/// `usual` and within the `limit`.
pub fn fit(size: Size, nearest: Size, side: usize, usual: &RangeInclusive<usize>, limit: usize) -> Size {
    let most = limit.min(*usual.end());
    let least = most.min(*usual.start());
    let area = size.area() as f64;
    let pixels = |tokens: usize| (tokens * side * side) as f64;
    let tokens = if nearest.area() > most {
        let excess = (area / pixels(most)).sqrt();
        size.map(|length| ((length as f64 / excess / side as f64) as usize).max(1))
    } else if nearest.area() < least.max(1) {
        let lack = (pixels(least.max(1)) / area).sqrt();
        size.map(|length| (length as f64 * lack / side as f64).ceil() as usize)
    } else {
        nearest
    };
    within(tokens, limit)
}

/// Rounding up, or a very long image, can pass the limit. The longer side gives way.
pub fn within(mut tokens: Size, limit: usize) -> Size {
    while tokens.area() > limit.max(1) {
        *if tokens.width > tokens.height { &mut tokens.width } else { &mut tokens.height } -= 1;
    }
    tokens
}
