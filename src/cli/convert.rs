//! `pudu convert`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use pudu::import::{self, FileType};

use super::console::Bar;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with config.json and safetensors, or a Hugging Face repository
    #[arg(value_name = "FOLDER|REPO")]
    source: String,
    /// The type of the weights: f32, f16, q8_0 or q4_0
    #[arg(long = "type", alias = "outtype", value_name = "TYPE", value_parser = kind)]
    kind: FileType,
    /// The GGUF file to write
    #[arg(short, long, alias = "outfile", value_name = "FILE")]
    output: PathBuf,
}

fn kind(name: &str) -> Result<FileType> {
    FileType::named(name).context("expected f32, f16, q8_0 or q4_0")
}

pub fn run(args: Args) -> Result<()> {
    import::convert(&args.source, args.kind, &args.output, &mut Bar::default())?;
    note!("wrote {}", args.output.display());
    Ok(())
}
