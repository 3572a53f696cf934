//! Fetches and caches the indexes of conda channels.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Seek};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rattler_conda_types::{Channel, RepoDataRecord};
use rattler_repodata_gateway::sparse::SparseRepoData;
use url::Url;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::compression::decompress;
use crate::net::fetch::{Fetcher, NotFound, join};
use crate::recipe::lock::{CONDA_FORGE, RepoRequest};
use crate::storage::scratch::Scratch;
use crate::system::atomic_file::{self, AtomicFile};
use crate::system::host;

pub const SUBDIRS: [&str; 2] = ["linux-64", "noarch"];
/// rattler knows a channel by this prefix and its name, so no mirror's address reaches a message.
const PLACEHOLDER_URL: &str = "file:///";
/// An index is hundreds of megabytes, and should not be fetched again for each edit of a spec.
const CACHE_LIFETIME: Duration = Duration::from_mins(30);

/// Loads the indexes of `channels` in order of priority. conda-forge is last unless it is listed.
/// With `refresh`, no cached index is used.
pub fn load(
    fetcher: &Fetcher<'_>,
    scratch: &Scratch,
    channels: &BTreeMap<String, RepoRequest>,
    refresh: bool,
) -> Result<Vec<SparseRepoData>> {
    let mut channels: Vec<_> = channels
        .iter()
        .map(|(name, channel)| (channel.priority, name.as_str(), channel.url()))
        .collect();
    channels.sort();
    if channels.iter().all(|(_, name, _)| *name != CONDA_FORGE) {
        channels.push((None, CONDA_FORGE, None));
    }
    let mut indexes = Vec::new();
    for (_, name, address) in channels {
        let address = fetcher.mirrors.index_url(name, address.as_ref())?;
        let cache = scratch.index_folder(Digest::from_content(address.as_str()))?;
        let subdirs = load_channel(fetcher, name, &address, &cache, refresh).with_context(|| {
            Diagnostic::failure(format!("cannot fetch the index of the channel `{name}`")).hint(
                format!(
                    "check the network, or give `{name}` an address under `[mirrors]` in config.toml"
                ),
            )
        })?;
        indexes.extend(subdirs);
    }
    Ok(indexes)
}

/// Returns the name of the channel that lists `record`.
pub fn channel_name(record: &RepoDataRecord) -> &str {
    let address = record.channel.as_deref().unwrap_or_default();
    address.trim_start_matches(PLACEHOLDER_URL).trim_end_matches('/')
}

fn load_channel(
    fetcher: &Fetcher<'_>,
    name: &str,
    address: &Url,
    cache: &Path,
    refresh: bool,
) -> Result<Vec<SparseRepoData>> {
    let channel = Channel::from_url(Url::parse(&format!("{PLACEHOLDER_URL}{name}/"))?);
    let mut indexes = Vec::new();
    for (number, subdir) in SUBDIRS.into_iter().enumerate() {
        let path = cache.join(subdir);
        let is_fresh = host::age(&path).is_some_and(|age| age < CACHE_LIFETIME);
        if refresh || !is_fresh || address.scheme() == "file" {
            // A channel other than conda-forge needs only one of the two subdirs.
            let is_optional = name != CONDA_FORGE && (number == 0 || !indexes.is_empty());
            match download(fetcher, &join(address, subdir), &path) {
                Err(error) if error.is::<NotFound>() && is_optional => continue,
                result => result?,
            }
        }
        indexes.push(SparseRepoData::from_file(channel.clone(), subdir, path, None)?);
    }
    Ok(indexes)
}

/// Writes the decompressed index of `subdir` to `path`.
fn download(fetcher: &Fetcher<'_>, subdir: &Url, path: &Path) -> Result<()> {
    let download = AtomicFile::new(atomic_file::parent_folder(path), atomic_file::WRITABLE)?;
    match fetcher.fetch_index(&join(subdir, "repodata.json.zst"), download.file()) {
        Err(error) if error.is::<NotFound>() => {
            fetcher.fetch_index(&join(subdir, "repodata.json"), download.file())?;
        }
        result => result?,
    }
    download.file().rewind()?;
    let mut index = AtomicFile::new(atomic_file::parent_folder(path), atomic_file::WRITABLE)?;
    io::copy(&mut decompress(BufReader::new(download.file()))?, &mut index)?;
    index.commit(path)
}
