//! Reads a request's body, within limits of size, memory and time.

use std::future::poll_fn;
use std::pin::Pin;

use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use hyper::header::CONNECTION;
use tokio::sync::OwnedSemaphorePermit;

use super::Server;
use super::response::Refusal;

/// In bytes.
#[derive(Clone, Copy)]
pub struct BodyLimits {
    pub one: usize,
    pub all: usize,
}

impl BodyLimits {
    pub const TEXT: BodyLimits = BodyLimits { one: 8 << 20, all: 64 << 20 };
    /// A chat sends all its photos again with each turn, in base64.
    pub const IMAGES: BodyLimits = BodyLimits { one: 48 << 20, all: 144 << 20 };
}

pub struct Upload {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl Upload {
    pub async fn read(server: &Server, body: Incoming, most_bytes: usize) -> Result<Upload, Refusal> {
        let timed = tokio::time::timeout(server.options.timeout, collect(server, body, most_bytes));
        let outcome = server.options.stop.or(timed).await.ok_or_else(Refusal::stopping)?;
        outcome.map_err(|_| Refusal::too_slow("body").with_header(CONNECTION, "close"))?
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Frees the bytes, but goes on counting them.
    pub fn into_room(self) -> OwnedSemaphorePermit {
        self.room
    }
}

async fn collect(server: &Server, mut body: Incoming, most_bytes: usize) -> Result<Upload, Refusal> {
    let take_room = |bytes: usize| {
        let room = server.upload_room.clone().try_acquire_many_owned(bytes as u32);
        room.map_err(|_| Refusal::busy(format!("the server holds {} MiB of requests", server.bodies.all >> 20)))
    };
    let mut upload = Upload { bytes: Vec::new(), room: take_room(0)? };
    // The hint is what Content-Length still promises, so a body that is too large is refused before it is sent.
    while (upload.bytes.len() as u64).saturating_add(body.size_hint().lower()) <= most_bytes as u64 {
        let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await else { return Ok(upload) };
        let frame = frame.map_err(|fault| Refusal::new(StatusCode::BAD_REQUEST, "broken_body", fault))?;
        if let Some(data) = frame.data_ref() {
            upload.room.merge(take_room(data.len())?);
            upload.bytes.extend_from_slice(data);
        }
    }
    let message = format!("the body is larger than {} MiB", most_bytes >> 20);
    Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message).with_header(CONNECTION, "close"))
}
