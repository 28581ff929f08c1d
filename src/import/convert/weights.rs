//! Finds tensors in safetensors files, and reads pieces of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::config::{Config, refuse_pointer};
use super::fp8::Scales;
use super::{INDEX, WEIGHTS, WEIGHTS_PER_STEP};
use crate::gguf::quoted;
use crate::import::inside;
use crate::quant::Type;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// What heads and wrappers put before a model's names, in any number and order.
const PREFIXES: &[&str] = &["base_model.", "model.", "transformer.", "language_model.", "text_model.", "bert."];
/// Buffers that follow from the configuration, or that serve only 8-bit arithmetic.
const BUFFERS: &[&str] = &["rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".activation_scale"];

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

pub struct Weights {
    /// Those that nobody has taken yet.
    tensors: BTreeMap<String, Stored>,
    /// Those that were taken, which may be taken again for another piece.
    taken: BTreeMap<String, Stored>,
    files: Vec<PathBuf>,
}

impl Weights {
    pub fn open(folder: &Path, files: &[String]) -> Result<Weights> {
        let mut weights = Weights { tensors: BTreeMap::new(), taken: BTreeMap::new(), files: Vec::new() };
        for name in files {
            weights.add(inside(folder, name)?, "").with_context(|| name.clone())?;
        }
        Ok(weights)
    }

    /// Adds the weights of a subfolder, as `MODULE/NAME`.
    pub fn add_module(&mut self, folder: &Path, module: &str) -> Result<()> {
        let name = format!("{module}/{WEIGHTS}");
        self.add(inside(folder, &name)?, &format!("{module}/")).context(name)
    }

    fn add(&mut self, path: PathBuf, prefix: &str) -> Result<()> {
        let mut file = File::open(&path)?;
        self.files.push(path);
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
            let start = data + info.data_offsets.0 as u64;
            let stored = Stored { file: file.clone(), start, info: info.clone(), scales: None };
            let mut name = name.as_str();
            while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
                name = rest;
            }
            let earlier = self.tensors.insert(format!("{prefix}{name}"), stored);
            ensure!(earlier.is_none(), "tensor {} occurs twice", quoted(name));
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether both are stored, and with different values.
    pub fn differ(&self, one: &str, other: &str) -> Result<bool> {
        let Some((one, other)) = self.tensors.get(one).zip(self.tensors.get(other)) else { return Ok(false) };
        if one.info.shape != other.info.shape {
            return Ok(true);
        }
        let count = one.count();
        for first in (0..count).step_by(WEIGHTS_PER_STEP) {
            let piece = first..count.min(first + WEIGHTS_PER_STEP);
            if one.read(piece.clone())? != other.read(piece)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The last size of `shape` may be stored as several.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        if let Some(mut stored) = self.tensors.remove(name) {
            if let Some(scales) = self.tensors.remove(&format!("{name}_scale_inv")) {
                let scales = scales.read(0..scales.count()).and_then(|values| Scales::new(values, &stored.info.shape));
                stored.scales = Some(Rc::new(scales.with_context(|| format!("tensor {name}"))?));
            }
            self.taken.insert(name.to_owned(), stored);
        }
        let stored = self.taken.get(name).with_context(|| format!("the weights lack the tensor {name}"))?;
        stored.check(shape).with_context(|| format!("tensor {name}"))?;
        Ok(stored.clone())
    }

    /// Leaves only the tensors whose names have one of these starts.
    pub fn forget_all_but(&mut self, starts: &[&str]) {
        self.tensors.retain(|name, _| starts.iter().any(|start| name.starts_with(start)));
    }

    /// Gives the files. A tensor that is left over means a model that computes something else.
    pub fn finish(self, passed_over: &[String]) -> Result<Vec<PathBuf>> {
        let plays_no_part = |name: &str| {
            BUFFERS.iter().any(|end| name.ends_with(end)) || passed_over.iter().any(|start| name.starts_with(start))
        };
        match self.tensors.keys().find(|name| !plays_no_part(name)) {
            Some(name) => {
                bail!("cannot convert a model with the tensor {}, which config.json does not call for", quoted(name))
            }
            None => Ok(self.files),
        }
    }
}

#[derive(Clone)]
pub struct Stored {
    file: Rc<File>,
    start: u64,
    info: TensorInfo,
    scales: Option<Rc<Scales>>,
}

impl Stored {
    fn check(&self, shape: &[usize]) -> Result<()> {
        let (outer, row) = shape.split_at(shape.len() - 1);
        let stored_row = self.info.shape.strip_prefix(outer);
        let stored_row =
            stored_row.and_then(|sizes| sizes.iter().try_fold(1, |all: usize, &size| all.checked_mul(size)));
        ensure!(stored_row == Some(row[0]), "its shape is {:?}, but config.json calls for {shape:?}", self.info.shape);
        Ok(())
    }

    fn count(&self) -> usize {
        self.info.shape.iter().product()
    }

    pub fn dtype(&self) -> Dtype {
        self.info.dtype
    }

    pub fn bytes(&self, items: Range<usize>) -> Result<Vec<u8>> {
        let size = self.info.dtype.bitsize() / 8;
        let mut bytes = vec![0; items.len() * size];
        self.file.read_exact_at(&mut bytes, self.start + (items.start * size) as u64)?;
        Ok(bytes)
    }

    pub fn read(&self, weights: Range<usize>) -> Result<Vec<f32>> {
        let bytes = self.bytes(weights.clone())?;
        let decoded = |kind: Type| {
            let mut values = vec![0.0; weights.len()];
            kind.decode(&bytes, &mut values);
            values
        };
        let is_list = self.info.shape.len() == 1;
        Ok(match self.info.dtype {
            Dtype::F32 => decoded(Type::F32),
            Dtype::F16 => decoded(Type::F16),
            Dtype::BF16 => decoded(Type::BF16),
            Dtype::F8_E4M3 => self.scales.as_ref().context("its scales are missing")?.decode(weights.start, &bytes),
            Dtype::I32 if is_list => bytes.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id) as f32).collect(),
            Dtype::I64 if is_list => bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as f32).collect(),
            other => bail!("cannot convert {other} weights, only F32, F16, BF16 and F8_E4M3"),
        })
    }
}
