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
#[derive(Clone, Default)]
pub struct Config {
    name: String,
    values: Map<String, Value>,
}

impl Config {
    pub fn read(folder: &Path, name: &str) -> Result<Option<Config>> {
        Ok(read_json(folder, name)?.map(|values| Config { name: name.to_owned(), values }))
    }

    /// Fills in what the file leaves out. A null in the file stays one.
    pub fn with_defaults(&self, defaults: Value) -> Config {
        let mut values = if let Value::Object(defaults) = defaults { defaults } else { Map::new() };
        values.extend(self.values.clone());
        Config { name: self.name.clone(), values }
    }

    /// Takes from `outer` those of `keys` that are absent here.
    pub fn inheriting(mut self, outer: &Config, keys: &[&str]) -> Config {
        for &key in keys {
            if let Some(value) = outer.value(key).filter(|_| !self.has(key)) {
                self.values.insert(key.to_owned(), value.clone());
            }
        }
        self
    }

    /// Reads `other` in place of `key`, if that is absent.
    pub fn aliased(mut self, key: &str, other: &str) -> Config {
        if let Some(value) = self.value(other).filter(|_| !self.has(key)) {
            self.values.insert(key.to_owned(), value.clone());
        }
        self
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

    /// False if absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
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
