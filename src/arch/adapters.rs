//! LoRA adapters in llama.cpp's GGUF form: for a tensor `NAME`, the pair `NAME.lora_a` and `NAME.lora_b`.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::gguf::{Gguf, Tensor, quoted};
use crate::model::{LowRank, Matrix};
use crate::quant::Type;

const SUFFIXES: [&str; 2] = [".lora_a", ".lora_b"];
/// Far above any published adapter's, which keeps a damaged file from asking for all the memory.
const MAX_RANK: usize = 4096;
const MAX_ALPHA: f32 = 1e6;

struct Adapter {
    /// For messages.
    name: String,
    gguf: Gguf,
    scale: f32,
    alpha: Option<f32>,
}

/// The adapters for one model. What it takes from them is copied, so their files are not needed after loading.
#[derive(Default)]
pub struct Adapters {
    all: Vec<Adapter>,
    /// The model's tensors that got what the adapters have for them.
    applied: RefCell<HashSet<String>>,
}

impl Adapters {
    /// Refuses a file that is no adapter for `model`, as far as its metadata and its tensors' names tell.
    pub fn add(&mut self, name: String, gguf: Gguf, scale: f32, model: &Gguf) -> Result<()> {
        let metadata = &gguf.metadata;
        ensure!(metadata.string("general.type")? == Some("adapter"), "this is not a LoRA adapter");
        let kind = metadata.string("adapter.type")?.unwrap_or_default();
        ensure!(kind == "lora", "an adapter of type {} is not supported", quoted(kind));
        let is_activated = metadata.get("adapter.alora.invocation_tokens").is_some();
        ensure!(!is_activated, "an adapter that waits for certain tokens (aLoRA) is not supported");
        let own = metadata.string("general.architecture")?.unwrap_or_default();
        let wanted = model.metadata.string("general.architecture")?.unwrap_or_default();
        ensure!(own == wanted, "the adapter is for another model: a {}, not a {}", quoted(own), quoted(wanted));
        ensure!(gguf.tensors().next().is_some(), "the adapter has no tensors");
        for tensor in gguf.tensors() {
            let target = target(tensor);
            // Without a tensor of its own, the head is the embedding table.
            let exists = model.tensor(target).is_some() || target == "output.weight";
            ensure!(exists, "the adapter is for another model: this one has no tensor {}", quoted(target));
        }
        let alpha = metadata.float("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);
        ensure!(
            alpha.is_none_or(|alpha| alpha.abs() <= MAX_ALPHA),
            "adapter.lora.alpha is not a number up to {MAX_ALPHA}"
        );
        self.all.push(Adapter { name, gguf, scale, alpha });
        Ok(())
    }

    /// Covers all that the adapters do to a model's numbers. It is empty if there are none.
    pub fn digest(&self) -> Vec<u8> {
        let digest = |adapter: &Adapter| {
            let mut hash = Sha256::new().chain_update(format!("{} {:?}\n", adapter.scale, adapter.alpha));
            for Tensor { name, dims, kind, data } in adapter.gguf.tensors() {
                hash.update(format!("{name:?} {dims:?} {kind} {}\n", crc32fast::hash(data)));
            }
            hash.finalize()
        };
        self.all.iter().flat_map(digest).collect()
    }

    /// A change that nobody asked for is one that we would leave out, unless its tensor is `skipped` too.
    pub(super) fn check_all_applied(&self, skipped: &HashSet<&str>) -> Result<()> {
        let is_left_out = |name: &&str| !self.applied.borrow().contains(*name) && !skipped.contains(name);
        for adapter in &self.all {
            if let Some(name) = adapter.gguf.tensors().map(target).find(is_left_out) {
                bail!("{}: an adapter for tensor {} is not supported", adapter.name, quoted(name));
            }
        }
        Ok(())
    }

    /// The sum of what the adapters add to the matrix `name`: their ranks, side by side.
    pub(super) fn low_rank(&self, name: &str, rows: usize, columns: usize) -> Result<Option<LowRank>> {
        self.applied.borrow_mut().insert(name.to_owned());
        let mut pairs = Vec::new();
        for adapter in &self.all {
            let pair = adapter.pair(name, rows, columns).with_context(|| adapter.name.clone())?;
            pairs.extend(pair.filter(|_| adapter.scale != 0.0));
        }
        let Some(first) = pairs.first() else { return Ok(None) };
        let rank: usize = pairs.iter().map(|pair| pair.up.columns()).sum();
        let down: Vec<u8> = pairs.iter().flat_map(|pair| bytemuck::cast_slice(&pair.down)).copied().collect();
        let are_alike = pairs.iter().all(|pair| pair.up.kind() == first.up.kind());
        let kind = if are_alike && first.up.kind().is_float() { first.up.kind() } else { Type::F32 };
        let padded = rank.next_multiple_of(LowRank::ALIGNMENT);
        let mut up = Vec::with_capacity(rows * padded * kind.block_bytes());
        let mut values = Vec::new();
        for row in 0..rows {
            for pair in &pairs {
                if pair.up.kind() == kind {
                    up.extend_from_slice(pair.up.row(row));
                } else {
                    values.resize(pair.up.columns(), 0.0);
                    pair.up.decode_row(row, &mut values);
                    up.extend_from_slice(bytemuck::cast_slice(&values));
                }
            }
            up.resize((row + 1) * padded * kind.block_bytes(), 0);
        }
        let down = Matrix::new(Type::F32, rank, columns, down.into())?;
        Ok(Some(LowRank { down, up: Matrix::new(kind, rows, padded, up.into())? }))
    }

    /// A norm that was trained with an adapter comes whole. `values` move towards it by the adapter's scale.
    pub(super) fn adapt_norm(&self, name: &str, values: &mut [f32]) -> Result<()> {
        self.applied.borrow_mut().insert(name.to_owned());
        let original = values.to_vec();
        for adapter in &self.all {
            let own = adapter.norm(name, values.len()).with_context(|| adapter.name.clone())?;
            for ((value, original), own) in values.iter_mut().zip(&original).zip(own) {
                *value += adapter.scale * (own - original);
            }
        }
        Ok(())
    }
}

/// One adapter's part of a [`LowRank`].
struct Pair {
    down: Vec<f32>,
    up: Matrix,
}

impl Adapter {
    fn halves(&self, name: &str) -> [Option<&Tensor>; 2] {
        SUFFIXES.map(|suffix| self.gguf.tensor(&format!("{name}{suffix}")))
    }

