//! A loaded model that any thread may use, and close, at any time.

use std::fs::File;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use serde_json::{Value, json};

use super::answer::{Answer, Stopper};
use super::embedder::SharedEmbedder;
use super::handles::{Handles, lock};
use super::settings::LoadSettings;
use super::status::{Fault, Status};
use super::worker::{self, Order, Recipient};
use crate::api::{Endpoint, Query, Service};
use crate::{Cancel, Embedder, Placement, Preparer, Session, Source};

static ENGINES: Handles<SharedEngine> = Handles::new();

pub struct SharedEngine {
    /// With its `summary` and the load's `notes`.
    pub placement: Value,
    model: Loaded,
    answers: Mutex<Vec<Weak<Stopper>>>,
}

#[allow(clippy::large_enum_variant)]
enum Loaded {
    Session(SharedSession),
    Embedder(SharedEmbedder),
}

/// A session on its thread.
struct SharedSession {
    service: Service,
    preparer: Preparer,
    orders: Sender<Order>,
    worker: Mutex<Option<JoinHandle<()>>>,
}

/// The descriptor stays the caller's. A negative `length` takes the rest of the file.
#[allow(unsafe_code)]
pub fn descriptor(fd: RawFd, offset: i64, length: i64) -> Result<Source, Fault> {
    let offset = offset.try_into().map_err(|_| Status::InvalidSettings.fault("a descriptor's offset is negative"))?;
    // SAFETY: the call takes any number, and fails unless that is an open descriptor.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(Status::Io.fault(format!("descriptor {fd}: {}", std::io::Error::last_os_error())));
    }
    // SAFETY: the copy is open, and has no other owner.
    let file = unsafe { File::from_raw_fd(copy) };
    Ok(Source::Descriptor { file, offset, length: length.try_into().ok() })
}

impl SharedEngine {
    /// Returns its handle.
    pub fn load(source: Source, settings: &[u8], progress: impl FnMut(f32)) -> Result<u64, Fault> {
        let settings = LoadSettings::read(settings)?;
        let name = match &source {
            Source::Path(path) => path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            _ => "model".into(),
        };
        let (placement, model) = if settings.pooling.is_some() || Embedder::suits(&source) {
            let embedder = Embedder::load_with_progress(source, &settings.for_session()?, progress)?;
            (describe(&embedder.placement(), embedder.notes()), Loaded::Embedder(SharedEmbedder::new(name, embedder)))
        } else {
            let mut session = Session::load_with_progress(source, &settings.for_session()?, progress)?;
            if let Some(template) = &settings.chat_template {
                session.set_chat_template(template)?;
            }
            (describe(&session.placement(), session.notes()), Loaded::Session(SharedSession::start(name, session)?))
        };
        Ok(ENGINES.insert(SharedEngine { placement, model, answers: Mutex::default() }))
    }

    pub fn get(handle: u64) -> Result<Arc<SharedEngine>, Fault> {
        ENGINES.get(handle).ok_or_else(|| Status::Closed.fault("the engine is closed"))
    }

    /// Cancels the answers, and waits until the model is gone.
    pub fn close(handle: u64) {
        let Some(engine) = ENGINES.remove(handle) else { return };
        engine.cancel();
        match &engine.model {
            Loaded::Session(session) => session.close(),
            Loaded::Embedder(embedder) => embedder.close(),
        }
    }

    /// Queues a request. `stream` counts in place of the request's own field.
    pub fn start(&self, endpoint: Endpoint, request: &[u8], stream: bool) -> Result<Answer, Fault> {
        let session = self.session()?;
        let mut query = Query::read(&session.service, endpoint, request)?;
        query.stream = stream;
        let stopper = Arc::new(Stopper::new(query.cancel.clone()));
        self.enlist(&stopper);
        let (updates, received) = channel();
        session.order(Order::Start(query.prepare()?, Recipient::new(&query, updates)));
        Ok(Answer { updates: Mutex::new(received), stopper })
    }

    /// The response to a request of `/v1/embeddings`.
    pub fn embed(&self, request: &[u8]) -> Result<String, Fault> {
        let Loaded::Embedder(embedder) = &self.model else {
            return Err(Status::InvalidRequest.fault("this is no embedding model, and it was loaded without a pooling"));
        };
        let cancel = Cancel::default();
        let stopper = Arc::new(Stopper::new(cancel.clone()));
        self.enlist(&stopper);
        embedder.embed(request, &cancel)
    }

    /// The length of the longest prompt in a request of either form.
    pub fn count_tokens(&self, request: &[u8]) -> Result<usize, Fault> {
        let json = request.strip_prefix("\u{feff}".as_bytes()).unwrap_or(request);
        if let Loaded::Embedder(embedder) = &self.model {
            return Ok(embedder.service.count_tokens(json)?);
        }
        let SharedSession { service, preparer, .. } = self.session()?;
        let has_prompt = serde_json::from_slice(json).is_ok_and(|fields: Value| !fields["prompt"].is_null());
        let query = Query::read(service, if has_prompt { Endpoint::Completion } else { Endpoint::Chat }, json)?;
        query.requests().try_fold(0, |longest, request| Ok(preparer.count_tokens(&request)?.max(longest)))
    }

    /// Cancels every answer that has been started.
    pub fn cancel(&self) {
        for stopper in lock(&self.answers).iter().filter_map(Weak::upgrade) {
            stopper.stop();
        }
    }

    /// Takes effect after the pass under way, and before any later request.
    pub fn release(&self) {
        match &self.model {
            Loaded::Session(session) => session.order(Order::Release),
            Loaded::Embedder(embedder) => embedder.release(),
        }
    }

    fn session(&self) -> Result<&SharedSession, Fault> {
        match &self.model {
            Loaded::Session(session) => Ok(session),
            Loaded::Embedder(_) => Err(Status::InvalidRequest.fault("this is an embedding model, which gives no text")),
        }
    }

    fn enlist(&self, stopper: &Arc<Stopper>) {
        let mut answers = lock(&self.answers);
        answers.retain(|answer| answer.strong_count() > 0);
        answers.push(Arc::downgrade(stopper));
    }
}

fn describe(placement: &Placement, notes: &[String]) -> Value {
    let mut described = json!(placement);
    described["summary"] = placement.to_string().into();
    described["notes"] = notes.into();
    described
}

impl SharedSession {
    fn start(name: String, session: Session) -> Result<SharedSession, Fault> {
        let preparer = session.preparer().clone();
        let (orders, received) = channel();
        let worker = std::thread::Builder::new().name("pudu-engine".into()).spawn(|| worker::run(session, received));
        let worker = worker.map_err(|cause| Status::Failed.fault(format!("cannot start a thread: {cause}")))?;
        let service = Service::new(name, preparer.clone());
        Ok(SharedSession { service, preparer, orders, worker: Mutex::new(Some(worker)) })
    }

    fn close(&self) {
        self.order(Order::Stop);
        if let Some(worker) = lock(&self.worker).take() {
            // It has told its answers of any panic.
            let _ = worker.join();
        }
    }

    fn order(&self, order: Order) {
        // If the engine has been closed meanwhile, the order is dropped, which an answer takes for a cancellation.
        let _ = self.orders.send(order);
    }
}
