//! A configuration's rotary positions, in each spelling that transformers has had.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::{Config, Description, computed};
use crate::gguf::quoted;

/// The architectures whose files may hold a divisor for each frequency.
const WITH_DIVISORS: [&str; 4] = ["llama", "mistral3", "granite", "granitemoe"];

const ORIGINAL: &str = "original_max_position_embeddings";

/// transformers 5 renamed the section, and moved into it what stood beside it.
pub fn parameters(config: &Config) -> Result<Config> {
    let rope = config.section("rope_scaling")?.or(config.section("rope_parameters")?).unwrap_or_default();
    let beside = ["rope_theta", "partial_rotary_factor", "max_position_embeddings", ORIGINAL];
    Ok(rope.inheriting(config, &beside).aliased("rope_type", "type"))
}

/// The parameters of one of the `layer_types`, if it has its own.
pub fn of_layers(config: &Config, kind: &str) -> Result<Option<Config>> {
    let own = parameters(config)?.section(kind)?;
    Ok(own.map(|rope| rope.inheriting(config, &["max_position_embeddings"]).aliased("rope_type", "type")))
}

/// For a family that turns the whole of each head.
pub fn add(config: &Config, head: usize, model: &mut Description) -> Result<()> {
    let rope = parameters(config)?;
    rope.only("partial_rotary_factor", &[1.into()])?;
    add_with(&rope, head, model)
}

pub fn add_with(rope: &Config, head: usize, model: &mut Description) -> Result<()> {
    let rotated = (head as f64 * rope.get("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
    let fits = (1..=head).contains(&rotated) && rotated.is_multiple_of(2);
    ensure!(fits, "config.json: RoPE cannot turn {rotated} values of a head of {head}");
    let base = rope.positive("rope_theta", Some(10_000.0))?;
    model.set("rope.dimension_count", rotated as u32);
    model.set("rope.freq_base", base);
    let trained = rope.size("max_position_embeddings", Some(2048))?;
    let original = rope.size(ORIGINAL, Some(trained))?;
    match rope.get::<String>("rope_type")?.as_deref() {
        None | Some("default") => {}
        Some("linear") => {
            model.set("rope.scaling.type", "linear");
            model.set("rope.scaling.factor", rope.positive("factor", None)?);
        }
        // Phi-3 has had all three names for it.
        Some("longrope" | "su" | "yarn") if model.architecture == "phi3" => {
            let factor = rope.positive("factor", Some(trained as f32 / original as f32))?;
            let usual = (1.0 + factor.max(1.0).ln() / (original as f32).ln()).sqrt();
            model.set("rope.scaling.attn_factor", rope.positive("attention_factor", Some(usual))?);
            model.set("rope.scaling.original_context_length", original as u32);
            for span in ["long", "short"] {
                let factors: Vec<f32> = rope.get(&format!("{span}_factor"))?.unwrap_or_default();
                ensure!(factors.len() == rotated / 2, "config.json: {span}_factor must have {} values", rotated / 2);
                model.add([computed(&format!("rope_factors_{span}.weight"), factors.len(), move |pair| factors[pair])]);
            }
        }
        Some("yarn") => {
            model.set("rope.scaling.type", "yarn");
            model.set("rope.scaling.factor", rope.positive("factor", None)?);
            model.set("rope.scaling.original_context_length", original as u32);
            add_yarn_settings(rope, model)?;
        }
        Some("llama3") if WITH_DIVISORS.contains(&model.architecture) => {
            let factor = rope.positive("factor", None)?;
            let low = rope.positive("low_freq_factor", None)?;
            let high = rope.positive("high_freq_factor", None)?;
            ensure!(low < high, "config.json: low_freq_factor must be below high_freq_factor");
            // A pair that turns `high` times in the original context keeps its speed; one under `low` is fully slowed.
            let divisor = move |pair: usize| {
                let turns = original as f32 * base.powf(-2.0 * pair as f32 / rotated as f32) / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                1.0 / (kept + (1.0 - kept) / factor)
            };
            model.add([computed("rope_freqs.weight", rotated / 2, divisor)]);
        }
        Some(other) => bail!("cannot convert a {} model with {} RoPE scaling", model.architecture, quoted(other)),
    }
    Ok(())
}

/// llama.cpp reads these only for Mistral 3.
fn add_yarn_settings(rope: &Config, model: &mut Description) -> Result<()> {
    rope.only("attention_factor", &[])?;
    if model.architecture == "gpt-oss" {
        model.set("rope.scaling.yarn_truncate", rope.get("truncate")?.unwrap_or(true));
    } else {
        rope.only("truncate", &[true.into()])?;
    }
    if model.architecture != "mistral3" {
        rope.only("beta_fast", &[32.into()])?;
        rope.only("beta_slow", &[1.into()])?;
        return rope.only("mscale_all_dim", &[0.into()]);
    }
    model.set("rope.scaling.yarn_beta_fast", rope.positive("beta_fast", Some(32.0))?);
    model.set("rope.scaling.yarn_beta_slow", rope.positive("beta_slow", Some(1.0))?);
    rope.only("mscale", &[1.into()])?;
    if let Some(multiplier) = rope.get::<f32>("mscale_all_dim")?.filter(|_| rope.has("mscale")) {
        model.set("rope.scaling.yarn_log_multiplier", multiplier);
    }
    Ok(())
}

/// How many pairs turn by time, height and width.
pub fn add_sections(rope: &Config, usual: [u16; 3], model: &mut Description) -> Result<()> {
    let sections = rope.get("mrope_section")?.unwrap_or(usual);
    model.set_list("rope.dimension_sections", sections.into_iter().chain([0]).map(usize::from));
    Ok(())
}
