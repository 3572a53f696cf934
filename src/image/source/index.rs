//! Finds the images that an index lists: by tag, by platform, and by GPU.

use anyhow::{Result, bail, ensure};

use super::{Artifact, Source};
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::format::oci::{Descriptor, Image, index, label, layout, media_type};
use crate::image::choose_variant::Selector;
use crate::storage::store::Store;

/// Indexes can nest, and a hostile one could fan out for ever.
const MAX_INDEXES: usize = 32;

pub struct Candidate {
    pub digest: Digest,
    pub target: Option<Target>,
}

/// The digest of what a layout's index has under `tag`, or else of its one image.
pub(super) fn find_tag(store: &Store, json: &[u8], tag: Option<&str>) -> Result<Digest> {
    let mut entries = index::parse(json)?;
    let tag_of = |entry: &Descriptor| index::annotation(entry, layout::TAG_ANNOTATION).cloned();
    let tags: Vec<_> = entries.iter().filter_map(tag_of).collect();
    if let Some(tag) = tag {
        entries.retain(|entry| tag_of(entry).as_deref() == Some(tag));
        ensure!(!entries.is_empty(), Diagnostic::unknown("tag", tag, &tags));
    }
    match &entries[..] {
        [first, rest @ ..] if rest.iter().all(|entry| entry.digest() == first.digest()) => {
            index::digest(first)
        }
        // These entries are the platforms or the variants of one image.
        [first, rest @ ..] if rest.iter().all(|entry| tag_of(entry) == tag_of(first)) => {
            store.add_bytes(&index::to_json(entries.iter().map(index::minimal_entry).collect())?)
        }
        _ => bail!(
            Diagnostic::bad_input(format!("it holds {} images", entries.len()))
                .hint(format!("add `:TAG` to the reference; the tags are {}", quoted_list(&tags)))
        ),
    }
}

impl Source<'_> {
    /// The images for x86-64 Linux: the first for each target. Attestations are skipped, since they
    /// name no real platform.
    pub fn candidates(&self) -> Result<Vec<Candidate>> {
        let Ok(mut pending) = index::parse(&self.read_json(self.root, true)?) else {
            let target = self.artifact(self.root)?.target();
            return Ok(vec![Candidate { digest: self.root, target }]);
        };
        let mut indexes = 1;
        let mut candidates = Vec::<Candidate>::new();
        pending.reverse();
        while let Some(entry) = pending.pop() {
            if !index::is_for_our_platform(&entry) {
                continue;
            }
            let digest = index::digest(&entry)?;
            if media_type::is_index(entry.media_type()) {
                indexes += 1;
                ensure!(indexes <= MAX_INDEXES, "it has more than {MAX_INDEXES} indexes");
                let nested = index::parse(&self.read_json(digest, true)?)?;
                pending.extend(nested.into_iter().rev());
                continue;
            }
            // An entry whose target this version does not know is skipped. It must not pass for an
            // image that needs no GPU.
            if let Ok(target) =
                index::annotation(&entry, label::TARGET).map(|target| target.parse()).transpose()
                && candidates.iter().all(|known| known.target != target)
            {
                candidates.push(Candidate { digest, target });
            }
        }
        ensure!(!candidates.is_empty(), Diagnostic::bad_input("it has no image for x86-64 Linux"));
        Ok(candidates)
    }

    /// Returns the chosen variant, with the digest of its manifest.
    pub fn select(&self, selector: &Selector<'_>) -> Result<(Digest, Artifact)> {
        let candidates = self.candidates()?;
        let targets: Vec<_> = candidates.iter().map(|candidate| candidate.target.clone()).collect();
        let chosen = &candidates[selector.choose(&targets)?];
        let artifact = self.artifact(chosen.digest)?;
        // An index can be changed without touching the manifests, and so without breaking their signatures.
        if let Some((listed, own)) = chosen.target.as_ref().zip(artifact.target()) {
            ensure!(
                *listed == own,
                "its index lists an image for `{own}` as the one for `{listed}`"
            );
        }
        Ok((chosen.digest, artifact))
    }

    /// Like [`Self::select`], where a SIF will not do.
    pub fn select_image(&self, selector: &Selector<'_>) -> Result<Image> {
        let (_, artifact) = self.select(selector)?;
        artifact.into_image()
    }
}
