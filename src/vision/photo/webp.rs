//! WebP. Of an animation, the first frame.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use image_webp::WebPDecoder;

use super::lines::Lines;
use super::{CUT_SHORT, Format, check_memory, exif};
use crate::vision::pixels::{Size, Turn};

pub const FORMAT: Format = Format { name: "WebP", inspect, decode };

/// The most that the decoder holds for a pixel, beside its output.
const WORKING_BYTES: usize = 4;

fn inspect(file: &[u8]) -> Result<(Size, Turn)> {
    let [_, _, _, _, length @ ..] = *file.first_chunk::<8>().context(CUT_SHORT)?;
    ensure!(u32::from_le_bytes(length) as usize <= file.len() - 8, CUT_SHORT);
    let mut decoder = WebPDecoder::new(Cursor::new(file))?;
    decoder.set_memory_limit(file.len());
    let (width, height) = decoder.dimensions();
    let tags = decoder.exif_metadata().ok().flatten();
    Ok((Size { width: width as usize, height: height as usize }, exif::turn(tags.as_deref())))
}

fn decode(file: &[u8], size: Size, factor: usize) -> Result<Vec<u8>> {
    let mut decoder = WebPDecoder::new(Cursor::new(file))?;
    let channels = 3 + usize::from(decoder.has_alpha());
    check_memory((channels + WORKING_BYTES) * size.area())?;
    let mut whole = vec![0; channels * size.area()];
    decoder.read_image(&mut whole)?;
    let mut lines = Lines::new(size, factor, channels);
    lines.extend(&whole);
    Ok(lines.finish())
}
