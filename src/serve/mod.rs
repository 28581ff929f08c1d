//! The HTTP server: a front end on the library's public API. [`pudu::api`] reads and writes its JSON.
//!
//! The calling thread steps the model, one thread moves bytes, and two more prepare requests. All of them sleep while
//! there is no request.

mod access;
mod answer;
mod connection;
mod embeddings;
mod engine;
mod page;
mod response;
mod routes;
mod stop;
mod upload;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::StatusCode;
use pudu::api::{EmbeddingService, Failure, Service};
use tokio::sync::Semaphore;

pub use access::{Access, Origin};
pub use engine::Models;
use response::Refusal;
pub use stop::Stop;
use upload::BodyLimits;

/// Answers that may wait for a sequence.
const QUEUE: usize = 64;
/// Threads for JSON, templates, the tokenizer and grammars. With two, one slow request holds up no other.
const PREPARERS: usize = 2;

pub struct Options {
    /// One for each of the [`Models`].
    pub service: Option<Service>,
    pub embedding_service: Option<EmbeddingService>,
    pub access: Access,
    /// How long a client may take to send its headers, to send its body, or to make room for more of an answer.
    pub timeout: Duration,
    pub stop: Stop,
    /// Told of each failure that is not a request's fault.
    pub report: fn(&Failure),
}

impl Options {
    fn answers(&self) -> Result<&Service, Refusal> {
        let fault = "this server's model makes embeddings, and no text: see /v1/embeddings";
        self.service.as_ref().ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "not_supported", fault))
    }

    fn embeddings(&self) -> Result<&EmbeddingService, Refusal> {
        let fault = "this server has no embedding model: see --embedding-model";
        self.embedding_service.as_ref().ok_or_else(|| Refusal::new(StatusCode::NOT_IMPLEMENTED, "not_supported", fault))
    }
}

/// What all requests share.
struct Server {
    options: Options,
    jobs: mpsc::Sender<engine::Job>,
    /// One for each answer that may be prepared, waiting, running or on its way to the client.
    places: Arc<Semaphore>,
    /// Of a chat's body, and of all together.
    bodies: BodyLimits,
    /// One for each byte of the bodies that may be held.
    upload_room: Arc<Semaphore>,
}

/// Serves until [`Options::stop`] is set.
pub fn run(listener: TcpListener, mut models: Models, options: Options) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(PREPARERS).build().context("cannot start the server")?;
    listener.set_nonblocking(true)?;
    let listener = {
        let _context = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let (jobs, arrivals) = mpsc::channel();
    let sequences = models.session.as_ref().map_or(0, |session| session.placement().sequences);
    let places = Arc::new(Semaphore::new(sequences + QUEUE));
    let reads_images = options.service.as_ref().is_some_and(Service::reads_images);
    let bodies = if reads_images { BodyLimits::IMAGES } else { BodyLimits::TEXT };
    let server = Server { options, jobs, places, bodies, upload_room: Arc::new(Semaphore::new(bodies.all)) };
    let network = move || runtime.block_on(connection::accept_all(listener, Arc::new(server)));
    let network = std::thread::Builder::new().spawn(network).context("cannot start the server")?;
    engine::run(&mut models, &arrivals);
    network.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    Ok(())
}
