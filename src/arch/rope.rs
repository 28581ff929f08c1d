//! Folds a file's RoPE keys and factor tensors into plain frequencies.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::keys::Keys;
use super::loader::Loader;
use crate::gguf::quoted;
use crate::model::Rope;

const USUAL_BASE: f32 = 10_000.0;
/// The base, the factor, the original context and the pairs of gpt-oss, whose YaRN is not truncated. Only these tell
/// it apart, since published files have no key for that.
const YARN_OF_GPT_OSS: [f64; 4] = [150_000.0, 32.0, 4096.0, 32.0];

/// The rotation of layers that see the whole context.
pub fn full(loader: &Loader) -> Result<Rope> {
    scaled(loader, loader.keys.factor_or("rope.freq_base", "rope.global.freq_base")?.unwrap_or(USUAL_BASE))
}

/// A rotation with all of the file's scaling.
pub fn scaled(loader: &Loader, base: f32) -> Result<Rope> {
    let Loader { keys, weights, family, .. } = loader;
    let scaling = keys.string("rope.scaling.type")?.unwrap_or("linear");
    let factor = keys.factor("rope.scaling.factor")?;
    let older_factor = keys.factor("rope.scale_linear")?;
    let factor = match scaling {
        "none" => None,
        "linear" | "yarn" => factor.or(older_factor),
        "longrope" if family.rope_factors => factor,
        _ => bail!("RoPE scaling {} is not supported for the {} family", quoted(scaling), family.name),
    };
    let factor = f64::from(factor.unwrap_or(1.0));
    let original = keys.nonzero("rope.scaling.original_context_length")?.unwrap_or(loader.context);
    let mut rope = unscaled(loader, base, keys.size("rope.dimension_count")?, loader.head_size)?;
    let pairs = rope.frequencies.len();

    let yarn = Yarn::read(keys, family.yarn_multiplier)?;
    if scaling == "yarn" {
        yarn.apply(&mut rope, base.into(), factor, original)?;
    } else {
        rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
    }

    let divided = |name: &str| -> Result<Vec<f64>> {
        let factors = weights.floats(name, &[pairs])?;
        Ok(rope.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / f64::from(factor)).collect())
    };
    if family.rope_factors {
        if scaling == "longrope" || weights.has("rope_factors_long") {
            rope.long = Some((original, divided("rope_factors_long.weight")?));
            rope.frequencies = divided("rope_factors_short.weight")?;
        } else if weights.has("rope_freqs") {
            rope.frequencies = divided("rope_freqs.weight")?;
        }
    }
    Ok(rope)
}

/// The rotation of Gemma's sliding-window layers, whose distances are too short to need scaling.
pub fn sliding(loader: &Loader, head_size: usize) -> Result<Rope> {
    let keys = &loader.keys;
    let rotated = keys.size("rope.dimension_count_swa")?.or(keys.size("rope.dimension_count")?);
    let base = keys.factor_or("rope.freq_base_swa", "rope.local.freq_base")?.unwrap_or(USUAL_BASE);
    unscaled(loader, base, rotated, head_size)
}

fn unscaled(loader: &Loader, base: f32, rotated: Option<usize>, head_size: usize) -> Result<Rope> {
    let rotated = rotated.unwrap_or(head_size);
    let fits = rotated > 0 && rotated <= head_size && rotated.is_multiple_of(2);
    ensure!(fits, "RoPE cannot rotate {rotated} values of a head of {head_size} (rope.dimension_count)");
    let pairs = rotated / 2;
    Ok(Rope {
        pairing: loader.family.pairing,
        frequencies: (0..pairs).map(|pair| f64::from(base).powf(-(pair as f64) / pairs as f64)).collect(),
        long: None,
        sections: [0; 3],
        axial: None,
        magnitude: loader.keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0),
    })
}

/// Pairs that turn `fast` times or more within the original context keep their speed, those that turn `slow` times
/// or less are slowed by the factor, and those between are blended.
struct Yarn {
    fast: f64,
    slow: f64,
    /// How much of that speed is kept. With 0 the scaling is linear.
    extrapolation: f64,
    /// Whether the blend starts and ends on whole pairs.
    truncated: Option<bool>,
    magnitude: Option<f32>,
    /// How much of the usual gain in magnitude is taken back: all of it at 1.
    multiplier: Option<f32>,
}

impl Yarn {
    fn read(keys: &Keys, has_multiplier: bool) -> Result<Yarn> {
        let turns = |name| keys.factor_or(&format!("rope.scaling.yarn_{name}"), &format!("rope.scaling.{name}"));
        // A negative one says that there is none.
        let share = |key| anyhow::Ok(keys.metadata.float(&keys.used(key))?.filter(|&share| share >= 0.0));
        let extrapolation = share("rope.scaling.yarn_ext_factor")?.or(share("rope.scaling.extrapolation_factor")?);
        Ok(Yarn {
            fast: turns("beta_fast")?.unwrap_or(32.0).into(),
            slow: turns("beta_slow")?.unwrap_or(1.0).into(),
            extrapolation: extrapolation.unwrap_or(1.0).into(),
            truncated: keys.bool("rope.scaling.yarn_truncate")?,
            magnitude: keys.factor("rope.scaling.yarn_attn_factor")?,
            multiplier: if has_multiplier { keys.factor("rope.scaling.yarn_log_multiplier")? } else { None },
        })
    }

    fn apply(&self, rope: &mut Rope, base: f64, factor: f64, original: usize) -> Result<()> {
        let pairs = rope.frequencies.len() as f64;
        let pair_that_turns = |times: f64| pairs * (original as f64 / (times * TAU)).log(base);
        let ends = [self.fast, self.slow].map(pair_that_turns);
        let truncated = self.truncated.unwrap_or([base, factor, original as f64, pairs] != YARN_OF_GPT_OSS);
        let [first, last] = if truncated { [ends[0].floor(), ends[1].ceil()] } else { ends };
        let first = first.max(0.0);
        let last = last.min(2.0 * pairs - 1.0);
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let blend = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
            let slowed = blend * self.extrapolation + (1.0 - self.extrapolation);
            *frequency *= 1.0 - slowed + slowed / factor;
        }
        let gain = |share: f32| 1.0 + 0.1 * share * factor.max(1.0).ln() as f32;
        let usual = if self.extrapolation == 0.0 { 1.0 } else { gain(1.0) / self.multiplier.map_or(1.0, gain) };
        // Converters write this key both for a value that replaces the usual one and for one that multiplies it.
        if let Some(magnitude) = self.magnitude.filter(|&given| given != 1.0 && (given - usual).abs() > 1e-4) {
            bail!("a YaRN attention factor of {magnitude} is not supported (rope.scaling.yarn_attn_factor)");
        }
        rope.magnitude *= usual;
        Ok(())
    }
}
