//! The JSON files of a checkpoint, with errors that name the file and the key.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::gguf::quoted;
use crate::text::decode_file;

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 10;

/// `None` if there is no such file.
pub fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => {
            let bytes = bytes.with_context(|| name.to_owned())?;
            refuse_pointer(&bytes).and_then(|()| decode_file(&bytes)).with_context(|| name.to_owned()).map(Some)
        }
    }
}

pub fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    read_text(folder, name)?.map(|text| serde_json::from_str(&text).with_context(|| name.to_owned())).transpose()
}

pub fn refuse_pointer(start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer; run `git lfs pull` in its folder"
    );
    Ok(())
}

/// A JSON object in which null counts as absent.
#[derive(Default)]
pub struct Config {
    name: String,
    values: Map<String, Value>,
}

impl Config {
    pub fn read(folder: &Path, name: &str) -> Result<Option<Config>> {
        Ok(read_json(folder, name)?.map(|values| Config { name: name.to_owned(), values }))
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.value(key).map(|value| T::deserialize(value).with_context(|| format!("{}: {key}", self.name))).transpose()
    }

    pub fn section(&self, key: &str) -> Result<Option<Config>> {
        Ok(self.get(key)?.map(|values| Config { name: format!("{}: {key}", self.name), values }))
    }

    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.get(key)?.or(default).with_context(|| format!("{} has no {key}", self.name))?;
        ensure!((1..=MAX_SIZE).contains(&size), "{}: {key} is {size}, outside 1 to {MAX_SIZE}", self.name);
        Ok(size)
    }

    pub fn layers(&self, key: &str) -> Result<usize> {
        let layers = self.size(key, None)?;
        ensure!(layers <= MAX_LAYERS, "{}: {key} is {layers}, over the limit of {MAX_LAYERS}", self.name);
        Ok(layers)
    }

    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let number = self.get(key)?.or(default).with_context(|| format!("{} has no {key}", self.name))?;
        ensure!(number > 0.0 && number.is_finite(), "{}: {key} is {number}, not a positive number", self.name);
        Ok(number)
    }

    /// Refuses a setting that the GGUF cannot express, unless it is absent or one of `allowed`.
    pub fn only(&self, key: &str, allowed: &[Value]) -> Result<()> {
        let Some(value) = self.value(key) else { return Ok(()) };
        let same = |other: &Value| value == other || value.is_number() && value.as_f64() == other.as_f64();
        let shown = || quoted(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        ensure!(allowed.iter().any(same), "{}: cannot convert a model whose {key} is {}", self.name, shown());
        Ok(())
    }
}
