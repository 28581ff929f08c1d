//! Finds tensors in safetensors files, and reads pieces of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::config::{Config, refuse_pointer};
use super::{INDEX, WEIGHTS};
use crate::gguf::quoted;
use crate::import::inside;
use crate::quant::Type;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A checkpoint has one of these before its names, or none if it was saved without its head.
const PREFIXES: [&str; 2] = ["model.", "transformer."];
/// Buffers that older checkpoints carry, and that follow from the configuration.
const DERIVED: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// The files that hold the weights: the `single` one, or else the shards that the index names.
pub fn weight_files(folder: &Path, single: bool) -> Result<Vec<String>> {
    if single {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    let index = Config::read(folder, INDEX)?.with_context(|| format!("it has neither {WEIGHTS} nor {INDEX}"))?;
    let shards: BTreeMap<String, String> =
        index.get("weight_map")?.with_context(|| format!("{INDEX} has no weight_map"))?;
    Ok(shards.into_values().collect::<BTreeSet<_>>().into_iter().collect())
}

/// The tensors that nobody has taken yet.
pub struct Weights(BTreeMap<String, Stored>);

impl Weights {
    pub fn open(folder: &Path, files: &[String]) -> Result<Weights> {
        let mut weights = Weights(BTreeMap::new());
        for name in files {
            weights.add(&inside(folder, name)?).with_context(|| name.clone())?;
        }
        Ok(weights)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let mut file = File::open(path)?;
        let length = file.metadata()?.len();
        let mut start = Vec::new();
        (&file).take(32).read_to_end(&mut start)?;
        refuse_pointer(&start)?;
        let header_bytes = start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
        let header_bytes =
            header_bytes.filter(|&bytes| bytes <= MAX_HEADER_BYTES).context("it is not a safetensors file")?;
        let data = 8 + header_bytes;
        ensure!(data <= length, "it is cut short: it has {length} bytes, and its header alone needs {data}");
        file.seek(std::io::SeekFrom::Start(8))?;
        let header = std::io::BufReader::new((&file).take(header_bytes));
        let header: Metadata = serde_json::from_reader(header).context("its header is damaged")?;
        let needed = data.saturating_add(header.data_len() as u64);
        ensure!(needed <= length, "it is cut short: it has {length} of {needed} bytes");
        let file = Rc::new(file);
        for (name, info) in header.tensors() {
            let stored = Stored { file: file.clone(), start: data + info.data_offsets.0 as u64, info: info.clone() };
            let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(&name);
            ensure!(self.0.insert(name.to_owned(), stored).is_none(), "tensor {} occurs twice", quoted(name));
        }
        Ok(())
    }

    pub fn take(&mut self, name: &str) -> Option<Stored> {
        self.0.remove(name)
    }

    /// A tensor that is left over means a model that computes something else.
    pub fn finish(self) -> Result<()> {
        match self.0.keys().find(|name| !DERIVED.iter().any(|end| name.ends_with(end))) {
            Some(name) => {
                bail!("cannot convert a model with the tensor {}, which config.json does not call for", quoted(name))
            }
            None => Ok(()),
        }
    }
}

pub struct Stored {
    file: Rc<File>,
    start: u64,
    info: TensorInfo,
}

impl Stored {
    fn kind(&self) -> Result<Type> {
        match self.info.dtype {
            Dtype::F32 => Ok(Type::F32),
            Dtype::F16 => Ok(Type::F16),
            Dtype::BF16 => Ok(Type::BF16),
            other => bail!("cannot convert {other} weights, only F32, F16 and BF16"),
        }
    }

    pub fn check(&self, shape: &[usize]) -> Result<()> {
        self.kind()?;
        ensure!(self.info.shape == shape, "its shape is {:?}, but config.json calls for {shape:?}", self.info.shape);
        Ok(())
    }

    pub fn read(&self, weights: Range<usize>) -> Result<Vec<f32>> {
        let kind = self.kind()?;
        let (mut bytes, mut values) = (vec![0; weights.len() * kind.block_bytes()], vec![0.0; weights.len()]);
        self.file.read_exact_at(&mut bytes, self.start + (weights.start * kind.block_bytes()) as u64)?;
        kind.decode(&bytes, &mut values);
        Ok(values)
    }
}
