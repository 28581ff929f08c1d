//! Tokens can end in the middle of a character; what is printed must not.

use encoding_rs::{Decoder, UTF_8};

/// Holds back an unfinished character. Invalid bytes become U+FFFD.
pub struct Utf8Stream {
    decoder: Decoder,
    text: String,
}

impl Default for Utf8Stream {
    fn default() -> Utf8Stream {
        Utf8Stream { decoder: UTF_8.new_decoder_without_bom_handling(), text: String::with_capacity(1024) }
    }
}

impl Utf8Stream {
    /// The characters that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.decode(bytes, false);
        &self.text
    }

    /// What was held back. The stream can then be used again.
    pub fn finish(&mut self) -> &str {
        self.decode(&[], true);
        self.decoder = UTF_8.new_decoder_without_bom_handling();
        &self.text
    }

    fn decode(&mut self, bytes: &[u8], last: bool) {
        self.text.clear();
        self.text.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).expect("a token is short"));
        // With that much room the decoder takes every byte.
        let _ = self.decoder.decode_to_string(bytes, &mut self.text, last);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_comes_out_with_its_last_byte() {
        let mut stream = Utf8Stream::default();
        assert_eq!(stream.push(b"a\xf0\x9f"), "a");
        assert_eq!(stream.push(b"\xa6"), "");
        assert_eq!(stream.push(b"\x8cb\xe4"), "🦌b");
        assert_eq!(stream.finish(), "\u{fffd}");
    }

    #[test]
    fn random_splits_give_the_text_of_the_whole() {
        let whole = ["a", " ", "é", "中", "🦌", "\u{feff}", "\0"].map(str::as_bytes);
        let broken: [&[u8]; 5] = [b"\xff", b"\x80", b"\xe4\xb8", b"\xf0\x9f", b"\xed\xa0\x80"];
        let parts = [&whole[..], &broken].concat();
        let mut random = fastrand::Rng::with_seed(1);
        let mut stream = Utf8Stream::default();
        for case in 0..2000 {
            let choices = if case % 2 == 0 { whole.len() } else { parts.len() };
            let bytes: Vec<u8> =
                (0..random.usize(..30)).flat_map(|_| parts[random.usize(..choices)]).copied().collect();
            let (mut text, mut rest) = (String::new(), &bytes[..]);
            while !rest.is_empty() {
                text += stream.push(rest.split_off(..random.usize(..=rest.len().min(6))).unwrap());
            }
            text += stream.finish();
            assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }
}
