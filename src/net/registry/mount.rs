//! Remembers in which repositories blobs were seen, and mounts them from there in place of an upload.

use std::collections::BTreeSet;

use anyhow::Result;
use oci_client::Reference;

use super::{Repository, Upload};
use crate::base::digest::Digest;
use crate::net::stall;

/// A smaller blob is sent as fast as it is mounted.
const MIN_SIZE: u64 = 64 << 10;
const MAX_REMEMBERED: usize = 2000;
/// Each source costs a token, and may have lost its blobs.
const MAX_SOURCES: usize = 4;

/// Blobs with the repository that had each, the latest last.
type Sightings = Vec<(Digest, String)>;

impl Repository<'_> {
    /// Notes that this repository has blobs of these digests and sizes.
    pub(super) fn remember_blobs(
        &self,
        blobs: impl IntoIterator<Item = (Digest, u64)>,
    ) -> Result<()> {
        let large = blobs.into_iter().filter(|(_, size)| *size >= MIN_SIZE);
        let mut new: BTreeSet<_> =
            large.map(|(digest, _)| (digest, self.name.repository.clone())).collect();
        let mut sightings = self.sightings();
        new.retain(|sighting| !sightings.contains(sighting));
        if new.is_empty() {
            return Ok(());
        }
        sightings.extend(new);
        sightings.drain(..sightings.len().saturating_sub(MAX_REMEMBERED));
        self.fetcher.store.set_note(&self.sightings_key(), &sightings)
    }

    /// Mounts what it can of `missing`, and leaves the other blobs in the list.
    pub(super) fn mount(&self, missing: &mut Vec<&Upload>) -> Result<()> {
        let sightings = self.sightings();
        let mut tried = BTreeSet::from([&self.name.repository]);
        for (digest, source) in sightings.iter().rev() {
            let is_missing = missing.iter().any(|blob| blob.digest == *digest);
            if is_missing && tried.len() <= MAX_SOURCES && tried.insert(source) {
                let there = sightings.iter().filter(|(_, repository)| repository == source);
                self.mount_from(source, there.map(|(digest, _)| *digest), missing)?;
            }
        }
        Ok(())
    }

    /// A registry may decline for any reason, with a 202 or with an error. The blob then stays
    /// missing, and its upload reports whatever matters.
    fn mount_from(
        &self,
        source: &str,
        digests: impl Iterator<Item = Digest>,
        missing: &mut Vec<&Upload>,
    ) -> Result<()> {
        let session = self.session()?;
        let Ok(login) = session.login_to_mount(source) else { return Ok(()) };
        let oci = session.oci()?;
        let client = oci.client(&session.endpoint, login.as_ref())?;
        let source =
            Reference::with_tag(oci.repository.registry().into(), source.into(), "latest".into());
        for digest in digests {
            let Some(position) = missing.iter().position(|blob| blob.digest == digest) else {
                continue;
            };
            let text = digest.to_string();
            let reply =
                oci.block_on(stall::timeout()?, client.mount_blob(&oci.repository, &source, &text));
            if matches!(reply, Ok(Ok(()))) && self.has_blob(digest)? {
                missing.remove(position);
            }
        }
        Ok(())
    }

    fn sightings(&self) -> Sightings {
        self.fetcher.store.note(&self.sightings_key()).unwrap_or_default()
    }

    /// One note serves a whole registry, so that a pull writes one file.
    fn sightings_key(&self) -> (&str, &str) {
        ("blobs", &self.name.registry)
    }
}
