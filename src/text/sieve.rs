//! Tells quickly that a string does not occur in a text, so that most of a vocabulary can be passed over.

/// The longest run of bytes that is recorded.
const RUN: usize = 8;

/// A Bloom filter of a text's short runs of bytes.
pub struct Sieve {
    bits: Vec<u64>,
    shift: u32,
}

impl Sieve {
    pub fn new<'a>(texts: impl Iterator<Item = &'a str> + Clone) -> Sieve {
        let len: usize = texts.clone().map(str::len).sum();
        let log_bits = (len.clamp(1 << 12, 1 << 20) * 16 * RUN).ilog2();
        let mut sieve = Sieve { bits: vec![0; 1 << (log_bits - 6)], shift: 64 - log_bits };
        for text in texts.map(str::as_bytes) {
            for start in 0..text.len() {
                let mut key = 1;
                for &byte in text[start..].iter().take(RUN) {
                    key = extend(key, byte);
                    let (word, bit) = sieve.place(key);
                    sieve.bits[word] |= bit;
                }
            }
        }
        sieve
    }

    /// Never false for a part of one of the texts, unless it is empty.
    pub fn may_contain(&self, part: &str) -> bool {
        !part.is_empty()
            && part.as_bytes().windows(part.len().min(RUN)).all(|run| {
                let (word, bit) = self.place(run.iter().fold(1, |key, &byte| extend(key, byte)));
                self.bits[word] & bit != 0
            })
    }

    fn place(&self, key: u64) -> (usize, u64) {
        let hash = (key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift;
        ((hash / 64) as usize, 1 << (hash % 64))
    }
}

fn extend(key: u64, byte: u8) -> u64 {
    key << 8 | u64::from(byte)
}
