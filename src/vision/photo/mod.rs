//! Image files. Crates decode them; this looks at them first, and keeps a huge one from filling the memory.

mod exif;
mod jpeg;
mod lines;
mod png;
#[cfg(test)]
mod tests;
mod webp;

use anyhow::{Result, bail, ensure};

use super::pixels::{Pixels, Size, Turn};
use crate::{ErrorKind, system};

/// The largest that a sensor of "200 megapixels" gives.
const MOST_PIXELS: usize = 16_384 * 12_288;
const LONGEST_SIDE: usize = 65_535;
/// A larger image is made smaller while it is decoded. No projector looks at more.
pub const MOST_KEPT: usize = 1 << 24;

const CUT_SHORT: &str = "the file is cut short";

/// A whole file of a known format and an allowed size.
pub struct Photo<'a> {
    file: &'a [u8],
    format: &'static Format,
    stored: Size,
    turn: Turn,
}

struct Format {
    name: &'static str,
    /// The stored size and the turn, once the file is seen to be whole.
    inspect: fn(&[u8]) -> Result<(Size, Turn)>,
    /// RGB, smaller by a factor of 1, 2 or 4, with its sides rounded up.
    decode: fn(&[u8], Size, usize) -> Result<Vec<u8>>,
}

impl<'a> Photo<'a> {
    pub fn open(file: &'a [u8]) -> Result<Photo<'a>> {
        let format = format_of(file)?;
        let (stored, turn) = (format.inspect)(file).map_err(|fault| format.damaged(fault))?;
        let Size { width, height } = stored;
        ensure!(width > 0 && height > 0, "the image has no pixels");
        ensure!(
            width.max(height) <= LONGEST_SIDE,
            "the image has {width} by {height} pixels, over the limit of {LONGEST_SIDE} a side"
        );
        ensure!(
            stored.area() <= MOST_PIXELS,
            "the image has {width} by {height} pixels, over the limit of 200 megapixels"
        );
        Ok(Photo { file, format, stored, turn })
    }

    pub fn size(&self) -> Size {
        self.turn.upright(self.stored)
    }

    /// Upright and over white. A huge one comes at a half or a quarter of its size.
    pub fn decode(&self) -> Result<Pixels> {
        let smaller = |factor: usize| self.stored.map(|side| side.div_ceil(factor));
        let factor = [1, 2].into_iter().find(|&factor| smaller(factor).area() <= MOST_KEPT).unwrap_or(4);
        let bytes = (self.format.decode)(self.file, self.stored, factor).map_err(|fault| self.format.damaged(fault))?;
        ensure!(bytes.len() == 3 * smaller(factor).area(), "the image has another size than its header says");
        Ok(Pixels::new(smaller(factor), bytes, self.turn))
    }
}

impl Format {
    fn damaged(&self, fault: anyhow::Error) -> anyhow::Error {
        // A decoder's I/O errors are about the bytes, and its messages end in line breaks.
        let kind = fault.downcast_ref().map_or(ErrorKind::InvalidRequest, crate::Error::kind);
        kind.error(format!("cannot read the {}: {}", self.name, fault.to_string().trim())).into()
    }
}

fn format_of(file: &[u8]) -> Result<&'static Format> {
    let has = |at: usize, mark: &[u8]| file.get(at..).is_some_and(|rest| rest.starts_with(mark));
    let other = match file {
        [] => bail!("the image is empty"),
        [0xff, 0xd8, ..] => return Ok(&jpeg::FORMAT),
        _ if has(0, b"\x89PNG") => return Ok(&png::FORMAT),
        _ if has(0, b"RIFF") && has(8, b"WEBP") => return Ok(&webp::FORMAT),
        _ if has(4, b"ftypavi") => "AVIF",
        _ if [&b"ftyphe"[..], b"ftypmif1", b"ftypmsf1"].iter().any(|brand| has(4, brand)) => "HEIC",
        _ if has(0, b"GIF8") => "GIF",
        _ if has(0, b"II*\0") || has(0, b"MM\0*") => "TIFF or a camera's raw format",
        _ => bail!("this is not a JPEG, PNG or WebP image"),
    };
    bail!("the image is {other}, which pudu cannot read: save it as JPEG, PNG or WebP")
}

/// For decoders that hold the whole image, whatever is kept of it.
fn check_memory(bytes: usize) -> Result<()> {
    let available = system::available_memory().unwrap_or(u64::MAX);
    let fault = format!("it needs {} MiB of memory, and {} MiB are available", bytes >> 20, available >> 20);
    ensure!(bytes as u64 <= available, ErrorKind::OutOfMemory.error(fault));
    Ok(())
}
