//! LoRA adapters.

use std::path::PathBuf;

use clap::Args;
use pudu::Adapter;

#[derive(Args)]
pub struct Adapters {
    /// A LoRA adapter in GGUF; repeat it, or use commas, for several
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    lora: Vec<PathBuf>,
    /// The same, with its effect multiplied by X
    #[arg(long, value_name = "FILE:X", value_delimiter = ',', value_parser = scaled)]
    lora_scaled: Vec<Adapter>,
}

impl Adapters {
    pub fn all(&self) -> Vec<Adapter> {
        self.lora.iter().map(|path| Adapter::new(path, 1.0)).chain(self.lora_scaled.iter().cloned()).collect()
    }
}

fn scaled(text: &str) -> Result<Adapter, &'static str> {
    let parts = text.rsplit_once(':').and_then(|(path, scale)| Some((path, scale.parse::<f32>().ok()?)));
    let (path, scale) = parts.filter(|(_, scale)| scale.is_finite()).ok_or("expected a file, a colon and a number")?;
    Ok(Adapter::new(path, scale))
}
