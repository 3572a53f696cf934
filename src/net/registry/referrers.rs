//! What is attached to a manifest: its signatures and its bill of materials.
//!
//! A registry without the referrers API keeps the list in an index, tagged with the subject's digest.

use anyhow::Result;

use super::Repository;
use crate::base::digest::Digest;
use crate::format::oci::{
    Descriptor, EMPTY_JSON, EMPTY_TYPE, INDEX_TYPE, Index, MANIFEST_TYPE, Manifest,
};
use crate::format::signature::{BUNDLE_TYPE, PublicKey};

/// Whoever can push can attach any number.
const MAX_REFERRERS: usize = 200;

impl Repository<'_> {
    pub fn attach(
        &self,
        subject: &Descriptor,
        media_type: &str,
        content: &[u8],
        annotations: &[(&str, &str)],
    ) -> Result<()> {
        self.upload_bytes(EMPTY_JSON)?;
        self.upload_bytes(content)?;
        let manifest = Manifest {
            artifact_type: Some(media_type.into()),
            subject: Some(Descriptor::new(&subject.media_type, subject.digest, subject.size)),
            annotations: annotations
                .iter()
                .map(|&(name, value)| (name.into(), value.into()))
                .collect(),
            ..Manifest::new(
                Descriptor::of(EMPTY_TYPE, EMPTY_JSON),
                vec![Descriptor::of(media_type, content)],
            )
        };
        let json = serde_json::to_vec(&manifest)?;
        let Manifest { artifact_type, annotations, .. } = manifest;
        let entry =
            Descriptor { artifact_type, annotations, ..Descriptor::of(MANIFEST_TYPE, &json) };
        if self.put_manifest(&entry.digest.to_string(), MANIFEST_TYPE, &json)? {
            return Ok(());
        }
        let tag = fallback_tag(subject.digest);
        let mut entries = Index::entries_of(self.manifest(&tag)?.as_deref())?;
        if entries.iter().all(|it| it.digest != entry.digest) {
            entries.push(entry);
            self.put_manifest(&tag, INDEX_TYPE, &serde_json::to_vec(&Index::new(entries))?)?;
        }
        Ok(())
    }

    pub fn is_signed(&self, subject: Digest, key: &PublicKey) -> Result<bool> {
        let listed = self.small(&format!("referrers/{subject}")).ok().flatten();
        let listed = listed
            .map_or_else(|| self.manifest(&fallback_tag(subject)), |listed| Ok(Some(listed)))?;
        // cosign lists its bundles with the wrong artifact type, so each manifest is read.
        for entry in Index::entries_of(listed.as_deref())?.iter().rev().take(MAX_REFERRERS) {
            let json = self.manifest(&entry.digest.to_string())?.unwrap_or_default();
            let layers =
                serde_json::from_slice::<Manifest>(&json).map(|it| it.layers).unwrap_or_default();
            if let Some(bundle) = layers.first().filter(|layer| layer.media_type == BUNDLE_TYPE)
                && key.has_signed(subject, &self.small_blob(bundle.digest)?)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn fallback_tag(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}
