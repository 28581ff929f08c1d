//! Takes a request to the model's thread, and its answer back, whole or as server-sent events.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hyper::StatusCode;
use hyper::body::{Body, Bytes, Frame};
use pudu::Cancel;
use pudu::api::{Endpoint, Failure, Query, Reply};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::engine::{Job, Output};
use super::response::{self, Content, Refusal, Response};
use super::upload::Upload;
use super::{QUEUE, Server};

/// Chunks that have piled up go out together, up to about this many bytes.
const FRAME_BYTES: usize = 16 << 10;

/// The answers to one request. hyper drops it when the client leaves, which ends their work.
pub struct Answer {
    outputs: UnboundedReceiver<Output>,
    cancel: Cancel,
    stopped: Pin<Box<dyn Future<Output = ()> + Send>>,
    report: fn(&Failure),
    /// Held until the last chunk has left, so that the queue also bounds what slow readers pile up.
    places: Option<OwnedSemaphorePermit>,
    /// Images stay in memory with their answers, and so their body goes on counting.
    image_room: Option<OwnedSemaphorePermit>,
    is_over: bool,
}

pub async fn respond(server: Arc<Server>, endpoint: Endpoint, upload: Upload) -> Result<Response, Refusal> {
    let (sender, outputs) = unbounded_channel();
    let cancel = Cancel::default();
    let stopped = Box::pin(server.options.stop.clone().wait());
    let report = server.options.report;
    let mut answer =
        Answer { outputs, cancel: cancel.clone(), stopped, report, places: None, image_room: None, is_over: false };

    let (streams, places, image_room) = prepare(server, move |server, mut places| {
        let mut query = Query::read(server.options.answers()?, endpoint, upload.bytes())?;
        query.cancel = cancel;
        places.merge(take_places(server, query.choices() - 1)?);
        let job = Job::Answer { choices: query.prepare()?, reply: Box::new(Reply::new(&query)), outputs: sender };
        server.jobs.send(job).map_err(|_| Refusal::stopping())?;
        Ok((query.stream, places, query.has_image().then(|| upload.into_room())))
    })
    .await?;
    answer.places = Some(places);
    answer.image_room = image_room;
    if streams {
        let mut response = response::of("text/event-stream", Content::Events(answer));
        // Otherwise nginx holds the events back.
        response.headers_mut().insert("x-accel-buffering", response::constant("no"));
        return Ok(response);
    }
    let Output::Over(reply) = poll_fn(|context| answer.poll_output(context)).await? else {
        unreachable!("only a stream has chunks")
    };
    Ok(response::json(reply.finish()?.to_string()))
}

/// Runs `work` on a thread that may block, with a place in the queue, unless the client leaves before its turn.
pub async fn prepare<T: Send + 'static>(
    server: Arc<Server>,
    work: impl FnOnce(&Server, OwnedSemaphorePermit) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let place = take_places(&server, 1)?;
    apart(server, |server| work(server, place)).await
}

/// As [`prepare`], for a request that has its place.
pub async fn apart<T: Send + 'static>(
    server: Arc<Server>,
    work: impl FnOnce(&Server) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let stop = server.options.stop.clone();
    let (sender, outcome) = tokio::sync::oneshot::channel();
    tokio::task::spawn_blocking(move || {
        if !sender.is_closed() {
            drop(sender.send(work(&server)));
        }
    });
    let crashed = |_| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "preparing the request crashed");
    stop.or(outcome).await.ok_or_else(Refusal::stopping)?.map_err(crashed)?
}

fn take_places(server: &Server, count: usize) -> Result<OwnedSemaphorePermit, Refusal> {
    let full = |_| Refusal::busy(format!("the queue of {QUEUE} answers is full"));
    server.places.clone().try_acquire_many_owned(count as u32).map_err(full)
}

impl Answer {
    /// Nothing may follow an error or [`Output::Over`].
    fn poll_output(&mut self, context: &mut Context) -> Poll<Result<Output, Refusal>> {
        if self.stopped.as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(Refusal::stopping()));
        }
        self.outputs.poll_recv(context).map(|output| output.ok_or_else(Refusal::stopping))
    }

    /// The data of the next event. A stream that fails ends with an error object in place of `[DONE]`.
    fn poll_event(&mut self, context: &mut Context) -> Poll<String> {
        self.poll_output(context).map(|output| {
            self.is_over = !matches!(output, Ok(Output::Chunk(_)));
            let refusal = match output {
                Ok(Output::Chunk(chunk)) => return chunk.to_string(),
                Ok(Output::Over(reply)) => reply.failure().cloned().map(Refusal::from),
                Err(refusal) => Some(refusal),
            };
            refusal.map_or("[DONE]".into(), |refusal| refusal.into_json(self.report))
        })
    }
}

impl Body for Answer {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let mut events = String::new();
        while !self.is_over
            && events.len() < FRAME_BYTES
            && let Poll::Ready(data) = self.poll_event(context)
        {
            events.extend(["data: ", &data, "\n\n"]);
        }
        match events.is_empty() {
            false => Poll::Ready(Some(Ok(Frame::data(events.into())))),
            true if self.is_over => Poll::Ready(None),
            true => Poll::Pending,
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}
