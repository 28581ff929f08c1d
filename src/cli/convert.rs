//! `pudu convert`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use pudu::import::{self, FileType};

use super::console::Bar;
use super::overwrite;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with config.json and safetensors, a Hugging Face repository, or a GGUF file
    #[arg(value_name = "FOLDER|REPO|FILE")]
    source: String,
    /// The type of the weights: f32, f16, q8_0, q4_0, q4_k_m, q5_k_m or q6_k
    #[arg(long = "type", alias = "outtype", value_name = "TYPE", value_parser = kind)]
    kind: FileType,
    /// Write the projector, which lets the model read images, in place of the model
    #[arg(long)]
    mmproj: bool,
    /// The GGUF file to write
    #[arg(short, long, alias = "outfile", value_name = "FILE")]
    output: PathBuf,
}

fn kind(name: &str) -> Result<FileType> {
    FileType::named(name).context("expected f32, f16, q8_0, q4_0, q4_k_m, q5_k_m or q6_k")
}

pub fn run(args: Args) -> Result<()> {
    overwrite::check_input(args.source.as_ref())?;
    let convert = if args.mmproj { import::convert_projector } else { import::convert };
    convert(&args.source, args.kind, &args.output, &mut Bar::default())?;
    note!("wrote {}", args.output.display());
    if !args.mmproj && import::has_projector(args.source.as_ref()) {
        note!("note: to have it read images, convert it again with --mmproj, to a file named mmproj-... beside this");
    }
    Ok(())
}
