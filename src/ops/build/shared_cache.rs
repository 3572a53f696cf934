//! Shares finished steps with other people, through a registry or a folder that is laid out as a store.
//!
//! In a registry each result is a manifest tagged `step-KEY`. Its config is the result, and its layers
//! are the output's blobs.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context as _, Result};

use super::{Build, StepResults};
use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::format::oci::{
    BlobRef, EMPTY_JSON, Manifest, MediaType, Name, Reference, manifest, to_json,
};
use crate::net::registry::{Access, Repository, Upload};
use crate::ops::Context;
use crate::recipe::plan::{Action, CacheKey, StepId};
use crate::storage::store::{Output, Store};

/// ORAS's type for any config, since GitLab refuses a type that it does not know. Readers ignore it.
const RESULT_TYPE: &str = "application/vnd.unknown.config.v1+json";

#[derive(Clone)]
pub enum CacheAddress {
    Folder(PathBuf),
    Registry(Name),
}

impl FromStr for CacheAddress {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        // `HOST:PORT/NAME` is an image reference without its scheme, and not a folder.
        if !text.split('/').next().is_some_and(|first| first.contains(':')) {
            return Ok(Self::Folder(text.into()));
        }
        match text.parse() {
            Ok(Reference::Docker(name @ Name { tag: None, digest: None, .. })) => {
                Ok(Self::Registry(name))
            }
            _ => Err(Diagnostic::bad_input("`--cache` names no cache")
                .hint("name a folder, or `docker://REGISTRY/REPOSITORY` with no tag")),
        }
    }
}

enum Backend<'a> {
    Folder(Box<Store>),
    Registry(Repository<'a>),
}

pub struct SharedCache<'a> {
    context: &'a Context<'a>,
    address: CacheAddress,
    backend: Backend<'a>,
    /// A cache that fails only makes the build slower. It is reported once, and not used again.
    has_failed: AtomicBool,
}

impl<'a> SharedCache<'a> {
    pub fn new(context: &'a Context<'a>, address: CacheAddress) -> Self {
        let backend = match &address {
            CacheAddress::Folder(folder) => {
                Backend::Folder(Store::open_read_only(folder).with_usage_journal().into())
            }
            CacheAddress::Registry(name) => {
                Backend::Registry(Repository::new(&context.fetcher, name, Access::Pull))
            }
        };
        let is_unreachable =
            matches!(backend, Backend::Registry(_)) && context.fetcher.is_offline();
        Self { context, address, backend, has_failed: is_unreachable.into() }
    }

    /// Runs `work` unless the cache has failed before, and turns an error into a warning.
    fn unless_failed<T>(&self, work: impl FnOnce() -> Result<T>) -> Option<T> {
        if self.has_failed.load(Ordering::Relaxed) {
            return None;
        }
        let result = work();
        if let Err(error) = &result
            && !self.has_failed.swap(true, Ordering::Relaxed)
        {
            self.context
                .observer
                .notify(Event::Warning(&format!("going on without a cache: {error:#}")));
        }
        result.ok()
    }

    pub fn result(&self, key: CacheKey) -> Option<Output> {
        self.unless_failed(|| self.backend.result(key))?
    }

    /// Copies the output's blobs into the store, and returns whether that worked.
    pub fn fetch(&self, output: &Output) -> bool {
        let store = self.context.store;
        let fetched = self.unless_failed(|| match &self.backend {
            Backend::Registry(repository) => repository.fetch_and_index(&output.blobs),
            Backend::Folder(cache_store) => output.blobs.iter().try_for_each(|blob| {
                copy_blob(&blob.descriptor, cache_store, store)?;
                store.open_blob(blob).map(drop)
            }),
        });
        fetched.is_some()
    }

