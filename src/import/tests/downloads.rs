use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::checkpoint::{Files, Source, WIDTH};
use super::server::{REPOSITORY, Reply, Request, Server, honest};
use super::{Tasks, assert_fails};
use crate::gguf::{Gguf, Metadata, Writer};
use crate::import::FileType;
use crate::import::hub::Hub;
use crate::import::{default_type, files_under, resolve_with};
use crate::quant::Type;

pub const NAME: &str = "my model #1-Q4_0.gguf";

pub fn content() -> Vec<u8> {
    model_of("llama", 10_000)
}

/// A header that names this architecture, and filler up to `size`.
pub fn model_of(architecture: &str, size: usize) -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture);
    metadata.set("general.description", "long".repeat(size / 8).as_str());
    let header = Writer::new(Vec::new(), &metadata, &[]).unwrap().finish().unwrap();
    header.into_iter().chain((0..).map(|at| (at % 253) as u8)).take(size).collect()
}

pub fn files(names: &[&str]) -> Files {
    names.iter().map(|&name| (name.to_owned(), content())).collect()
}

pub struct Client {
    pub server: Server,
    pub cache: tempfile::TempDir,
    pub token: Option<String>,
    pub standard_cache: Option<PathBuf>,
}

impl Client {
    /// `spoil` is given each request for a file, and the honest reply.
    pub fn of(files: Files, mut spoil: impl FnMut(&Request, &mut Reply) + Send + 'static) -> Client {
        Client::new(Server::new(move |request| {
            let mut reply = honest(&files, request);
            if request.file().is_some() {
                spoil(request, &mut reply);
            }
            reply
        }))
    }

    pub fn new(server: Server) -> Client {
        Client { server, cache: tempfile::tempdir().unwrap(), token: None, standard_cache: None }
    }

    pub fn resolve_with(&self, spec: &str, tasks: &mut Tasks) -> Result<PathBuf> {
        let mut hub = Hub::new(&self.server.url, self.token.clone(), Duration::ZERO);
        hub.standard_cache = self.standard_cache.clone();
        resolve_with(&hub, self.cache.path(), spec, tasks)
    }

    pub fn resolve(&self, suffix: &str) -> Result<PathBuf> {
        self.resolve_with(&format!("{REPOSITORY}{suffix}"), &mut Tasks::default())
    }

    pub fn assert_whole(&self) {
        assert!(fs::read(self.resolve("").unwrap()).unwrap() == content());
    }

    /// The offset of each request for a file since the last call.
    pub fn offsets(&self) -> Vec<usize> {
        self.server.requests().iter().filter(|request| request.file().is_some()).map(|request| request.from).collect()
    }

    pub fn cached(&self, extension: &str) -> Vec<PathBuf> {
        files_under(self.cache.path())
            .into_iter()
            .filter(|path| path.extension().is_some_and(|end| end == extension))
            .collect()
    }
}

#[test]
fn a_model_on_a_later_page_is_downloaded_once() {
    let client =
        Client::of(files(&["a-Q8_0.gguf", "b-F16.gguf", "mmproj-Q4_0.gguf", "model.safetensors", NAME]), |_, _| {});
    let mut tasks = Tasks::default();
    let path = client.resolve_with(REPOSITORY, &mut tasks).unwrap();
    assert_eq!(tasks.0, [(format!("downloading {NAME}"), 10_000, 10_000)]);
    assert_eq!(client.server.requests().len(), 4);
    assert_eq!([client.resolve("").unwrap(), client.resolve(":q4_0").unwrap()], [&*path; 2]);
    assert!(client.server.requests().is_empty());

    fs::write(&path, "cut").unwrap();
    client.assert_whole();
    assert_fails(client.resolve(":Q3_K_M"), "only a-Q8_0.gguf, b-F16.gguf");
}

#[test]
fn every_part_of_a_split_model_is_downloaded() {
    let parts = ["Q4_0/m-00001-of-00002.gguf", "Q4_0/m-00002-of-00002.gguf"];
    let client = Client::of(files(&parts), |_, _| {});
    assert!(client.resolve("").unwrap().ends_with(parts[0]));
    assert_eq!(client.cached("gguf").len(), 2);
    assert_fails(Client::of(files(&parts[..1]), |_, _| {}).resolve(""), parts[1]);
}

