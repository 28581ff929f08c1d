//! Puts what stands for each image where the template wrote its placeholder.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::error::{ErrorKind, Setting};
use crate::text::Tokenizer;
use crate::text::special::Fragment;

/// Among the ids, it marks where a block of embeddings goes.
pub const BLOCK: u32 = u32::MAX;

pub struct ImageText<'a> {
    /// The marker that the template writes for the image.
    pub placeholder: &'a str,
    /// What takes its place: the text before each block, and after the last.
    pub texts: &'a [String],
}

/// As [`Tokenizer::encode_guarded`]. A placeholder that a message spells is among the `typed`, and so stays text.
pub fn encode(tokenizer: &Tokenizer, text: &str, typed: &[usize], images: &[ImageText]) -> Result<Vec<u32>> {
    let Some(first) = images.first() else { return tokenizer.encode_guarded(text, typed, true) };
    let Tokenizer { vocabulary, specials, .. } = tokenizer;
    let fragments = specials.find(vocabulary, text, typed);
    let is_place = |fragment: &Fragment| matches!(*fragment, Fragment::Token(id) if vocabulary.is_marker(id) && vocabulary.text(id) == first.placeholder);
    let places = fragments.iter().filter(|fragment| is_place(fragment)).count();
    let fault = format!("the chat template writes {} for {places} of {} images", first.placeholder, images.len());
    ensure!(places == images.len(), ErrorKind::Template.error(fault).see(&[Setting::ChatTemplate]));

    let mut whole = Joined { tokenizer, text: String::new(), fragments: Vec::new() };
    let mut images = images.iter();
    for fragment in fragments {
        if !is_place(&fragment) {
            whole.push(text, fragment);
            continue;
        }
        for (index, text) in images.next().into_iter().flat_map(|image| image.texts).enumerate() {
            whole.fragments.extend((index > 0).then_some(Fragment::Token(BLOCK)));
            specials.find(vocabulary, text, &[]).into_iter().for_each(|fragment| whole.push(text, fragment));
        }
    }
    let fragments = whole.fragments.into_iter().flat_map(|fragment| match fragment {
        Fragment::Text(run) => plain_fragments(tokenizer, &whole.text, run),
        token => vec![token],
    });
    tokenizer.encode_fragments(&whole.text, fragments.collect(), true)
}

/// Finds the tokens that only spell text, such as Gemma's runs of line breaks.
fn plain_fragments(tokenizer: &Tokenizer, text: &str, run: Range<usize>) -> Vec<Fragment> {
    let everywhere = Vec::from_iter(0..run.len());
    let found = tokenizer.specials.find(&tokenizer.vocabulary, &text[run.clone()], &everywhere);
    let placed = |fragment| match fragment {
        Fragment::Text(part) => Fragment::Text(run.start + part.start..run.start + part.end),
        token => token,
    };
    found.into_iter().map(placed).collect()
}

/// Fragments of several texts. All between two markers becomes one run, since a token may span the joint.
struct Joined<'a> {
    tokenizer: &'a Tokenizer,
    text: String,
    fragments: Vec<Fragment>,
}

impl Joined<'_> {
    fn push(&mut self, source: &str, fragment: Fragment) {
        let start = self.text.len();
        self.text.push_str(match &fragment {
            Fragment::Text(range) => &source[range.clone()],
            Fragment::Token(id) => self.tokenizer.vocabulary.text(*id),
        });
        match (self.fragments.last_mut(), fragment) {
            (_, Fragment::Token(id)) if self.tokenizer.vocabulary.is_marker(id) => {
                self.fragments.push(Fragment::Token(id))
            }
            (Some(Fragment::Text(last)), _) => last.end = self.text.len(),
            _ => self.fragments.push(Fragment::Text(start..self.text.len())),
        }
    }
}
