//! Which type each tensor of a file gets, as llama-quantize chooses.

use super::output::Tensor;
use super::{EMBEDDING, HEAD};
use crate::gguf::Metadata;
use crate::quant::Type;

/// Parts of the names of matrices that are small, and that every token's result hangs on.
const EXACT: [&str; 7] =
    ["norm", "ffn_gate_inp", "position_embd", "token_types", "patch_embd", "ssm_conv1d", "shortconv.conv"];

/// Parts of the names of matrices that stay floats, but are too large for F32.
const FLOAT: [&str; 3] = ["mm.input_projection", "per_layer_model_proj", ".weight.lora_"];

/// What a file is converted to. The discriminant is its `general.file_type`.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileType {
    /// Every weight as it was.
    F32 = 0,
    /// 16 bits a weight.
    F16 = 1,
    /// 8.5 bits.
    Q8_0 = 7,
    /// 4.5 bits, and the fastest to run.
    Q4_0 = 2,
    /// Q4_K, with Q6_K where it counts most.
    Q4_K_M = 15,
    /// Q5_K, with Q6_K where it counts most.
    Q5_K_M = 17,
    /// 6.6 bits.
    Q6_K = 18,
}

impl FileType {
    /// All that can be written.
    pub const ALL: &[FileType] = &[
        FileType::F32,
        FileType::F16,
        FileType::Q8_0,
        FileType::Q4_0,
        FileType::Q4_K_M,
        FileType::Q5_K_M,
        FileType::Q6_K,
    ];

    /// In any letter case.
    pub fn named(name: &str) -> Option<FileType> {
        FileType::ALL.iter().copied().find(|kind| kind.to_string().eq_ignore_ascii_case(name))
    }

    /// The type of most matrices.
    pub(crate) fn main(self) -> Type {
        match self {
            FileType::F32 => Type::F32,
            FileType::F16 => Type::F16,
            FileType::Q8_0 => Type::Q8_0,
            FileType::Q4_0 => Type::Q4_0,
            FileType::Q4_K_M => Type::Q4_K,
            FileType::Q5_K_M => Type::Q5_K,
            FileType::Q6_K => Type::Q6_K,
        }
    }
}

impl std::fmt::Display for FileType {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

pub struct Mix {
    file_type: FileType,
    head: &'static str,
    layers: usize,
    /// The layers that have value weights, in order.
    value_layers: Vec<usize>,
    /// With so few experts, attention is a small part of a model and gets more bits.
    has_eight_experts: bool,
}

impl Mix {
    pub fn new(file_type: FileType, metadata: &Metadata, tensors: &[Tensor]) -> Mix {
        let names = || tensors.iter().map(|tensor| tensor.name.as_str());
        let mut value_layers: Vec<_> = names().filter(|name| holds_values(name)).filter_map(layer_of).collect();
        value_layers.sort_unstable();
        let architecture = metadata.string("general.architecture").ok().flatten().unwrap_or_default();
        Mix {
            file_type,
            head: if names().any(|name| name == HEAD) { HEAD } else { EMBEDDING },
            layers: names().filter_map(layer_of).max().map_or(0, |last| last + 1),
            value_layers,
            has_eight_experts: metadata
                .uint(&format!("{architecture}.expert_count"))
                .is_ok_and(|count| count == Some(8)),
        }
    }

    pub fn type_of(&self, tensor: &Tensor) -> Type {
        let Tensor { name, dims, data } = tensor;
        let named = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let is_vector = dims.iter().skip(1).all(|&size| size == 1);
        match data.kind() {
            // The model was trained in this type, so another would only be larger or worse.
            Some(Type::MXFP4) => Type::MXFP4,
            _ if self.file_type == FileType::F32 => Type::F32,
            kind if is_vector || named(&EXACT) => kind.unwrap_or(Type::F32),
            kind if named(&FLOAT) => kind.unwrap_or(Type::F16),
            kind if !name.ends_with(".weight") => kind.unwrap_or(Type::F32),
            _ => fitted(self.wish(name), dims[0]),
        }
    }

    fn wish(&self, name: &str) -> Type {
        let main = self.file_type.main();
        let is_mixed = matches!(main, Type::Q4_K | Type::Q5_K);
        let layer = layer_of(name).unwrap_or(0);
        let value_number = self.value_layers.partition_point(|&earlier| earlier < layer);
        match main {
            Type::F32 | Type::F16 | Type::Q8_0 => main,
            _ if name == self.head || self.head == EMBEDDING && name == "per_layer_token_embd.weight" => Type::Q6_K,
            _ if self.has_eight_experts && (holds_values(name) || name.ends_with("attn_k.weight")) => Type::Q8_0,
            Type::Q4_K if self.has_eight_experts && name.ends_with("attn_output.weight") => Type::Q5_K,
            _ if is_mixed && holds_values(name) && gets_more(value_number, self.value_layers.len()) => Type::Q6_K,
            _ if is_mixed && name.contains("ffn_down") && gets_more(layer, self.layers) => Type::Q6_K,
            _ => main,
        }
    }
}

fn holds_values(name: &str) -> bool {
    name.ends_with("attn_v.weight") || name.ends_with("attn_qkv.weight")
}

/// The first and the last eighth of the layers, and every third between them.
fn gets_more(number: usize, count: usize) -> bool {
    number < count / 8 || number >= 7 * count / 8 || (number - count / 8) % 3 == 2
}

/// `wish`, or a finer type whose blocks fit a row.
fn fitted(wish: Type, row: usize) -> Type {
    let smaller_blocks = match wish {
        Type::Q4_K => Type::Q5_0,
        Type::Q5_K => Type::Q5_1,
        Type::Q6_K => Type::Q8_0,
        other => other,
    };
    [wish, smaller_blocks].into_iter().find(|kind| row.is_multiple_of(kind.block_len())).unwrap_or(Type::F16)
}

pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse::<u16>().ok().map(usize::from)
}
