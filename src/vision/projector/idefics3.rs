//! SmolVLM and Idefics3: square tiles, and then the whole image as one more.

use anyhow::Result;

use super::{Design, Host, Kind, Order, Reader};
use crate::vision::merger::{Joining, Merger};
use crate::vision::pixels::Size;
use crate::vision::plan::Plan;
use crate::vision::resize::Filter;

pub const KIND: Kind = Kind {
    name: "idefics3",
    families: &["llama"],
    placeholder: "<image>",
    markers: &[FENCE],
    filter: Filter::Lanczos,
    merge: 2,
    load,
};

const FENCE: &str = "<fake_token_around_image>";

fn load(reader: &Reader, _: &Host) -> Result<Design> {
    let tile = reader.side("image_size", None)?;
    let longest = reader.side("preproc_image_size", Some(4 * tile))?;
    let most_tiles = reader.keys.nonzero("preproc_max_tiles")?.unwrap_or(usize::MAX);
    let tile_tokens = (tile / reader.token_side()).pow(2);
    let merger = Merger::plain(Joining::SideBySide, reader.linear("mm.model.fc", reader.joined_width())?);
    let planner = move |size, limit| plan(size, tile, longest, most_tiles.min(limit / tile_tokens));
    Design::siglip(reader, merger, Order::AsText, Box::new(planner))
}

/// Where the maker's longest side gives too many tiles, a shorter one is taken, and at last the whole image alone.
fn plan(size: Size, tile: usize, longest: usize, most_tiles: usize) -> Plan {
    let sides = [longest].into_iter().chain((2..longest.div_ceil(tile)).rev().map(|tiles| tiles * tile));
    let mut choices = sides.map(|side| scaled(size, side)).map(|first| (first, tiles(first, tile)));
    let mut plan = Plan::new();
    let source = match choices.find(|(_, grid)| (2..most_tiles).contains(&grid.area())) {
        None => plan.view(scaled(size, longest), None),
        Some((first, grid)) => {
            let first = plan.view(first, None);
            let tiled = plan.view(grid.map(|tiles| tiles * tile), Some(first));
            for (column, row) in grid.places() {
                plan.write(&format!("{FENCE}<row_{}_col_{}>", row + 1, column + 1));
                plan.show(tiled, (column, row), Size::square(tile));
                plan.write(if column + 1 == grid.width { "\n" } else { "" });
            }
            plan.write("\n");
            tiled
        }
    };
    let whole = plan.view(Size::square(tile), Some(source));
    plan.write(&format!("{FENCE}<global-img>"));
    plan.show(whole, (0, 0), Size::square(tile));
    plan.write(FENCE);
    plan
}

/// The same aspect, with a longer side of this length. The shorter is rounded down as the maker's floats have it.
fn with_longer_side(size: Size, side: usize) -> Size {
    let aspect = size.width as f64 / size.height as f64;
    match size.width >= size.height {
        true => Size { width: side, height: (side as f64 / aspect) as usize },
        false => Size { width: (side as f64 * aspect) as usize, height: side },
    }
}

fn scaled(size: Size, side: usize) -> Size {
    with_longer_side(size, side).map(|length| length.next_multiple_of(2).clamp(1, side))
}

fn tiles(size: Size, tile: usize) -> Size {
    with_longer_side(size, size.width.max(size.height).next_multiple_of(tile))
        .map(|length| length.div_ceil(tile).max(1))
}
