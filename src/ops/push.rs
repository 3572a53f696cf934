//! Publishes variants: each under `TAG-TARGET`, and under `TAG` an index of them all.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Event, activity};
use crate::base::target::Target;
use crate::format::oci::{
    Descriptor, EMPTY_JSON, INDEX_TYPE, Image, Index, MANIFEST_TYPE, Manifest, Name, Platform,
    SIF_CONFIG_TYPE, SIF_LAYER_TYPES, is_tag, label,
};
use crate::format::sbom;
use crate::format::signature::{self, PrivateKey};
use crate::image::Source;
use crate::net::registry::{Access, Repository, Upload};
use crate::ops::Context;

const INDEX_ROUNDS: usize = 8;

/// One variant, ready to be sent.
pub struct PushItem {
    target: Option<Target>,
    manifest: Descriptor,
    manifest_json: Vec<u8>,
    blobs: Vec<Upload>,
    sbom: Option<Vec<u8>>,
}

#[derive(Serialize)]
pub struct Pushed {
    pub tags: Vec<Tagged>,
    /// The size of the layers and configs that the registry lacked.
    pub sent: u64,
}

#[derive(Serialize)]
pub struct Tagged {
    pub reference: String,
    pub digest: Digest,
}

impl PushItem {
    pub fn of_image(context: &Context<'_>, medium: &Source<'_>, image: &Image) -> Result<Self> {
        if image.config.runtime.labels.contains_key(label::RESUMED) {
            context.observer.notify(Event::Warning(
                "this image comes from `--resume`, and cannot be reproduced",
            ));
        }
        let config = context.store.blob_path(context.store.add_bytes(&image.config_json)?);
        let mut blobs = vec![Upload::of(&image.manifest.config, config)];
        for layer in &image.manifest.layers {
            blobs.push(Upload::of(layer, medium.path_of(layer)?));
        }
        // Our own images have it in their last layer, which is small.
        let is_ours = image.config.history.last().is_some_and(|it| {
            it.created_by.strip_prefix(crate::format::oci::History::OURS) == Some("finish")
        });
        let finish = Vec::from_iter(image.blobs().pop().filter(|_| is_ours));
        medium.import(&finish)?;
        let sbom = context.store.stack(&finish)?.read(sbom::PATH)?;
        let manifest = image.descriptor();
        let manifest_json = image.manifest_json.clone();
        Ok(Self { target: image.target(), manifest, manifest_json, blobs, sbom })
    }

    /// The SIF itself, in the form that Apptainer gives it.
    pub fn of_sif(context: &Context<'_>, path: &Path) -> Result<Self> {
        let description = crate::image::source::describe_sif(path)?;
        let (digest, size) = Digest::of_reader(fs_err::File::open(path)?)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let annotations = [(label::TITLE.into(), name.into())].into();
        let layer = Descriptor { annotations, ..Descriptor::new(SIF_LAYER_TYPES[0], digest, size) };
        let mut manifest = Manifest::new(Descriptor::of(SIF_CONFIG_TYPE, EMPTY_JSON), vec![layer]);
        let target = description.image.as_ref().and_then(Image::target);
        manifest
            .annotations
            .extend(target.as_ref().map(|target| (label::TARGET.into(), target.to_string())));

        let config = context.store.blob_path(context.store.add_bytes(EMPTY_JSON)?);
        let config = Upload::of(&manifest.config, config);
        let blobs = vec![config, Upload { digest, size, path: path.into() }];
        let manifest_json = serde_json::to_vec(&manifest)?;
        let manifest = Descriptor::of(MANIFEST_TYPE, &manifest_json);
        Ok(Self { target, manifest, manifest_json, blobs, sbom: description.sbom })
    }
}

/// If `variants` are not all that there are, the tag keeps its others.
pub fn push(
    context: &Context<'_>,
    variants: &[PushItem],
    name: &Name,
    key: Option<&PrivateKey>,
    are_all: bool,
) -> Result<Pushed> {
    let tag = name.tag_or_latest();
    let tag_of = |cargo: &PushItem| {
        cargo.target.as_ref().map_or(tag.into(), |it| format!("{tag}-{}", it.slug()))
    };
    ensure!(
        name.digest.is_none() && variants.iter().all(|cargo| is_tag(&tag_of(cargo))),
        Diagnostic::bad_input("it names a digest, or its tag is too long")
            .hint("name a tag, short enough to take `-TARGET`")
    );
    let repository = &Repository::new(&context.fetcher, name, Access::Push);
    let mut publisher =
        Publisher { context, repository, key, pushed: Pushed { tags: Vec::new(), sent: 0 } };
    let mut entries = Vec::new();
    for cargo in variants {
        activity(context.observer, &format!("push {}", tag_of(cargo)), || {
            publisher.pushed.sent += repository.upload(&cargo.blobs)?;
            publisher.publish(
                &tag_of(cargo),
                &cargo.manifest,
                &cargo.manifest_json,
                cargo.sbom.as_deref(),
            )
        })?;
        entries.extend(cargo.target.as_ref().map(|target| Descriptor {
            platform: Some(Platform::default()),
            annotations: [(label::TARGET.into(), target.to_string())].into(),
            ..cargo.manifest.clone()
        }));
    }
    if !entries.is_empty() {
        publisher.publish_index(tag, &entries, are_all)?;
    }
    Ok(publisher.pushed)
}

