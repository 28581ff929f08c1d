//! Reads the user's files.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Take};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pudu::text::{Lines, Message, Part, Role, decode_file};

use super::console::Exit;

/// Above any context, and it keeps an endless stream from filling the memory.
const LARGEST: u64 = 256 << 20;

/// A line that is not blank: its number from 1, and its text if that could be decoded.
pub type Line = (usize, Result<String>);

/// Fails once more than [`LARGEST`] bytes have come.
struct Limited(Take<Box<dyn Read + Send>>);

impl Read for Limited {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if self.0.limit() == 0 {
            return Err(io::Error::other(format!("longer than the limit of {} MiB", LARGEST >> 20)));
        }
        Ok(count)
    }
}

/// A file, or stdin for `None`.
fn open(path: Option<&Path>) -> Result<Limited> {
    let source: Box<dyn Read + Send> = match path {
        Some(path) => Box::new(File::open(path).with_context(|| path.display().to_string())?),
        None => Box::new(io::stdin()),
    };
    Ok(Limited(source.take(LARGEST + 1)))
}

/// The lines of a file, or of stdin for `-`, as they arrive. An error in place of a line is the last item.
pub fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Line>> + Send + use<>> {
    let path = Some(path).filter(|&path| path != "-");
    let name = name(path);
    let numbered = (1..).zip(Lines::new(BufReader::new(open(path)?)));
    Ok(numbered.filter_map(move |(number, line)| match line.with_context(|| name.clone()) {
        Ok(Ok(text)) if text.trim().is_empty() => None,
        line => Some(line.map(|text| (number, text.with_context(|| name.clone())))),
    }))
}

/// An image file, once it is seen to be one that can be read.
pub fn image(path: &Path) -> Result<Part> {
    let mut bytes = Vec::new();
    open(Some(path))?.read_to_end(&mut bytes).with_context(|| name(Some(path)))?;
    pudu::vision::check(&bytes).with_context(|| name(Some(path)))?;
    Ok(Part::Image(bytes.into()))
}

pub fn images(paths: &[PathBuf]) -> Result<Vec<Part>> {
    paths.iter().map(|path| image(path)).collect()
}

/// The images go before the text, as in the makers' examples.
pub fn question(mut images: Vec<Part>, text: String) -> Message {
    images.push(Part::Text(text));
    Message::new(Role::User, images)
}

/// The text exactly as it is. `-` is stdin too.
pub fn exact(path: Option<&Path>) -> Result<String> {
    let path = path.filter(|&path| path != "-");
    if path.is_none() && io::stdin().is_terminal() {
        return Err(Exit::Usage("no text: give -p TEXT or -f FILE, or pipe it in (`pudu chat` is interactive)").into());
    }
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes).with_context(|| name(path))?;
    decode_file(&bytes).with_context(|| name(path))
}

/// The text with Unix line ends, so that the editor that saved it makes no difference.
pub fn text(path: Option<&Path>) -> Result<String> {
    let text = exact(path)?;
    // Beside other line ends, a lone CR is a part of the text.
    Ok(text.replace(if text.contains('\n') { "\r\n" } else { "\r" }, "\n"))
}

/// As [`text`], less one closing newline.
pub fn prompt(path: Option<&Path>) -> Result<String> {
    let mut prompt = text(path)?;
    prompt.truncate(prompt.strip_suffix('\n').unwrap_or(&prompt).len());
    Ok(prompt)
}

/// A document, and then what is asked about it.
pub fn with_document(document: &str, question: &str) -> String {
    format!("{document}\n\n{question}")
}

fn name(path: Option<&Path>) -> String {
    path.map_or("stdin".into(), |path| path.display().to_string())
}
