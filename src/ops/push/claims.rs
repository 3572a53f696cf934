//! Tags by which a push tells the others that its variant belongs in the index.
//!
//! Registries have no compare-and-swap for tags, so a write of the index may undo another push's. A
//! push that merges therefore first leaves a claim: the tag `TAG-TARGET.listed`, which holds for as long
//! as it names the same manifest as `TAG-TARGET`. After each write of the index it reads all claims,
//! and writes again if one is missing. So whoever writes last has seen every claim.
//!
//! `TAG-TARGET` alone cannot serve as the claim, because it outlives its removal from the index.

use anyhow::Result;

use crate::base::target::Target;
use crate::format::oci::{BlobRef, Manifest};
use crate::net::registry::Repository;

const SUFFIX: &str = ".listed";

pub fn variant_tag(tag: &str, target: &Target) -> String {
    format!("{tag}-{}", target.slug())
}

pub fn claim_tag(tag: &str, target: &Target) -> String {
    variant_tag(tag, target) + SUFFIX
}

pub struct Claim {
    pub target: Target,
    /// It is `None` if the claim no longer holds.
    pub manifest: Option<BlobRef>,
}

/// The claims for the index under `tag`.
pub struct Claims<'a> {
    pub repository: &'a Repository<'a>,
    pub tag: &'a str,
}

impl Claims<'_> {
    pub fn all(&self) -> Result<Vec<Claim>> {
        let targets: Vec<Target> = match self.repository.tags()? {
            Some(tags) => tags.iter().filter_map(|tag| self.target_of(tag)).collect(),
            None => Target::processors().filter_map(|name| name.parse().ok()).collect(),
        };
        targets.into_iter().filter_map(|target| self.get(target).transpose()).collect()
    }

    pub fn get(&self, target: Target) -> Result<Option<Claim>> {
        let Some(json) = self.repository.manifest(&claim_tag(self.tag, &target))? else {
            return Ok(None);
        };
        let mut manifest = None;
        if self.repository.manifest(&variant_tag(self.tag, &target))?.as_ref() == Some(&json) {
            manifest = Some(BlobRef::from_content(Manifest::parse(&json)?.media_type, &json));
        }
        Ok(Some(Claim { target, manifest }))
    }

    pub fn put(&self, target: &Target, manifest: &BlobRef, json: &[u8]) -> Result<()> {
        self.repository.put_manifest(&claim_tag(self.tag, target), &manifest.media_type, json)
    }

    /// Many registries cannot delete a tag, so the claim is pointed at what `TAG` now names.
    pub fn withdraw(&self, claim: &Claim, successor: &BlobRef, json: &[u8]) -> Result<()> {
        if claim.manifest.is_none() {
            return Ok(());
        }
        self.put(&claim.target, successor, json)
    }

    /// The reverse of [`claim_tag`].
    fn target_of(&self, claim: &str) -> Option<Target> {
        let slug = claim.strip_prefix(self.tag)?.strip_prefix('-')?.strip_suffix(SUFFIX)?;
        slug.replace('-', ":").replace("_off", "-").replace("_on", "+").parse().ok()
    }
}
