//! Writes GGUF version 3 as a stream, so that no tensor need be whole in memory.

use std::collections::VecDeque;
use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::value::encode_string;
use super::{MAGIC, Metadata, part};
use crate::quant::Type;

/// What the header says of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Declaration {
    pub name: String,
    /// The length of a row first.
    pub dims: Vec<usize>,
    pub kind: Type,
}

impl Declaration {
    /// Bytes of data.
    pub fn size(&self) -> Result<usize> {
        let Declaration { dims, kind, .. } = self;
        let (&row, others) = dims.split_first().unwrap_or((&1, &[]));
        let block = kind.block_len();
        ensure!(row.is_multiple_of(block), "rows of {row} are not whole {kind} blocks of {block}");
        let size = kind.bytes_for(row).and_then(|row| others.iter().try_fold(row, |size, &dim| size.checked_mul(dim)));
        size.with_context(|| format!("the size of {dims:?} overflows"))
    }
}

pub struct Writer<W> {
    out: W,
    /// For each unfinished tensor: the bytes that it still lacks, and the padding after them.
    pending: VecDeque<(usize, usize)>,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[Declaration]) -> Result<Writer<W>> {
        let alignment = part::alignment(metadata)?;
        let mut header = MAGIC.to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend((tensors.len() as u64).to_le_bytes());
        header.extend((metadata.iter().len() as u64).to_le_bytes());
        for (key, value) in metadata.iter() {
            encode_string(key, &mut header);
            header.extend(value.encoded());
        }
        let mut pending = VecDeque::new();
        let mut offset = 0;
        for tensor in tensors {
            let size = tensor.size().with_context(|| format!("tensor {}", tensor.name))?;
            encode_string(&tensor.name, &mut header);
            header.extend((tensor.dims.len() as u32).to_le_bytes());
            header.extend(tensor.dims.iter().flat_map(|&dim| (dim as u64).to_le_bytes()));
            header.extend((tensor.kind as u32).to_le_bytes());
            header.extend((offset as u64).to_le_bytes());
            let padded = size.next_multiple_of(alignment);
            pending.extend((size > 0).then_some((size, padded - size)));
            offset += padded;
        }
        header.resize(header.len().next_multiple_of(alignment), 0);
        out.write_all(&header)?;
        Ok(Writer { out, pending })
    }

    /// Writes the tensors' data, in the order declared: a whole tensor, or the next piece of one.
    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let (lacking, padding) = self.pending.front_mut().context("more tensors are written than were declared")?;
        *lacking = lacking.checked_sub(data.len()).context("a tensor's data is longer than was declared")?;
        self.out.write_all(data)?;
        if *lacking == 0 {
            self.out.write_all(&vec![0; *padding])?;
            self.pending.pop_front();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        ensure!(self.pending.is_empty(), "{} declared tensors lack their data", self.pending.len());
        self.out.flush()?;
        Ok(self.out)
    }
}
