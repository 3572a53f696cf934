//! Attaches signatures and bills of materials to a manifest, and finds its signatures.

use anyhow::{Context, Result};
use reqwest::header::CONTENT_TYPE;

use super::error_response::ErrorResponse;
use super::put_manifest::retry_if_blob_is_missed;
use super::requests::Reply;
use super::{Repository, referrers_tag};
use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::format::oci::{
    BlobRef, Descriptor, EMPTY_JSON, Manifest, MediaType, index, manifest, to_json,
};
use crate::format::sbom;
use crate::format::signature::{ANNOTATIONS, BUNDLE_TYPE, PrivateKey, PublicKey};

/// How many referrers are read at most, since whoever can push can attach any number.
const MAX_REFERRERS: usize = 200;
/// GitLab takes only the media types that it knows, and knows SPDX by this older name.
const OLD_SBOM_TYPE: &str = "text/spdx+json";

impl Repository<'_> {
    /// Pushes a bill of materials and a signature by `key` as artifacts that refer to `subject`.
    ///
    /// The image holds its bill of materials too, so a registry that refuses it causes only a warning.
    pub fn attach(
        &self,
        subject: &BlobRef,
        sbom: Option<&[u8]>,
        key: Option<&PrivateKey>,
    ) -> Result<()> {
        let warn = |refusal: ErrorResponse| {
            let warning =
                format!("the bill of materials is only inside the image, because {refusal}");
            self.fetcher.observer.notify(Event::Warning(&warning));
        };
        let mut unlisted = Vec::new();
        if let Some(sbom) = sbom {
            let mut reply = self.put_artifact(subject, sbom::MEDIA_TYPE, sbom, &[])?;
            if reply.is_err() {
                reply = self.put_artifact(subject, OLD_SBOM_TYPE, sbom, &[])?;
            }
            unlisted.extend(reply.map_err(warn).ok().flatten());
        }
        // No two ECDSA signatures are equal, so each push would otherwise attach one more.
        // A signature that cannot be read counts as missing, so that a push can repair it.
        let key = key.filter(|key| !self.is_signed(subject.digest, &key.public()).unwrap_or(false));
        let Some(key) = key else {
            self.add_to_referrers_tag(subject.digest, unlisted)?.unwrap_or_else(warn);
            return Ok(());
        };
        let bundle = key.sign(subject.digest)?;
        let reply = match self.put_artifact(subject, BUNDLE_TYPE, &bundle, &ANNOTATIONS)? {
            Ok(entry) => {
                unlisted.extend(entry);
                self.add_to_referrers_tag(subject.digest, unlisted)?
            }
            Err(refusal) => Err(refusal),
        };
        reply.map_err(ErrorResponse::into_diagnostic).context("cannot attach the signature")
    }

    /// Returns the artifact's entry for the referrers' tag, unless the registry lists it by itself.
    fn put_artifact(
        &self,
        subject: &BlobRef,
        media_type: &str,
        content: &[u8],
        annotations: &[(&str, &str)],
    ) -> Result<Reply<Option<Descriptor>>> {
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
        let digest = Digest::from_content(&json);
        match self.put_referrer(digest, &json)? {
            Ok(true) => return Ok(Ok(None)),
            Ok(false) => {}
            Err(refusal) => return Ok(Err(refusal)),
        }
        let entry = referrers_tag::entry(&json)?;
        if media_type != BUNDLE_TYPE {
            return Ok(Ok(Some(entry)));
        }
        Ok(self.tag_signature(subject.digest, &json)?.map(|()| Some(entry)))
    }

    /// Pushes a manifest that has a subject. Returns whether the registry lists it as a referrer by
    /// itself, which it says in a header that oci-client does not pass on.
    fn put_referrer(&self, digest: Digest, json: &[u8]) -> Result<Reply<bool>> {
        let session = self.session()?;
        let url = session.endpoint.url(&format!("manifests/{digest}"));
        self.retry(|| {
            let response = session.send(&url, |client, url| {
                Ok(client
                    .put(url)
                    .header(CONTENT_TYPE, MediaType::ImageManifest.as_ref())
                    .body(json.to_vec()))
            })?;
            if !response.status().is_success() {
                return retry_if_blob_is_missed(Err(ErrorResponse::from_response(response)));
            }
            Ok(Ok(response.headers().contains_key("oci-subject")))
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
        let entries = match self.listed_referrers(subject) {
            // A registry that has gained the API may still have earlier referrers under the tag.
            Ok(entries) if entries.is_empty() => self.read_referrers_tag(subject)?,
            Ok(entries) => entries,
            // Some registries that lack the API fail at it. A failure must not pass for "unsigned".
            Err(error) => {
                let entries = self.read_referrers_tag(subject)?;
                if entries.is_empty() {
                    return Err(error);
                }
                entries
            }
        };
        entries.iter().map(index::digest).collect()
    }

    /// Asks the referrers API. A registry without it refuses in many ways, or sends a web page.
    fn listed_referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let pages = match self.pages(&format!("referrers/{subject}"))? {
            Ok(pages) => pages,
            Err(refusal) if refusal.is_about_access() => {
                return Err(refusal.into_diagnostic().into());
            }
            Err(_) => return Ok(Vec::new()),
        };
        if matches!(pages.as_slice(), [page] if !page.trim_ascii_start().starts_with(b"{")) {
            return Ok(Vec::new());
        }
        Ok(pages.iter().map(|page| index::parse(page)).collect::<Result<Vec<_>>>()?.concat())
    }
}
