//! The one downloader. It fetches exactly the files that a lock names, and checks each by hash.

mod download;
pub mod http;
mod mirrors;
mod partial_file;
mod probe;
mod system_mirrors;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Seek;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, bail, ensure};
use url::Url;

pub use download::{Gateway, Missing};
pub use mirrors::{Mirrors, Origin, join, redacted};
pub use probe::Needs;
pub use system_mirrors::debian_codename;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Direction, Observer, transfers};
use crate::base::parallel::{Semaphore, both, side_by_side};
use crate::format::oci::Blob;
use crate::recipe::lock::{Package, RepoRequest};
use crate::storage::store::Store;
use crate::system::atomic_file;
use crate::system::config::Config;
use download::Downloader;
use partial_file::{Arriving, News, PartialFile};

const CONNECTIONS: usize = 8;

pub struct Download {
    pub name: String,
    pub digest: Digest,
    pub size: u64,
    pub origin: Origin,
}

impl Download {
    /// A file of an apt repository or of conda-forge. `date` is when its index was made.
    pub fn of(
        package: &Package,
        repo: Option<&RepoRequest>,
        date: Option<jiff::Timestamp>,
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

pub struct Fetcher<'a> {
    pub config: &'a Config,
    pub mirrors: Mirrors<'a>,
    pub store: &'a Store,
    pub observer: &'a dyn Observer,
    client: Downloader<'a>,
    connections: Semaphore,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        config: &'a Config,
        store: &'a Store,
        observer: &'a dyn Observer,
        offline: bool,
    ) -> Self {
        let client = Downloader::new(observer, offline);
        let connections = Semaphore::new(CONNECTIONS);
        Self { config, mirrors: Mirrors::new(config), store, observer, client, connections }
    }

    pub fn is_offline(&self) -> bool {
        self.client.offline
    }

    /// Refuses a network address under `--offline`.
    pub fn permit(&self, url: &Url) -> Result<()> {
        self.client.permit(url)
    }

    /// Makes every transfer give up soon. What they got is kept for the next run.
    pub fn cancel(&self) {
        self.client.cancel();
    }

    /// Brings into the store those of `downloads` that it lacks.
    pub fn fetch_all(&self, downloads: &[Download]) -> Result<()> {
        self.in_turns(downloads, |number| self.fetch(&downloads[number], None))
    }

    /// Like [`Self::fetch_all`] for the blobs of `layers`, which are made readable as they come.
    pub fn fetch_layers(&self, downloads: &[Download], layers: &[Blob]) -> Result<()> {
        self.in_turns(downloads, |number| {
            let (reader, arriving) = Arriving::new();
            let (fetched, layer) = both(
                || self.fetch(&downloads[number], Some(reader)),
                || self.store.layer_from(&layers[number], || Ok(arriving)),
            );
            fetched?;
            // It could not be read along if it was there already, or had to start again.
            layer.or_else(|_| self.store.layer(&layers[number])).map(drop)
        })
    }

    fn in_turns(
        &self,
        downloads: &[Download],
        fetch: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut largest_first: Vec<_> = downloads.iter().enumerate().collect();
        largest_first.sort_by_key(|(_, download)| std::cmp::Reverse(download.size));
        let missing: BTreeMap<_, _> =
            downloads.iter().filter(|it| !self.has(it)).map(|it| (it.digest, it.size)).collect();
        transfers(self.observer, Direction::Down, missing.len(), missing.values().sum(), || {
            side_by_side(downloads.len(), CONNECTIONS, |turn| fetch(largest_first[turn].0))
        })
    }

    fn has(&self, download: &Download) -> bool {
        self.store.has_blob(download.digest, download.size)
    }

    fn fetch(&self, download: &Download, reader: Option<Sender<News>>) -> Result<()> {
        if self.has(download) {
            return Ok(());
        }
        self.fetch_missing(download, reader)
            .with_context(|| format!("cannot fetch `{}`", download.name))
    }

