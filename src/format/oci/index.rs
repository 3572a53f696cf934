//! An index lists manifests: the variants of an image, the images of a layout, or a manifest's referrers.

use anyhow::{Context, Result};
use oci_spec::image::{Arch, Descriptor, ImageIndex, MediaType, Os, Platform};

use super::BlobRef;
use super::json::from_json;
use crate::base::digest::Digest;

pub fn parse(json: &[u8]) -> Result<Vec<Descriptor>> {
    let index: ImageIndex = from_json(json, "manifests").context("bad image index")?;
    Ok(index.manifests().clone())
}

/// An index that does not exist has no entries.
pub fn parse_if_present(json: Option<&[u8]>) -> Result<Vec<Descriptor>> {
    json.map_or(Ok(Vec::new()), parse)
}

pub fn to_json(entries: Vec<Descriptor>) -> Result<Vec<u8>> {
    let mut index = ImageIndex::default();
    index.set_media_type(Some(MediaType::ImageIndex)).set_manifests(entries);
    super::json::to_json(&index)
}

/// The entry for a manifest of ours, with one annotation that tells it from the others.
pub fn entry(manifest: &BlobRef, annotation: &str, value: &str) -> Descriptor {
    let mut entry = manifest.to_annotated_descriptor(annotation, value);
    entry.set_platform(Some(platform(Arch::Amd64, Os::Linux)));
    entry
}

/// The entry with only those fields by which an image is chosen.
pub fn minimal_entry(entry: &Descriptor) -> Descriptor {
    let minimal_platform = entry
        .platform()
        .as_ref()
        .map(|full| platform(full.architecture().clone(), full.os().clone()));
    let mut minimal = entry.clone();
    minimal.set_urls(None).set_data(None).set_platform(minimal_platform);
    minimal
}

fn platform(architecture: Arch, os: Os) -> Platform {
    let mut platform = Platform::default();
    platform.set_architecture(architecture).set_os(os);
    platform
}

pub fn digest(entry: &Descriptor) -> Result<Digest> {
    Ok(BlobRef::from_descriptor(entry)?.digest)
}

pub fn annotation<'a>(entry: &'a Descriptor, name: &str) -> Option<&'a String> {
    entry.annotations().as_ref()?.get(name)
}

/// Whether the entry is for x86-64 Linux, or names no platform.
pub fn is_for_our_platform(entry: &Descriptor) -> bool {
    entry.platform().as_ref().is_none_or(|platform| {
        *platform.architecture() == Arch::Amd64 && *platform.os() == Os::Linux
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Locks hold the digest of such an index, so its bytes must never change.
    #[test]
    fn a_minimal_index_has_fixed_bytes() {
        let head = format!(
            r#"{{"schemaVersion":2,"mediaType":"application/vnd.oci.image.index.v1+json","manifests":[{{"mediaType":"t","digest":"sha256:{:064}","size":1"#,
            0
        );
        let foreign = format!(
            r#"{head},"urls":["u"],"annotations":{{"d":"","b":"","e":"","a":"","c":""}},"platform":{{"os":"linux","architecture":"arm64","variant":"v8"}}}}]}}"#
        );
        let entries = parse(foreign.as_bytes()).unwrap().iter().map(minimal_entry).collect();
        assert_eq!(
            String::from_utf8(to_json(entries).unwrap()).unwrap(),
            format!(
                r#"{head},"platform":{{"architecture":"arm64","os":"linux"}},"annotations":{{"a":"","b":"","c":"","d":"","e":""}}}}]}}"#
            )
        );
    }

    #[test]
    fn a_list_of_null_is_empty_which_oci_spec_refuses() {
        let json = br#"{"schemaVersion":2,"manifests":null}"#;
        assert!(serde_json::from_slice::<ImageIndex>(json).is_err());
        assert!(parse(json).unwrap().is_empty());
    }
}
