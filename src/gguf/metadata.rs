//! A file's keys and values.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::quoted;
use super::value::{Item, Value};

/// Each getter gives `None` for an absent key, and an error that names the key for a value of another type.
/// Numbers of any width will do, and the getters of lists take a single value as a list of one.
#[derive(Clone, Default)]
pub struct Metadata {
    values: BTreeMap<String, Value>,
}

impl Metadata {
    /// Returns the value that the key had.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Option<Value> {
        self.values.insert(key.to_owned(), value.into())
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    /// In the order of the keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.values.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn string(&self, key: &str) -> Result<Option<&str>> {
        self.one(key, "a UTF-8 string", text)
    }

    pub fn uint(&self, key: &str) -> Result<Option<u64>> {
        self.one(key, "a whole number, not negative", integer)
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.one(key, "a number", float)
    }

    pub fn bool(&self, key: &str) -> Result<Option<bool>> {
        self.one(key, "true or false", |item| if let Item::Bool(flag) = item { Some(flag) } else { None })
    }

    pub fn strings(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.list(key, "a list of UTF-8 strings", text)
    }

    /// Flags count as 0 and 1.
    pub fn ints(&self, key: &str) -> Result<Option<Vec<i64>>> {
        self.list(key, "a list of whole numbers", |item| match item {
            Item::Bool(flag) => Some(flag.into()),
            item => integer(item),
        })
    }

    pub fn floats(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.list(key, "a list of numbers", float)
    }

    fn one<'a, T>(&'a self, key: &str, wanted: &str, convert: impl Fn(Item<'a>) -> Option<T>) -> Result<Option<T>> {
        ensure!(!self.get(key).is_some_and(Value::is_array), "metadata {key} must be {wanted}, not a list");
        Ok(self.list(key, wanted, convert)?.and_then(|mut list| list.pop()))
    }

    fn list<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        convert: impl Fn(Item<'a>) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let wrong = || format!("metadata {key} must be {wanted}, not {}", quoted(&value.to_string()));
        let items = value.items()?;
        let mut list = Vec::with_capacity(items.len());
        for item in items {
            list.push(convert(item?).with_context(wrong)?);
        }
        Ok(Some(list))
    }
}

fn text(item: Item<'_>) -> Option<&str> {
    if let Item::Text(bytes) = item { str::from_utf8(bytes).ok() } else { None }
}

fn integer<T: TryFrom<i128>>(item: Item) -> Option<T> {
    if let Item::Integer(number) = item { number.try_into().ok() } else { None }
}

fn float(item: Item) -> Option<f32> {
    match item {
        Item::Float(number) => Some(number as f32),
        Item::Integer(number) => Some(number as f32),
        _ => None,
    }
}
