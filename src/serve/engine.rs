//! The thread that steps the models. It never waits for a client.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

use pudu::api::Reply;
use pudu::{Embedder, Generation, Session, Ticket};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::embeddings::{self, Texts};

/// At least one. Their passes take turns, so that their threads never compete.
pub struct Models {
    pub session: Option<Session>,
    pub embedder: Option<Embedder>,
}

/// A request that is ready to run, for a model that is there.
pub enum Job {
    Answer { choices: Vec<Generation>, reply: Box<Reply>, outputs: UnboundedSender<Output> },
    Embed(Texts),
}

pub enum Output {
    Chunk(Value),
    Over(Box<Reply>),
}

struct OpenJob {
    /// For each choice.
    tickets: Vec<Ticket>,
    reply: Box<Reply>,
    outputs: UnboundedSender<Output>,
}

/// Returns once no job is open and none can come.
pub fn run(Models { session, embedder }: &mut Models, arrivals: &Receiver<Job>) {
    let mut open: Vec<OpenJob> = Vec::new();
    let mut texts = VecDeque::new();
    loop {
        let awaited = if open.is_empty() && texts.is_empty() { arrivals.recv().ok() } else { None };
        for job in awaited.into_iter().chain(arrivals.try_iter()) {
            match job {
                Job::Answer { choices, reply, outputs } => {
                    let session = session.as_mut().expect("its service has read the request");
                    let tickets = choices.into_iter().map(|choice| session.submit(choice)).collect();
                    open.push(OpenJob { tickets, reply, outputs });
                }
                Job::Embed(job) => texts.push_back(job),
            }
        }
        if open.is_empty() && texts.is_empty() {
            return;
        }
        if let Some(embedder) = embedder {
            embeddings::step(embedder, &mut texts, !open.is_empty());
        }
        if let Some(session) = session.as_mut().filter(|_| !open.is_empty()) {
            step(session, &mut open);
        }
    }
}

fn step(session: &mut Session, open: &mut Vec<OpenJob>) {
    // A send fails once the client has left, and then its answers have been cancelled.
    session.step(|ticket, event| {
        let owner = open.iter_mut().find_map(|job| Some((job.tickets.binary_search(&ticket).ok()?, job)));
        let (choice, job) = owner.expect("a job is open until its last event");
        job.reply.accept(choice, event, |chunk| drop(job.outputs.send(Output::Chunk(chunk))));
    });
    for job in open.extract_if(.., |job| job.reply.is_over()) {
        drop(job.outputs.send(Output::Over(job.reply)));
    }
}