struct Publisher<'a> {
    context: &'a Context<'a>,
    repository: &'a Repository<'a>,
    key: Option<&'a PrivateKey>,
    pushed: Pushed,
}

impl Publisher<'_> {
    /// The tag moves last, so that whoever finds the manifest finds its signature too.
    fn publish(
        &mut self,
        tag: &str,
        manifest: &Descriptor,
        json: &[u8],
        sbom: Option<&[u8]>,
    ) -> Result<()> {
        let repository = self.repository;
        repository.put_manifest(&manifest.digest.to_string(), &manifest.media_type, json)?;
        if let Some(sbom) = sbom {
            repository.attach(manifest, sbom::MEDIA_TYPE, sbom, &[])?;
        }
        if let Some(key) = self.key {
            repository.attach(
                manifest,
                signature::BUNDLE_TYPE,
                &key.sign(manifest.digest)?,
                &signature::ANNOTATIONS,
            )?;
        }
        repository.put_manifest(tag, &manifest.media_type, json)?;
        let reference = Name { tag: Some(tag.into()), ..repository.name.clone() }.to_string();
        self.pushed.tags.push(Tagged { reference, digest: manifest.digest });
        Ok(())
    }

    /// Registries cannot swap a tag only if it is unchanged. So whoever pushes a variant beside others
    /// looks again after writing the index, and writes it anew until nothing is missing.
    fn publish_index(&mut self, tag: &str, entries: &[Descriptor], are_all: bool) -> Result<()> {
        let mut written = Vec::new();
        let mut left_out = BTreeSet::new();
        let mut others = Vec::new();
        let mut sorted = entries.to_vec();
        for _ in 0..INDEX_ROUNDS {
            if !are_all {
                others.extend(self.other_targets(
                    tag,
                    &[entries, &others].concat(),
                    &mut left_out,
                )?);
                sorted = [entries, &others].concat();
            }
            sorted.sort_by_key(target_of);
            let json = serde_json::to_vec(&Index::new(sorted.clone()))?;
            if written == json
                && (are_all || self.repository.manifest(tag)?.as_ref() == Some(&json))
            {
                break;
            }
            self.pushed.tags.retain(|it| !it.reference.ends_with(&format!(":{tag}")));
            self.publish(tag, &Descriptor::of(INDEX_TYPE, &json), &json, None)?;
            written = json;
        }
        for target in others.iter().filter_map(target_of) {
            self.context.observer.notify(Event::Note(&format!("`{tag}` keeps its `{target}`")));
        }
        for warning in left_out {
            self.context.observer.notify(Event::Warning(&warning));
        }
        Ok(())
    }

    /// What the tag has for targets that `known` lacks. A signed index vouches for all that it lists,
    /// so it keeps only what the same key has signed.
    fn other_targets(
        &self,
        tag: &str,
        known: &[Descriptor],
        left_out: &mut BTreeSet<String>,
    ) -> Result<Vec<Descriptor>> {
        let is_sif = |entry: &Descriptor| {
            let json = self.repository.manifest(&entry.digest.to_string())?;
            let manifest = json.as_deref().map(Manifest::parse).transpose()?;
            anyhow::Ok(manifest.map(|it| it.config.media_type == SIF_CONFIG_TYPE))
        };
        let mut kept = Vec::new();
        for entry in
            Index::entries_of(self.repository.manifest(tag)?.as_deref()).unwrap_or_default()
        {
            let is_other = |_: &String| known.iter().all(|it| target_of(it) != target_of(&entry));
            let Some(target) = target_of(&entry).filter(is_other) else { continue };
            let is_signed =
                |key: &PrivateKey| self.repository.is_signed(entry.digest, &key.public());
            let reason = if is_sif(&entry)? != is_sif(&known[0])? {
                "one index cannot hold both SIFs and OCI images"
            } else if !self.key.map_or(Ok(true), is_signed)? {
                "this key has not signed it"
            } else {
                kept.push(entry);
                continue;
            };
            left_out.insert(format!("`{target}` is left out of `{tag}`, because {reason}"));
        }
        Ok(kept)
    }
}

fn target_of(entry: &Descriptor) -> Option<String> {
    entry.annotations.get(label::TARGET).cloned()
}
