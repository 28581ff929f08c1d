//! The `tojson` filter of `transformers`, which is Python's `json.dumps` and escapes no HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::jinja::fault;

const MAX_DEPTH: usize = 100;

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(width) if width.is_number() => Some(" ".repeat(usize::from(u8::try_from(width)?))),
        text => text.map(|text| text.to_string()),
    };
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| fault("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut writer = Writer { state, indent, comma, colon, ascii, sort, json: String::new() };
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct Writer<'a> {
    state: &'a State<'a, 'a>,
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sort: bool,
    json: String,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = match value.kind() {
            ValueKind::None => return self.push("null"),
            ValueKind::Bool => return self.push(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => return self.push(&value.to_string()),
            ValueKind::String => return self.string(value),
            ValueKind::Seq | ValueKind::Iterable if depth < MAX_DEPTH => false,
            ValueKind::Map if depth < MAX_DEPTH => true,
            kind => return Err(fault(format!("tojson cannot write this {kind} value"))),
        };
        let items = value.try_iter()?.map(|item| self.state.consume_fuel(1).map(|()| item));
        let mut items = items.collect::<Result<Vec<_>, _>>()?;
        if is_map && self.sort {
            items.sort();
        }
        self.push(if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.push(&self.comma.clone())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(item)?;
                self.push(&self.colon.clone())?;
            }
            self.value(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }

    fn string(&mut self, value: &Value) -> Result<(), Error> {
        let quoted = serde_json::Value::from(value.to_string()).to_string();
        if !self.ascii {
            return self.push(&quoted);
        }
        quoted.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => self.push(char::from(byte).encode_utf8(&mut [0])),
            _ => self.push(&format!("\\u{unit:04x}")),
        })
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent.clone() else { return Ok(()) };
        self.push("\n")?;
        (0..depth).try_for_each(|_| self.push(&indent))
    }

    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(((self.json.len() % 16 + text.len()) / 16) as u64)?;
        self.json.push_str(text);
        Ok(())
    }
}
