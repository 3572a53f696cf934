//! Attaches signatures and bills of materials to a manifest, and finds its signatures.
//!
//! A registry without the referrers API keeps the list in an index, tagged with the subject's digest.

use anyhow::Result;
use reqwest::header::CONTENT_TYPE;

use super::Repository;
use super::error_response::ErrorResponse;
use crate::base::digest::Digest;
use crate::format::oci::{BlobRef, EMPTY_JSON, Manifest, MediaType, index, manifest, to_json};
use crate::format::signature::{BUNDLE_TYPE, PublicKey};
use crate::net::retry::retry;

/// How many referrers are read at most, since whoever can push can attach any number.
const MAX_REFERRERS: usize = 200;

impl Repository<'_> {
    /// Pushes `content` as an artifact that refers to the manifest `subject`.
    pub fn attach(
        &self,
        subject: &BlobRef,
        media_type: &str,
        content: &[u8],
        annotations: &[(&str, &str)],
    ) -> Result<()> {
        self.upload_bytes(EMPTY_JSON)?;
        self.upload_bytes(content)?;
        let config = BlobRef::from_content(MediaType::EmptyJSON, EMPTY_JSON);
        let mut manifest =
            manifest::new(&config, [BlobRef::from_content(media_type, content).to_descriptor()]);
        let annotations = annotations.iter().map(|&(name, value)| (name.into(), value.into()));
        manifest
            .set_artifact_type(Some(media_type.into()))
            .set_subject(Some(subject.to_descriptor()))
            .set_annotations(Some(annotations.collect()));
        let json = to_json(&manifest)?;
        let referrer = BlobRef::from_content(MediaType::ImageManifest, &json);
        if self.put_referrer(referrer.digest, &json)? {
            return Ok(());
        }

        let mut entry = referrer.to_descriptor();
        entry
            .set_artifact_type(manifest.artifact_type().clone())
            .set_annotations(manifest.annotations().clone());
        let tag = fallback_tag(subject.digest);
        let mut entries = index::parse_if_present(self.manifest(&tag)?.as_deref())?;
        if entries.iter().all(|other| other.digest() != entry.digest()) {
            entries.push(entry);
            self.put_manifest(&tag, &MediaType::ImageIndex, &index::to_json(entries)?)?;
        }
        Ok(())
    }

    /// Pushes a manifest that has a subject. Returns whether the registry lists it as a referrer by
    /// itself, which it says in a header that oci-client does not pass on.
    fn put_referrer(&self, digest: Digest, json: &[u8]) -> Result<bool> {
        let session = self.session()?;
        let url = session.endpoint.url(&format!("manifests/{digest}"));
        retry(&self.label(), || {
            let response = session.send(&url, |client, url| {
                Ok(client
                    .put(url)
                    .header(CONTENT_TYPE, MediaType::ImageManifest.as_ref())
                    .body(json.to_vec()))
            })?;
            if !response.status().is_success() {
                return Err(ErrorResponse::from_response(response).into());
            }
            Ok(response.headers().contains_key("oci-subject"))
        })
    }

    /// Whether a signature by `key` is attached to the manifest `subject`.
    pub fn is_signed(&self, subject: Digest, key: &PublicKey) -> Result<bool> {
        // cosign lists its bundles with the wrong artifact type, so each manifest is read.
        for referrer in self.referrers(subject)?.iter().rev().take(MAX_REFERRERS) {
            if let Some(json) = self.manifest(&referrer.to_string())?
                && let Ok(manifest) = Manifest::parse(&json)
                && let Some(bundle) = manifest.layers.first()
                && bundle.media_type.as_ref() == BUNDLE_TYPE
                && key.has_signed(subject, &self.read_blob(bundle.digest)?)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Digest>> {
        let from_tag =
            || index::parse_if_present(self.manifest(&fallback_tag(subject))?.as_deref());
        let listed = self.get_json(&format!("referrers/{subject}")).ok().flatten();
        let entries = match listed.and_then(|json| index::parse(&json).ok()) {
            // A registry that has gained the API may still have earlier referrers under the tag.
            Some(entries) if entries.is_empty() => from_tag().unwrap_or_default(),
            Some(entries) => entries,
            // Registries refuse the API in many ways.
            None => from_tag()?,
        };
        entries.iter().map(index::digest).collect()
    }
}

fn fallback_tag(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}
