//! `pudu serve`.

use std::net::{TcpListener, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pudu::api::{EmbeddingService, Service};
use pudu::{Embedder, ErrorKind, Overflow, Pooling, Prompt, Session};

use super::console::{self, Exit};
use super::flags::{Answer, Load, Recipe};
use super::interrupt;
use crate::serve::{self, Access, Models, Options, Origin, Stop};

#[derive(clap::Args)]
#[command(mut_arg("prompt_cache", |flag| flag.hide(true)))]
pub struct Args {
    /// The address to listen on. Any but loopback needs an API key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value = "8080")]
    port: u16,
    /// The key that clients must send [default: $PUDU_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Let this origin's pages use the server, and answer to its host's name; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<Origin>,
    /// [-np] How many answers share each pass
    #[arg(long, alias = "np", value_name = "N", default_value = "4")]
    parallel: NonZeroUsize,
    /// The model's name in replies [default: its file's]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// [-to] How long a client may take to send its headers or its body, or to read on
    #[arg(long, alias = "to", value_name = "SECONDS", default_value = "30", value_parser = 1..=86400)]
    timeout: i64,
    /// A second model, for /v1/embeddings. An embedding model alone can be given with -m
    #[arg(long, value_name = "FILE")]
    embedding_model: Option<PathBuf>,
    /// The most tokens in a text to embed; 0 is the trained length [default: the makers' length, up to 4096]
    #[arg(long, value_name = "N")]
    embedding_ctx_size: Option<usize>,
    /// Which tokens an embedding comes from [default: as the file says]
    #[arg(long, value_name = "mean|cls|last", hide_possible_values = true)]
    pooling: Option<Pooling>,
    /// Leave out the end of a text that is too long to embed, unless its request says otherwise
    #[arg(long)]
    truncate: bool,
    /// llama-server's way to say that -m is an embedding model.
    #[arg(long, alias = "embedding", hide = true)]
    embeddings: bool,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    answer: Answer,
}

pub fn run(args: Args) -> Result<()> {
    let recipe = args.answer.recipe()?;
    if recipe.prompt_cache.is_some() {
        bail!(Exit::Usage("a server keeps its prompts in memory, and takes no --prompt-cache"));
    }
    // Before the model, so that a port that is taken shows at once. Early clients wait until it has loaded.
    let (listener, access) = listen(&args)?;
    let path = args.load.path()?;
    let name = args.alias.clone().unwrap_or_else(|| name_of(&path));
    let only_embeds = args.embedding_model.is_none()
        && (args.embeddings || args.pooling.is_some() || Embedder::suits(&path.as_path().into()));
    // The embedding model first, so that the other's share of the memory is what is left.
    let (embedder, embedding_service) = match &args.embedding_model {
        Some(other) => Some(load_embedder(&args, other, name_of(other))?),
        None => only_embeds.then(|| load_embedder(&args, &path, name.clone())).transpose()?,
    }
    .unzip();
    let (session, service) = (!only_embeds).then(|| load_session(&args, &recipe, &path, name)).transpose()?.unzip();

    let stop = Stop::new();
    let timeout = Duration::from_secs(args.timeout.unsigned_abs());
    let report = |failure: &pudu::api::Failure| console::complain(&failure.error.clone().into());
    let options = Options { service, embedding_service, access, timeout, stop: stop.clone(), report };
    interrupt::start_server(move || stop.set());
    note!("listening on http://{}", listener.local_addr()?);
    serve::run(listener, Models { session, embedder }, options)
}

fn name_of(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into()
}

fn load_session(args: &Args, recipe: &Recipe, path: &Path, name: String) -> Result<(Session, Service)> {
    let mut settings = args.load.settings();
    settings.sequences = Some(args.parallel.get());
    let session = recipe.load(path, &settings)?;
    session.preparer().tokenizer().prepare()?;

    let mut service = Service::new(name, session.preparer().clone());
    service.defaults = recipe.request(&session, Prompt::Chat(recipe.system.iter().cloned().collect()));
    service.check_defaults()?;
    console::announce(&session.placement(), session.notes());
    match service.settle_projector() {
        Ok(()) => note!("note: the model reads images"),
        // Most models have none, but one that failed is worth knowing of.
        Err(fault) if fault.kind() != ErrorKind::InvalidRequest => {
            note!("note: images are refused: {}", console::explain(&fault))
        }
        Err(_) => {}
    }
    if let Err(fault) = session.preparer().template() {
        note!("note: only /v1/completions will work, since {}", console::explain(&fault));
    }
    Ok((session, service))
}

fn load_embedder(args: &Args, path: &Path, name: String) -> Result<(Embedder, EmbeddingService)> {
    let mut settings = args.load.settings();
    settings.pooling = args.pooling;
    // Beside a chat model, -c is that one's.
    settings.context = args.embedding_ctx_size.or(settings.context.filter(|_| args.embedding_model.is_none()));
    settings.adapters.retain(|_| args.embedding_model.is_none());
    let embedder = Embedder::load(path, &settings)?;
    embedder.reader().tokenizer().prepare()?;

    let mut service = EmbeddingService::new(name, &embedder);
    service.overflow = if args.truncate { Overflow::Truncate } else { Overflow::Refuse };
    console::announce(&embedder.placement(), embedder.notes());
    Ok((embedder, service))
}

fn listen(args: &Args) -> Result<(TcpListener, Access)> {
    let variable = std::env::var_os("PUDU_API_KEY").filter(|key| !key.is_empty());
    // A file's last newline is no part of a key.
    let key = args.api_key.clone().or(variable.map(|key| key.to_string_lossy().into())).map(|key| key.trim().into());
    if key.as_ref().is_some_and(|key: &String| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
        bail!(Exit::Usage("an API key is one or more ASCII characters, without spaces"));
    }
    let host = args.host.trim_matches(['[', ']']);
    let addresses = (host, args.port).to_socket_addrs().with_context(|| format!("cannot find the host {host}"))?;
    let addresses: Vec<_> = addresses.collect();
    let is_on_loopback = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
    if !is_on_loopback && key.is_none() {
        bail!(Exit::Usage("other machines can reach this --host: give --api-key, or set PUDU_API_KEY"));
    }
    let listener = TcpListener::bind(&addresses[..]);
    let listener = listener.with_context(|| format!("cannot listen on port {} of {host}", args.port))?;
    Ok((listener, Access { is_on_loopback, key, origins: args.allow_origin.clone() }))
}
