//! The hub's side of projectors. tests/suite/vision holds their conversion against transformers.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::checkpoint::Files;
use super::downloads::{Client, NAME, files, model_of};
use super::server::REPOSITORY;
use super::{Tasks, assert_fails};
use crate::gguf::Gguf;
use crate::import::hub::Hub;
use crate::import::{inventory, projector};

impl Client {
    fn projector(&self, suffix: &str) -> Result<PathBuf> {
        let hub = Hub::new(&self.server.url, None, Duration::ZERO);
        projector::resolve_with(&hub, self.cache.path(), &format!("{REPOSITORY}{suffix}"), &mut Tasks::default())
    }

    fn fetched(&self) -> Vec<String> {
        self.server.requests().iter().filter_map(|request| request.file()).collect()
    }
}

/// The tiny SmolVLM, with weights of zero.
fn checkpoint() -> Files {
    let fixture: Value = serde_json::from_str(include_str!("../../../models/vision/idefics3.json")).unwrap();
    let mut header = json!({});
    let mut end = 0;
    for (name, facts) in fixture["tensors"].as_object().unwrap() {
        let start = end;
        end += facts[0].as_array().unwrap().iter().map(|size| size.as_u64().unwrap() as usize).product::<usize>() * 4;
        header[name] = json!({"dtype": "F32", "shape": facts[0], "data_offsets": [start, end]});
    }
    let header = header.to_string().into_bytes();
    let weights = [&(header.len() as u64).to_le_bytes()[..], &header, &vec![0; end]].concat();
    let described = fixture["files"].as_object().unwrap().iter();
    let described = described.map(|(name, text)| (name.clone(), text.as_str().unwrap().into()));
    described.chain([("model.safetensors".into(), weights)]).collect()
}

#[test]
fn a_published_projector_is_fetched_only_when_it_is_asked_for_and_then_found_offline() {
    let mut all = files(&[NAME]);
    all.extend(
        ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"].map(|name| (name.into(), model_of("clip", 9000))),
    );
    let client = Client::of(all, |_, _| {});
    client.assert_whole();
    assert_eq!(client.fetched(), [NAME]);
    let path = client.projector("").unwrap();
    assert_eq!(client.fetched(), ["mmproj-F16.gguf"]);
    assert_eq!([client.projector("").unwrap(), client.projector(":F32").unwrap()], [&*path; 2]);
    assert!(client.server.requests().is_empty());

    let blind = Client::of(files(&[NAME]), |_, _| {});
    assert_fails(blind.projector(""), "reads only text");
    assert!(!blind.server.requests().is_empty());
    assert_fails(blind.projector(""), "reads only text");
    assert!(blind.server.requests().is_empty());
}

#[test]
fn a_projector_is_converted_before_the_safetensors_are_dropped_and_again_if_it_was_removed() {
    let client = Client::of(checkpoint(), |_, _| {});
    client.resolve("").unwrap();
    assert!(client.cached("safetensors").is_empty() && !client.server.requests().is_empty());
    let path = client.projector("").unwrap();
    assert!(client.server.requests().is_empty());
    assert_eq!(Gguf::open(&path, true).unwrap().metadata.string("clip.projector_type").unwrap(), Some("idefics3"));

    let names: Vec<_> = inventory::list(client.cache.path()).into_iter().map(|entry| entry.name).collect();
    assert_eq!(names, ["owner/model:Q8_0", "owner/model:mmproj-Q8_0"]);
    inventory::remove(client.cache.path(), &names[1]).unwrap();
    assert_eq!(client.projector("").unwrap(), path);
    assert!(path.is_file() && client.cached("safetensors").is_empty());
}

#[test]
fn no_weights_are_fetched_to_learn_that_a_model_reads_only_text() {
    let mut all = checkpoint();
    all.insert("config.json".into(), br#"{"model_type": "llama"}"#.into());
    let client = Client::of(all, |_, _| {});
    assert_fails(client.projector(""), "reads only text");
    assert_eq!(client.fetched(), ["config.json"]);
}
