//! Locks a `url` source.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use url::Url;

use super::Locker;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::with_activity;
use crate::format::web_page;
use crate::net::fetch::Denied;
use crate::recipe::lock::LockedSource;
use crate::recipe::spec::Source;

const LOGIN_HINT: &str = "if it needs a login, put that in `~/.netrc` or in a `[mirrors]` entry";

impl Locker<'_> {
    /// Returns the digest and the size of the file at `url`. `stated` is the recipe's `sha256`.
    pub(super) fn resolve_url(
        &self,
        name: &str,
        source: &Source,
        url: &Url,
        stated: Option<Digest>,
    ) -> Result<(Digest, u64)> {
        let find = |sources: &BTreeSet<LockedSource>, wanted: Option<Digest>| {
            let known = sources.iter().find(|known| {
                known.origin.url.as_deref() == Some(url.as_str())
                    && wanted.is_none_or(|wanted| wanted == known.digest)
            });
            known.map(|known| (known.digest, known.size))
        };
        if let Some(known) = find(&self.solved.sources, stated) {
            return Ok(known);
        }
        let local = self.local_digest(url)?;
        if let Some(local) = local {
            check_stated_hash(name, source, stated, local)?;
        }
        let wanted = stated.or(local);
        if (stated.is_some() || !self.policy.updates(name))
            && let Some(known) = find(&self.old.sources, wanted)
        {
            return Ok(known);
        }
        let change =
            if find(&self.old.sources, None).is_some() { "changed" } else { "is not in it" };
        self.ensure_lock_may_change(&format!("the source `{name}` {change}"))?;
        if let Some(digest) = stated
            && let Some(size) = self.context.store.blob_size(digest)
        {
            return Ok((digest, size));
        }

        let fetch = || self.context.fetcher.fetch_unlocked(url);
        let (digest, size) = with_activity(self.context.observer, &format!("fetch {name}"), fetch)
            .map_err(|error| fetch_error(error, name, source))?;
        ensure!(
            stated == Some(digest)
                || url.scheme() == "file"
                || !web_page::is_in_place_of_file(url, &self.context.store.blob_path(digest))?,
            source
                .error(format!("the server sent a web page in place of the source `{name}`"))
                .hint(LOGIN_HINT)
                .hint(format!("if you want this page, write `sha256 = \"{}\"`", digest.hex()))
        );
        check_stated_hash(name, source, stated, digest)?;
        Ok((digest, size))
    }

    /// Returns the present digest of the file behind a `file` address. A machine that lacks the file
    /// builds with what is locked, and so does a bundle.
    fn local_digest(&self, url: &Url) -> Result<Option<Digest>> {
        if url.scheme() != "file" || self.found.bundle.is_some() {
            return Ok(None);
        }
        let url = self.context.fetcher.mirrors.rewrite_url(url);
        let path = url.to_file_path().ok().filter(|path| url.scheme() == "file" && path.is_file());
        let Some(path) = path else { return Ok(None) };
        let (digest, _) = Digest::from_reader(fs_err::File::open(path)?)?;
        Ok(Some(digest))
    }
}

/// Points at the source, and keeps the category and the hints of an error that has them.
fn fetch_error(mut error: anyhow::Error, name: &str, source: &Source) -> anyhow::Error {
    let message = format!("cannot fetch the source `{name}`");
    if let Some(diagnostic) = error.downcast_mut::<Diagnostic>() {
        diagnostic.place.get_or_insert(source.place().into());
        return error.context(message);
    }
    let diagnostic = Diagnostic::failure(message).at(&source.place());
    let is_denied = error.is::<Denied>();
    error.context(if is_denied { diagnostic.hint(LOGIN_HINT) } else { diagnostic })
}

fn check_stated_hash(
    name: &str,
    source: &Source,
    stated: Option<Digest>,
    digest: Digest,
) -> Result<()> {
    ensure!(
        stated.is_none_or(|stated| stated == digest),
        source
            .error(format!("the source `{name}` does not match its `sha256`"))
            .hint(format!("if you trust what is there now, write `sha256 = \"{}\"`", digest.hex()))
    );
    Ok(())
}