    fn fetch_missing(&self, download: &Download, reader: Option<Sender<News>>) -> Result<()> {
        // Before a connection is taken: finding an address can take downloads of its own.
        let addresses = self.addresses(&download.origin)?;
        let _connection = self.connections.take();
        let exclusive = self.store.lock(download.digest, || ());
        if self.has(download) {
            return Ok(());
        }
        let blob = self.store.blob_path(download.digest);
        let complete = |file: &File| self.fetch_into(download, &addresses, file, reader);
        // Without the lock, or where the part is another user's, nothing can be resumed.
        let part = exclusive.as_ref().and_then(|_| self.store.open_partial(download.digest));
        let reader = if let Some(file) = part {
            let reader =
                atomic_file::syncing_meanwhile(&file, atomic_file::folder_of(&blob), complete)?;
            self.store.commit_partial(download.digest, &file).map(|()| reader)
        } else {
            let draft = self.store.draft()?;
            let reader = draft.fill(complete)?;
            draft.commit(&blob).map(|()| reader)
        };
        reader?.map(|reader| reader.send(News::Stored));
        Ok(())
    }

    fn addresses(&self, origin: &Origin) -> Result<Vec<Url>> {
        Ok(match origin {
            Origin::Url(url) => vec![self.mirrors.redirect(url)],
            Origin::Guarded(url, _) => vec![url.clone()],
            Origin::Found(find) => vec![self.mirrors.redirect(&find(self)?)],
            Origin::Repo { name, address, path, date } => {
                self.mirrors.addresses(name, address.as_ref(), path, *date)?
            }
            Origin::Made(_) => Vec::new(),
        })
    }

    /// Completes `file` from the first address that has the right bytes. Returns the `reader` if those
    /// are all that it has read.
    fn fetch_into(
        &self,
        download: &Download,
        addresses: &[Url],
        file: &File,
        reader: Option<Sender<News>>,
    ) -> Result<Option<Sender<News>>> {
        if let Origin::Made(make) = &download.origin {
            let (digest, _) = fill(file, || make(self, file))?;
            ensure!(
                digest == download.digest,
                "it has other content than it had when it was locked"
            );
            return Ok(None);
        }
        let mut intake = PartialFile::of(file, reader)?;
        let mut first_error = None;
        for url in addresses {
            match self.fetch_from(url, download, &mut intake) {
                Ok(()) => return Ok(intake.into_reader()),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        match (first_error.context("it has no address")?, &download.origin) {
            (error, Origin::Repo { name, .. }) if error.is::<Missing>() => Err(error.context(
                Diagnostic::failure(format!("`{name}` no longer has it"))
                    .hint("`imgbuild lock --update` chooses packages that are there today"),
            )),
            (error, _) => Err(error),
        }
    }

    fn fetch_from(
        &self,
        url: &Url,
        download: &Download,
        intake: &mut PartialFile<'_>,
    ) -> Result<()> {
        loop {
            let was_resumed = intake.size() > 0;
            self.client.download(url, download.origin.gateway(), intake, Some(download.size))?;
            let (digest, size) = intake.digest_and_size();
            if (digest, size) == (download.digest, download.size) {
                return Ok(());
            }
            intake.start_again()?;
            // The fault may lie in the part that an earlier run left.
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

    /// Fetches into the store a file whose hash is not known yet, and returns its hash and size.
    pub fn fetch_unlocked(&self, url: &Url) -> Result<(Digest, u64)> {
        self.keep(|file| self.fetch_index(&self.mirrors.redirect(url), file))
    }

    /// Stores what `write` puts into a file, and returns its hash and size.
    pub fn keep(&self, write: impl FnOnce(&File) -> Result<()>) -> Result<(Digest, u64)> {
        let draft = self.store.draft()?;
        let (digest, size) = fill(draft.file(), || write(draft.file()))?;
        draft.commit(&self.store.blob_path(digest))?;
        Ok((digest, size))
    }

    /// A web page, and the address from which its links count.
    pub fn page(&self, url: &Url) -> Result<(Url, String)> {
        self.client.page(url)
    }

    /// Fetches a file that changes over time.
    pub fn fetch_index(&self, url: &Url, file: &File) -> Result<()> {
        transfers(self.observer, Direction::Down, 1, 0, || {
            self.client.download(url, None, &mut PartialFile::of(file, None)?, None)
        })
    }
}

fn fill(mut file: &File, write: impl FnOnce() -> Result<()>) -> Result<(Digest, u64)> {
    file.set_len(0)?;
    write()?;
    file.rewind()?;
    Ok(Digest::of_reader(file)?)
}
