//! A smaller model with the same vocabulary, which reads the text in an engine of its own.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::MOST_GUESSES;
use crate::ErrorKind;
use crate::backend::FEW_ROWS;
use crate::engine::{DecodeOn, Engine, Inputs, Phase, Piece, Settings, Want, Weights};

/// Guesses gain little from more of the text.
const LONGEST_CONTEXT: usize = 2048;
/// Where it cannot read all of the text, it reads these first tokens, which attention leans on, and the end.
const KEPT_START: usize = 4;
/// It does not guess from less of the end than this.
const SHORTEST_END: usize = 24;

pub struct DraftModel {
    engine: Engine,
    /// The part of the text that it reads, and then its guesses.
    text: Inputs,
    /// Bytes of weights.
    pub read_per_guess: usize,
    /// Bytes that it can come to need, its weights included.
    pub memory: u64,
}

impl DraftModel {
    /// It runs where `settings` have the target decode.
    pub fn load(path: &Path, target: &Weights, settings: &Settings) -> Result<DraftModel> {
        let on_gpu = settings.gpu_layers.is_some_and(|layers| layers > 0) && settings.decode_on != Some(DecodeOn::Cpu);
        let gpu_layers = Some(if on_gpu { usize::MAX } else { 0 });
        let mut settings =
            Settings { gpu_layers, decode_on: None, qnn: None, sequences: None, batch: None, ..settings.clone() };
        settings.adapters.clear();
        let weights = Weights::open(&path.into(), &settings, &mut |_| {})?;
        check_vocabulary(&weights, target).with_context(|| path.display().to_string())?;
        let context = weights.model.trained_context.min(LONGEST_CONTEXT);
        settings.context = Some(context);
        let mut text = Inputs::default();
        text.reserve(context);
        let engine = Engine::new(&weights, &settings, &mut |_| {})?;
        Ok(DraftModel {
            memory: engine.least_memory() + weights.size(),
            engine,
            text,
            read_per_guess: weights.read_per_pass(),
        })
    }

    pub fn release(&mut self) {
        self.engine.release();
    }

    pub fn layers(&self) -> usize {
        self.engine.placement().layers - 1
    }

    pub fn share_threads(&mut self, target: &mut Engine) -> Result<()> {
        self.engine.share_threads(target)
    }

    /// Takes as much of `history` for its text as it can have by reading `affordable` tokens, if that is enough to
    /// guess from. The end of it began at `from` so far, and now begins where the result says.
    pub fn choose_text(&mut self, history: &[u32], from: usize, affordable: usize) -> Option<usize> {
        let room = self.engine.bounds().context.checked_sub(KEPT_START + MOST_GUESSES)?;
        if history.len() - from <= room && self.select(history, from) <= affordable {
            return Some(from);
        }
        // With half of its context left, it need not start again soon.
        let end = Some(affordable.min(room / 2).min(history.len())).filter(|&end| end >= SHORTEST_END)?;
        self.select(history, history.len() - end);
        Some(history.len() - end)
    }

    /// The tokens of its text that it has yet to evaluate, the last one always among them.
    pub fn unread(&self) -> usize {
        self.text.len() - self.engine.reach(0, self.shared())
    }

    /// As [`Engine::best_logits`], for the token after its text, to which it first adds its `last_guess`.
    pub fn logits(
        &mut self,
        last_guess: Option<u32>,
        vocab: usize,
        count: usize,
        also: impl IntoIterator<Item = u32>,
    ) -> Result<&mut [f32]> {
        if let Some(id) = last_guess {
            self.text.push(id);
        }
        let reached = self.engine.rewind(0, self.shared())?;
        let DraftModel { engine, text, .. } = self;
        if text.len() - reached > FEW_ROWS {
            engine.fill(0, text, text.len() - 1)?;
        }
        engine.forward(Phase::Decode, Want::Best, [Piece { slot: 0, inputs: text, end: text.len(), outputs: 1 }])?;
        if last_guess.is_none() {
            engine.snapshot(0, Phase::Decode)?;
        }
        engine.best_logits(0, vocab.min(engine.bounds().vocab), count, also)
    }

    /// Takes `history` for its text, but for the tokens between the start and `from`, and says how many it lacks.
    fn select(&mut self, history: &[u32], from: usize) -> usize {
        let vocab = self.engine.bounds().vocab as u32;
        self.text.truncate(0);
        for &id in history[..from.min(KEPT_START)].iter().chain(&history[from..]) {
            self.text.push(if id < vocab { id } else { 0 });
        }
        self.unread()
    }

    fn shared(&self) -> usize {
        self.engine.inputs(0).shared_prefix(&self.text).min(self.text.len() - 1)
    }
}

/// A family's sizes may differ in their padding and in a few added tokens.
fn check_vocabulary(draft: &Weights, target: &Weights) -> Result<()> {
    let [own, other] = [draft, target].map(|weights| weights.gguf.metadata.strings("tokenizer.ggml.tokens"));
    let own = own?.unwrap_or_default();
    let other = other?.unwrap_or_default();
    let same = own.iter().zip(&other).filter(|(own, other)| own == other).count();
    let fault =
        format!("it has another vocabulary, and cannot draft: only {same} of the model's {} tokens match", other.len());
    ensure!(100 * same >= 99 * other.len(), ErrorKind::InvalidSettings.error(fault));
    Ok(())
}
