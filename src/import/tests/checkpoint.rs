//! Tiny checkpoints, laid out as transformers saves them.

use std::collections::BTreeMap;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

pub const WIDTH: usize = 32;
pub const VOCABULARY: usize = 12;

pub type Files = BTreeMap<String, Vec<u8>>;

pub struct Source {
    pub json: BTreeMap<&'static str, Value>,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub dtype: Dtype,
    pub shards: usize,
}

/// What every tensor holds at `at`: small whole numbers, which every float type keeps exactly.
pub fn weight(at: usize) -> f32 {
    (at % 251) as f32
}

impl Source {
    /// Four heads of eight, and two key and value heads.
    pub fn llama(width: usize) -> Source {
        let config = json!({
            "model_type": "llama", "hidden_size": width, "intermediate_size": 48, "num_hidden_layers": 1,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": VOCABULARY,
            "tie_word_embeddings": true, "rope_scaling": null, "eos_token_id": 5,
        });
        let shapes: [(_, &[usize]); 11] = [
            ("embed_tokens", &[VOCABULARY, width]),
            ("norm", &[width]),
            ("layers.0.input_layernorm", &[width]),
            ("layers.0.post_attention_layernorm", &[width]),
            ("layers.0.self_attn.q_proj", &[32, width]),
            ("layers.0.self_attn.k_proj", &[16, width]),
            ("layers.0.self_attn.v_proj", &[16, width]),
            ("layers.0.self_attn.o_proj", &[width, 32]),
            ("layers.0.mlp.gate_proj", &[48, width]),
            ("layers.0.mlp.up_proj", &[48, width]),
            ("layers.0.mlp.down_proj", &[width, 48]),
        ];
        Source::new(config, shapes.map(|(name, shape)| (format!("model.{name}.weight"), shape.to_vec())).into())
    }

    pub fn gpt2() -> Source {
        let config = json!({
            "model_type": "gpt2", "n_embd": WIDTH, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": VOCABULARY,
        });
        let mut shapes = BTreeMap::new();
        let parts: [(_, &[usize]); 7] = [
            ("ln_f", &[WIDTH]),
            ("h.0.ln_1", &[WIDTH]),
            ("h.0.ln_2", &[WIDTH]),
            ("h.0.attn.c_attn", &[WIDTH, 3 * WIDTH]),
            ("h.0.attn.c_proj", &[WIDTH, WIDTH]),
            ("h.0.mlp.c_fc", &[WIDTH, 4 * WIDTH]),
            ("h.0.mlp.c_proj", &[4 * WIDTH, WIDTH]),
        ];
        for (name, shape) in parts {
            shapes.insert(format!("transformer.{name}.weight"), shape.to_vec());
            shapes.insert(format!("transformer.{name}.bias"), shape[shape.len() - 1..].to_vec());
        }
        shapes.insert("transformer.wte.weight".into(), vec![VOCABULARY, WIDTH]);
        shapes.insert("transformer.wpe.weight".into(), vec![16, WIDTH]);
        shapes.insert("transformer.h.0.attn.bias".into(), vec![1, 1, 16, 16]);
        Source::new(config, shapes)
    }

    fn new(config: Value, shapes: BTreeMap<String, Vec<usize>>) -> Source {
        let added = |id, content, special| json!({"id": id, "content": content, "special": special});
        let tokenizer = json!({
            "added_tokens": [added(5, "<stop>", true), added(6, "<|turn|>", false), added(7, "<think>", false)],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4}, "merges": [["a", "b"], "Ġ ab"]},
        });
        Source {
            json: [("config.json", config), ("tokenizer.json", tokenizer)].into(),
            shapes,
            dtype: Dtype::BF16,
            shards: 1,
        }
    }

    /// Sets the keys of `changes` in the file `name`.
    pub fn with(mut self, name: &'static str, changes: Value) -> Source {
        let file = self.json.entry(name).or_insert(json!({}));
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self
    }

    pub fn files(&self) -> Files {
        let mut files: Files = self.json.iter().map(|(&name, value)| (name.into(), value.to_string().into())).collect();
        let encode = |at| match self.dtype {
            Dtype::BF16 => half::bf16::from_f32(weight(at)).to_le_bytes().to_vec(),
            Dtype::F16 => half::f16::from_f32(weight(at)).to_le_bytes().to_vec(),
            _ => weight(at).to_le_bytes().to_vec(),
        };
        let data = |shape: &[usize]| (0..shape.iter().product()).flat_map(encode).collect::<Vec<u8>>();
        let tensors: Vec<_> = self.shapes.iter().map(|(name, shape)| (name, shape, data(shape))).collect();
        let mut index = BTreeMap::new();
        for (shard, tensors) in tensors.chunks(tensors.len().div_ceil(self.shards)).enumerate() {
            let file = if self.shards == 1 { "model.safetensors".into() } else { format!("model-{shard}.safetensors") };
            index.extend(tensors.iter().map(|(name, ..)| (name, file.clone())));
            let views = tensors
                .iter()
                .map(|(name, shape, data)| (name, TensorView::new(self.dtype, shape.to_vec(), data).unwrap()));
            files.insert(file, safetensors::serialize(views, None).unwrap());
        }
        if self.shards > 1 {
            files.insert("model.safetensors.index.json".into(), json!({"weight_map": index}).to_string().into());
        }
        files
    }
}
