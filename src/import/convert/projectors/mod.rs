//! The image encoder of a checkpoint, as llama.cpp's `mmproj` file. The language model is converted apart.

mod gemma4;
mod qwen;
mod siglip;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::config::Config;
use super::input::Input;
use super::table::{Description, Pick, Wanted, tensor, weight};
use crate::gguf::{Value, quoted};

type Describe = fn(&Input, &mut Projector) -> Result<()>;

/// By `model_type`: the projector's type, and the starts of the names of its stored tensors.
const PROJECTORS: &[(&[&str], &str, &[&str], Describe)] = &[
    (&["idefics3", "smolvlm"], "idefics3", &["vision_model.", "connector."], siglip::idefics3),
    (&["gemma3"], "gemma3", &["vision_tower.", "multi_modal_projector."], siglip::gemma3),
    (&["lfm2_vl"], "lfm2", &["vision_tower.", "multi_modal_projector."], siglip::lfm2),
    (&["gemma4"], "gemma4v", &["vision_tower.", "embed_vision."], gemma4::describe),
    (&["qwen3_vl", "qwen3_5", "qwen3_5_moe"], "qwen3vl_merger", &["visual."], qwen::describe),
];

/// A projector in the making.
struct Projector {
    model: Description,
    /// `vision_config`, and the settings of the image processor.
    vision: Config,
    processor: Config,
    /// Of the language model.
    text_width: usize,
}

/// The sizes that every encoder has.
#[derive(Clone, Copy)]
struct Tower {
    width: usize,
    inner: usize,
    layers: usize,
    patch: usize,
}

/// Whether the model reads images by an encoder that converts. It needs only config.json.
pub fn has_one(input: &Input) -> bool {
    let is_named = |name: &&str| input.whole.value("model_type").is_some_and(|own| own == name);
    input.whole.has("vision_config") && PROJECTORS.iter().any(|(types, ..)| types.iter().any(is_named))
}

pub fn describe(input: &Input) -> Result<Description> {
    let vision = input.whole.section("vision_config")?.context("it has no image encoder")?;
    let model_type: String = input.whole.get("model_type")?.context("config.json has no model_type")?;
    let known = PROJECTORS.iter().find(|(types, ..)| types.contains(&model_type.as_str()));
    let (_, kind, towers, describe) =
        known.with_context(|| format!("cannot convert the image encoder of model type {}", quoted(&model_type)))?;
    let nested = input.file("processor_config.json")?.section("image_processor")?;
    let processor = nested.map_or_else(|| input.file("preprocessor_config.json"), Ok)?;
    processor.only("do_resize", &[json!(true)])?;
    processor.only("do_rescale", &[json!(true)])?;

    let mut model = Description::new("clip");
    model.metadata.set("general.type", "mmproj");
    model.set("projector_type", *kind);
    model.set("has_vision_encoder", true);
    model.set("use_gelu", true);
    model.only_under = Some(towers);
    let mut projector = Projector { model, vision, processor, text_width: input.text.size("hidden_size", None)? };
    describe(input, &mut projector)?;
    projector.set_sizes(&[("projection_dim", projector.text_width)]);
    if let Some(number) = projector.processor.get::<u8>("resample")? {
        let filter = match number {
            1 => "lanczos",
            2 => "bilinear",
            3 => "bicubic",
            _ => bail!("cannot convert a processor whose resample is {number}"),
        };
        projector.set("image_resize_algo", filter);
    }
    Ok(projector.model)
}

impl Projector {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.model.set(&format!("vision.{key}"), value);
    }

    fn set_sizes(&mut self, sizes: &[(&str, usize)]) {
        for &(key, size) in sizes {
            self.set(key, size as u32);
        }
    }

    /// Reads the sizes by SigLIP's names, and writes their keys. The positions are made for an image of `side` pixels.
    fn tower(&mut self, side: usize) -> Result<Tower> {
        let vision = &self.vision;
        vision.only("hidden_act", &[json!("gelu_pytorch_tanh"), json!("gelu_new")])?;
        vision.only("num_channels", &[json!(3)])?;
        let tower = Tower {
            width: vision.size("hidden_size", None)?,
            inner: vision.size("intermediate_size", None)?,
            layers: vision.layers("num_hidden_layers")?,
            patch: vision.size("patch_size", None)?,
        };
        let heads = vision.size("num_attention_heads", None)?;
        let epsilon = vision.positive("layer_norm_eps", Some(1e-6))?;
        self.set("attention.layer_norm_epsilon", epsilon);
        self.set_sizes(&[
            ("embedding_length", tower.width),
            ("feed_forward_length", tower.inner),
            ("block_count", tower.layers),
            ("attention.head_count", heads),
            ("patch_size", tower.patch),
            ("image_size", side),
        ]);
        Ok(tower)
    }

    /// Most processors bring a colour to between -1 and 1, unless they say otherwise.
    fn set_levels(&mut self, usually_normalises: bool) -> Result<()> {
        let normalises = self.processor.get("do_normalize")?.unwrap_or(usually_normalises);
        for (key, neutral) in [("image_mean", 0.0), ("image_std", 1.0)] {
            let usual = [if usually_normalises { 0.5 } else { neutral }; 3];
            let values: [f32; 3] = if normalises { self.processor.get(key)?.unwrap_or(usual) } else { [neutral; 3] };
            self.set(key, values.into_iter().collect::<Value>());
        }
        Ok(())
    }

    /// The areas that an image is fitted between.
    fn set_pixels(&mut self, least: usize, most: usize) -> Result<()> {
        ensure!(least <= most && most <= i32::MAX as usize, "cannot fit an image to {least} to {most} pixels");
        self.set_sizes(&[("image_min_pixels", least), ("image_max_pixels", most)]);
        Ok(())
    }
}

impl Tower {
    /// The kernel that embeds a patch, as a convolution stores it.
    fn patches(self, name: &str, source: &str) -> Wanted {
        let Tower { width, patch, .. } = self;
        Wanted { declared: Some(vec![patch, patch, 3, width]), ..tensor(name, source, &[3 * patch * patch, width]) }
    }

    /// The same from a matrix that takes each pixel's colours together.
    fn patches_by_pixel(self, source: &str) -> Wanted {
        let pixels = self.patch * self.patch;
        let order = Pick::new(3 * pixels, move |column| column % pixels * 3 + column / pixels);
        self.patches("v.patch_embd.weight", source).columns(order)
    }
}

/// A layer norm, or a matrix, with its bias.
fn biased(name: &str, source: &str, dims: &[usize]) -> Wanted {
    weight(name, source, dims).biased(true)
}
