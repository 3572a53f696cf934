//! The one downloader. It fetches exactly the files that a lock names, and checks each by hash.

mod machine;
mod mirrors;
mod transfer;

use std::fs::File;
use std::io::Seek;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail};
use url::Url;

pub use machine::debian_codename;
pub use mirrors::{Mirrors, Origin, join, redacted};
pub use transfer::Missing;

use crate::atomic;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::event::{Event, Observer};
use crate::slots::{Slots, lock};
use crate::store::Store;
use transfer::Client;

const CONNECTIONS: usize = 8;

#[derive(Clone, Debug)]
pub struct Download {
    pub name: String,
    pub digest: Digest,
    pub size: u64,
    pub origin: Origin,
}

pub struct Fetcher<'a> {
    pub mirrors: Mirrors<'a>,
    store: &'a Store,
    observer: &'a dyn Observer,
    client: Client<'a>,
    connections: Slots,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        mirrors: Mirrors<'a>,
        store: &'a Store,
        observer: &'a dyn Observer,
        offline: bool,
    ) -> Self {
        let (client, connections) = (Client::new(observer, offline), Slots::new(CONNECTIONS));
        Self { mirrors, store, observer, client, connections }
    }

    /// Refuses a network address under `--offline`.
    pub fn permit(&self, url: &Url) -> Result<()> {
        self.client.permit(url)
    }

    /// Makes every transfer give up soon. What they got is kept for the next run.
    pub fn cancel(&self) {
        self.client.cancel();
    }

    /// Brings into the store those of `downloads` that it lacks, largest first.
    pub fn fetch_all(&self, downloads: &[Download]) -> Result<()> {
        let mut missing: Vec<_> = downloads.iter().filter(|it| !self.has(it)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        missing.sort_by_key(|download| std::cmp::Reverse(download.size));
        let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
        let work = || {
            while let Some(download) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                if let Err(error) = self.fetch(download) {
                    next.store(missing.len(), Ordering::Relaxed);
                    lock(&failure)
                        .get_or_insert(error.context(format!("cannot fetch `{}`", download.name)));
                }
            }
        };
        self.watched(missing.len(), missing.iter().map(|download| download.size).sum(), || {
            std::thread::scope(|scope| {
                for _ in 0..CONNECTIONS.min(missing.len()) {
                    scope.spawn(work);
                }
            });
            lock(&failure).take().map_or(Ok(()), Err)
        })
    }

    fn has(&self, download: &Download) -> bool {
        self.store.has_blob(download.digest, download.size)
    }

    fn fetch(&self, download: &Download) -> Result<()> {
        let _connection = self.connections.take();
        let exclusive = self.store.lock(download.digest, || ());
        if self.has(download) {
            return Ok(());
        }
        let blob = self.store.blob_path(download.digest);
        if exclusive.is_none() {
            let draft = self.store.draft()?;
            self.fetch_into(download, draft.file())?;
            return draft.commit(&blob);
        }
        let partial = self.store.partial_path(download.digest);
        let file = fs_err::OpenOptions::new().read(true).write(true).create(true).open(&partial)?;
        self.fetch_into(download, file.file())?;
        let mut permissions = file.metadata()?.permissions();
        permissions.set_readonly(true);
        file.set_permissions(permissions)?;
        file.sync_all()?;
        fs_err::rename(partial, &blob)?;
        Ok(atomic::sync_folder(atomic::folder_of(&blob))?)
    }

    /// Completes `file` from the first address that has the right bytes.
    fn fetch_into(&self, download: &Download, file: &File) -> Result<()> {
        let mut first_error = None;
        for url in self.mirrors.addresses(&download.origin)? {
            match self.fetch_from(&url, download, file) {
                Ok(()) => return Ok(()),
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

    fn fetch_from(&self, url: &Url, download: &Download, mut file: &File) -> Result<()> {
        loop {
            let was_resumed = file.metadata()?.len() > 0;
            self.client.transfer(url, file, Some(download.size))?;
            file.rewind()?;
            let (digest, size) = Digest::of_reader(file)?;
            if (digest, size) == (download.digest, download.size) {
                return Ok(());
            }
            file.set_len(0)?;
            // The fault may lie in the part that an earlier run left.
            if !was_resumed {
                bail!(
                    Diagnostic::failure(format!(
                        "{} is not the file that was locked",
                        redacted(url)
                    ))
                    .quote(&format!(
                        "expected {} ({} bytes)\nreceived {digest} ({size} bytes)",
                        download.digest, download.size
                    ))
                    .hint("if the change is intended, run `imgbuild lock --update`")
                );
            }
        }
    }

    /// Fetches into the store a file whose hash is not known yet, and returns its hash and size.
    pub fn fetch_unlocked(&self, url: &Url) -> Result<(Digest, u64)> {
        let draft = self.store.draft()?;
        self.fetch_index(&self.mirrors.redirect(url), draft.file())?;
        draft.file().rewind()?;
        let (digest, size) = Digest::of_reader(draft.file())?;
        draft.commit(&self.store.blob_path(digest))?;
        Ok((digest, size))
    }

    /// Fetches a file that changes over time.
    pub fn fetch_index(&self, url: &Url, file: &File) -> Result<()> {
        self.watched(1, 0, || self.client.transfer(url, file, None))
    }

    fn watched(
        &self,
        files: usize,
        bytes: u64,
        transfer: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.observer.notify(Event::DownloadQueued { files, bytes });
        let result = transfer();
        self.observer.notify(Event::DownloadEnded);
        result
    }
}