    /// Adds the results that the cache does not have yet, and returns their number.
    pub fn publish(&self, results: &[(CacheKey, &Output)]) -> Result<usize> {
        let backend = match &self.address {
            CacheAddress::Folder(folder) => Backend::Folder(Store::open(folder)?.into()),
            CacheAddress::Registry(name) => {
                Backend::Registry(Repository::new(&self.context.fetcher, name, Access::Push))
            }
        };
        let mut added = 0;
        for &(key, output) in results {
            if backend.result(key)?.is_none() {
                backend.add(key, output, self.context.store)?;
                added += 1;
            }
        }
        Ok(added)
    }
}

impl Backend<'_> {
    fn result(&self, key: CacheKey) -> Result<Option<Output>> {
        match self {
            Self::Folder(store) => Ok(store.complete_result(key)),
            Self::Registry(repository) => {
                let Some(json) = repository.manifest(&tag(key))? else { return Ok(None) };
                let result = repository.read_blob(Manifest::parse(&json)?.config.digest)?;
                serde_json::from_slice(&result).context("a result in it is damaged")
            }
        }
    }

    /// The result is written last, so that whoever finds it finds its blobs too.
    fn add(&self, key: CacheKey, output: &Output, from: &Store) -> Result<()> {
        let mut blobs: Vec<_> = output.blobs.iter().map(|blob| blob.descriptor.clone()).collect();
        match self {
            Self::Folder(store) => {
                for blob in &blobs {
                    copy_blob(blob, from, store)?;
                }
                store.set_result(key, output)?;
            }
            Self::Registry(repository) => {
                let result = serde_json::to_vec(output)?;
                from.add_bytes(&result)?;
                // Some registries refuse a manifest with no layer.
                if blobs.is_empty() {
                    from.add_bytes(EMPTY_JSON)?;
                    blobs.push(BlobRef::from_content(MediaType::EmptyJSON, EMPTY_JSON));
                }
                let config = BlobRef::from_content(RESULT_TYPE, &result);
                let upload = |blob: &BlobRef| Upload::new(blob, from.blob_path(blob.digest));
                let uploads: Vec<_> = blobs.iter().chain([&config]).map(upload).collect();
                repository.upload(&uploads)?;
                let json =
                    to_json(&manifest::new(&config, blobs.iter().map(BlobRef::to_descriptor)))?;
                let written = repository.put_manifest(&tag(key), &MediaType::ImageManifest, &json);
                // If tags are immutable, a colleague who has just added this step wins.
                if written.is_err() && !matches!(self.result(key), Ok(Some(_))) {
                    return written;
                }
            }
        }
        Ok(())
    }
}

fn tag(key: CacheKey) -> String {
    format!("step-{}", key.0.hex())
}

fn copy_blob(blob: &BlobRef, from: &Store, to: &Store) -> Result<()> {
    let copied = to.add_blob(blob, || Ok(fs_err::File::open(from.blob_path(blob.digest))?));
    // If the original is to blame, its store must learn that, so that it is replaced.
    copied.or_else(|error| from.hashed_path(blob.digest).and(Err(error)))
}

impl Build<'_> {
    /// Writes every finished step whose files are in the store to the first cache.
    pub fn publish(&self, step_results: &StepResults) -> Result<()> {
        let Some(cache) = self.caches.first().filter(|_| self.options.writes_cache) else {
            return Ok(());
        };
        let is_publishable = |id: &StepId| {
            !matches!(self.plan.steps[*id].action, Action::Image(_))
                && !self.is_remote(*id, step_results)
        };
        let results: Vec<_> = (0..self.plan.steps.len())
            .filter(is_publishable)
            .filter_map(|id| Some((self.key(id, step_results)?, &step_results.get(id)?.output)))
            .filter(|(_, output)| !output.is_resumed)
            .collect();
        let added = cache.publish(&results).context("cannot write to the cache")?;
        self.context
            .observer
            .notify(Event::Note(&format!("Added {added} of {} steps to the cache", results.len())));
        Ok(())
    }
}
