//! Locks `path` and `url` sources.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use url::Url;

use super::Locker;
use crate::digest::Digest;
use crate::event::activity;
use crate::lock::LockedSource;
use crate::source::path::PathSource;
use crate::spec::{Source, SourceAddress, Variant};

impl Locker<'_> {
    pub(super) fn sources(&self, variant: &Variant) -> Result<BTreeSet<LockedSource>> {
        let mut locked = BTreeSet::new();
        for layer in &variant.layers {
            for (name, source) in layer.sources() {
                let (path, url, (digest, size)) = match &source.value {
                    SourceAddress::Path { path, location, exclude } => {
                        let read = PathSource::read(source, location, exclude)?;
                        (Some(path.clone()), None, (read.digest(), read.files.size()))
                    }
                    SourceAddress::Url { url, sha256 } => {
                        (None, Some(url.to_string()), self.url(name, source, url, *sha256)?)
                    }
                };
                let entry = LockedSource {
                    layer: layer.name.clone(),
                    name: name.clone(),
                    path,
                    url,
                    size,
                    digest,
                };
                self.allow_change(
                    self.old.sources.contains(&entry),
                    &format!("the source `{name}` changed"),
                )?;
                locked.insert(entry);
            }
        }
        Ok(locked)
    }

    fn url(
        &self,
        name: &str,
        source: &Source,
        url: &Url,
        stated: Option<Digest>,
    ) -> Result<(Digest, u64)> {
        let may_keep = stated.is_some() || !self.policy.updates(name);
        let mut known = self.new.sources.iter().chain(self.old.sources.iter().filter(|_| may_keep));
        let fits = |it: &&LockedSource| {
            it.url.as_deref() == Some(url.as_str())
                && stated.is_none_or(|stated| stated == it.digest)
        };
        if let Some(known) = known.find(fits) {
            return Ok((known.digest, known.size));
        }
        self.allow_change(false, &format!("the source `{name}` is not in it"))?;
        if let Some(digest) = stated
            && let Ok(stored) = self.engine.store.blob_path(digest).metadata()
        {
            return Ok((digest, stored.len()));
        }

        let fetch = || self.engine.fetcher.fetch_unlocked(url);
        let (digest, size) = activity(self.engine.observer, &format!("fetch {name}"), fetch)
            .with_context(|| source.error(format!("cannot fetch the source `{name}`")))?;
        ensure!(
            stated.is_none_or(|stated| stated == digest),
            source.error(format!("the source `{name}` does not match its `sha256`")).hint(format!(
                "if you trust what is there now, write `sha256 = \"{}\"`",
                digest.hex()
            ))
        );
        Ok((digest, size))
    }
}
