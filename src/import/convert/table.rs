//! What a family makes of its configuration: keys, and a table of the GGUF's tensors with their sources.

use std::rc::Rc;

use crate::gguf::{Metadata, Value};

#[derive(Default)]
pub struct Description {
    pub architecture: &'static str,
    pub metadata: Metadata,
    pub tensors: Vec<Wanted>,
    /// The starts of the names of stored tensors that play no part. Any other that is left over is an error.
    pub passed_over: Vec<String>,
    /// If it is only a part of the checkpoint, the starts of the names of that part's tensors.
    pub only_under: Option<&'static [&'static str]>,
    /// Subfolders with weights of their own, whose sources are `FOLDER/NAME`.
    pub modules: Vec<String>,
    /// A word by which readers must know the model, since no key says what it stands for.
    pub name_needs: Option<&'static str>,
}

impl Description {
    pub fn new(architecture: &'static str) -> Description {
        let mut model = Description { architecture, ..Description::default() };
        model.metadata.set("general.architecture", architecture);
        model
    }

    /// Sets a key under the architecture's prefix.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(&format!("{}.{key}", self.architecture), value);
    }

    pub fn set_sizes(&mut self, sizes: &[(&str, usize)]) {
        for &(key, size) in sizes {
            self.set(key, size as u32);
        }
    }

    pub fn set_list(&mut self, key: &str, sizes: impl IntoIterator<Item = usize>) {
        self.set(key, sizes.into_iter().map(|size| size as i32).collect::<Value>());
    }

    pub fn add(&mut self, parts: impl IntoIterator<Item = Wanted>) {
        self.add_under("", "", parts);
    }

    pub fn add_layer(&mut self, layer: usize, parts: impl IntoIterator<Item = Wanted>) {
        self.add_under(&format!("blk.{layer}."), &format!("layers.{layer}."), parts);
    }

    /// Puts these prefixes before each part's name and source.
    pub fn add_under(&mut self, name: &str, source: &str, parts: impl IntoIterator<Item = Wanted>) {
        for mut part in parts {
            part.name.insert_str(0, name);
            part.source.insert_str(0, source);
            let bias = part.bias();
            self.tensors.push(part);
            self.tensors.extend(bias);
        }
    }

    pub fn parameters(&self) -> u64 {
        let count = |wanted: &Wanted| wanted.dims.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
        self.tensors.iter().map(count).fold(0, u64::saturating_add)
    }
}

/// A tensor of the GGUF, and where it comes from.
///
/// It is one matrix, or one for each expert. A vector counts as a column, so that a bias moves with its matrix's rows.
/// The checkpoint may give a row any shape, as a convolution's kernel has.
#[derive(Clone, Default)]
pub struct Wanted {
    pub name: String,
    /// Without the prefixes that [`super::weights`] strips. A `*` stands for the number of an expert that is stored alone.
    pub source: String,
    /// As the GGUF has them: the length of a row first.
    pub dims: Vec<usize>,
    /// What the GGUF declares in their place, for a matrix whose rows have a shape.
    pub declared: Option<Vec<usize>>,
    pub form: Form,
    pub rows: Option<Pick>,
    pub columns: Option<Pick>,
    pub change: Option<Rc<dyn Fn(f32) -> f32>>,
    pub biased: bool,
}

#[derive(Clone, Default)]
pub enum Form {
    #[default]
    Plain,
    /// Each matrix is stored with its rows as columns.
    Transposed,
    /// Its codes are in `SOURCE_blocks`, and its scales in `SOURCE_scales`.
    Mxfp4,
    /// Not stored at all.
    Computed(Rc<dyn Fn(usize) -> f32>),
}

/// Which of the stored rows or columns each of the GGUF's is.
#[derive(Clone)]
pub struct Pick {
    /// How many are stored.
    pub among: usize,
    pub source: Rc<dyn Fn(usize) -> usize>,
}

impl Pick {
    pub fn new(among: usize, source: impl Fn(usize) -> usize + 'static) -> Pick {
        Pick { among, source: Rc::new(source) }
    }
}

/// `NAME.weight`, from `SOURCE.weight`.
pub fn weight(name: &str, source: &str, dims: &[usize]) -> Wanted {
    tensor(&format!("{name}.weight"), &format!("{source}.weight"), dims)
}

/// As [`weight`], with both names in full.
pub fn tensor(name: &str, source: &str, dims: &[usize]) -> Wanted {
    Wanted { name: name.to_owned(), source: source.to_owned(), dims: dims.to_vec(), ..Wanted::default() }
}

/// A vector that follows from the configuration.
pub fn computed(name: &str, len: usize, value: impl Fn(usize) -> f32 + 'static) -> Wanted {
    Wanted { form: Form::Computed(Rc::new(value)), ..tensor(name, "", &[len]) }
}

impl Wanted {
    /// Brings `NAME.bias` along, from `SOURCE.bias`.
    pub fn biased(self, biased: bool) -> Wanted {
        Wanted { biased, ..self }
    }

    pub fn transposed(self) -> Wanted {
        Wanted { form: Form::Transposed, ..self }
    }

    pub fn mxfp4(self) -> Wanted {
        Wanted { form: Form::Mxfp4, ..self }
    }

    pub fn rows(self, pick: Pick) -> Wanted {
        Wanted { rows: Some(pick), ..self }
    }

    pub fn columns(self, pick: Pick) -> Wanted {
        Wanted { columns: Some(pick), ..self }
    }

    /// Applies `change` to each value.
    pub fn changed(self, change: impl Fn(f32) -> f32 + 'static) -> Wanted {
        Wanted { change: Some(Rc::new(change)), ..self }
    }

    /// For a norm whose weights are stored as their distance from one.
    pub fn plus_one(self) -> Wanted {
        self.changed(|weight| weight + 1.0)
    }

    fn bias(&self) -> Option<Wanted> {
        let renamed = |name: &str| format!("{}.bias", name.trim_end_matches(".weight"));
        let dims = &self.dims[usize::from(self.dims.len() > 1)..];
        let bias = || tensor(&renamed(&self.name), &renamed(&self.source), dims);
        self.biased.then(|| Wanted { rows: self.rows.clone(), ..bias() })
    }
}
