//! Publishes variants: each under `TAG-TARGET`, and an index of them all under `TAG`.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::push_item::PushItem;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::with_activity;
use crate::format::oci::{BlobRef, Name, index, is_tag, label};
use crate::format::sbom;
use crate::format::signature::{self, PrivateKey};
use crate::net::registry::{Access, Repository};
use crate::ops::Context;

#[derive(Default, Serialize)]
pub struct PushResult {
    pub tags: Vec<PushedTag>,
    /// The size of the blobs that the registry lacked.
    pub sent: u64,
}

#[derive(Serialize)]
pub struct PushedTag {
    pub reference: String,
    pub digest: Digest,
}

/// What becomes of the variants that the tag's index lists already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IndexUpdate {
    Replace,
    /// The index keeps its variants for other targets.
    Merge,
}

pub fn publish(
    context: &Context<'_>,
    items: &[PushItem],
    name: &Name,
    key: Option<&PrivateKey>,
    update: IndexUpdate,
) -> Result<PushResult> {
    let tag = name.tag_or_latest();
    let variant_tag = |item: &PushItem| match &item.target {
        Some(target) => format!("{tag}-{}", target.slug()),
        None => tag.into(),
    };
    ensure!(
        name.digest.is_none() && items.iter().all(|item| is_tag(&variant_tag(item))),
        Diagnostic::bad_input("it names a digest, or its tag is too long")
            .hint("name a tag, short enough to take `-TARGET`")
    );
    let repository = &Repository::new(&context.fetcher, name, Access::Push);
    let mut publisher = Publisher { context, repository, key, result: PushResult::default() };
    let mut entries = Vec::new();
    for item in items {
        let tag = variant_tag(item);
        with_activity(context.observer, &format!("push {tag}"), || {
            publisher.result.sent += repository.upload(&item.blobs)?;
            publisher.put_manifest(&tag, &item.manifest, &item.manifest_json, item.sbom.as_deref())
        })?;
        if let Some(target) = &item.target {
            entries.push(index::entry(&item.manifest, label::TARGET, &target.to_string()));
        }
    }
    if !entries.is_empty() {
        publisher.put_index(tag, &entries, update)?;
    }
    Ok(publisher.result)
}

pub(super) struct Publisher<'a> {
    pub context: &'a Context<'a>,
    pub repository: &'a Repository<'a>,
    pub key: Option<&'a PrivateKey>,
    pub result: PushResult,
}

impl Publisher<'_> {
    /// The tag moves last, so that whoever finds the manifest finds its signature too.
    pub(super) fn put_manifest(
        &mut self,
        tag: &str,
        manifest: &BlobRef,
        json: &[u8],
        sbom: Option<&[u8]>,
    ) -> Result<()> {
        let repository = self.repository;
        repository.put_manifest(&manifest.digest.to_string(), &manifest.media_type, json)?;
        if let Some(sbom) = sbom {
            repository.attach(manifest, sbom::MEDIA_TYPE, sbom, &[])?;
        }
        // No two ECDSA signatures are equal, so each push would otherwise attach one more.
        // A signature that cannot be read counts as missing, so that a push can repair it.
        if let Some(key) = self.key
            && !repository.is_signed(manifest.digest, &key.public()).unwrap_or(false)
        {
            let bundle = key.sign(manifest.digest)?;
            repository.attach(
                manifest,
                signature::BUNDLE_TYPE,
                &bundle,
                &signature::ANNOTATIONS,
            )?;
        }
        repository.put_manifest(tag, &manifest.media_type, json)?;
        let reference = Name { tag: Some(tag.into()), ..repository.name.clone() }.to_string();
        self.result.tags.push(PushedTag { reference, digest: manifest.digest });
        Ok(())
    }
}
