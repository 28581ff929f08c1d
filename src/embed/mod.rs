//! From texts to vectors of length 1, whose dot product says how alike two texts are.

mod passage;
mod pool;

pub use passage::{Overflow, Passage, PassageReader};
pub(crate) use pool::normalise;

use anyhow::Context;

use crate::backend::Row;
use crate::engine::{Encoder, Placement, Settings, Weights};
use crate::error::Classify;
use crate::gguf::{Gguf, Source};
use crate::model::{Linear, Pooling};
use crate::{Error, ErrorKind, Setting, arch};

/// A loaded embedding model. It remembers nothing, and on the CPU a text's vector does not depend on the texts that
/// share its pass.
///
/// ```no_run
/// let mut embedder = pudu::Embedder::load("model.gguf", &pudu::Settings::default())?;
/// let vectors = embedder.embed(&["The ferry leaves at nine.", "When does the boat go?"])?;
/// let likeness: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
/// # anyhow::Ok(())
/// ```
pub struct Embedder {
    weights: Weights,
    encoder: Encoder,
    reader: PassageReader,
    pooling: Pooling,
    /// Texts share a pass up to so many tokens.
    batch: usize,
    notes: Vec<String>,
}

impl Embedder {
    /// Whether the file holds an embedding model, rather than one for a [`crate::Session`].
    pub fn suits(source: &Source) -> bool {
        Gguf::load(source, true, &mut |_| {}).is_ok_and(|gguf| arch::makes_embeddings(&gguf))
    }

    /// Opens a GGUF file, and prepares its layers where `settings` puts them. [`Settings::context`] is the most
    /// tokens in a text.
    pub fn load(source: impl Into<Source>, settings: &Settings) -> Result<Embedder, Error> {
        Embedder::load_with_progress(source, settings, |_| {})
    }

    /// As [`Embedder::load`]. `progress` gets a share that rises to 1.
    pub fn load_with_progress(
        source: impl Into<Source>,
        settings: &Settings,
        mut progress: impl FnMut(f32),
    ) -> Result<Embedder, Error> {
        let source = source.into();
        let mut read = 0.0;
        let mut weights = Weights::open(&source, settings, &mut |done| {
            read = done;
            progress(done);
        })?;
        if let Some(model) = std::sync::Arc::get_mut(&mut weights.model) {
            model.head = None;
        }
        let pooler = weights.model.pooler.as_ref();
        let pooling = settings.pooling.or(pooler.and_then(|pooler| pooler.pooling)).ok_or_else(|| {
            let cause = if pooler.is_some() { "the file names no pooling" } else { "this is no embedding model" };
            let fault = format!("{}: {cause}, so it does not say how a text's tokens make one vector", source.name());
            ErrorKind::InvalidModel.error(fault).see(&[Setting::Pooling])
        })?;
        let reader = PassageReader::new(&weights, settings).with_context(|| source.name());
        let reader = reader.kind(ErrorKind::InvalidModel)?;
        let two_way = pooler.is_some_and(|pooler| pooler.two_way);
        let mut prepare = |done: f32| progress(1.0 - (1.0 - read) * (1.0 - done));
        let encoder = Encoder::new(weights.model.clone(), settings, two_way, &mut prepare)?;
        let notes = [&weights.notes[..], encoder.notes()].concat();
        Ok(Embedder { batch: encoder.batch(), weights, encoder, reader, pooling, notes })
    }

    /// Where the layers run.
    pub fn placement(&self) -> Placement {
        let mut placement = self.encoder.placement();
        placement.context = self.reader.most_tokens();
        placement
    }

    /// What loading did otherwise than asked.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Tokenises texts. A clone can do so on another thread.
    pub fn reader(&self) -> &PassageReader {
        &self.reader
    }

    /// How many numbers a vector has.
    pub fn dimensions(&self) -> usize {
        self.dense().last().map_or(self.weights.model.width, |linear| linear.weight.rows())
    }

    /// A vector for each text. One that is too long is an error: [`PassageReader::read`] can cut it instead.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>, Error> {
        let passages = texts.iter().map(|text| self.reader.read(text.as_ref(), Overflow::Refuse));
        let passages: Vec<_> = passages.collect::<Result<_, _>>()?;
        let mut vectors = Vec::with_capacity(passages.len());
        while vectors.len() < passages.len() {
            vectors.append(&mut self.pass(&passages[vectors.len()..])?);
        }
        Ok(vectors)
    }

    /// Runs one pass: the first passage, and as many of the next as fit in a batch with it. Returns their vectors.
    pub fn pass<'a>(&mut self, passages: impl IntoIterator<Item = &'a Passage>) -> Result<Vec<Vec<f32>>, Error> {
        let mut lengths = Vec::new();
        let mut rows = Vec::new();
        for passage in passages {
            if !rows.is_empty() && rows.len() + passage.ids().len() > self.batch {
                break;
            }
            // Another model's reader may have made it.
            self.reader.check(passage.ids())?;
            lengths.push(passage.ids().len());
            rows.extend((0..).zip(passage.ids()).map(|(at, &id)| Row { token: Some(id), rotary: [at; 3] }));
        }
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let width = self.weights.model.width;
        // A change is looked for first, since reading a file that has shrunk would end the process.
        self.reader.check_unchanged()?;
        let normed = self.encoder.run(&lengths, &rows, &mut vec![0.0; rows.len() * width])?;
        let pooled = pool::pool(self.pooling, normed, &lengths, width);
        let mut vectors = self.dense().iter().fold(pooled, |vectors, linear| pool::project(linear, &vectors));
        self.reader.check_unchanged()?;
        vectors.iter_mut().try_for_each(|vector| pool::normalise(vector))?;
        Ok(vectors)
    }

    /// Gives back the scratch, the threads and a GPU's copy of the weights. The next pass makes them anew.
    pub fn release(&mut self) {
        self.encoder.release();
    }

    fn dense(&self) -> &[Linear] {
        self.weights.model.pooler.as_ref().map_or(&[], |pooler| &pooler.dense)
    }
}
