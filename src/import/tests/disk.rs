//! What the cache holds: its older layout, partial files, Hugging Face's cache, and the inventory.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use sha2::Digest;

use super::checkpoint::{Files, Source, WIDTH};
use super::downloads::{Client, NAME, content, files, model_of};
use super::server::{REPOSITORY, Reply, Server, honest};
use super::{Tasks, assert_fails};
use crate::gguf::{Metadata, Writer};
use crate::import::{files_under, inventory};
use crate::system::hex;

fn put(path: PathBuf, bytes: impl AsRef<[u8]>) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

fn without_hub() -> Client {
    Client::new(Server::new(|_| Reply::new(503, String::new(), b"")))
}

fn listed(client: &Client) -> Vec<String> {
    inventory::list(client.cache.path()).iter().map(|entry| format!("{} {}", entry.name, entry.bytes)).collect()
}

#[test]
fn what_version_0_1_0_fetched_is_found_listed_and_removed_offline() {
    let client = without_hub();
    let cache = client.cache.path();
    let snapshot = cache.join("models/owner--model/0123456789ab");
    let entry = |path, size| json!({"path": path, "size": size, "oid": null, "lfs": {"oid": "0".repeat(64)}});
    put(snapshot.join("listing.json"), json!([entry("m-Q6_K.gguf", 3), entry("model.safetensors", 5)]).to_string());
    put(snapshot.join("default-type"), "Q8_0");
    put(snapshot.join("files/model.safetensors"), "12345");
    let downloaded = put(snapshot.join("files/m-Q6_K.gguf"), "123");
    let converted = put(snapshot.join("model-Q8_0.gguf"), "1234");
    put(cache.join("heads").join("a".repeat(32)), "12");
    let foreign = [put(cache.join("heads/notes"), ""), put(cache.join("models/mine/m.gguf"), "")];
    assert_eq!([client.resolve("").unwrap(), client.resolve(":q8_0").unwrap()], [downloaded, converted]);
    assert!(client.server.requests().is_empty());

    let all = ["owner/model:Q6_K 3", "owner/model:safetensors 5", "owner/model:Q8_0 4", "heads 2"];
    assert_eq!(listed(&client), all);
    for absent in ["owner/model:Q4_0", "owner/other", "..", "models"] {
        assert_fails(inventory::remove(cache, absent), "nothing named");
    }
    inventory::remove(cache, "Owner/Model:q6_k").unwrap();
    assert_eq!(listed(&client), all[1..]);
    inventory::remove(cache, "hf.co/owner/model").unwrap();
    inventory::remove(cache, "heads").unwrap();
    assert_fails(inventory::remove(cache, "mine"), "nothing named");
    assert_eq!(files_under(cache), foreign);
}

