//! Writes the index of a tag's variants, and keeps those that other pushes have added.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};

use super::claims::{Claims, variant_tag};
use super::publish::{IndexUpdate, Publisher};
use super::push_item::PushItem;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::base::target::Target;
use crate::format::oci::{BlobRef, Descriptor, Manifest, MediaType, index, label, media_type};
use crate::net::registry::Repository;

/// How often the index is written while other pushes keep changing it.
const MAX_WRITES: usize = 20;

/// The entries of an index, by target.
type Entries = BTreeMap<String, Descriptor>;

pub struct VariantIndex<'a> {
    publisher: &'a Publisher<'a>,
    repository: &'a Repository<'a>,
    tag: &'a str,
    claims: Claims<'a>,
    items: &'a [PushItem],
    /// The entries of those items that have a target.
    own: Entries,
    holds_sifs: bool,
}

impl<'a> VariantIndex<'a> {
    pub(super) fn new(
        publisher: &'a Publisher<'a>,
        tag: &'a str,
        items: &'a [PushItem],
    ) -> Result<Self> {
        let own =
            items.iter().filter_map(|item| Some(entry(item.target.as_ref()?, &item.manifest)));
        let holds_sifs = items.first().map_or(Ok(false), |item| is_sif(&item.manifest_json))?;
        let repository = publisher.repository;
        let claims = Claims { repository, tag };
        Ok(Self { publisher, repository, tag, claims, items, own: own.collect(), holds_sifs })
    }

    /// Fails if the index must change, and its tag is immutable.
    pub fn check_mutable(&self, update: IndexUpdate) -> Result<()> {
        if self.own.is_empty() {
            return Ok(());
        }
        let Some(json) = self.repository.manifest(self.tag)? else { return Ok(()) };
        let listed = match self.parse(Some(&json)) {
            Ok(listed) => listed,
            // Pushing the whole spec is the way to mend an index.
            Err(_) if update == IndexUpdate::Replace => {
                return self.repository.check_mutable(self.tag, &json);
            }
            Err(error) => return Err(error),
        };
        let is_unchanged = match update {
            IndexUpdate::Replace => json == to_json(&self.own)?,
            IndexUpdate::Merge => has_all(&listed, &self.own),
        };
        if is_unchanged {
            return Ok(());
        }
        self.repository.check_mutable(self.tag, &json)?;
        // The check was a write like any other, and may have undone one.
        if !has_all(&listed, &self.claimed_entries()?) {
            self.merge(&Entries::new())?;
        }
        Ok(())
    }

    /// Returns the index's digest. There is no index if no item has a target.
    pub fn write(&self, update: IndexUpdate) -> Result<Option<Digest>> {
        if self.own.is_empty() {
            if let Some(item) = self.items.last() {
                for claim in self.claims.all()? {
                    self.claims.withdraw(&claim, &item.manifest, &item.manifest_json)?;
                }
            }
            return Ok(None);
        }
        let entries = match update {
            IndexUpdate::Replace => self.replace()?,
            IndexUpdate::Merge => self.add_own()?,
        };
        for (target, item) in self.variants() {
            let tag = variant_tag(self.tag, target);
            ensure!(
                self.repository.manifest(&tag)?.as_ref() == Some(&item.manifest_json),
                Diagnostic::failure(format!("another push has replaced `{tag}` meanwhile"))
                    .hint("push again if this image is the right one")
            );
        }
        Ok(Some(Digest::from_content(&to_json(&entries)?)))
    }

    fn variants(&self) -> impl Iterator<Item = (&Target, &PushItem)> {
        self.items.iter().filter_map(|item| Some((item.target.as_ref()?, item)))
    }

    fn claim_own(&self) -> Result<()> {
        self.variants().try_for_each(|(target, item)| {
            self.claims.put(target, &item.manifest, &item.manifest_json)
        })
    }

    fn add_own(&self) -> Result<Entries> {
        let before = self.parse(self.repository.manifest(self.tag)?.as_deref())?;
        self.claim_own()?;
        let entries = self.merge(&self.own)?;
        for (target, entry) in entries.iter().filter(|(target, _)| !self.own.contains_key(*target))
        {
            let note = if before.get(target) == Some(entry) {
                format!("`{}` keeps its `{target}`", self.tag)
            } else {
                format!("`{}` takes the `{target}` of another push", self.tag)
            };
            self.publisher.context.observer.notify(Event::Note(&note));
        }
        Ok(entries)
    }

