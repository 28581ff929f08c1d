//! Speaks to Hugging Face, or to a mirror of it.

mod download;
mod header;
mod request;
mod standard;
mod tls;

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::Progress;
use request::{Passing, absolute};
use standard::StandardCopy;

const MAX_PAGES: usize = 1000;

pub struct Hub {
    endpoint: String,
    token: Option<String>,
    /// The cache of Hugging Face's own tools.
    pub(super) standard_cache: Option<PathBuf>,
    /// Before the first retry; it doubles for each further one.
    pause: Duration,
    /// Made on first use, so that a cached model does not wait for the root certificates.
    agent: OnceCell<ureq::Agent>,
}

/// An entry of a repository's listing, as the hub gives it.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Entry {
    File(RemoteFile),
    #[serde(other)]
    Other,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// The Git hash: of the file, or of its pointer if it is a large one.
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct LargeFile {
    /// The file's SHA-256.
    oid: String,
}

impl RemoteFile {
    /// A large file's SHA-256, or a small one's Git hash. The hub hides those of a gated repository behind asterisks.
    pub fn checksum(&self) -> Option<&str> {
        let (hash, digits) = match &self.lfs {
            Some(large) => (&large.oid, 64),
            None => (self.oid.as_ref()?, 40),
        };
        (hash.len() == digits && hash.chars().all(|c| c.is_ascii_hexdigit())).then_some(hash)
    }
}

impl Hub {
    pub fn from_env() -> Hub {
        let variable = |name: &str| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = variable("HF_TOKEN").or_else(|| standard::saved_token(&variable));
        Hub { standard_cache: standard::cache(&variable), ..Hub::new(&endpoint, token, Duration::from_millis(500)) }
    }

    pub fn new(endpoint: &str, token: Option<String>, pause: Duration) -> Hub {
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Hub { endpoint, token, standard_cache: None, pause, agent: OnceCell::new() }
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub fn standard_copy(&self, repository: &str) -> Option<StandardCopy> {
        StandardCopy::find(self.standard_cache.as_ref()?, repository)
    }

    /// Every file on the repository's main branch, in the order of their paths.
    pub fn list(&self, repository: &str, progress: &mut dyn Progress) -> Result<Vec<RemoteFile>> {
        let mut files = Vec::new();
        let mut url = format!("{}/api/models/{repository}/tree/main?recursive=true", self.endpoint);
        for _ in 0..MAX_PAGES {
            let (page, next) = self.persist(progress, |_| {
                let mut response = self.get(&url, 0)?;
                let next = response.headers().get_all("link").iter().find_map(|links| next_page(links.to_str().ok()?));
                let page = response
                    .body_mut()
                    .read_to_vec()
                    .map_err(|error| Passing::new(format!("the listing broke off: {error}")))?;
                Ok((page, next))
            })?;
            let page: Vec<Entry> =
                serde_json::from_slice(&page).context("the server's answer is not a listing of files")?;
            files.extend(
                page.into_iter().filter_map(|entry| if let Entry::File(file) = entry { Some(file) } else { None }),
            );
            let Some(next) = next else {
                files.sort_by(|a, b| a.path.cmp(&b.path));
                return Ok(files);
            };
            url = absolute(&url, &next)?;
        }
        bail!("its listing has more than {MAX_PAGES} pages")
    }
}

/// The target of `<target>; rel="next"` in a Link header.
fn next_page(links: &str) -> Option<String> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.replace('"', "").contains("rel=next")).map(|(target, _)| target.to_owned())
}
