//! `pudu bench`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pudu::engine::bench::{Bench, DraftCosts, Spread};
use pudu::engine::{Engine, Settings, Weights};
use pudu::gguf::Gguf;
use pudu::text::printable;
use serde_json::json;

use super::console;
use super::flags::{GpuLayers, Loading, threads};
use super::record::rounded;

#[derive(clap::Args)]
#[command(
    after_help = "-p, -n, -d, -t, -np and -ngl take lists, as in -t 2,4 -ngl 0,99, and -m may be repeated. Every combination is timed."
)]
pub struct Args {
    /// Tokens of prefill; 0 skips it
    #[arg(short, long, alias = "n-prompt", value_name = "N", value_delimiter = ',', default_value = "512")]
    prompt_tokens: Vec<u32>,
    /// Tokens of decode; 0 skips it
    #[arg(short = 'n', long, alias = "n-gen", value_name = "N", value_delimiter = ',', default_value = "64")]
    decode_tokens: Vec<u32>,
    /// Tokens in the cache before either
    #[arg(short, long, alias = "n-depth", value_name = "N", value_delimiter = ',', default_value = "0")]
    depth: Vec<u32>,
    /// [-np] Sequences in each pass; the rates are their total
    #[arg(long, alias = "np", value_name = "N", value_delimiter = ',', default_value = "1")]
    parallel: Vec<NonZeroUsize>,
    /// Measurements to take the median of
    #[arg(short, long, alias = "repetitions", value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Load the model's MTP block, and time its drafts too
    #[arg(long, conflicts_with = "parallel")]
    drafts: bool,
    /// [-md] The same for an assistant, or an MTP block in a file of its own
    #[arg(long, alias = "md", value_name = "FILE", conflicts_with = "parallel")]
    model_draft: Option<PathBuf>,
    /// Print a line of JSON for each setting
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: Loading,
    /// Threads; 0 takes the fast cores
    #[arg(short, long, value_name = "N", value_delimiter = ',', value_parser = threads, default_value = "0")]
    threads: Vec<usize>,
    /// [-ngl] How many of the last layers run on OpenCL
    #[arg(long, aliases = ["ngl", "n-gpu-layers"], value_name = "N", value_delimiter = ',', default_value = "auto")]
    gpu_layers: Vec<GpuLayers>,
}

impl Args {
    fn times_drafts(&self) -> bool {
        self.drafts || self.model_draft.is_some()
    }
}

pub fn run(args: Args) -> Result<()> {
    let paths = args.loading.source.paths()?;
    // A misspelt name shows before the others have been timed.
    for path in &paths[1..] {
        Gguf::open(path, true)?;
    }
    let mut heading = (!args.json).then_some(HEADING);
    paths.iter().try_for_each(|path| time_model(&args, path, &mut heading))
}

fn time_model(args: &Args, path: &Path, heading: &mut Option<&str>) -> Result<()> {
    let mut first = args.loading.settings(args.threads[0], args.gpu_layers[0]);
    let mut weights = Weights::open(&path.into(), &first, &mut |_| {})?;
    if args.times_drafts() {
        first.draft_model = args.model_draft.clone();
        weights.add_companion(&first)?;
        let fault = weights.notes.last().map_or("there is neither", String::as_str);
        ensure!(weights.model.companion.is_some(), "bench times the drafts of an MTP block or an assistant: {fault}");
        ensure!(first.batch.is_none_or(|batch| batch >= 4), "timing drafts needs a -b of 4 or more");
    }
    for (gpu_layers, (threads, sequences)) in pairs(&args.gpu_layers, &pairs(&args.threads, &args.parallel)) {
        let mut settings = args.loading.settings(threads, gpu_layers);
        settings.sequences = Some(sequences.get());
        for (depth, (prompt, decode)) in pairs(&args.depth, &pairs(&args.prompt_tokens, &args.decode_tokens)) {
            let row = measure(args, path, &weights, &settings, [depth, prompt, decode].map(|count| count as usize))?;
            heading.take().map_or(Ok(()), console::write)?;
            say!("{row}")?;
        }
    }
    Ok(())
}

