//! The one EXIF tag that matters.

use crate::vision::pixels::Turn;

const ORIENTATION: usize = 0x112;
const ENTRY_BYTES: usize = 12;
/// The type of a 32-bit value. The standard has 16 bits for this tag.
const LONG: usize = 4;

/// As in viewers, damaged data leaves the image as it is stored.
pub fn turn(exif: Option<&[u8]>) -> Turn {
    exif.and_then(orientation).map(Turn).unwrap_or_default()
}

fn orientation(exif: &[u8]) -> Option<u16> {
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let is_little_endian = tiff.starts_with(b"II");
    let number = |at: usize, length: usize| {
        let bytes = tiff.get(at..)?.get(..length)?.iter();
        let append = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
        Some(if is_little_endian { bytes.rfold(0, append) } else { bytes.fold(0, append) })
    };
    let directory = number(4, 4)?;
    let mut entries = (0..number(directory, 2)?).map(|index| directory + 2 + index * ENTRY_BYTES);
    let entry = entries.find(|&entry| number(entry, 2) == Some(ORIENTATION))?;
    number(entry + 8, if number(entry + 2, 2)? == LONG { 4 } else { 2 })?.try_into().ok()
}
