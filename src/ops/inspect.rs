//! `inspect`: describes an image from its manifest and its config, without fetching its blobs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::GlobalContext;
use super::request::RuntimeLimits;
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::format::oci::{Image, Runtime, label};
use crate::image::choose_variant::Selector;
use crate::image::outputs::Format;
use crate::image::{Location, NameOrLocation, Source, describe_sif};
use crate::recipe::spec::Test;

pub struct InspectRequest {
    pub image: NameOrLocation,
    /// Which variant, where there are several.
    pub target: Option<Target>,
    /// Where `make` put a spec's images.
    pub out: PathBuf,
}

#[derive(Serialize)]
pub struct InspectResult {
    pub name: Option<String>,
    pub description: Option<String>,
    pub target: Option<String>,
    /// The digest of the OCI manifest. Another tool's SIF has none.
    pub digest: Option<Digest>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub workdir: String,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub tests: Vec<Test>,
    #[serde(rename = "layers")]
    pub blobs: Vec<InspectedBlob>,
}

#[derive(Serialize)]
pub struct InspectedBlob {
    pub digest: Digest,
    pub size: u64,
    pub made_by: String,
}

pub fn inspect(global: &GlobalContext<'_>, request: &InspectRequest) -> Result<InspectResult> {
    let target = request.target.as_ref();
    match request.image.locate(
        &request.out,
        target,
        &[Format::Sif, Format::Oci],
        global.observer,
    )? {
        Location::File(path) => {
            let description = describe_sif(&path)?;
            match &description.image {
                Some(image) => InspectResult::from_image(image),
                None => InspectResult::from_runtime(&description.runtime),
            }
        }
        Location::Reference(reference) => global.with_store(RuntimeLimits::default(), |context| {
            let source = Source::open(&context.fetcher, &reference, None)?;
            InspectResult::from_image(&source.select_image(&Selector::exactly(target))?)
        }),
    }
}

impl InspectResult {
    fn from_image(image: &Image) -> Result<Self> {
        let blobs = image.manifest.layers.iter().zip(image.config.history_of_blobs());
        let blobs = blobs.map(|(blob, history)| InspectedBlob {
            digest: blob.digest,
            size: blob.size,
            made_by: history.created_by,
        });
        Ok(Self {
            digest: Some(image.digest()),
            blobs: blobs.collect(),
            ..Self::from_runtime(&image.config.runtime)?
        })
    }

    fn from_runtime(runtime: &Runtime) -> Result<Self> {
        let mut labels = runtime.labels.clone();
        labels.remove(label::TESTS);
        Ok(Self {
            name: labels.remove(label::TITLE),
            description: labels.remove(label::DESCRIPTION),
            target: labels.remove(label::TARGET),
            digest: None,
            entrypoint: runtime.entrypoint.clone(),
            cmd: runtime.cmd.clone(),
            workdir: runtime.working_dir.clone(),
            env: runtime.variables(),
            labels,
            tests: runtime.tests()?,
            blobs: Vec::new(),
        })
    }
}
