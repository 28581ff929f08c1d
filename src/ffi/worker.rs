//! The thread that owns a session. It runs none of the app's code, so a callback may block, fail or call anything.

use std::sync::mpsc::{Receiver, Sender};

use super::answer::Update;
use super::status::{Fault, Status, contain};
use crate::api::{Query, Reply};
use crate::{Event, Generation, Session, Ticket};

/// How much of a prompt's progress stands for its images, if any have to be encoded.
const IMAGES_SHARE: f32 = 0.8;

pub enum Order {
    Start(Vec<Generation>, Box<Recipient>),
    Release,
    Stop,
}

/// Where the events of a request go.
pub struct Recipient {
    reply: Reply,
    updates: Sender<Result<Update, Fault>>,
    /// The shares of the images and of the tokens that are done.
    encoded: Option<f32>,
    read: f32,
    shown: f32,
}

/// A request under way, with a ticket for each of its choices.
type Job = (Vec<Ticket>, Box<Recipient>);

pub fn run(session: Session, orders: Receiver<Order>) {
    let mut jobs = Vec::new();
    let Err(panic) = contain(|| {
        serve(session, &orders, &mut jobs);
        Ok(())
    }) else {
        return;
    };
    let fault = Status::Failed.fault(format!("{}; load the model again", panic.message));
    for (_, recipient) in jobs {
        recipient.send(Err(fault.clone()));
    }
    for order in orders {
        match order {
            Order::Start(_, recipient) => recipient.send(Err(fault.clone())),
            Order::Release => {}
            Order::Stop => return,
        }
    }
}

fn serve(mut session: Session, orders: &Receiver<Order>, jobs: &mut Vec<Job>) {
    loop {
        let order = if jobs.is_empty() { Some(orders.recv().unwrap_or(Order::Stop)) } else { orders.try_recv().ok() };
        match order {
            Some(Order::Start(generations, recipient)) => {
                jobs.push((generations.into_iter().map(|generation| session.submit(generation)).collect(), recipient));
            }
            Some(Order::Release) => session.release(),
            Some(Order::Stop) => return,
            None => {
                session.step(|ticket, event| route(jobs, ticket, event));
                for (_, recipient) in jobs.extract_if(.., |(_, recipient)| recipient.reply.is_over()) {
                    recipient.send(recipient.reply.finish().map(Update::Response).map_err(Fault::from));
                }
            }
        }
    }
}

fn route(jobs: &mut [Job], ticket: Ticket, event: Event) {
    let owner =
        jobs.iter_mut().find_map(|(tickets, recipient)| Some((tickets.binary_search(&ticket).ok()?, recipient)));
    let (choice, recipient) = owner.expect("a job lasts until its last event");
    if choice == 0 {
        recipient.report_progress(&event);
    }
    let mut chunks = Vec::new();
    recipient.reply.accept(choice, event, |chunk| chunks.push(chunk));
    for chunk in chunks {
        recipient.send(Ok(Update::Chunk(chunk)));
    }
}

impl Recipient {
    pub fn new(query: &Query, updates: Sender<Result<Update, Fault>>) -> Box<Recipient> {
        Box::new(Recipient { reply: Reply::new(query), updates, encoded: None, read: 0.0, shown: 0.0 })
    }

    fn report_progress(&mut self, event: &Event) {
        let share = |done: usize, total: usize| done as f32 / total.max(1) as f32;
        match *event {
            Event::Encoding { done, total } => self.encoded = Some(share(done, total)),
            Event::Prefill { done, total } => self.read = share(done, total),
            _ => return,
        }
        let left = match self.encoded {
            Some(encoded) if self.read < 1.0 => {
                IMAGES_SHARE * (1.0 - encoded) + (1.0 - IMAGES_SHARE) * (1.0 - self.read)
            }
            _ => 1.0 - self.read,
        };
        self.shown = self.shown.max(1.0 - left);
        self.send(Ok(Update::Progress(self.shown)));
    }

    fn send(&self, update: Result<Update, Fault>) {
        // A caller that has left has cancelled its answer.
        let _ = self.updates.send(update);
    }
}

#[test]
fn a_panic_fails_the_answer_under_way_and_all_later_ones() {
    use std::sync::mpsc::channel;

    use crate::api::{Endpoint, Service};

    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/models/tiny/arch/llama.gguf");
    let mut session = Session::load(model, &crate::Settings::default()).unwrap();
    let service = Service::new("tiny", session.preparer().clone());
    let query = Query::read(&service, Endpoint::Completion, br#"{"prompt": "a"}"#).unwrap();
    // No job has this ticket.
    session.submit(query.prepare().unwrap().remove(0));
    let (orders, received) = channel();
    let start = || {
        let (updates, answer) = channel();
        let recipient = Recipient::new(&query, updates);
        orders.send(Order::Start(query.prepare().unwrap(), recipient)).unwrap();
        answer
    };
    let first = start();
    let worker = std::thread::spawn(|| run(session, received));
    let fault = first.iter().find_map(Result::err).unwrap();
    assert_eq!(fault.message, "a bug in pudu: a job lasts until its last event; load the model again");
    assert_eq!(start().iter().find_map(Result::err).unwrap().message, fault.message);
    orders.send(Order::Stop).unwrap();
    worker.join().unwrap();
}
