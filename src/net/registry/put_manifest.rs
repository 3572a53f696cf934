//! Stores manifests and moves tags, also in a registry whose tags are immutable.

use anyhow::{Context, Result};
use oci_client::Reference;
use oci_client::errors::OciDistributionError;
use reqwest::header::HeaderValue;

use super::Repository;
use super::error_response::ErrorResponse;
use super::requests::Reply;
use crate::format::oci::{Manifest, MediaType};
use crate::net::retry::AttemptError;
use crate::net::stall;

impl Repository<'_> {
    /// Stores the exact bytes of a manifest or index under a tag or its digest.
    pub fn put_manifest(&self, reference: &str, media_type: &MediaType, json: &[u8]) -> Result<()> {
        self.offer_manifest(reference, media_type, json)?
            .map_err(ErrorResponse::into_diagnostic)
            .with_context(|| format!("cannot write `{reference}`"))
    }

    /// An immutable tag refuses even the bytes that it has, which is no failure.
    pub(super) fn offer_manifest(
        &self,
        reference: &str,
        media_type: &MediaType,
        json: &[u8],
    ) -> Result<Reply<()>> {
        let reply = self
            .retry(|| retry_if_blob_is_missed(self.send_manifest(reference, media_type, json)?))?;
        if reply.is_err() && self.manifest(reference).is_ok_and(|old| old.as_deref() == Some(json))
        {
            return Ok(Ok(()));
        }
        Ok(reply)
    }

    /// Fails if `tag` is immutable. The protocol has no way to ask, so this writes the bytes that
    /// the tag has, which are `current`, once more.
    pub fn check_mutable(&self, tag: &str, current: &[u8]) -> Result<()> {
        let document: serde_json::Value = serde_json::from_slice(current).unwrap_or_default();
        let media_type = match document["mediaType"].as_str() {
            Some(stated) if !stated.is_empty() => stated.into(),
            _ if Manifest::parse(current).is_ok() => MediaType::ImageManifest,
            _ => MediaType::ImageIndex,
        };
        match self.retry(|| self.send_manifest(tag, &media_type, current))? {
            Err(refusal) if refusal.is_about_immutable_tag() => Err(refusal.into_diagnostic())
                .with_context(|| format!("`{tag}` exists, and cannot be replaced")),
            // Any other refusal may be of the old manifest. If it is not, the push meets it too.
            _ => Ok(()),
        }
    }

    fn send_manifest(
        &self,
        reference: &str,
        media_type: &MediaType,
        json: &[u8],
    ) -> Result<Reply<()>, AttemptError> {
        let session = self.session()?;
        let path = format!("manifests/{reference}");
        let media_type = HeaderValue::try_from(media_type.as_ref())?;
        session.call(&path, stall::timeout()?, async |client, repository| {
            // A digest goes in the tag's place too. Otherwise oci-client panics if the response
            // has no `Location`, as ECR's has not.
            let image = with_tag(repository, reference);
            match client.push_manifest_raw(&image, json.to_vec(), media_type.clone()).await {
                // The violation is a success with another status than 201.
                Ok(_) | Err(OciDistributionError::SpecViolationError(_)) => Ok(()),
                Err(error) => Err(error),
            }
        })
    }
}

/// docker-registry does not find a blob during the moment in which another push stores it again.
pub fn retry_if_blob_is_missed<T>(reply: Reply<T>) -> Result<Reply<T>, AttemptError> {
    match reply {
        Err(refusal) if refusal.misses_blob => Err(AttemptError::transient(
            refusal.into_diagnostic().hint("the registry has lost a blob, so push again"),
        )),
        reply => Ok(reply),
    }
}

fn with_tag(repository: &Reference, tag: &str) -> Reference {
    Reference::with_tag(repository.registry().into(), repository.repository().into(), tag.into())
}