    fn pair(&self, name: &str, rows: usize, columns: usize) -> Result<Option<Pair>> {
        ensure!(self.gguf.tensor(name).is_none(), "an adapter that replaces all of tensor {name} is not supported");
        let (a, b) = match self.halves(name) {
            [Some(a), Some(b)] => (a, b),
            [None, None] => return Ok(None),
            _ => bail!("the adapter has only one of {name}.lora_a and .lora_b"),
        };
        // The embedding table is read by row, so its halves have changed places, and `b` lies on its side.
        let is_table = name.ends_with("token_embd.weight");
        let rank = b.dims.first().copied().unwrap_or(0);
        ensure!((1..=MAX_RANK).contains(&rank), "the rank of {name} is {rank}, outside the limits of 1 to {MAX_RANK}");
        let shapes = if is_table { [[rank, rows], [rank, columns]] } else { [[columns, rank], [rank, rows]] };
        for (tensor, dims) in [a, b].into_iter().zip(shapes) {
            let Tensor { name, dims: own, .. } = tensor;
            let fits = own.iter().filter(|&&dim| dim != 1).eq(dims.iter().filter(|&&dim| dim != 1));
            ensure!(fits, "the adapter is for another model: {name} has shape {own:?}, and this one needs {dims:?}");
        }
        let (down, up) = if is_table { (b, a) } else { (a, b) };
        let values = decoded(down)?;
        decoded(up)?;
        let scale = self.scale * self.alpha.map_or(1.0, |alpha| alpha / rank as f32);
        let place = |at: usize| if is_table { at % columns * rank + at / columns } else { at };
        let down = (0..values.len()).map(|at| scale * values[place(at)]).collect();
        Ok(Some(Pair { down, up: Matrix::new(up.kind, rows, rank, up.data.clone())? }))
    }

    /// Empty if the adapter leaves it alone.
    fn norm(&self, name: &str, size: usize) -> Result<Vec<f32>> {
        ensure!(matches!(self.halves(name), [None, None]), "tensor {name} is a norm, and can have no pair of low rank");
        let Some(tensor) = self.gguf.tensor(name) else { return Ok(Vec::new()) };
        let dims = &tensor.dims;
        let fits = dims.iter().product::<usize>() == size;
        ensure!(fits, "the adapter is for another model: {name} has shape {dims:?}, and this one needs [{size}]");
        decoded(tensor)
    }
}

/// The name of the model's tensor that an adapter's is for.
fn target(tensor: &Tensor) -> &str {
    SUFFIXES.iter().find_map(|suffix| tensor.name.strip_suffix(suffix)).unwrap_or(&tensor.name)
}

fn decoded(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = vec![0.0; tensor.dims.iter().product()];
    tensor.kind.decode(&tensor.data, &mut values);
    ensure!(values.iter().all(|value| value.is_finite()), "tensor {} has values that are not finite", tensor.name);
    Ok(values)
}