/// A client whose first run got all of the first part and 4,000 bytes of the second, and the hub's files.
fn interrupted(parts: [&'static str; 2]) -> (Client, Arc<Mutex<Files>>) {
    let hub_files = Arc::new(Mutex::new(files(&parts)));
    let served = hub_files.clone();
    let client = Client::new(Server::new(move |request| {
        let files = served.lock().unwrap();
        let is_cut = files.len() == 2 && request.file().is_some_and(|name| name == parts[1]);
        Reply { sent: if is_cut { 4000 - request.from } else { usize::MAX }, ..honest(&files, request) }
    }));
    assert_fails(client.resolve(""), "broke off");
    client.server.requests();
    (client, hub_files)
}

const PARTS: [&str; 2] = ["m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf"];

#[test]
fn a_download_resumes_in_a_repository_that_has_grown_unless_its_file_has_changed() {
    for (second_part, offset) in [(content(), 4000), (model_of("llama", 9000), 0)] {
        let (client, hub_files) = interrupted(PARTS);
        assert_eq!(listed(&client), ["owner/model:Q4_0 14000"]);
        hub_files.lock().unwrap().extend([("new-Q8_0.gguf".into(), content()), (PARTS[1].into(), second_part)]);
        client.assert_whole();
        assert_eq!(client.offsets(), [offset]);
        assert_eq!((client.cached("gguf").len(), client.cached("partial").len()), (2, 0));
    }
}

#[test]
fn abandoned_partial_files_are_cleared() {
    let (client, _) = interrupted(PARTS);
    let [download] = client.cached("partial").try_into().unwrap();
    put(download.parent().unwrap().with_file_name(".pudu-killed.partial"), "half a conversion");
    assert_fails(client.resolve(":F16"), "no GGUF of type");
    assert_eq!(client.cached("partial"), [&*download]);
    File::open(&download).unwrap().set_modified(SystemTime::now() - Duration::from_secs(8 * 24 * 3600)).unwrap();
    assert_fails(client.resolve(":F16"), "no GGUF of type");
    assert!(client.cached("partial").is_empty());
}

/// Lays `files` out as `hf download` does.
fn fill_standard_cache(cache: &Path, files: &Files) {
    let folder = cache.join("models--Owner--Model");
    put(folder.join("refs/main"), "c0ffee");
    fs::create_dir_all(folder.join("snapshots/c0ffee")).unwrap();
    for (name, data) in files {
        let blob = match name.ends_with(".json") {
            true => hex(&sha1::Sha1::digest([format!("blob {}\0", data.len()).as_bytes(), data].concat())),
            false => hex(&sha2::Sha256::digest(data)),
        };
        put(folder.join("blobs").join(&blob), data);
        symlink(format!("../../blobs/{blob}"), folder.join("snapshots/c0ffee").join(name)).unwrap();
    }
}

#[test]
fn hugging_faces_cache_is_used_with_or_without_the_hub_and_never_changed() {
    for held in [files(&[NAME]), files(&["m-Q8_0.gguf"]), Source::llama(WIDTH).files()] {
        let standard = tempfile::tempdir().unwrap();
        fill_standard_cache(standard.path(), &held);
        let before = files_under(standard.path());
        for client in [Client::of(held.clone(), |_, _| {}), without_hub()] {
            let client = Client { standard_cache: Some(standard.path().into()), ..client };
            assert!(fs::read(client.resolve("").unwrap()).unwrap().starts_with(b"GGUF"));
            assert!(client.offsets().is_empty());
            let removal = inventory::remove(client.cache.path(), REPOSITORY);
            assert_eq!(removal.is_err(), held.contains_key(NAME));
            assert_eq!(files_under(standard.path()), before);
        }
    }
}

#[test]
fn a_file_that_cannot_run_is_refused_at_its_header() {
    let model = model_of("mamba", 4 << 20);
    let client = Client::of([(NAME.to_owned(), model)].into(), |_, _| {});
    let mut tasks = Tasks::default();
    assert_fails(client.resolve_with(REPOSITORY, &mut tasks), "architecture \"mamba\" is not supported");
    // Half of this file is header.
    assert!(tasks.0[0].2 < 3 << 20, "{:?}", tasks.0);
    assert!(listed(&client).is_empty());
}

#[test]
fn so_is_a_file_whose_tokenizer_cannot_run() {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("tokenizer.ggml.model", "rwkv");
    let mut model = Writer::new(Vec::new(), &metadata, &[]).unwrap().finish().unwrap();
    model.resize(1 << 20, 0);
    let client = Client::of([(NAME.to_owned(), model)].into(), |_, _| {});
    assert_fails(client.resolve(""), "unsupported tokenizer \"rwkv\"");
    assert!(listed(&client).is_empty());
}

#[test]
fn a_file_that_cannot_fit_is_not_asked_for() {
    let listing = json!([{"type": "file", "path": NAME, "size": 1u64 << 60}]).to_string();
    let client = Client::new(Server::new(move |_| Reply::new(200, String::new(), listing.as_bytes())));
    assert_fails(client.resolve(""), "MB of disk space");
    assert!(client.offsets().is_empty());
}

#[test]
fn the_hubs_rate_limit_is_waited_out() {
    let mut refusal = Some(Reply::new(429, r#"ratelimit: "api";r=0;t=1"#.into(), b""));
    let client = Client::new(Server::new(move |request| refusal.take().unwrap_or(honest(&files(&[NAME]), request))));
    let mut tasks = Tasks::default();
    let start = Instant::now();
    client.resolve_with(&format!("{}/{REPOSITORY}/tree/main", client.server.url), &mut tasks).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert!(tasks.0[0].0.ends_with("again in 1 s"), "{:?}", tasks.0);
}
