//! Keeps a manifest's referrers in an index, for a registry without the referrers API.
//!
//! The index is tagged with the subject's digest, and a write may undo that of another push. So each
//! signature also gets a tag of its own, and whoever has written the index then adds those that it
//! lacks. A bill of materials needs no such tag, since every push of its image lists the same one.

use anyhow::{Context, Result, bail};
use oci_spec::image::ImageManifest;

use super::Repository;
use super::requests::Reply;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::oci::{BlobRef, Descriptor, MediaType, index};

/// How often the index is written while other pushes keep changing it.
const MAX_WRITES: usize = 20;

impl Repository<'_> {
    pub(super) fn read_referrers_tag(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let tag = tag(subject);
        index::parse_if_present(self.manifest(&tag)?.as_deref())
            .with_context(|| format!("cannot read the list of signatures under `{tag}`"))
    }

    pub(super) fn tag_signature(&self, subject: Digest, json: &[u8]) -> Result<Reply<()>> {
        let own_tag = signature_prefix(subject) + &Digest::from_content(json).hex()[..16];
        self.offer_manifest(&own_tag, &MediaType::ImageManifest, json)
    }

    /// Adds all of `wanted` in one write, since the tag may be immutable.
    pub(super) fn add_to_referrers_tag(
        &self,
        subject: Digest,
        mut wanted: Vec<Descriptor>,
    ) -> Result<Reply<()>> {
        if wanted.is_empty() {
            return Ok(Ok(()));
        }
        for _ in 0..MAX_WRITES {
            let mut entries = self.read_referrers_tag(subject)?;
            let listed = entries.len();
            for entry in wanted {
                if entries.iter().all(|other| other.digest() != entry.digest()) {
                    entries.push(entry);
                }
            }
            if entries.len() == listed {
                return Ok(Ok(()));
            }
            let json = index::to_json(entries.clone())?;
            let reply = self.offer_manifest(&tag(subject), &MediaType::ImageIndex, &json)?;
            if reply.is_err() {
                return Ok(reply);
            }
            wanted = entries;
            wanted.extend(self.tagged_signatures(subject)?);
        }
        bail!(
            Diagnostic::failure(format!("other pushes keep changing `{}`", tag(subject)))
                .hint("push again when they have ended")
        )
    }

    fn tagged_signatures(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let prefix = signature_prefix(subject);
        let mut entries = Vec::new();
        for tag in self.tags()?.iter().flatten().filter(|tag| tag.starts_with(&prefix)) {
            entries.extend(self.manifest(tag)?.as_deref().map(entry).transpose()?);
        }
        Ok(entries)
    }
}

/// Describes a referrer's manifest as the referrers API would.
pub fn entry(json: &[u8]) -> Result<Descriptor> {
    let manifest: ImageManifest =
        serde_json::from_slice(json).context("a referrer's manifest is damaged")?;
    let mut entry = BlobRef::from_content(MediaType::ImageManifest, json).to_descriptor();
    entry
        .set_artifact_type(manifest.artifact_type().clone())
        .set_annotations(manifest.annotations().clone());
    Ok(entry)
}

fn tag(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}

fn signature_prefix(subject: Digest) -> String {
    format!("{}.bundle-", tag(subject))
}
