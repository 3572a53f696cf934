//! The record of the files that `make` and `pull` wrote under one name, and of what each was made from.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::file_content::{Stamp, stamp};
use super::outputs::Format;
use super::overrides::Overrides;
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::format::oci::layout;
use crate::system::host;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// One entry for each target and format. The one that was written last comes last.
    pub files: Vec<RecordedFile>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordedFile {
    #[serde(deserialize_with = "parse_target")]
    pub target: Option<Target>,
    pub format: Format,
    /// The digest of the image's manifest.
    pub digest: Digest,
    pub origin: Origin,
    pub written_at: Timestamp,
    /// Whether `make --resume` built it.
    #[serde(default)]
    pub is_resumed: bool,
    fingerprint: Digest,
    pub(super) size: u64,
    /// A layout has none, and nor has a file that was there before the record.
    pub(super) content: Option<Content>,
}

/// The bytes of a single file, as they were written.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Content {
    pub digest: Digest,
    pub stamp: Stamp,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Made(Recipe),
    Pulled,
    /// The file was there before the record. Its labels tell the overrides.
    Unknown(Overrides),
}

/// What `make` built a variant from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// The name of a catalogue spec, or a spec's path from the output folder. A bundle has neither.
    pub spec: Option<String>,
    pub overrides: Overrides,
    /// Whether the spec lists the target, or only `--gpu` named it.
    pub is_listed: bool,
    /// The digest of all that decides the image.
    pub inputs: Digest,
    /// The digest of the recipes and of the lock, without the `path` sources.
    pub recipes: Digest,
    /// The digest of each `path` source, by `LAYER/NAME`.
    pub sources: BTreeMap<String, Digest>,
}

impl Record {
    pub fn file(&self, target: Option<&Target>, format: Format) -> Option<&RecordedFile> {
        self.files.iter().find(|file| file.target.as_ref() == target && file.format == format)
    }

    pub fn latest(&self, target: Option<&Target>) -> Option<&RecordedFile> {
        self.files.iter().rfind(|file| file.target.as_ref() == target)
    }

    /// The targets of the files that `filter` accepts, in order.
    pub fn targets(&self, filter: impl Fn(&RecordedFile) -> bool) -> Vec<Option<Target>> {
        let files = self.files.iter().filter(|file| filter(file));
        files.map(|file| file.target.clone()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// An image that is written again keeps its time.
    pub fn add(&mut self, mut new: RecordedFile) {
        if let Some(old) = self.file(new.target.as_ref(), new.format)
            && old.digest == new.digest
        {
            new.written_at = old.written_at;
        }
        self.files.retain(|old| old.target != new.target || old.format != new.format);
        self.files.push(new);
    }
}

impl RecordedFile {
    /// Describes the file or layout that was just written to `path`.
    pub fn new(
        path: &Path,
        target: Option<Target>,
        format: Format,
        digest: Digest,
        file_digest: Option<Digest>,
        origin: Origin,
    ) -> Result<Self> {
        let metadata = fs_err::metadata(path)?;
        Ok(Self {
            target,
            format,
            digest,
            origin,
            written_at: host::now().try_into()?,
            is_resumed: false,
            content: file_digest.map(|digest| Content { digest, stamp: stamp(&metadata) }),
            fingerprint: fingerprint(path, format)?,
            size: if format == Format::Oci { 0 } else { metadata.len() },
        })
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        match &self.origin {
            Origin::Made(recipe) => Some(recipe),
            Origin::Pulled | Origin::Unknown(_) => None,
        }
    }

    pub fn overrides(&self) -> Overrides {
        match &self.origin {
            Origin::Made(Recipe { overrides, .. }) | Origin::Unknown(overrides) => {
                overrides.clone()
            }
            Origin::Pulled => Overrides::default(),
        }
    }

    /// Whether `make --gpu` built it for a target that the spec did not list.
    pub fn is_for_unlisted_target(&self) -> bool {
        self.recipe().is_some_and(|recipe| !recipe.is_listed)
    }

    /// Whether it is still one of the variants of a spec that now has the `listed` targets.
    pub fn belongs_to(&self, listed: &[Option<Target>]) -> bool {
        listed.contains(&self.target) || self.is_for_unlisted_target()
    }

    /// Whether `path` still holds this image and no other. It may have been signed or damaged since.
    pub fn is_at(&self, path: &Path) -> bool {
        fingerprint(path, self.format).is_ok_and(|found| found == self.fingerprint)
    }

    /// Whether `path` holds what `make` wrote, with nothing added to it.
    pub fn is_all_that_is_at(&self, path: &Path) -> bool {
        self.recipe().is_some()
            && self.is_at(path)
            && path.metadata().is_ok_and(|metadata| metadata.len() <= self.size)
    }
}

/// Tells one image from another without reading it all.
fn fingerprint(path: &Path, format: Format) -> Result<Digest> {
    let length = match format {
        Format::Oci => return Ok(Digest::from_content(fs_err::read(path.join(layout::INDEX))?)),
        // The header up to the end of the SIF's id. The times after it change with a signature.
        Format::Sif => 64,
        Format::Sqsh => 4096,
    };
    Ok(Digest::from_reader(fs_err::File::open(path)?.take(length))?.0)
}

fn parse_target<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Target>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    text.map(|text| text.parse().map_err(de::Error::custom)).transpose()
}
