//! Writes the index of a tag's variants, and keeps those that other pushes have added.

use std::collections::BTreeSet;

use anyhow::Result;

use super::publish::{IndexUpdate, Publisher};
use crate::base::event::Event;
use crate::format::oci::{BlobRef, Descriptor, Manifest, MediaType, index, label, media_type};

/// How often the index is written while other pushes keep changing it.
const MAX_INDEX_ATTEMPTS: usize = 8;

impl Publisher<'_> {
    /// Registries have no compare-and-swap for tags. So a push that merges reads the index again after
    /// writing it, and writes it anew until nothing is missing.
    pub(super) fn put_index(
        &mut self,
        tag: &str,
        entries: &[Descriptor],
        update: IndexUpdate,
    ) -> Result<()> {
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
