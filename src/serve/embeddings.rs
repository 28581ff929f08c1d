//! Takes texts to the model's thread, where those of all clients share passes, and their vectors back.

use std::collections::VecDeque;
use std::sync::Arc;

use pudu::api::{EmbeddingQuery, Failure};
use pudu::{Embedder, Passage};
use tokio::sync::oneshot;

use super::engine::Job;
use super::response::Refusal;
use super::upload::Upload;
use super::{Server, answer};

/// While answers are under way, a pass stops taking texts after so many tokens, so that those hardly slow down.
const BESIDE_ANSWERS: usize = 64;

/// A request on the model's thread.
pub struct Texts {
    query: Arc<EmbeddingQuery>,
    vectors: Vec<Vec<f32>>,
    outcome: oneshot::Sender<Result<Vec<Vec<f32>>, pudu::Error>>,
}

impl Texts {
    fn left(&self) -> &[Passage] {
        &self.query.passages[self.vectors.len()..]
    }
}

pub async fn respond(server: Arc<Server>, upload: Upload) -> Result<String, Refusal> {
    let (outcome, vectors) = oneshot::channel();
    let (query, place) = answer::prepare(server.clone(), move |server, place| {
        let query = Arc::new(server.options.embeddings()?.read(upload.bytes())?);
        let texts = Texts { query: query.clone(), vectors: Vec::new(), outcome };
        server.jobs.send(Job::Embed(texts)).map_err(|_| Refusal::stopping())?;
        Ok((query, place))
    })
    .await?;
    let vectors = server.options.stop.or(vectors).await.and_then(Result::ok).ok_or_else(Refusal::stopping)?;
    let vectors = vectors.map_err(Failure::from)?;
    // Writing megabytes of numbers would hold up the other connections.
    answer::apart(server, move |server| {
        let _place = place;
        Ok(server.options.embeddings()?.reply(&query, vectors)?)
    })
    .await
}

/// Runs one pass. The requests take turns at going first, so a long one holds up no other.
pub fn step(embedder: &mut Embedder, open: &mut VecDeque<Texts>, beside_answers: bool) {
    open.retain(|texts| !texts.outcome.is_closed());
    let mut room = if beside_answers { BESIDE_ANSWERS } else { usize::MAX };
    let passages = open.iter().flat_map(Texts::left).take_while(|passage| {
        let had_room = room > 0;
        room = room.saturating_sub(passage.ids().len());
        had_room
    });
    let mut vectors = match embedder.pass(passages) {
        Ok(vectors) => vectors.into_iter(),
        // The others try again, and fail by themselves if it was not this one's doing.
        Err(error) => return drop(open.pop_front().map(|texts| texts.outcome.send(Err(error)))),
    };
    while vectors.len() > 0
        && let Some(mut texts) = open.pop_front()
    {
        let wanted = texts.left().len();
        texts.vectors.extend(vectors.by_ref().take(wanted));
        if texts.left().is_empty() {
            drop(texts.outcome.send(Ok(texts.vectors)));
        } else {
            open.push_back(texts);
        }
    }
}
