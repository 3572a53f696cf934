//! Publishes variants: each under `TAG-TARGET`, and an index of them all under `TAG`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::push_item::PushItem;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Event, with_activity};
use crate::format::oci::{
    BlobRef, Descriptor, Manifest, MediaType, Name, index, is_tag, label, media_type,
};
use crate::format::sbom;
use crate::format::signature::{self, PrivateKey};
use crate::net::registry::{Access, Repository};
use crate::ops::Context;

/// How often the index is written while other pushes keep changing it.
const MAX_INDEX_ATTEMPTS: usize = 8;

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

struct Publisher<'a> {
    context: &'a Context<'a>,
    repository: &'a Repository<'a>,
    key: Option<&'a PrivateKey>,
    result: PushResult,
}

impl Publisher<'_> {
    /// The tag moves last, so that whoever finds the manifest finds its signature too.
    fn put_manifest(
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

    /// Registries have no compare-and-swap for tags. So a push that merges reads the index again after
    /// writing it, and writes it anew until nothing is missing.
    fn put_index(&mut self, tag: &str, entries: &[Descriptor], update: IndexUpdate) -> Result<()> {
        let mut written = Vec::new();
        let mut warnings = BTreeSet::new();
        let mut merged = entries.to_vec();
        let tags_before = self.result.tags.len();
        for _ in 0..MAX_INDEX_ATTEMPTS {
            if update == IndexUpdate::Merge {
                merged.extend(self.other_variants(tag, &merged, &mut warnings)?);
            }
            let mut sorted = merged.clone();
            sorted.sort_by_key(target_of);
            let json = index::to_json(sorted)?;
            if written == json
                && (update == IndexUpdate::Replace
                    || self.repository.manifest(tag)?.as_ref() == Some(&json))
            {
                break;
            }
            self.result.tags.truncate(tags_before);
            self.put_manifest(
                tag,
                &BlobRef::from_content(MediaType::ImageIndex, &json),
                &json,
                None,
            )?;
            written = json;
        }
        for target in merged[entries.len()..].iter().filter_map(target_of) {
            self.context.observer.notify(Event::Note(&format!("`{tag}` keeps its `{target}`")));
        }
        for warning in warnings {
            self.context.observer.notify(Event::Warning(&warning));
        }
        Ok(())
    }

    /// The tag's entries for targets that `known` lacks. A signed index vouches for all that it lists,
    /// so it keeps only what the same key has signed.
    fn other_variants(
        &self,
        tag: &str,
        known: &[Descriptor],
        warnings: &mut BTreeSet<String>,
    ) -> Result<Vec<Descriptor>> {
        let json = self.repository.manifest(tag)?;
        let mut kept = Vec::new();
        for entry in index::parse_if_present(json.as_deref()).unwrap_or_default() {
            let Some(target) = target_of(&entry) else { continue };
            if known.iter().any(|known| target_of(known).as_ref() == Some(&target)) {
                continue;
            }
            let reason = if self.is_sif(&entry)? != self.is_sif(&known[0])? {
                "one index cannot hold both SIFs and OCI images"
            } else if let Some(key) = self.key
                && !self.repository.is_signed(index::digest(&entry)?, &key.public())?
            {
                "this key has not signed it"
            } else {
                kept.push(entry);
                continue;
            };
            warnings.insert(format!("`{target}` is left out of `{tag}`, because {reason}"));
        }
        Ok(kept)
    }

    /// Returns `None` if the registry no longer has the entry's manifest.
    fn is_sif(&self, entry: &Descriptor) -> Result<Option<bool>> {
        let Some(json) = self.repository.manifest(entry.digest().as_ref())? else {
            return Ok(None);
        };
        Ok(Some(Manifest::parse(&json)?.config.media_type.as_ref() == media_type::SIF_CONFIG))
    }
}

fn target_of(entry: &Descriptor) -> Option<String> {
    index::annotation(entry, label::TARGET).cloned()
}
