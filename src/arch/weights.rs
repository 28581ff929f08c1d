//! Finds tensors by name, checks their shapes, and remembers which were asked for.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::{Adapters, Family};
use crate::gguf::{Gguf, Tensor, quoted};
use crate::model::{Linear, Matrix, Norm};

#[derive(Clone)]
pub struct Weights<'a> {
    gguf: &'a Gguf,
    family: &'static Family,
    epsilon: f32,
    /// Goes before every name: nothing, or `blk.N.`.
    prefix: String,
    known: Rc<RefCell<HashSet<&'a str>>>,
    /// The known tensors that play no part.
    skipped: Rc<RefCell<HashSet<&'a str>>>,
    pub adapters: Rc<Adapters>,
}

impl<'a> Weights<'a> {
    pub fn new(gguf: &'a Gguf, family: &'static Family, epsilon: f32) -> Weights<'a> {
        Weights {
            gguf,
            family,
            epsilon,
            prefix: String::new(),
            known: Rc::default(),
            skipped: Rc::default(),
            adapters: Rc::default(),
        }
    }

    pub fn of_layer(&self, layer: usize) -> Weights<'a> {
        Weights { prefix: format!("blk.{layer}."), ..self.clone() }
    }

    /// Asking for a tensor makes it known, so only ask for those that are then used or rightly left out.
    fn find(&self, name: &str) -> Option<&'a Tensor> {
        let tensor = self.gguf.tensor(&format!("{}{name}", self.prefix))?;
        self.known.borrow_mut().insert(&tensor.name);
        Some(tensor)
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.find(name).with_context(|| format!("tensor {}{name} is missing", self.prefix))
    }

    fn shaped(&self, name: &str, dims: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.tensor(name)?;
        let dim = |dims: &[usize], axis: usize| dims.get(axis).copied().unwrap_or(1);
        let same = (0..dims.len().max(tensor.dims.len())).all(|axis| dim(dims, axis) == dim(&tensor.dims, axis));
        ensure!(same, "tensor {} has shape {:?}, but the metadata calls for {dims:?}", tensor.name, tensor.dims);
        Ok(tensor)
    }

    pub fn has(&self, stem: &str) -> bool {
        self.find(&format!("{stem}.weight")).is_some()
    }

    /// Accepts tensors that play no part.
    pub fn skip(&self, stems: &[&str]) {
        let tensors = stems.iter().filter_map(|stem| self.find(&format!("{stem}.weight")));
        self.skipped.borrow_mut().extend(tensors.map(|tensor| tensor.name.as_str()));
    }

    pub fn skip_layers(&self, layers: std::ops::Range<usize>) {
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
        let names = self.gguf.tensors().map(|tensor| tensor.name.as_str());
        for name in names.filter(|name| layer_of(name).is_some_and(|layer| layers.contains(&layer))) {
            self.known.borrow_mut().insert(name);
            self.skipped.borrow_mut().insert(name);
        }
    }

    /// A tensor that nobody asked for stands for a computation that we would leave out.
    pub fn check_all_known(&self) -> Result<()> {
        match self.gguf.tensors().find(|tensor| !self.known.borrow().contains(tensor.name.as_str())) {
            Some(tensor) => bail!("tensor {} is unknown to the {} family", quoted(&tensor.name), self.family.name),
            None => Ok(()),
        }
    }

    pub fn check_adapters(&self) -> Result<()> {
        self.adapters.check_all_applied(&self.skipped.borrow())
    }

    /// `matrix` with what the adapters have for the tensor `name`, and no other's.
    pub fn adapt(&self, name: &str, matrix: Matrix) -> Result<Matrix> {
        let low_rank = self.adapters.low_rank(name, matrix.rows(), matrix.columns())?;
        Ok(matrix.adapted(low_rank))
    }

    /// A small tensor, decoded. `name` is whole, and `dims` are in the file's order.
    pub fn floats(&self, name: &str, dims: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.shaped(name, dims)?;
        let mut values = vec![0.0; dims.iter().product()];
        tensor.kind.decode(&tensor.data, &mut values);
        ensure!(values.iter().all(|value| value.is_finite()), "tensor {} has values that are not finite", tensor.name);
        Ok(values)
    }

    pub fn optional_floats(&self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.find(name).map(|_| self.floats(name, &[len])).transpose()
    }

    pub fn rows(&self, stem: &str) -> Result<usize> {
        Ok(self.tensor(&format!("{stem}.weight"))?.dims.get(1).copied().unwrap_or(1))
    }

    pub fn matrix(&self, stem: &str, rows: usize, columns: usize) -> Result<Matrix> {
        let tensor = self.shaped(&format!("{stem}.weight"), &[columns, rows])?;
        let matrix = Matrix::new(tensor.kind, rows, columns, tensor.data.clone());
        self.adapt(&tensor.name, matrix.with_context(|| format!("tensor {}", tensor.name))?)
    }

    pub fn linear(&self, stem: &str, rows: usize, columns: usize) -> Result<Linear> {
        let weight = self.matrix(stem, rows, columns)?;
        let biased = ["attn_q", "attn_k", "attn_v", "attn_qkv"].contains(&stem) || self.family.biased.contains(&stem);
        let bias = if biased { self.optional_floats(&format!("{stem}.bias"), rows)? } else { None };
        Ok(Linear { bias, ..weight.into() })
    }

    /// Takes a tensor of `count` projections apart into views.
    pub fn stack(&self, stem: &str, count: usize, rows: usize, columns: usize) -> Result<Vec<Linear>> {
        let tensor = self.shaped(&format!("{stem}.weight"), &[columns, rows, count])?;
        let whole = Matrix::new(tensor.kind, count * rows, columns, tensor.data.clone());
        let whole = whole.with_context(|| format!("tensor {}", tensor.name))?;
        let name = format!("{stem}.bias");
        let biased = self.family.biased.contains(&stem) && self.find(&name).is_some();
        let biases = biased.then(|| self.floats(&name, &[rows, count])).transpose()?;
        let one = |index: usize| {
            let own = index * rows..(index + 1) * rows;
            let mut linear = Linear::from(whole.view(own.clone())?);
            linear.bias = biases.as_ref().map(|biases| biases[own].to_vec());
            Ok(linear)
        };
        (0..count).map(one).collect()
    }

    /// Takes a fused projection apart into views of so many rows each.
    pub fn fused<const N: usize>(&self, stem: &str, rows: [usize; N], columns: usize) -> Result<[Linear; N]> {
        let whole = self.linear(stem, rows.iter().sum(), columns)?;
        let mut parts = std::array::from_fn(|_| whole.clone());
        let mut start = 0;
        for (part, rows) in parts.iter_mut().zip(rows) {
            part.weight = whole.weight.view(start..start + rows)?;
            part.bias = whole.bias.as_ref().map(|bias| bias[start..start + rows].to_vec());
            start += rows;
        }
        Ok(parts)
    }

    pub fn norm(&self, stem: &str, size: usize) -> Result<Norm> {
        let centred = self.family.centred_norms;
        let mut weight = self.floats(&format!("{stem}.weight"), &[size])?;
        self.adapters.adapt_norm(&format!("{}{stem}.weight", self.prefix), &mut weight)?;
        let bias = centred.then(|| self.floats(&format!("{stem}.bias"), &[size])).transpose()?;
        Ok(Norm { centred, weight, bias, epsilon: self.epsilon })
    }

    pub fn norm_if(&self, present: bool, stem: &str, size: usize) -> Result<Option<Norm>> {
        present.then(|| self.norm(stem, size)).transpose()
    }
}
