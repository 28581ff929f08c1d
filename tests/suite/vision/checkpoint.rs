//! Makes the tiny checkpoints of `models/vision` again, as `scripts/check-vision` made them, and converts them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, json};

use crate::support::{Scratch, pudu};

#[derive(Deserialize)]
pub struct Fixture {
    files: BTreeMap<String, String>,
    /// Each one's shape, the centre of its values, and how far they reach.
    tensors: BTreeMap<String, (Vec<usize>, f64, f64)>,
    pub prompt: String,
    pub tolerance: f64,
    pub questions: Vec<Question>,
}

/// With transformers' number of tokens, and its logits after them.
#[derive(Deserialize)]
pub struct Question {
    pub images: Vec<String>,
    pub tokens: usize,
    pub logits: Vec<f64>,
}

/// A model with its projector beside it.
pub struct Converted {
    pub fixture: Fixture,
    pub scratch: Scratch,
    pub model: String,
    pub projector: String,
}

pub fn path(name: &str) -> String {
    format!("{}/models/vision/{name}", env!("CARGO_MANIFEST_DIR"))
}

impl Converted {
    pub fn new(name: &str) -> Converted {
        let fixture: Fixture = serde_json::from_slice(&std::fs::read(path(&format!("{name}.json"))).unwrap()).unwrap();
        let scratch = Scratch::new();
        let folder = scratch.path(name);
        std::fs::create_dir(&folder).unwrap();
        for (file, content) in &fixture.files {
            scratch.file(&format!("{name}/{file}"), content);
        }
        scratch.file(&format!("{name}/model.safetensors"), fixture.safetensors());
        let [model, projector] = ["", "mmproj-"].map(|start| scratch.path(&format!("{start}{name}.gguf")));
        pudu(["convert", &folder, "--type", "f32", "-o", &model]).ok();
        pudu(["convert", &folder, "--type", "f32", "--mmproj", "-o", &projector]).ok();
        Converted { fixture, scratch, model, projector }
    }
}

impl Fixture {
    fn safetensors(&self) -> Vec<u8> {
        let mut header = Map::new();
        let mut data = Vec::new();
        for (name, (shape, centre, reach)) in &self.tensors {
            let start = data.len();
            let seed = crc32fast::hash(name.as_bytes());
            for index in 0..shape.iter().product::<usize>() as u32 {
                let mix = |bits: u32, factor: u32| bits.wrapping_mul(factor) ^ bits.wrapping_mul(factor) >> 15;
                let bits = [0x9e37_79b1, 0x85eb_ca6b, 0xc2b2_ae35].into_iter().fold(seed.wrapping_add(index), mix);
                data.extend(((centre + reach * (f64::from(bits) / 2f64.powi(31) - 1.0)) as f32).to_le_bytes());
            }
            header.insert(name.clone(), json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}));
        }
        let header = serde_json::to_vec(&header).unwrap();
        [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
    }
}
