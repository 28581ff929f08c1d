//! A metadata value, kept as the file encodes it, so that opening a vocabulary allocates nothing.

use std::fmt;

use anyhow::{Context, Result, ensure};

use super::cursor::Cursor;
use super::limit;
use crate::mapping::Bytes;

/// The discriminant is the type's number in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl Kind {
    fn read(cursor: &mut Cursor) -> Result<Kind> {
        use Kind::*;
        let id = cursor.u32()?;
        let all = [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64];
        all.get(id as usize).copied().with_context(|| format!("the header is damaged: {id} is not a type of value"))
    }

    /// `None` where each value carries its own length.
    fn size(self) -> Option<usize> {
        match self {
            Kind::U8 | Kind::I8 | Kind::Bool => Some(1),
            Kind::U16 | Kind::I16 => Some(2),
            Kind::U32 | Kind::I32 | Kind::F32 => Some(4),
            Kind::U64 | Kind::I64 | Kind::F64 => Some(8),
            Kind::String | Kind::Array => None,
        }
    }

    /// Checks `count` values and moves past them.
    fn skip(self, count: usize, depth: usize, cursor: &mut Cursor) -> Result<()> {
        match self.size() {
            Some(size) => cursor.take(size * count).map(drop),
            None if self == Kind::String => (0..count).try_for_each(|_| cursor.string().map(drop)),
            None => (0..count).try_for_each(|_| {
                ensure!(depth < limit::NESTING, "arrays are nested deeper than the limit of {}", limit::NESTING);
                let (kind, len) = array_header(cursor)?;
                kind.skip(len, depth + 1, cursor)
            }),
        }
    }

    #[inline]
    fn item<'a>(self, cursor: &mut Cursor<'a>) -> Result<Item<'a>> {
        macro_rules! number {
            ($variant:ident, $type:ty) => {
                Item::$variant(<$type>::from_le_bytes(cursor.take(size_of::<$type>())?.try_into()?).into())
            };
        }
        Ok(match self {
            Kind::U8 => number!(Integer, u8),
            Kind::I8 => number!(Integer, i8),
            Kind::U16 => number!(Integer, u16),
            Kind::I16 => number!(Integer, i16),
            Kind::U32 => number!(Integer, u32),
            Kind::I32 => number!(Integer, i32),
            Kind::U64 => number!(Integer, u64),
            Kind::I64 => number!(Integer, i64),
            Kind::F32 => number!(Float, f32),
            Kind::F64 => number!(Float, f64),
            Kind::Bool => Item::Bool(cursor.take(1)? != [0]),
            Kind::String => Item::Text(cursor.string()?),
            Kind::Array => self.skip(1, 0, cursor).map(|()| Item::Array)?,
        })
    }
}

fn array_header(cursor: &mut Cursor) -> Result<(Kind, usize)> {
    Ok((Kind::read(cursor)?, cursor.count("an array's length", limit::ARRAY_ITEMS)?))
}

/// A value or one of its elements, with the widths of numbers forgotten.
#[derive(Clone, Copy)]
pub(super) enum Item<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(&'a [u8]),
    Array,
}

/// Made with `from` of a number, a `bool`, a string or a `Vec` of those, or collected from an iterator.
#[derive(Clone)]
pub struct Value {
    /// The type's number and then the value, whole and within the limits.
    encoded: Bytes,
}

impl Value {
    pub(super) fn read(file: &Bytes, cursor: &mut Cursor) -> Result<Value> {
        let start = cursor.position();
        Kind::read(cursor)?.skip(1, 0, cursor)?;
        Ok(Value { encoded: file.slice(start..cursor.position()).expect("the cursor is over this file") })
    }

    pub(super) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub fn is_array(&self) -> bool {
        self.encoded[0] == Kind::Array as u8
    }

    /// An array's elements, or else the one value.
    pub(super) fn items(&self) -> Result<impl ExactSizeIterator<Item = Result<Item<'_>>>> {
        let mut cursor = Cursor::new(&self.encoded);
        let (kind, len) = match Kind::read(&mut cursor)? {
            Kind::Array => array_header(&mut cursor)?,
            kind => (kind, 1),
        };
        Ok((0..len).map(move |_| kind.item(&mut cursor)))
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Value) -> bool {
        self.encoded() == other.encoded()
    }
}

/// A string in full and not escaped; an array as its first few elements and its length.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN: usize = 6;
        let items = self.items().map_err(|_| fmt::Error)?;
        let len = items.len();
        let shown = items.take(SHOWN).flatten().map(|item| match item {
            Item::Integer(number) => number.to_string(),
            Item::Float(number) => format!("{:?}", number as f32),
            Item::Bool(flag) => flag.to_string(),
            Item::Text(text) if self.is_array() => super::quoted(&String::from_utf8_lossy(text)),
            Item::Text(text) => String::from_utf8_lossy(text).into_owned(),
            Item::Array => "[...]".to_owned(),
        });
        let shown = shown.collect::<Vec<_>>().join(", ");
        match self.is_array() {
            true if len > SHOWN => write!(f, "[{shown}, ...] ({len} items)"),
            true => write!(f, "[{shown}]"),
            false => f.write_str(&shown),
        }
    }
}

pub(super) fn encode_string(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

macro_rules! conversions {
    ($($type:ty => $kind:ident),*; |$item:ident, $out:ident| $encode:expr) => {$(
        impl From<$type> for Value {
            fn from($item: $type) -> Value {
                let mut $out = (Kind::$kind as u32).to_le_bytes().to_vec();
                $encode;
                Value { encoded: $out.into() }
            }
        }

        impl FromIterator<$type> for Value {
            fn from_iter<I: IntoIterator<Item = $type>>(items: I) -> Value {
                let mut $out = [Kind::Array as u32, Kind::$kind as u32, 0, 0].map(u32::to_le_bytes).concat();
                let len = items.into_iter().map(|$item| $encode).count() as u64;
                $out[8..16].copy_from_slice(&len.to_le_bytes());
                Value { encoded: $out.into() }
            }
        }
    )*};
}

conversions!(u16 => U16, u32 => U32, i32 => I32, u64 => U64, f32 => F32; |item, out| out.extend(item.to_le_bytes()));
conversions!(bool => Bool; |item, out| out.push(item.into()));
conversions!(String => String; |item, out| encode_string(&item, &mut out));

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        text.to_owned().into()
    }
}

impl<'a> FromIterator<&'a str> for Value {
    fn from_iter<I: IntoIterator<Item = &'a str>>(items: I) -> Value {
        items.into_iter().map(str::to_owned).collect()
    }
}

impl<T> From<Vec<T>> for Value
where
    Value: FromIterator<T>,
{
    fn from(items: Vec<T>) -> Value {
        items.into_iter().collect()
    }
}
