//! Reads an OCI image layout: a folder with `index.json` and `blobs/`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Descriptor, INDEX_TYPE, Image, Index, MANIFEST_TYPE, Manifest, Platform, label};
use crate::diagnostic::{Diagnostic, quoted_list};
use crate::digest::Digest;
use crate::target::Target;

const TAG_ANNOTATION: &str = "org.opencontainers.image.ref.name";
const DOCKER_INDEX_TYPE: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
/// Four times what registries must accept for a manifest.
const MAX_JSON_SIZE: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct Layout(PathBuf);

impl Layout {
    /// The name and the content of the file that marks a folder as a layout.
    pub const MARKER: (&str, &str) = ("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);

    pub fn at(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn exists(&self) -> bool {
        self.0.join(Self::MARKER.0).is_file()
    }

    pub fn index_path(&self) -> PathBuf {
        self.0.join("index.json")
    }

    pub fn blob_folder(&self) -> PathBuf {
        self.0.join("blobs/sha256")
    }

    pub fn blob_path(&self, digest: Digest) -> PathBuf {
        self.blob_folder().join(digest.hex())
    }

    /// The `index.json` of a layout that holds `image` alone. umoci needs it to have a tag.
    pub fn index_for(image: &Image) -> Result<Vec<u8>> {
        let mut manifest = Descriptor::of(MANIFEST_TYPE, &image.manifest_json);
        manifest.platform = Some(Platform::default());
        manifest.annotations.insert(TAG_ANNOTATION.into(), "latest".into());
        let index =
            Index { schema_version: 2, media_type: INDEX_TYPE.into(), manifests: vec![manifest] };
        Ok(serde_json::to_vec(&index)?)
    }

    /// The one x86-64 Linux image that has this tag and serves this target.
    pub fn image(&self, tag: Option<&str>, target: Option<&Target>) -> Result<Image> {
        let shown = self.0.display();
        if !self.exists() {
            bail!(
                Diagnostic::bad_input(format!("`{shown}` is not an OCI layout")).hint(
                    "a layout is a folder with `oci-layout`, `index.json` and `blobs/` in it"
                )
            );
        }
        let mut candidates = parse_index(&fs_err::read(self.index_path())?)?;
        let tag_of = |entry: &Descriptor| entry.annotations.get(TAG_ANNOTATION).cloned();
        let tags: Vec<_> = candidates.iter().filter_map(tag_of).collect();
        if let Some(tag) = tag {
            candidates.retain(|entry| tag_of(entry).as_deref() == Some(tag));
            ensure!(!candidates.is_empty(), Diagnostic::unknown("tag", tag, &tags));
        }

        let mut manifests = Vec::new();
        while let Some(entry) = candidates.pop() {
            let other_target = (entry.annotations.get(label::TARGET).zip(target))
                .is_some_and(|(theirs, ours)| *theirs != ours.to_string());
            if other_target || entry.platform.as_ref().is_some_and(|it| *it != Platform::default())
            {
                continue;
            }
            if [INDEX_TYPE, DOCKER_INDEX_TYPE].contains(&entry.media_type.as_str()) {
                candidates.extend(parse_index(&self.json(entry.digest)?)?);
            } else if !manifests.contains(&entry.digest) {
                manifests.push(entry.digest);
            }
        }
        match manifests[..] {
            [digest] => self.read_image(digest),
            [] => bail!(Diagnostic::bad_input(format!("`{shown}` has no image for x86-64 Linux"))),
            _ => bail!(
                Diagnostic::bad_input(format!("`{shown}` holds {} images", manifests.len())).hint(
                    format!("choose with `oci:DIR:TAG`; the tags are {}", quoted_list(&tags))
                )
            ),
        }
    }

    fn read_image(&self, digest: Digest) -> Result<Image> {
        let manifest_json = self.json(digest)?;
        let manifest: Manifest = serde_json::from_slice(&manifest_json).context("bad manifest")?;
        let image = Image::parse(manifest_json, self.json(manifest.config.digest)?)?;
        let Platform { architecture, os } = &image.config.platform;
        ensure!(
            image.config.platform == Platform::default(),
            Diagnostic::bad_input(format!("`{}` is for {os}/{architecture}", self.0.display()))
                .hint("imgbuild works with linux/amd64 images")
        );
        Ok(image)
    }

    fn json(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.blob_path(digest);
        let mut json = Vec::new();
        fs_err::File::open(&path)?.take(MAX_JSON_SIZE).read_to_end(&mut json)?;
        ensure!(
            Digest::of(&json) == digest,
            "`{}` does not match its digest, or is over 16 MiB",
            path.display()
        );
        Ok(json)
    }
}

fn parse_index(json: &[u8]) -> Result<Vec<Descriptor>> {
    Ok(serde_json::from_slice::<Index>(json).context("bad image index")?.manifests)
}
