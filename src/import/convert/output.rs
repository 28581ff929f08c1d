//! Encodes a model's tensors, and writes the file.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Checkpoint;
use super::mix::{FileType, Mix};
use crate::gguf::{Declaration, Writer, quoted};
use crate::import::{Progress, task};
use crate::quant::Type;
use crate::system;

/// What a thread encodes at a time: whole blocks of every type.
const WEIGHTS_PER_JOB: usize = 1 << 13;

pub struct Tensor {
    pub name: String,
    pub dims: Vec<usize>,
    pub data: Box<dyn Data>,
}

pub trait Data {
    /// Hands over all of it in order, whole blocks at a time.
    fn write(&self, sink: &mut Sink) -> Result<()>;

    /// The type that it has already, if it can be written as it is.
    fn kind(&self) -> Option<Type> {
        None
    }
}

/// Takes one tensor's data.
pub struct Sink<'a, 'out> {
    pub kind: Type,
    writer: &'a mut Writer<&'out mut dyn Write>,
    progress: &'a mut dyn Progress,
}

impl Sink<'_, '_> {
    pub fn values(&mut self, values: &[f32]) -> Result<()> {
        let kind = self.kind;
        let limit = if kind == Type::F32 { f32::MAX } else { half::f16::MAX.to_f32() };
        if let Some(value) = values.iter().find(|value| !(-limit..=limit).contains(*value)) {
            bail!("it holds {value}, which does not convert to {kind}");
        }
        let size = |weights: usize| weights / kind.block_len() * kind.block_bytes();
        let mut bytes = vec![0; size(values.len())];
        let jobs = values.chunks(WEIGHTS_PER_JOB).zip(bytes.chunks_mut(size(WEIGHTS_PER_JOB)));
        system::spread(jobs, |(values, out)| kind.encode(values, out));
        self.bytes(&bytes)
    }

    /// Data that is of the type [`Sink::kind`] already.
    pub fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.progress.advance(bytes.len() as u64);
        self.writer.write(bytes)
    }
}

impl Checkpoint {
    pub fn write(mut self, file_type: FileType, out: &Path, progress: &mut dyn Progress) -> Result<()> {
        let identity = |path: &Path| path.metadata().ok().map(|facts| (facts.dev(), facts.ino()));
        let is_input = identity(out).is_some_and(|out| self.inputs.iter().any(|input| identity(input) == Some(out)));
        ensure!(!is_input, "{} is one of the model's own files; choose another output", out.display());

        self.metadata.set("general.file_type", file_type as u32);
        self.metadata.set("general.quantization_version", 2u32);
        let mix = Mix::new(file_type, &self.metadata, &self.tensors);
        let declare = |tensor: &Tensor| Declaration {
            name: tensor.name.clone(),
            dims: tensor.dims.clone(),
            kind: mix.type_of(tensor),
        };
        let declarations: Vec<_> = self.tensors.iter().map(declare).collect();
        let total = declarations.iter().map(Declaration::size).sum::<Result<usize>>()?;

        task(progress, &format!("converting to {file_type}"), total as u64, |progress| {
            system::write_atomically(out, false, |out| {
                let mut writer = Writer::new(out, &self.metadata, &declarations)?;
                for (tensor, declaration) in self.tensors.iter().zip(&declarations) {
                    let mut sink = Sink { kind: declaration.kind, writer: &mut writer, progress };
                    tensor.data.write(&mut sink).with_context(|| format!("tensor {}", quoted(&tensor.name)))?;
                }
                writer.finish().map(drop)
            })
        })
    }
}
