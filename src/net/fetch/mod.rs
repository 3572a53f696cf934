//! Downloads the files that a lock names into the store, and checks each against its digest.

mod downloader;
pub mod http;
mod mirrors;
mod partial_file;
mod reachability;
mod system_mirrors;
pub(super) mod urls;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Seek;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use url::Url;

pub use downloader::{Body, NotFound, Page, RemoteFile};
pub use mirrors::Mirrors;
pub use reachability::RequiredUrls;
pub use system_mirrors::debian_codename;
pub use urls::join;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Direction, Observer, with_transfers};
use crate::base::parallel::{self, Semaphore, try_for_each_index};
use crate::format::oci::Blob;
use crate::recipe::lock::{Package, RepoRequest};
use crate::storage::store::Store;
use crate::system::atomic_file;
use crate::system::config::Config;
use downloader::Downloader;
use partial_file::{PartialFile, Progress, TailReader};
use urls::redacted;

const MAX_CONNECTIONS: usize = 8;

/// A file that the store must have, and where to get it.
pub struct Download {
    /// What messages call the file.
    pub name: String,
    pub digest: Digest,
    pub size: u64,
    pub origin: Origin,
}

type LookUpUrl = dyn Fn(&Fetcher<'_>) -> Result<Url> + Sync;
type GenerateFile = dyn Fn(&Fetcher<'_>, &File) -> Result<()> + Sync;

/// Where a download comes from.
pub enum Origin {
    Url(Url),
    /// A blob in a registry. Messages show the URL.
    Registry(Url, Box<dyn RemoteFile>),
    /// The function looks the URL up, in a package index for example.
    Lookup(Box<LookUpUrl>),
    /// No server has the file, and the function writes it. An export from git is an example.
    Generated(Box<GenerateFile>),
    /// A file in a package repository.
    Repo {
        name: String,
        /// The URL that the recipe gives. Debian's repositories and conda-forge have none.
        address: Option<Url>,
        path: String,
        /// When the index that listed the file was made.
        date: Option<Timestamp>,
    },
}

impl Download {
    /// Describes a package of an apt repository or a conda channel. `date` is when the index that
    /// listed it was made.
    pub fn from_package(
        package: &Package,
        repo: Option<&RepoRequest>,
        date: Option<Timestamp>,
    ) -> Self {
        let address = repo.and_then(RepoRequest::url);
        let origin =
            Origin::Repo { name: package.repo.clone(), address, path: package.path.clone(), date };
        Self {
            name: package.file_name().into(),
            digest: package.digest,
            size: package.size,
            origin,
        }
    }
}

/// Brings files into the store, over a limited number of connections.
pub struct Fetcher<'a> {
    pub config: &'a Config,
    pub mirrors: Mirrors<'a>,
    pub store: &'a Store,
    pub observer: &'a dyn Observer,
    downloader: Downloader<'a>,
    connections: Semaphore,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        config: &'a Config,
        store: &'a Store,
        observer: &'a dyn Observer,
        offline: bool,
    ) -> Self {
        Self {
            config,
            mirrors: Mirrors::new(config),
            store,
            observer,
            downloader: Downloader::new(observer, offline),
            connections: Semaphore::new(MAX_CONNECTIONS),
        }
    }

    pub fn is_offline(&self) -> bool {
        self.downloader.offline
    }

    /// Fails for a URL on the network under `--offline`.
    pub fn check_offline(&self, url: &Url) -> Result<()> {
        self.downloader.check_offline(url)
    }

    /// Makes every transfer give up soon. What has arrived is kept for the next run.
    pub fn cancel(&self) {
        self.downloader.cancel();
    }

    /// Fetches those of `downloads` that are not in the store yet.
    pub fn fetch_all(&self, downloads: &[Download]) -> Result<()> {
        self.for_each_in_parallel(downloads, |index| self.fetch(&downloads[index], None))
    }

    /// Like [`Self::fetch_all`], but also indexes each of `blobs` while its download arrives.
    pub fn fetch_and_index(&self, downloads: &[Download], blobs: &[Blob]) -> Result<()> {
        self.for_each_in_parallel(downloads, |index| {
            let (progress, reader) = TailReader::new();
            let (fetched, indexed) = parallel::join(
                || self.fetch(&downloads[index], Some(progress)),
                || self.store.open_blob_from(&blobs[index], || Ok(reader)),
            );
            fetched?;
            // Reading along fails if the blob was stored already, or its download started again.
            if indexed.is_err() {
                self.store.open_blob(&blobs[index])?;
            }
            Ok(())
        })
    }

    /// Calls `fetch` with the index of each download, the largest first, and reports the total.
    fn for_each_in_parallel(
        &self,
        downloads: &[Download],
        fetch: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut largest_first: Vec<_> = (0..downloads.len()).collect();
        largest_first.sort_by_key(|&index| Reverse(downloads[index].size));
        let missing: BTreeMap<_, _> = downloads
            .iter()
            .filter(|download| !self.is_stored(download))
            .map(|download| (download.digest, download.size))
            .collect();
        with_transfers(
            self.observer,
            Direction::Download,
            missing.len(),
            missing.values().sum(),
            || {
                try_for_each_index(downloads.len(), MAX_CONNECTIONS, |rank| {
                    fetch(largest_first[rank])
                })
            },
        )
    }

    fn is_stored(&self, download: &Download) -> bool {
        self.store.has_blob(download.digest, download.size)
    }

    fn fetch(&self, download: &Download, progress: Option<Sender<Progress>>) -> Result<()> {
        if self.is_stored(download) {
            return Ok(());
        }
        self.fetch_missing(download, progress)
            .with_context(|| format!("cannot fetch `{}`", download.name))
    }

    fn fetch_missing(&self, download: &Download, progress: Option<Sender<Progress>>) -> Result<()> {
        // Finding a URL can take downloads of its own, so it comes before a connection is taken.
        let urls = self.urls(&download.origin)?;
        let _connection = self.connections.acquire();
        let blob_lock = self.store.lock(download.digest, || ());
        if self.is_stored(download) {
            return Ok(());
        }
        let path = self.store.blob_path(download.digest);
        let complete = |file: &File| self.fetch_into(download, &urls, file, progress);
        // Nothing can be resumed without the lock, or if the partial file is another user's.
        let progress = if blob_lock.is_some()
            && let Some(file) = self.store.open_partial(download.digest)
        {
            let progress = atomic_file::write_with_background_sync(
                &file,
                atomic_file::parent_folder(&path),
                complete,
            )?;
            self.store.commit_partial(download.digest, &file)?;
            progress
        } else {
            let temporary = self.store.create_file()?;
            let progress = temporary.write_with(complete)?;
            temporary.commit(&path)?;
            progress
        };
        if let Some(progress) = progress {
            // The reader may have stopped.
            progress.send(Progress::Stored).ok();
        }
        Ok(())
    }

    /// Returns the URLs to try, in order.
    fn urls(&self, origin: &Origin) -> Result<Vec<Url>> {
        Ok(match origin {
            Origin::Url(url) => vec![self.mirrors.rewrite_url(url)],
            Origin::Registry(url, _) => vec![url.clone()],
            Origin::Lookup(look_up) => vec![self.mirrors.rewrite_url(&look_up(self)?)],
            Origin::Repo { name, address, path, date } => {
                self.mirrors.package_urls(name, address.as_ref(), path, *date)?
            }
            Origin::Generated(_) => Vec::new(),
        })
    }

    /// Completes `file` from the first URL that has the right bytes. Gives `progress` back if its
    /// reader has seen no other bytes than those.
    fn fetch_into(
        &self,
        download: &Download,
        urls: &[Url],
        file: &File,
        progress: Option<Sender<Progress>>,
    ) -> Result<Option<Sender<Progress>>> {
        if let Origin::Generated(generate) = &download.origin {
            let (digest, _) = write_and_hash(file, || generate(self, file))?;
            ensure!(
                digest == download.digest,
                "it has other content than it had when it was locked"
            );
            return Ok(None);
        }
        let mut partial = PartialFile::new(file, progress)?;
        let mut first_error = None;
        for url in urls {
            let Err(error) = self.fetch_from(url, download, &mut partial) else {
                return Ok(partial.into_progress());
            };
            first_error.get_or_insert(error);
        }
        let error = first_error.context("it has no address")?;
        match &download.origin {
            Origin::Repo { name, .. } if error.is::<NotFound>() => Err(error.context(
                Diagnostic::failure(format!("`{name}` no longer has it"))
                    .hint("`imgbuild lock --update` chooses packages that are there today"),
            )),
            _ => Err(error),
        }
    }

    fn fetch_from(
        &self,
        url: &Url,
        download: &Download,
        partial: &mut PartialFile<'_>,
    ) -> Result<()> {
        let remote = match &download.origin {
            Origin::Registry(_, remote) => Some(remote.as_ref()),
            _ => None,
        };
        loop {
            let was_resumed = partial.size() > 0;
            self.downloader.download(url, remote, partial, Some(download.size))?;
            let (digest, size) = partial.digest_and_size();
            if (digest, size) == (download.digest, download.size) {
                return Ok(());
            }
            partial.truncate()?;
            // A resumed download gets another try, since the part from an earlier run may be bad.
            if !was_resumed {
                bail!(
                    Diagnostic::failure(format!(
                        "{} does not match its digest",
                        redacted(url)
                    ))
                    .quote(&format!(
                        "expected {} ({} bytes)\nreceived {digest} ({size} bytes)",
                        download.digest, download.size
                    ))
                    .hint("if it is a locked file and the change is intended, run `imgbuild lock --update`")
                );
            }
        }
    }

    /// Fetches a file whose digest is not known yet into the store. Returns its digest and size.
    pub fn fetch_unlocked(&self, url: &Url) -> Result<(Digest, u64)> {
        self.write_to_store(|file| self.fetch_index(&self.mirrors.rewrite_url(url), file))
    }

    /// Stores what `write` puts into a file. Returns its digest and size.
    pub fn write_to_store(&self, write: impl FnOnce(&File) -> Result<()>) -> Result<(Digest, u64)> {
        let temporary = self.store.create_file()?;
        let (digest, size) = write_and_hash(temporary.file(), || write(temporary.file()))?;
        temporary.commit(&self.store.blob_path(digest))?;
        Ok((digest, size))
    }

    /// Returns the base URL of a web page's links, and the page's text.
    pub fn fetch_page(&self, url: &Url, accept: &str) -> Result<Page> {
        self.downloader.fetch_page(url, accept)
    }

    /// Fetches a file that changes over time, and so has no digest to check.
    pub fn fetch_index(&self, url: &Url, file: &File) -> Result<()> {
        with_transfers(self.observer, Direction::Download, 1, 0, || {
            self.downloader.download(url, None, &mut PartialFile::new(file, None)?, None)
        })
    }
}

/// Empties `file`, lets `write` fill it, and returns its digest and size.
fn write_and_hash(mut file: &File, write: impl FnOnce() -> Result<()>) -> Result<(Digest, u64)> {
    file.set_len(0)?;
    write()?;
    file.rewind()?;
    Ok(Digest::from_reader(file)?)
}
