//! The command line: one file a subcommand, and the only code that prints.

#[macro_use]
mod console;

mod bench;
mod chat;
mod check;
mod convert;
mod echo;
mod embed;
mod feed;
mod flags;
mod input;
mod inspect;
mod interrupt;
mod logits;
mod models;
mod overwrite;
mod perplexity;
mod process;
mod prompt_line;
mod prompts;
mod record;
mod run;
mod serve;
mod tokenize;
mod tune;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use pudu::devices::{cpu::Threads, opencl, qnn};
use pudu::text::printable;
use pudu::{Isa, Qnn, QnnBackend};

use console::Exit;

const EXAMPLES: &str = "\
Examples:
  pudu -hf HuggingFaceTB/SmolLM2-360M-Instruct -p \"Why is the sky blue?\"
  pudu -m model.gguf -f notes.txt -p \"Summarise these notes.\"
  pudu chat -m model.gguf";

/// Runs a GGUF language model on the CPU and on OpenCL. With no subcommand, it answers one prompt.
#[derive(Parser)]
#[command(name = "pudu", version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(args_override_self = true, arg_required_else_help = true, max_term_width = 110)]
#[command(before_help = EXAMPLES)]
#[command(after_help = "Long flags also work with one dash, as in llama.cpp: -hf, -ngl, -tb, -sys, -no-cnv.")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::Args,
    /// Print nothing on stderr but an error
    #[arg(short, long, alias = "log-disable", global = true, help_heading = None)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Talk with a model
    Chat(Box<chat::Args>),
    /// Serve OpenAI's API and a chat page
    Serve(Box<serve::Args>),
    /// Print a text's embedding, for search
    Embed(embed::Args),
    /// Make a GGUF from safetensors
    Convert(convert::Args),
    /// Fetch a model as -hf does, and print its path
    Download {
        #[arg(value_name = "REPO[:TYPE]")]
        repo: String,
        /// [-hff] The file to take from it
        #[arg(long, alias = "hff", value_name = "FILE")]
        hf_file: Option<String>,
        /// Fetch the model's projector in its place
        #[arg(long)]
        mmproj: bool,
    },
    /// List the cached models with their sizes, or remove some
    Models(models::Args),
    /// Time prefill and decode
    Bench(bench::Args),
    /// Find the fastest plan for this device and model, and save it
    Tune(tune::Args),
    /// Write the logits of every input token to a .npy file
    Logits(logits::Args),
    /// Measure how well a model predicts a text, as llama.cpp does
    Perplexity(perplexity::Args),
    /// Print a text's token ids
    Tokenize(tokenize::Args),
    /// List a file's metadata and tensors
    Inspect(flags::Source),
    /// List the CPU's instruction sets, the OpenCL devices and QNN's back ends
    Devices(flags::Gpu),
    /// Test every kernel against the scalar reference
    Check(check::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    process::explain_truncation();
    let arguments = flags::respell(Cli::command(), std::env::args_os());
    let matches = arguments.and_then(|arguments| Cli::command().try_get_matches_from(arguments));
    let matches = matches.unwrap_or_else(|error| console::exit_with_usage(error));
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| console::exit_with_usage(error));
    console::set_quiet(cli.quiet);
    let given = matches.subcommand().map_or(&matches, |(_, given)| given);
    if let Ok(Some(folder)) = given.try_get_one::<PathBuf>("qnn_dir") {
        process::prepare_for_qnn(folder);
    }
    let _sandbox = process::start_sandbox();
    interrupt::watch();
    let Err(error) = overwrite::check_arguments(given).and_then(|()| dispatch(cli)) else { return ExitCode::SUCCESS };
    let exit = error.downcast_ref::<Exit>();
    if matches!(exit, None | Some(Exit::Usage(_))) {
        console::complain(&error);
    }
    ExitCode::from(exit.map_or(1, Exit::status))
}

fn dispatch(cli: Cli) -> Result<()> {
    let Some(command) = cli.command else { return run::run(cli.run) };
    match command {
        Command::Chat(args) => chat::run(*args),
        Command::Serve(args) => serve::run(*args),
        Command::Embed(args) => embed::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Download { repo, hf_file, mmproj: true } => {
            let spec = hf_file.map_or(Ok(repo.clone()), |file| pudu::import::with_file(&repo, &file))?;
            say!("{}", pudu::import::resolve_projector(&spec, &mut console::Bar::default())?.display())
        }
        Command::Download { repo, hf_file, .. } => say!("{}", flags::fetch(&repo, hf_file.as_deref())?.display()),
        Command::Models(args) => models::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Logits(args) => logits::run(args),
        Command::Perplexity(args) => perplexity::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Inspect(source) => inspect::run(source),
        Command::Devices(gpu) => devices(&gpu),
        Command::Check(args) => check::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "pudu", &mut script);
            console::write(&String::from_utf8(script)?)
        }
    }
}

fn devices(gpu: &flags::Gpu) -> Result<()> {
    let names: Vec<_> = Isa::available().iter().map(Isa::to_string).collect();
    let Threads { prefill, decode } = Threads::detect();
    say!("CPU: {} of {}; threads: {decode} for generation, {prefill} for the prompt", Isa::best(), names.join(", "))?;
    for &backend in QnnBackend::value_variants().iter().filter(|&&one| gpu.qnn.is_none_or(|asked| asked == one)) {
        let Some(folder) = gpu.qnn_dir.clone() else {
            say!("QNN: not tried without --qnn-dir")?;
            break;
        };
        let line = qnn::Device::open(&Qnn { backend, folder }).map(|device| device.describe() + ": works");
        say!("{}", printable(&line.unwrap_or_else(|cause| format!("{cause:#}"))))?;
    }
    opencl::survey(&gpu.settings().opencl()).to_string().lines().try_for_each(|line| say!("{}", printable(line)))
}
