//! Which type each tensor of a file gets, as llama-quantize chooses.

use super::output::Tensor;
use super::{EMBEDDING, HEAD};
use crate::quant::Type;

/// Parts of the names of matrices that are small, and that every token's result hangs on.
const EXACT: [&str; 7] =
    ["norm", "ffn_gate_inp", "position_embd", "token_types", "patch_embd", "ssm_conv1d", "shortconv.conv"];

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
}

impl FileType {
    /// All that can be written.
    pub const ALL: &[FileType] = &[FileType::F32, FileType::F16, FileType::Q8_0, FileType::Q4_0];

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
}

impl Mix {
    pub fn new(file_type: FileType, tensors: &[Tensor]) -> Mix {
        Mix { file_type, head: if tensors.iter().any(|tensor| tensor.name == HEAD) { HEAD } else { EMBEDDING } }
    }

    pub fn type_of(&self, tensor: &Tensor) -> Type {
        let Tensor { name, dims, .. } = tensor;
        // The model was trained in this type, so another would only be larger or worse.
        if let Some(kind) = tensor.data.kind().filter(|kind| kind.name() == "MXFP4") {
            return kind;
        }
        if dims.len() == 1 || !name.ends_with(".weight") || EXACT.iter().any(|part| name.contains(part)) {
            return Type::F32;
        }
        let choices: &[Type] = match self.file_type {
            FileType::Q4_0 if name == self.head => &[Type::Q6_K, Type::Q8_0],
            file_type => &[file_type.main()],
        };
        choices.iter().copied().find(|kind| dims[0].is_multiple_of(kind.block_len())).unwrap_or(Type::F16)
    }
}

pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