#[test]
fn dropped_connections_are_resumed_for_as_long_as_they_advance() {
    let client = Client::of(files(&[NAME]), |_, reply| reply.sent = 1000);
    client.assert_whole();
    assert_eq!(client.offsets(), Vec::from_iter((0..10_000).step_by(1000)));
}

/// A first run has got 4,000 bytes and given up; the server is now well.
fn interrupted() -> Client {
    let well = Arc::new(AtomicBool::new(false));
    let is_well = well.clone();
    let client = Client::of(files(&[NAME]), move |request, reply| {
        if !is_well.load(SeqCst) {
            reply.sent = 4000 - request.from;
        }
    });
    assert_fails(client.resolve(""), "broke off at 4000 of 10000 bytes");
    assert!(client.cached("gguf").is_empty());
    client.server.requests();
    well.store(true, SeqCst);
    client
}

#[test]
fn a_later_run_resumes() {
    let client = interrupted();
    client.assert_whole();
    assert_eq!(client.offsets(), [4000]);
}

#[test]
fn a_damaged_partial_file_is_downloaded_again() {
    for (damaged, offsets) in [(4000, &[4000, 0][..]), (10_000, &[0]), (20_000, &[0])] {
        let client = interrupted();
        fs::write(&client.cached("partial")[0], vec![0; damaged]).unwrap();
        client.assert_whole();
        assert_eq!(client.offsets(), offsets);
    }
}

#[test]
fn a_server_that_ignores_ranges_starts_the_file_again() {
    let client = Client::of(files(&[NAME]), |request, reply| match request.from {
        0 => reply.sent = 4000,
        _ => *reply = Reply::new(200, String::new(), &content()),
    });
    client.assert_whole();
    let never_finishes =
        |_: &Request, reply: &mut Reply| *reply = Reply { sent: 4000, ..Reply::new(200, String::new(), &content()) };
    assert_fails(Client::of(files(&[NAME]), never_finishes).resolve(""), "broke off");
}

#[test]
fn a_wrong_size_or_checksum_leaves_no_file() {
    let flip = |_: &Request, reply: &mut Reply| *reply.body.last_mut().unwrap() ^= 1;
    for (client, phrase) in [
        (Client::of(files(&[NAME]), flip), "checksum"),
        (Client::of(Source::llama(WIDTH).files(), flip), "config.json: the download is damaged"),
        (Client::of(files(&[NAME]), |_, reply| reply.body.push(0)), "more than the 10000 bytes"),
    ] {
        assert_fails(client.resolve(""), phrase);
        assert!(client.cached("gguf").is_empty() && client.cached("partial").is_empty());
    }
}

#[test]
fn the_token_follows_no_redirect_or_link_to_another_server() {
    let listed = files(&["a.json", "b.json", NAME]);
    let served = listed.clone();
    let other = Server::new(move |request| honest(&served, request));
    let elsewhere = other.url.clone();
    let home = Server::new(move |request| match request.file() {
        Some(_) if request.target.starts_with("/moved") => {
            Reply::new(302, format!("location: {elsewhere}{}", request.target), b"")
        }
        Some(_) => Reply::new(307, format!("location: /moved{}", request.target), b""),
        None => {
            let reply = honest(&listed, request);
            Reply { header: reply.header.replace('<', &format!("<{elsewhere}")), ..reply }
        }
    });
    let client = Client { token: Some("secret".into()), ..Client::new(home) };
    client.assert_whole();
    let tokens = |server: &Server| Vec::from_iter(server.requests().into_iter().map(|request| request.authorization));
    assert_eq!(tokens(&client.server), vec![Some("Bearer secret".to_owned()); 3]);
    assert_eq!(tokens(&other), [None, None]);
}

