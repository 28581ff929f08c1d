//! OpenAI's JSON, to and from requests and answers. It knows no transport, so a front end only moves JSON.
//!
//! ```no_run
//! use pudu::api::{Endpoint, Query, Reply, Service};
//!
//! let mut session = pudu::Session::load("model.gguf", &pudu::Settings::default())?;
//! let service = Service::new("model", session.preparer().clone());
//! let json = br#"{"messages": [{"role": "user", "content": "Hello"}], "stream": true}"#;
//! let query = Query::read(&service, Endpoint::Chat, json)?;
//!
//! let tickets: Vec<_> = query.prepare()?.into_iter().map(|answer| session.submit(answer)).collect();
//! let mut reply = Reply::new(&query);
//! while session.pending() > 0 {
//!     session.step(|ticket, event| {
//!         let choice = tickets.binary_search(&ticket).expect("nothing else was submitted");
//!         reply.accept(choice, event, |chunk| println!("{chunk}"));
//!     });
//! }
//! println!("{}", reply.finish()?);
//! # anyhow::Ok(())
//! ```

mod chat;
mod embeddings;
mod failure;
mod fields;
mod logprobs;
mod options;
mod query;
mod reply;
mod service;
mod unsupported;
mod usage;

pub use embeddings::{EmbeddingQuery, EmbeddingService};
pub use failure::Failure;
pub use query::{Endpoint, Query};
pub use reply::Reply;
pub use service::Service;
