//! Finds a wanted tensor's data, and reads it in the GGUF's order.

use std::ops::Range;

use anyhow::{Context, Result};

use super::WEIGHTS_PER_STEP;
use super::mxfp4::Mxfp4;
use super::output::{Data, Sink, Tensor};
use super::table::{Form, Pick, Wanted};
use super::weights::{Stored, Weights};

struct Arranged {
    wanted: Wanted,
    /// One for each expert, or else one for all.
    stored: Vec<Stored>,
    columns: usize,
    rows: usize,
    stored_columns: usize,
    stored_rows: usize,
}

pub fn find(wanted: Wanted, weights: &mut Weights) -> Result<Tensor> {
    let name = wanted.name.clone();
    let dims = wanted.declared.as_ref().unwrap_or(&wanted.dims).clone();
    let data: Box<dyn Data> = match wanted.form {
        Form::Computed(value) => Box::new((0..dims[0]).map(&*value).collect::<Vec<_>>()),
        Form::Mxfp4 => Box::new(Mxfp4::find(wanted, weights)?),
        Form::Plain | Form::Transposed => Box::new(Arranged::find(wanted, weights)?),
    };
    Ok(Tensor { name, dims, data })
}

impl Arranged {
    fn find(wanted: Wanted, weights: &mut Weights) -> Result<Arranged> {
        let is_vector = wanted.dims.len() == 1;
        let columns = if is_vector { 1 } else { wanted.dims[0] };
        let rows = wanted.dims[usize::from(!is_vector)];
        let stored_columns = wanted.columns.as_ref().map_or(columns, |pick| pick.among);
        let stored_rows = wanted.rows.as_ref().map_or(rows, |pick| pick.among);
        let matrix: &[usize] = match wanted.form {
            _ if is_vector => &[stored_rows],
            Form::Transposed => &[stored_columns, stored_rows],
            _ => &[stored_rows, stored_columns],
        };
        let outer = wanted.dims.iter().skip(2).rev();
        let stored = if wanted.source.contains('*') {
            let expert = |number: usize| weights.take(&wanted.source.replace('*', &number.to_string()), matrix);
            (0..outer.product()).map(expert).collect::<Result<_>>()?
        } else {
            vec![weights.take(&wanted.source, &outer.chain(matrix).copied().collect::<Vec<_>>())?]
        };
        Ok(Arranged { wanted, stored, columns, rows, stored_columns, stored_rows })
    }

    fn read(&self, matrix: usize, rows: Range<usize>) -> Result<Vec<f32>> {
        let &Arranged { ref wanted, columns, stored_columns, stored_rows, .. } = self;
        let stored = &self.stored[matrix % self.stored.len()];
        let start = matrix / self.stored.len() * stored_rows * stored_columns;
        let read =
            |rows: Range<usize>| stored.read(start + rows.start * stored_columns..start + rows.end * stored_columns);
        let picked = |pick: &Option<Pick>, at: usize| pick.as_ref().map_or(at, |pick| (pick.source)(at));

        let mut values = Vec::new();
        if matches!(wanted.form, Form::Transposed) {
            let whole = read(0..stored_rows)?;
            for row in rows {
                values.extend(whole[picked(&wanted.rows, row)..].iter().step_by(stored_rows));
            }
        } else if wanted.rows.is_some() {
            for row in rows.map(|row| picked(&wanted.rows, row)) {
                values.extend(read(row..row + 1)?);
            }
        } else {
            values = read(rows)?;
        }
        if let Some(pick) = &wanted.columns {
            let rows = values.chunks(stored_columns);
            values = rows.flat_map(|row| (0..columns).map(|column| row[(pick.source)(column)])).collect();
        }
        if let Some(change) = &wanted.change {
            values.iter_mut().for_each(|value| *value = change(*value));
        }
        Ok(values)
    }
}

impl Data for Arranged {
    fn write(&self, sink: &mut Sink) -> Result<()> {
        let is_transposed = matches!(self.wanted.form, Form::Transposed);
        let step = if is_transposed { self.rows } else { WEIGHTS_PER_STEP.div_ceil(self.stored_columns) };
        for matrix in 0..self.wanted.dims.iter().skip(2).product() {
            for first in (0..self.rows).step_by(step) {
                let values = self.read(matrix, first..self.rows.min(first + step));
                sink.values(&values.with_context(|| format!("cannot read {}", self.wanted.source))?)?;
            }
        }
        Ok(())
    }
}

impl Data for Vec<f32> {
    fn write(&self, sink: &mut Sink) -> Result<()> {
        sink.values(self)
    }
}
