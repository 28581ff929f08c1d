//! JPEG. A smaller image comes straight from the coefficients.

use anyhow::{Context, Result, ensure};
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, JpegScale, SampleRatios};

use super::{CUT_SHORT, Format, LONGEST_SIDE, check_memory, exif};
use crate::vision::pixels::{Size, Turn};

pub const FORMAT: Format = Format { name: "JPEG", inspect, decode };

const APP1: u8 = 0xe1;

fn decoder(file: &[u8], scale: Option<JpegScale>) -> Result<JpegDecoder<ZCursor<&[u8]>>> {
    let options = DecoderOptions::default().set_max_width(LONGEST_SIDE).set_max_height(LONGEST_SIDE);
    // Cameras pad their files in ways that the standard forbids.
    let options = options.set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::RGB).jpeg_set_scale(scale);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers()?;
    Ok(decoder)
}

fn inspect(file: &[u8]) -> Result<(Size, Turn)> {
    let mut tags = None;
    let has_end = find_end(file, |marker, data| {
        if marker == APP1 && data.starts_with(b"Exif\0\0") {
            tags.get_or_insert(data);
        }
    });
    // Samsung's panoramas have a trailer in place of the end.
    ensure!(has_end.is_some() || file.ends_with(b"SEFT"), CUT_SHORT);
    let (width, height) = decoder(file, None)?.dimensions().context("it has no size")?;
    Ok((Size { width, height }, exif::turn(tags)))
}

/// The decoder would fill what is missing with grey. Segments are shown to `visit` and stepped over, since a
/// thumbnail in one has an end of its own, and a phone may put a video after the image.
fn find_end<'a>(mut rest: &'a [u8], mut visit: impl FnMut(u8, &'a [u8])) -> Option<()> {
    loop {
        rest = &rest[rest.iter().position(|&byte| byte == 0xff)? + 1..];
        match *rest {
            [0xd9, ..] => return Some(()),
            // Coded data, padding, and the markers that have no length.
            [0 | 1 | 0xd0..=0xd8 | 0xff, ..] => {}
            [marker, high, low, ..] => {
                let (segment, later) = rest.split_at_checked(1 + usize::from(u16::from_be_bytes([high, low])))?;
                visit(marker, segment.get(3..).unwrap_or_default());
                rest = later;
            }
            _ => return None,
        }
    }
}

fn decode(file: &[u8], size: Size, factor: usize) -> Result<Vec<u8>> {
    let scale = match factor {
        1 => None,
        2 => Some(JpegScale::Half),
        _ => Some(JpegScale::Quarter),
    };
    let mut decoder = decoder(file, scale)?;
    if let (Some(true), Some(info)) = (decoder.buffers_all_coefficients(), decoder.info()) {
        let sharing = match info.sample_ratio {
            SampleRatios::HV => 4,
            SampleRatios::H | SampleRatios::V => 2,
            _ => 1,
        };
        let others = usize::from(info.components).saturating_sub(1);
        check_memory(size_of::<i16>() * (size.area() + others * size.area() / sharing))?;
    }
    Ok(decoder.decode()?)
}