fn pairs<A: Copy, B: Copy>(outer: &[A], inner: &[B]) -> Vec<(A, B)> {
    outer.iter().flat_map(|&a| inner.iter().map(move |&b| (a, b))).collect()
}

const HEADING: &str = "\
| -ngl |    -t | -np |    -d |    -p | prefill tokens/s (range)  |    -n | decode tokens/s (range)   |   GB/s | model |
|-----:|------:|----:|------:|------:|:--------------------------|------:|:--------------------------|-------:|:------|
";

fn measure(
    args: &Args,
    path: &Path,
    weights: &Weights,
    settings: &Settings,
    [depth, prompt, decode]: [usize; 3],
) -> Result<String> {
    let needed = depth + prompt.max(decode).max(if args.times_drafts() { DraftCosts::ROOM } else { 1 });
    let mut settings = settings.clone();
    settings.context.get_or_insert(needed);
    let engine = Engine::new(weights, &settings, &mut |_| {})?;
    let placement = engine.placement();
    ensure!(needed <= placement.context, "-d, -p and -n need a context of {needed}, and -c is {}", placement.context);
    console::announce(&placement, engine.notes());

    let mut bench = Bench::new(engine, depth)?;
    let mut spread = |count: usize, rate: fn(&mut Bench, usize) -> Result<f64>| {
        let runs = if count == 0 { 0 } else { args.runs.get() };
        (0..runs).map(|_| rate(&mut bench, count)).collect::<Result<_>>().map(Spread::of)
    };
    let (prefill_tps, decode_tps) = (spread(prompt, Bench::prefill)?, spread(decode, Bench::decode)?);
    let drafts = args.times_drafts().then(|| bench.drafts(4 * args.runs.get())).transpose()?;
    let sequences = placement.sequences;
    let gb_per_s = decode_tps.median / sequences as f64 * (weights.read_for(sequences) - bench.pruned as f64) / 1e9;
    if args.json {
        let range = |spread: Spread| [spread.min, spread.max].map(rounded);
        let mut row = json!({
            "model": path.to_string_lossy(),
            "prefill_tps": rounded(prefill_tps.median), "decode_tps": rounded(decode_tps.median),
            "prefill_range": range(prefill_tps), "decode_range": range(decode_tps),
            "decode_gb_per_s": rounded(gb_per_s),
            "prompt_tokens": prompt, "decode_tokens": decode, "depth": depth, "sequences": sequences,
            "runs": args.runs,
            "threads": placement.threads, "gpu_layers": placement.gpu_layers, "placement": placement,
        });
        if let Some(DraftCosts { guess, checks }) = drafts {
            row["guess_cost"] = json!(rounded(guess));
            row["check_costs"] = json!(checks.map(rounded));
        }
        return Ok(row.to_string());
    }
    let cell = |count: usize, Spread { median, min, max }| match count {
        0 => format!("{count:5} | {:25}", ""),
        _ => format!("{count:5} | {:25}", format!("{median:.1} ({min:.1}-{max:.1})")),
    };
    let threads = match (placement.threads, placement.prompt_threads) {
        (decode, prefill) if decode == prefill => decode.to_string(),
        (decode, prefill) => format!("{decode}/{prefill}"),
    };
    let (layers, prefill, decode) = (placement.gpu_layers, cell(prompt, prefill_tps), cell(decode, decode_tps));
    let drafts = drafts.map(|DraftCosts { guess, checks }| format!(": a guess {guess:.3}, checks {checks:.2?}"));
    let model = format!("{}{}", printable(&path.to_string_lossy()), drafts.unwrap_or_default());
    Ok(format!(
        "| {layers:4} | {threads:>5} | {sequences:3} | {depth:5} | {prefill} | {decode} | {gb_per_s:6.1} | {model} |"
    ))
}
