//! LFM2-VL: a small image at its own size, and a large one in tiles with a thumbnail.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{Design, Host, Kind, Order, Reader};
use crate::model::Norm;
use crate::vision::merger::{Joining, Merger};
use crate::vision::pixels::Size;
use crate::vision::plan::{Plan, fit, rounded};
use crate::vision::resize::Filter;

pub const KIND: Kind = Kind {
    name: "lfm2",
    families: &["lfm2", "lfm2moe"],
    placeholder: "<image>",
    markers: &[START, END],
    filter: Filter::Bilinear,
    merge: 2,
    load,
};

const START: &str = "<|image_start|>";
const END: &str = "<|image_end|>";
/// The vocabulary has markers for ten rows of ten.
const MOST_TILES: usize = 100;

struct Processor {
    patch: usize,
    /// Pixels on the side of a token, and of a tile.
    token: usize,
    tile: usize,
    tokens: RangeInclusive<usize>,
    tiles: RangeInclusive<usize>,
    /// An image is tiled once it has so many times the most tokens.
    tolerance: f64,
    thumbnail: bool,
}

fn load(reader: &Reader, _: &Host) -> Result<Design> {
    let keys = &reader.keys;
    let most_tiles = keys.size("preproc_max_tiles")?.unwrap_or(10).min(MOST_TILES);
    let processor = Processor {
        patch: reader.patch,
        token: reader.token_side(),
        tile: reader.side("preproc_image_size", Some(512))?,
        tokens: reader.token_range(64..=256)?,
        tiles: keys.size("preproc_min_tiles")?.unwrap_or(2)..=most_tiles,
        tolerance: keys.float("preproc_tolerance")?.unwrap_or(2.0).into(),
        thumbnail: keys.bool("preproc_thumbnail")?.unwrap_or(true),
    };
    let first = reader.linear("mm.1", reader.joined_width())?;
    let norm = reader.optional_layer_norm("mm.input_norm", reader.joined_width())?;
    let merger = Merger {
        norm: norm.map(|norm| Norm { epsilon: 1e-5, ..norm }),
        second: Some(reader.linear("mm.2", first.weight.rows())?),
        ..Merger::plain(Joining::SideBySide, first)
    };
    Design::siglip(reader, merger, Order::AsText, Box::new(move |size, limit| processor.plan(size, limit)))
}

impl Processor {
    fn plan(&self, size: Size, limit: usize) -> Plan {
        let nearest = rounded(size, self.token);
        let tokens = fit(size, nearest.map(|tokens| tokens.max(1)), self.token, &self.tokens, limit);
        let whole = tokens.map(|tokens| tokens * self.token);
        let pixels = nearest.map(|tokens| (tokens * self.token).max(self.patch)).area();
        let is_large = pixels as f64 > (self.tokens.end() * self.token.pow(2)) as f64 * self.tolerance;
        let room = limit.saturating_sub(if self.thumbnail { tokens.area() } else { 0 });
        let grid = self.grid(size, room / (self.tile / self.token).pow(2));
        let Some(grid) = grid.filter(|grid| is_large && grid.area() > 1) else {
            return Plan::single(START, whole, END);
        };

        let mut plan = Plan::new();
        let tiled = plan.view(grid.map(|tiles| tiles * self.tile), None);
        plan.write(START);
        for (column, row) in grid.places() {
            plan.write(&format!("<|img_row_{}_col_{}|>", row + 1, column + 1));
            plan.show(tiled, (column, row), Size::square(self.tile));
        }
        if self.thumbnail {
            let thumbnail = plan.view(whole, None);
            plan.write("<|img_thumbnail|>");
            plan.show(thumbnail, (0, 0), whole);
        }
        plan.write(END);
        plan
    }

    /// The grid of the nearest aspect. Of equal ones, the largest that the image fills by more than half.
    fn grid(&self, size: Size, most: usize) -> Option<Size> {
        let aspect = |size: Size| size.width as f64 / size.height as f64;
        let distance = |grid: Size| (aspect(size) - aspect(grid)).abs();
        let of_count = |count: usize| {
            let widths = (1..=count).filter(move |&width| count.is_multiple_of(width));
            widths.map(move |width| Size { width, height: count / width })
        };
        self.tiles.clone().filter(|&count| count <= most).flat_map(of_count).reduce(|best, grid| {
            let is_filled = 2 * size.area() > grid.area() * self.tile.pow(2);
            if distance(grid) < distance(best) || distance(grid) == distance(best) && is_filled { grid } else { best }
        })
    }
}
