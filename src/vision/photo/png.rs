//! PNG, a line at a time unless it is interlaced.

use std::io::Cursor;

use anyhow::{Context, Result};
use png::{Decoder, Transformations};

use super::lines::Lines;
use super::{CUT_SHORT, Format, check_memory, exif};
use crate::vision::pixels::{Size, Turn};

pub const FORMAT: Format = Format { name: "PNG", inspect, decode };

const SIGNATURE_BYTES: usize = 8;
const CHECKSUM_BYTES: usize = 4;

/// Goes through the chunks, since the EXIF data may follow the pixels.
fn inspect(file: &[u8]) -> Result<(Size, Turn)> {
    let mut rest = file.get(SIGNATURE_BYTES..).context(CUT_SHORT)?;
    let mut tags = None;
    loop {
        let [a, b, c, d, name @ ..] = *rest.first_chunk::<8>().context(CUT_SHORT)?;
        if &name == b"IEND" {
            break;
        }
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let (data, later) = rest[8..].split_at_checked(length + CHECKSUM_BYTES).context(CUT_SHORT)?;
        tags = tags.or((&name == b"eXIf").then_some(data));
        rest = later;
    }
    let (width, height) = Decoder::new(Cursor::new(file)).read_header_info()?.size();
    Ok((Size { width: width as usize, height: height as usize }, exif::turn(tags)))
}

fn decode(file: &[u8], size: Size, factor: usize) -> Result<Vec<u8>> {
    let mut decoder = Decoder::new(Cursor::new(file));
    decoder.set_transformations(Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let mut reader = decoder.read_info()?;
    let channels = reader.output_color_type().0.samples();
    let mut lines = Lines::new(size, factor, channels);
    if reader.info().interlaced {
        check_memory(channels * size.area())?;
        let mut whole = vec![0; channels * size.area()];
        reader.next_frame(&mut whole)?;
        lines.extend(&whole);
    } else {
        while let Some(line) = reader.next_row()? {
            lines.extend(line.data());
        }
    }
    Ok(lines.finish())
}
