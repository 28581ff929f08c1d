//! From a photo to embeddings that a language model reads.
//!
//! Put the bytes of a file in a message as [`crate::Part::Image`], and a [`crate::Session`] does the rest.
//! `docs/images.md` has the formats, the projectors and the limits.

mod encoder;
mod finder;
mod merger;
mod photo;
mod picture;
mod pixels;
mod plan;
mod positions;
mod projector;
mod resize;

pub(crate) use encoder::ImageEncoder;
pub(crate) use finder::Finder;
pub use finder::ProjectorSource;
pub(crate) use picture::Picture;

use crate::error::Classify;
use crate::{Error, ErrorKind};

/// The most tokens that an image becomes, unless [`crate::Settings::image_max_tokens`] says otherwise.
pub const DEFAULT_MAX_TOKENS: usize = 280;

/// Refuses a file that is no JPEG, PNG or WebP, is cut short, or has too many pixels. It decodes none of them.
pub fn check(file: &[u8]) -> Result<(), Error> {
    photo::Photo::open(file).map(drop).kind(ErrorKind::InvalidRequest)
}