#[test]
fn refusals_name_the_cause_and_only_passing_ones_are_retried() {
    for (status, header, phrase, tries) in [
        (401, "", "needs HF_TOKEN", 1),
        (404, "", "no such repository", 1),
        (416, "", "shorter than its listing", 1),
        (429, "", "429 Too Many Requests", 5),
        (429, "retry-after: 900", "in 900 s", 1),
        (429, r#"ratelimit: "pages";r=5;t=999, "api";r=0;t=800"#, "in 800 s", 1),
        (302, "location: again", "redirects more than", 10),
        (200, "", "not a listing", 1),
    ] {
        let client = Client::new(Server::new(move |_| Reply::new(status, header.into(), b"<html>")));
        assert_fails(client.resolve(""), phrase);
        assert_eq!(client.server.requests().len(), tries, "{status}");
    }
    let mut busy = [429, 503].into_iter();
    Client::of(files(&[NAME]), move |_, reply| reply.status = busy.next().unwrap_or(200)).assert_whole();
}

#[test]
fn no_name_leads_out_of_the_cache() {
    let outside = tempfile::tempdir().unwrap();
    for name in ["../../../../m-Q4_0.gguf", outside.path().join("m-Q4_0.gguf").to_str().unwrap(), "\x1b[2J-Q4_0.gguf"] {
        let client = Client::of(files(&[name]), |_, _| {});
        assert_fails(client.resolve(""), "not a safe file name");
        assert!(client.offsets().is_empty());
    }
    let mut sharded = Source { shards: 2, ..Source::llama(WIDTH) }.files();
    sharded.insert(
        "model.safetensors.index.json".into(),
        json!({"weight_map": {"a": "../a.safetensors"}}).to_string().into(),
    );
    let client = Client::of(sharded, |_, _| {});
    assert_fails(client.resolve(""), "not a safe file name");
    for spec in ["../model", "owner/..", "/model", "a/b/c", ""] {
        assert_fails(client.resolve_with(spec, &mut Tasks::default()), "OWNER/MODEL");
    }
}

#[test]
fn safetensors_are_converted_and_then_need_no_network() {
    let mut files = Source { shards: 2, ..Source::llama(WIDTH) }.files();
    files.insert("consolidated.safetensors".into(), content());
    let client = Client::of(files, |_, _| {});
    let kind = |suffix| {
        Gguf::open(&client.resolve(suffix).unwrap(), true).unwrap().tensor("blk.0.ffn_up.weight").unwrap().kind
    };
    assert_eq!(kind(":f16"), Type::F16);
    assert_eq!([kind(""), kind(":Q4_0"), kind(":Q4_K_M")], [Type::Q8_0, Type::Q4_0, Type::Q5_0]);
    assert!(client.cached("safetensors").is_empty());
    assert!(client.cached("json").iter().all(|path| path.ends_with("listing.json")));
    client.server.requests();
    assert_eq!([kind(""), kind(":q8_0"), kind(":F16")], [Type::Q8_0, Type::Q8_0, Type::F16]);
    assert!(client.server.requests().is_empty());
    assert_eq!([499_999_999, 500_000_000].map(default_type), [FileType::Q8_0, FileType::Q4_0]);
}

#[test]
fn an_unknown_model_is_refused_before_its_weights_are_downloaded() {
    let client = Client::of(Source::llama(WIDTH).with("config.json", json!({"model_type": "t5"})).files(), |_, _| {});
    assert_fails(client.resolve(""), "t5");
    assert!(client.cached("safetensors").is_empty());
}

#[test]
fn clients_that_share_a_cache_do_the_work_once() {
    let client = Client::of(Source::llama(WIDTH).files(), |_, _| std::thread::sleep(Duration::from_millis(20)));
    let work = || {
        let mut tasks = Tasks::default();
        Gguf::open(&client.resolve_with(REPOSITORY, &mut tasks).unwrap(), true).unwrap();
        tasks.0.iter().filter(|(label, ..)| !label.starts_with("waiting")).count()
    };
    let tasks: usize = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap()).iter().sum()
    });
    // Three downloads and a conversion.
    assert_eq!(tasks, 4);
}