    /// Writes an index of only our own variants. A push that could still undo this write has left its
    /// claim already, so claims of our own are needed only if there are others.
    fn replace(&self) -> Result<Entries> {
        let json = to_json(&self.own)?;
        let index = BlobRef::from_content(MediaType::ImageIndex, &json);
        for _ in 0..MAX_WRITES {
            self.publisher.put_manifest(self.tag, &index, &json, None)?;
            let claims = self.claims.all()?;
            if claims.is_empty() {
                return Ok(self.own.clone());
            }
            self.claim_own()?;
            for claim in
                claims.iter().filter(|claim| !self.own.contains_key(&claim.target.to_string()))
            {
                self.claims.withdraw(claim, &index, &json)?;
            }
            if self.repository.manifest(self.tag)?.as_ref() == Some(&json) {
                return Ok(self.own.clone());
            }
        }
        bail!(self.contention_error())
    }

    /// Writes the index until it lists `own`, what it listed before, and every claim.
    fn merge(&self, own: &Entries) -> Result<Entries> {
        let mut seen = Entries::new();
        for _ in 0..MAX_WRITES {
            // A claim is newer than the index, and so is another push's claim of our own target.
            let claimed = self.claimed_entries()?;
            let current = self.repository.manifest(self.tag)?;
            seen.extend(self.parse(current.as_deref())?);
            seen.extend(own.clone());
            seen.extend(claimed);

            let mut entries = Entries::new();
            let mut left_out = BTreeMap::new();
            for (target, entry) in &seen {
                let is_own = own.get(target) == Some(entry);
                if !is_own && let Some(reason) = self.reason_to_leave_out(entry)? {
                    left_out.insert(target, reason);
                } else {
                    entries.insert(target.clone(), entry.clone());
                }
            }
            if entries.is_empty() {
                return Ok(entries);
            }
            let json = to_json(&entries)?;
            let index = BlobRef::from_content(MediaType::ImageIndex, &json);
            if current.as_ref() != Some(&json) {
                self.publisher.put_manifest(self.tag, &index, &json, None)?;
                continue;
            }
            self.repository.attach(&index, None, self.publisher.key)?;
            for (target, reason) in left_out {
                let warning = format!("`{target}` is left out of `{}`, because {reason}", self.tag);
                self.publisher.context.observer.notify(Event::Warning(&warning));
                if let Ok(target) = target.parse()
                    && let Some(claim) = self.claims.get(target)?
                {
                    self.claims.withdraw(&claim, &index, &json)?;
                }
            }
            return Ok(entries);
        }
        bail!(self.contention_error())
    }

    fn contention_error(&self) -> Diagnostic {
        Diagnostic::failure(format!("other pushes keep changing `{}`", self.tag))
            .hint("push again when they have ended")
    }

    /// A tag that names a single image has no variants.
    fn parse(&self, json: Option<&[u8]>) -> Result<Entries> {
        let Some(json) = json.filter(|json| Manifest::parse(json).is_err()) else {
            return Ok(Entries::new());
        };
        let entries = index::parse(json).with_context(|| {
            Diagnostic::failure(format!("cannot read which variants `{}` has", self.tag))
                .hint("try again, or push the whole spec to replace them")
        })?;
        let by_target = |entry| Some((index::annotation(&entry, label::TARGET)?.clone(), entry));
        Ok(entries.into_iter().filter_map(by_target).collect())
    }

    /// A signed index vouches for all that it lists, so it keeps only what the same key has signed.
    fn reason_to_leave_out(&self, entry: &Descriptor) -> Result<Option<&'static str>> {
        let Some(json) = self.repository.manifest(entry.digest().as_ref())? else {
            return Ok(Some("the registry no longer has it"));
        };
        if is_sif(&json)? != self.holds_sifs {
            return Ok(Some("one index cannot hold both SIFs and OCI images"));
        }
        let Some(key) = self.publisher.key else { return Ok(None) };
        let is_signed = self.repository.is_signed(index::digest(entry)?, &key.public())?;
        Ok((!is_signed).then_some("this key has not signed it"))
    }

    fn claimed_entries(&self) -> Result<Entries> {
        let claims = self.claims.all()?.into_iter();
        Ok(claims.filter_map(|claim| Some(entry(&claim.target, &claim.manifest?))).collect())
    }
}

fn entry(target: &Target, manifest: &BlobRef) -> (String, Descriptor) {
    let target = target.to_string();
    let entry = index::entry(manifest, label::TARGET, &target);
    (target, entry)
}

fn has_all(listed: &Entries, wanted: &Entries) -> bool {
    wanted.iter().all(|(target, entry)| listed.get(target) == Some(entry))
}

fn to_json(entries: &Entries) -> Result<Vec<u8>> {
    index::to_json(entries.values().cloned().collect())
}

fn is_sif(manifest: &[u8]) -> Result<bool> {
    Ok(Manifest::parse(manifest)?.config.media_type.as_ref() == media_type::SIF_CONFIG)
}
