//! Publishes variants: each under `TAG-TARGET`, and an index of them all under `TAG`.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::claims::{claim_tag, variant_tag};
use super::push_item::PushItem;
use super::variant_index::VariantIndex;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::with_activity;
use crate::format::oci::{BlobRef, Name, is_tag};
use crate::format::signature::PrivateKey;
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
    let tag_of = |item: &PushItem| match &item.target {
        Some(target) => variant_tag(tag, target),
        None => tag.into(),
    };
    let longest_tag = |item: &PushItem| match &item.target {
        Some(target) => claim_tag(tag, target),
        None => tag.into(),
    };
    ensure!(
        name.digest.is_none() && items.iter().all(|item| is_tag(&longest_tag(item))),
        Diagnostic::bad_input("it names a digest, or its tag is too long")
            .hint("name a tag, short enough to take `-TARGET.listed`")
    );
    let repository = &Repository::new(&context.fetcher, name, Access::Push);
    let publisher = Publisher { context, repository, key };
    let index = VariantIndex::new(&publisher, tag, items)?;
    // An immutable tag must stop the push before the upload, which can take hours.
    for item in items {
        let tag = tag_of(item);
        if let Some(current) = repository.manifest(&tag)?.filter(|json| *json != item.manifest_json)
        {
            repository.check_mutable(&tag, &current)?;
        }
    }
    index.check_mutable(update)?;

    let mut result = PushResult::default();
    let pushed_tag = |tag: &str, digest| PushedTag {
        reference: Name { tag: Some(tag.into()), ..name.clone() }.to_string(),
        digest,
    };
    for item in items {
        let tag = tag_of(item);
        with_activity(context.observer, &format!("push {tag}"), || {
            result.sent += repository.upload(&item.blobs)?;
            publisher.put_manifest(&tag, &item.manifest, &item.manifest_json, item.sbom.as_deref())
        })?;
        result.tags.push(pushed_tag(&tag, item.manifest.digest));
    }
    result.tags.extend(index.write(update)?.map(|digest| pushed_tag(tag, digest)));
    Ok(result)
}

pub(super) struct Publisher<'a> {
    pub context: &'a Context<'a>,
    pub repository: &'a Repository<'a>,
    pub key: Option<&'a PrivateKey>,
}

impl Publisher<'_> {
    /// The tag moves last, so that whoever finds the manifest finds its signature too.
    pub(super) fn put_manifest(
        &self,
        tag: &str,
        manifest: &BlobRef,
        json: &[u8],
        sbom: Option<&[u8]>,
    ) -> Result<()> {
        self.repository.put_manifest(&manifest.digest.to_string(), &manifest.media_type, json)?;
        self.repository.attach(manifest, sbom, self.key)?;
        self.repository.put_manifest(tag, &manifest.media_type, json)
    }
}
