//! `scripts/photo_cases.py` writes the files, and what Pillow and torchvision make of them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::lines::Lines;
use super::*;
use crate::vision::resize::{Filter, resize};

#[derive(serde::Deserialize)]
struct Case {
    name: String,
    size: [usize; 2],
    filter: Option<String>,
    file: String,
    rgb: String,
}

fn cases() -> impl Iterator<Item = (Case, Vec<u8>)> {
    include_str!("../../../tests/data/photos.jsonl").lines().map(|line| {
        let case: Case = serde_json::from_str(line).unwrap();
        let file = BASE64_STANDARD.decode(&case.file).unwrap();
        (case, file)
    })
}

fn file(name: &str) -> Vec<u8> {
    cases().find(|(case, _)| case.name == name).unwrap().1
}

fn refusal(file: &[u8]) -> String {
    let error = crate::vision::check(file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidRequest, "{error}");
    error.to_string()
}

#[test]
fn every_kind_of_file_gives_the_pixels_that_the_makers_processors_see() {
    for (case, file) in cases() {
        let size = Size { width: case.size[0], height: case.size[1] };
        let photo = Photo::open(&file).expect(&case.name);
        let mut pixels = photo.decode().expect(&case.name);
        assert_eq!(pixels.size, photo.size());
        if let Some(filter) = &case.filter {
            pixels = resize(&pixels, size, Filter::named(filter).unwrap());
        }
        assert_eq!(pixels.size, size, "{}", case.name);
        let got = size.places().flat_map(|(x, y)| pixels.at(x, y));
        let worst = got.zip(BASE64_STANDARD.decode(&case.rgb).unwrap()).map(|(got, want)| got.abs_diff(want)).max();
        // Decoders may round a lossy format otherwise.
        let allowed = if case.name.starts_with("png") { 0 } else { 2 };
        assert!(worst <= Some(allowed), "{}: off by {worst:?}", case.name);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_before_it_is_decoded() {
    for name in ["jpeg", "jpeg, progressive", "png, palette", "webp"] {
        let file = file(name);
        // A PNG's last four bytes only sum an empty chunk.
        for length in 12..file.len() - if name.starts_with("png") { 4 } else { 0 } {
            assert!(refusal(&file[..length]).ends_with(CUT_SHORT), "{name} at {length}");
        }
    }
    // The end of a thumbnail is not the image's.
    let jpeg = file("jpeg");
    let with_thumbnail = [&jpeg[..2], b"\xff\xe2\0\x06\xff\xd8\xff\xd9", &jpeg[2..]].concat();
    Photo::open(&with_thumbnail).unwrap();
    assert!(refusal(&with_thumbnail[..with_thumbnail.len() - 9]).ends_with(CUT_SHORT));
}

#[test]
fn a_panorama_needs_no_end_and_the_first_exif_segment_counts() {
    let corner = |file: &[u8]| {
        let pixels = Photo::open(file).unwrap().decode().unwrap();
        (pixels.size, pixels.at(pixels.size.width - 1, pixels.size.height - 1))
    };
    let jpeg = file("jpeg");
    let panorama =
        [&jpeg[..jpeg.len() - 2], b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data\xff\xe1\xff\xc4SEFH\0\0\0\0SEFT"].concat();
    assert_eq!(corner(&panorama), corner(&jpeg));

    let turned = file("jpeg, with a video after it");
    let tables = turned.windows(2).position(|marker| marker == [0xff, 0xdb]).unwrap();
    let twice = [&turned[..tables], b"\xff\xe1\0\x12Exif\0\0II*\0\x08\0\0\0\0\0", &turned[tables..]].concat();
    assert_eq!(corner(&twice), corner(&turned));
}

#[test]
fn damage_gives_an_image_or_an_error() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (_, whole) in cases() {
        for _ in 0..40 {
            let mut file = whole.clone();
            file[rng.usize(..whole.len())] = rng.u8(..);
            let outcome = Photo::open(&file).and_then(|photo| photo.decode());
            assert!(outcome.err().is_none_or(|fault| !fault.to_string().contains('\n')));
        }
    }
}

#[test]
fn other_formats_and_too_many_pixels_are_named() {
    assert!(refusal(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic").starts_with("the image is HEIC"));
    assert!(refusal(b"\0\0\0\x1cftypavif").starts_with("the image is AVIF"));
    assert!(refusal(b"<!doctype html>").starts_with("this is not a JPEG"));
    assert_eq!(refusal(b""), "the image is empty");

    let sized = |width: u16, height: u16| {
        let mut file = file("jpeg");
        let frame = file.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
        file[frame + 5..][..4].copy_from_slice([height.to_be_bytes(), width.to_be_bytes()].as_flattened());
        file
    };
    Photo::open(&sized(16_384, 12_288)).unwrap();
    assert!(refusal(&sized(16_385, 12_288)).ends_with("over the limit of 200 megapixels"));
}

#[test]
fn a_huge_image_is_averaged_to_its_last_line_and_column() {
    let mut lines = Lines::new(Size::square(3), 2, 1);
    lines.extend(&[0, 10, 50, 20, 30, 70, 100, 200, 255]);
    assert_eq!(lines.finish(), [[15; 3], [60; 3], [150; 3], [255; 3]].concat());

    let size = Size { width: 19, height: 9 };
    for (format, name) in [(jpeg::FORMAT, "jpeg"), (jpeg::FORMAT, "jpeg, cmyk"), (png::FORMAT, "png, alpha")] {
        let mean = |factor: usize| {
            let bytes = (format.decode)(&file(name), size, factor).unwrap();
            assert_eq!(bytes.len(), 3 * size.map(|side| side.div_ceil(factor)).area());
            bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>() / bytes.len()
        };
        assert!([2, 4].iter().all(|&factor| mean(factor).abs_diff(mean(1)) < 12), "{name}");
    }
}
