//! Text from files and for terminals.

use anyhow::{Result, ensure};

/// UTF-8, or what a byte-order mark names. The mark is dropped.
pub fn decode_file(bytes: &[u8]) -> Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, "not valid {} text", encoding.name());
    Ok(text.into_owned())
}

/// Escapes what could move a terminal's cursor, break the line or reorder it.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_from_windows_read_like_clean_ones() {
        let text = "naïve 🦌\r\n";
        let units = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
        let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = units().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), format!("\u{feff}{text}").as_bytes(), &little, &big] {
            assert_eq!(decode_file(bytes).unwrap(), text);
        }
    }

    #[test]
    fn invalid_text_is_an_error() {
        assert_eq!(decode_file(b"caf\xe9").unwrap_err().to_string(), "not valid UTF-8 text");
        assert_eq!(decode_file(b"\xff\xfea\0b").unwrap_err().to_string(), "not valid UTF-16LE text");
    }

    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é\\\"中"), r#"a\u{1b}[2J\n\u{9b}\u{202e}é\"中"#);
    }
}
