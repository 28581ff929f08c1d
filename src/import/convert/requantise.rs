//! A GGUF as the source of another.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::output::{Data, Sink, Tensor};
use super::{Checkpoint, WEIGHTS_PER_STEP};
use crate::gguf::{self, Gguf, Metadata, Watch};
use crate::import::choice;
use crate::quant::Type;

struct Mapped {
    tensor: gguf::Tensor,
    watch: Watch,
}

impl Checkpoint {
    /// Of any architecture. The parts of a split model become one file.
    pub fn from_gguf(path: &str) -> Result<Checkpoint> {
        let gguf = Gguf::open(Path::new(path), true)?;
        ensure!(gguf.tensors().next().is_some(), "{path} holds no weights");
        let mut metadata = Metadata::default();
        for (key, value) in gguf.metadata.iter().filter(|(key, _)| !key.starts_with("split.")) {
            metadata.set(key, value.clone());
        }
        let tensors = gguf.tensors().map(|tensor| Tensor {
            name: tensor.name.clone(),
            dims: tensor.dims.clone(),
            data: Box::new(Mapped { tensor: tensor.clone(), watch: gguf.watch() }),
        });
        let inputs = choice::parts(path).into_iter().chain([path.to_owned()]).map(PathBuf::from).collect();
        Ok(Checkpoint { metadata, tensors: tensors.collect(), inputs })
    }
}

impl Data for Mapped {
    fn write(&self, sink: &mut Sink) -> Result<()> {
        let kind = self.tensor.kind;
        for bytes in self.tensor.data.chunks(WEIGHTS_PER_STEP / kind.block_len() * kind.block_bytes()) {
            if kind == sink.kind {
                sink.bytes(bytes)?;
            } else {
                let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block_len()];
                kind.decode(bytes, &mut values);
                sink.values(&values)?;
            }
        }
        self.watch.check()
    }

    fn kind(&self) -> Option<Type> {
        Some(self.tensor.kind)
    }
}
