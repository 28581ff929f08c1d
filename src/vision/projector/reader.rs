//! A projector's keys and tensors, with their shapes checked.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};

use super::Kind;
use crate::arch::Keys;
use crate::gguf::{Gguf, Tensor, quoted};
use crate::model::{Clamps, Linear, Matrix, Norm};
use crate::quant::Type;
use crate::vision::resize::Filter;

/// Far above any projector's, and low enough that no size overflows.
const LONGEST_SIDE: usize = 8192;
const LARGEST_PATCH: usize = 256;
const LARGEST_MERGE: usize = 32;

pub struct Reader<'a> {
    gguf: &'a Gguf,
    kind: &'static Kind,
    pub keys: Keys<'a>,
    pub width: usize,
    pub epsilon: f32,
    pub patch: usize,
    pub merge: usize,
    known: RefCell<HashSet<String>>,
}

impl<'a> Reader<'a> {
    pub fn new(gguf: &'a Gguf, kind: &'static Kind) -> Result<Reader<'a>> {
        let keys = Keys::new(&gguf.metadata, "clip.vision");
        let patch = keys.required("patch_size", Keys::nonzero)?;
        let merge = keys.nonzero("projector.scale_factor")?.or(keys.nonzero("spatial_merge_size")?);
        let merge = merge.unwrap_or(kind.merge);
        ensure!(patch <= LARGEST_PATCH && merge <= LARGEST_MERGE, "{merge} patches of {patch} pixels are too large");
        Ok(Reader {
            gguf,
            kind,
            width: keys.required("embedding_length", Keys::nonzero)?,
            epsilon: keys.required("attention.layer_norm_epsilon", Keys::float)?,
            patch,
            merge,
            keys,
            known: RefCell::default(),
        })
    }

    /// Pixels on a token's side.
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The values of a square of patches, side by side.
    pub fn joined_width(&self) -> usize {
        self.width * self.merge * self.merge
    }

    /// A length in pixels, which must be there unless it has a `usual` value.
    pub fn side(&self, key: &str, usual: Option<usize>) -> Result<usize> {
        let side = self.keys.required(key, |keys, key| Ok(keys.nonzero(key)?.or(usual)))?;
        let allowed = self.token_side()..=LONGEST_SIDE;
        ensure!(allowed.contains(&side), "metadata {} is {side}, outside {allowed:?}", self.keys.full(key));
        Ok(side)
    }

    /// The tokens that the maker's processor fits an image to.
    pub fn token_range(&self, usual: RangeInclusive<usize>) -> Result<RangeInclusive<usize>> {
        let tokens = |key: &str, usual: usize| {
            let pixels = self.gguf.metadata.uint(&self.keys.full(key))?;
            let pixels = pixels.map(|pixels| pixels.min(LONGEST_SIDE.pow(2) as u64) as usize);
            anyhow::Ok(pixels.map_or(usual, |pixels| (pixels / self.token_side().pow(2)).max(1)))
        };
        Ok(tokens("image_min_pixels", *usual.start())?..=tokens("image_max_pixels", *usual.end())?)
    }

    pub fn filter(&self) -> Result<Filter> {
        let Some(name) = self.keys.string("image_resize_algo")? else { return Ok(self.kind.filter) };
        Filter::named(name).with_context(|| format!("resizing by {} is not supported", quoted(name)))
    }

    pub fn levels(&self) -> Result<[(f32, f32); 3]> {
        let colours = |key: &str| {
            let key = self.keys.full(key);
            let values = self.gguf.metadata.floats(&key)?.and_then(|values| values.first_chunk::<3>().copied());
            values.with_context(|| format!("metadata {key} must have 3 numbers"))
        };
        let mean = colours("image_mean")?;
        let deviation = colours("image_std")?;
        Ok([0, 1, 2].map(|colour| (1.0 / (255.0 * deviation[colour]), -mean[colour] / deviation[colour])))
    }

    fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.gguf.tensor(name).inspect(|tensor| _ = self.known.borrow_mut().insert(tensor.name.clone()))
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.find(name).with_context(|| format!("tensor {name} is missing"))
    }

    pub fn has(&self, stem: &str) -> bool {
        self.gguf.tensor(&format!("{stem}.weight")).is_some()
    }

    /// The length of a matrix's rows.
    pub fn columns(&self, stem: &str) -> Result<usize> {
        Ok(self.tensor(&format!("{stem}.weight"))?.dims.first().copied().unwrap_or(1))
    }

    /// A tensor in a layer that nobody asked for stands for a computation that we would leave out. Files also hold
    /// audio encoders, and layers beyond those in use.
    pub fn check_all_known(&self, layers: usize) -> Result<()> {
        let layer_of = |name: &str| name.strip_prefix("v.blk.")?.split_once('.')?.0.parse::<usize>().ok();
        let matters = |name: &str| layer_of(name).is_some_and(|layer| layer < layers) || name.starts_with("v.pre_ln");
        let mut names = self.gguf.tensors().map(|tensor| tensor.name.as_str());
        match names.find(|name| matters(name) && !self.known.borrow().contains(*name)) {
            Some(name) => bail!("tensor {} is unknown to the {} projector", quoted(name), self.kind.name),
            None => Ok(()),
        }
    }

    /// `name` is whole.
    pub fn floats(&self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        let Some(Tensor { dims, kind, data, .. }) = self.find(name) else { return Ok(None) };
        ensure!(dims.iter().product::<usize>() == len, "tensor {name} has shape {dims:?}, not {len} values");
        let mut values = vec![0.0; len];
        kind.decode(data, &mut values);
        Ok(Some(values))
    }

    /// Its first dimensions make up `columns`, and the others the rows.
    pub fn matrix(&self, name: &str, columns: usize) -> Result<Matrix> {
        let Tensor { dims, kind, data, .. } = self.tensor(name)?;
        let first = (1..=dims.len()).find(|&count| dims[..count].iter().product::<usize>() == columns);
        let first = first.with_context(|| format!("tensor {name} has shape {dims:?}, not rows of {columns}"))?;
        Matrix::new(*kind, dims[first..].iter().product(), columns, data.clone()).with_context(|| name.to_owned())
    }

    pub fn linear(&self, stem: &str, columns: usize) -> Result<Linear> {
        let weight = self.matrix(&format!("{stem}.weight"), columns)?;
        let bias = self.floats(&format!("{stem}.bias"), weight.rows())?;
        let bounds = |side: &str| {
            let bound = |end: &str, none: f32| {
                anyhow::Ok(self.floats(&format!("{stem}.{side}_{end}"), 1)?.map_or(none, |value| value[0]))
            };
            let [least, most] = [bound("min", f32::NEG_INFINITY)?, bound("max", f32::INFINITY)?];
            ensure!(least <= most, "the {side} of {stem} is clamped from {least} to {most}");
            Ok((least > f32::MIN || most < f32::MAX).then_some([least, most]))
        };
        Ok(Linear { weight, bias, clamps: Clamps { input: bounds("input")?, output: bounds("output")? } })
    }

    pub fn patches(&self) -> Result<Linear> {
        self.linear("v.patch_embd", 3 * self.patch * self.patch)
    }

    /// The table of learned positions, which is square.
    pub fn square_table(&self) -> Result<Matrix> {
        let table = self.matrix("v.position_embd.weight", self.width)?;
        ensure!(table.rows().isqrt().pow(2) == table.rows(), "{} positions are not a square", table.rows());
        Ok(table)
    }

    pub fn rms_norm(&self, stem: &str, size: usize) -> Result<Norm> {
        let name = format!("{stem}.weight");
        let weight = self.floats(&name, size)?.with_context(|| format!("tensor {name} is missing"))?;
        Ok(Norm { centred: false, weight, bias: None, epsilon: self.epsilon })
    }

    pub fn layer_norm(&self, stem: &str, size: usize) -> Result<Norm> {
        Ok(Norm { centred: true, bias: self.floats(&format!("{stem}.bias"), size)?, ..self.rms_norm(stem, size)? })
    }

    pub fn optional_layer_norm(&self, stem: &str, size: usize) -> Result<Option<Norm>> {
        self.has(stem).then(|| self.layer_norm(stem, size)).transpose()
    }

    /// An RMS norm without weights.
    pub fn bare_norm(&self, size: usize) -> Norm {
        Norm { centred: false, weight: vec![1.0; size], bias: None, epsilon: self.epsilon }
    }
}

/// All of a matrix's weights, for the few that have to be rearranged.
pub fn decoded(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows() * matrix.columns()];
    matrix.kind().decode(matrix.data(), &mut values);
    values
}

pub fn matrix_of(values: impl Iterator<Item = f32>, rows: usize, columns: usize) -> Result<Matrix> {
    Matrix::new(Type::F32, rows, columns, values.flat_map(f32::to_le_bytes).collect::<Vec<u8>>().into())
}
