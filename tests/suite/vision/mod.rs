//! Questions about images, on a tiny model for each projector.

pub mod checkpoint;
mod reuse;

use serde_json::Value;

use crate::support::{Run, command, pudu, tiny};
use checkpoint::{Converted, path};

impl Converted {
    /// One token about these images, with every token's log-probability.
    fn ask(&self, images: &[impl AsRef<str>], prompt: &str, flags: &[&str]) -> Run {
        let mut command = command(["-m", &self.model, "-p", prompt, "-t", "2", "-n", "1", "--temp", "0"]);
        for image in images {
            command.args(["--image", &path(image.as_ref())]);
        }
        Run::of(command.args(["--ignore-eos", "--logprobs", "320"]).args(flags))
    }

    fn check(&self, flags: &[&str]) {
        for question in &self.fixture.questions {
            let record = self.ask(&question.images, &self.fixture.prompt, flags).json();
            assert_eq!(record["prompt_tokens"], question.tokens);
            assert_eq!(record["encoded_images"], question.images.len());
            let [got, want] = [logprobs(&record), question.logits.clone()].map(|values| {
                let mean = values.iter().sum::<f64>() / values.len() as f64;
                values.into_iter().map(|value| value - mean).collect::<Vec<_>>()
            });
            assert_eq!(got.len(), want.len());
            let distance: f64 = got.iter().zip(&want).map(|(got, want)| (got - want).powi(2)).sum();
            let error = (distance / want.iter().map(|want| want * want).sum::<f64>()).sqrt();
            assert!(error <= self.fixture.tolerance, "{} {:?} {flags:?}: off by {error}", self.model, question.images);
        }
    }
}

fn logprobs(record: &Value) -> Vec<f64> {
    let mut all = record["logprobs"][0]["top"].as_array().unwrap().clone();
    all.sort_by_key(|entry| entry["id"].as_u64());
    all.iter().map(|entry| entry["logprob"].as_f64().unwrap()).collect()
}

#[test]
fn each_projector_gives_the_logits_of_transformers() {
    for name in ["idefics3", "gemma3", "gemma4-small", "gemma4-large", "lfm2", "qwen3vl", "qwen35"] {
        Converted::new(name).check(&["-ngl", "0"]);
    }
}

/// Between them they have all that only images need of a device.
#[test]
fn opencl_gives_them_too() {
    for name in ["gemma4-small", "gemma4-large", "qwen3vl"] {
        Converted::new(name).check(&["-ngl", "99"]);
    }
}

#[test]
fn the_limit_bounds_an_images_tokens_or_names_the_least() {
    let tokens = |model: &Converted, limit: &str| {
        model.ask(&["wide.png"], "?", &["--image-max-tokens", limit]).json()["prompt_tokens"].as_u64().unwrap()
    };
    // Besides the image: "user:" and a line break, its markers, "?", the end of the turn and "model:".
    let qwen = Converted::new("qwen3vl");
    assert_eq!(["1", "12", "0"].map(|limit| tokens(&qwen, limit) - 16), [1, 8, 24]);
    let smol = Converted::new("idefics3");
    assert_eq!(["4", "19", "20"].map(|limit| tokens(&smol, limit) - 17), [4, 4, 4 * 6 + 2 + 4]);
    smol.ask(&["wide.png"], "?", &["--image-max-tokens", "3"]).fails_with("needs 4 tokens for an image");
}

#[test]
fn a_projector_is_found_beside_its_model_and_refused_by_another() {
    let lfm2 = Converted::new("lfm2");
    let smol = Converted::new("idefics3");
    let wanted = logprobs(&lfm2.ask(&["wide.png"], "?", &[]).json());
    lfm2.ask(&["wide.png"], "?", &["--mmproj", &smol.projector]).fails_with("is of another model");
    lfm2.ask(&["wide.png"], "?", &["--mmproj", &smol.model]).fails_with("this is not a projector");
    lfm2.ask(&["wide.png"], "?", &["--no-mmproj"]).fails_with("reads only text");
    pudu(["-m", &tiny("arch/llama"), "--mmproj", &smol.projector, "-p", "a"]).fails_with("is of another model");

    std::fs::rename(&lfm2.projector, lfm2.scratch.path("away")).unwrap();
    lfm2.ask(&["wide.png"], "?", &[]).fails_with("no projector (mmproj) lies beside it: see --mmproj");
    std::fs::copy(&smol.projector, lfm2.scratch.path("mmproj-F16.gguf")).unwrap();
    lfm2.ask(&["wide.png"], "?", &[]).fails_with("no projector beside it fits");
    lfm2.scratch.file("a-mmproj-cut.gguf", "GGUF");
    std::fs::rename(lfm2.scratch.path("away"), lfm2.scratch.path("x.mmproj.gguf")).unwrap();
    assert_eq!(logprobs(&lfm2.ask(&["wide.png"], "?", &[]).json()), wanted);
}

#[test]
fn a_projector_of_the_same_shape_is_passed_over_if_it_is_named_for_another_model() {
    let smol = Converted::new("idefics3");
    let tuned = smol.scratch.path("tuned");
    std::fs::rename(smol.scratch.path("idefics3"), &tuned).unwrap();
    std::fs::remove_file(&smol.projector).unwrap();
    let projector = smol.scratch.path("mmproj-Q8_0.gguf");
    pudu(["convert", &tuned, "--type", "q8_0", "--mmproj", "-o", &projector]).ok();
    smol.ask(&["wide.png"], "?", &[]).fails_with("was made for \"tuned\"");
    smol.ask(&["wide.png"], "?", &["--mmproj", &projector]).ok();
}

#[test]
fn text_that_spells_an_images_markers_stays_text() {
    for (name, marker) in [("idefics3", "<image>"), ("gemma3", "<start_of_image>"), ("qwen3vl", "<|image_pad|>")] {
        let model = Converted::new(name);
        for images in [&[][..], &["wide.png"]] {
            let [spelled, plain] = [marker, &"x".repeat(marker.len())].map(|text| model.ask(images, text, &[]).json());
            assert_eq!(spelled["prompt_tokens"], plain["prompt_tokens"], "{name}");
        }
        model.ask(&["wide.png"], marker, &["--chat-template", "chatml"]).fails_with("chat template");
    }
}

#[test]
fn a_bad_image_is_named_before_the_model_is_looked_for() {
    let image = path("lfm2.json");
    pudu(["-m", "absent.gguf", "--image", &image, "-p", "?"]).fails_with("lfm2.json: this is not a JPEG");
}
