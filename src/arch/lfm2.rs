//! Dense LFM2: a short convolution in each layer that has no key heads.

use anyhow::Result;

use super::keys::Keys;
use super::{Family, Loader, USUAL, rope};
use crate::model::{Attention, Mixer, Model, ShortConv};

pub const FAMILY: Family = Family { name: "lfm2", load, head_norms: true, output_norm: "token_embd_norm", ..USUAL };

fn load(loader: &Loader) -> Result<Model> {
    let width = loader.width;
    let taps = loader.keys.required("shortconv.l_cache", Keys::size)?;
    let window = loader.keys.nonzero("attention.sliding_window")?;
    loader.model(vec![rope::full(loader)?], |block| {
        block.layer(match loader.kv_heads[block.index] {
            0 => Mixer::ShortConv(ShortConv {
                input: block.weights.linear("shortconv.in_proj", 3 * width, width)?,
                kernel: block.weights.floats("shortconv.conv.weight", &[taps, width])?,
                taps,
                output: block.weights.linear("shortconv.out_proj", width, width)?,
            }),
            _ => Mixer::Attention(Attention { window, ..block.attention()? }),
        })
    })
}
