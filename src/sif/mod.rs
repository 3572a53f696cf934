//! Apptainer's image format. A SIF is a pure function of an OCI image.

mod container;
mod runtime;

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};

use anyhow::Result;

use crate::layer::{Layer, Stack};
use crate::oci::{Image, Runtime};
use crate::squashfs;
use runtime::Scripts;

/// What `apptainer inspect` answers from.
const INSPECT_OBJECT: &str = "inspect-metadata.json";
/// The config's runtime part, under the name that Apptainer reads.
const RUNTIME_OBJECT: &str = "oci-config.json";
const MANIFEST_OBJECT: &str = "imgbuild-manifest.json";
const CONFIG_OBJECT: &str = "imgbuild-config.json";

/// Writes `image`, whose layers are `stack`.
pub fn write(image: &Image, mut stack: Stack, out: &mut (impl Write + Seek)) -> Result<()> {
    let scripts = Scripts::of(&image.config.runtime)?;
    stack.push(Layer::in_memory(&scripts.entries(&stack.tree))?)?;
    let objects = [
        (CONFIG_OBJECT, image.config_json.clone()),
        (MANIFEST_OBJECT, image.manifest_json.clone()),
        (INSPECT_OBJECT, scripts.inspect_metadata()?),
        (RUNTIME_OBJECT, serde_json::to_vec(&image.config.runtime)?),
    ];
    container::write(image.digest(), &objects, out, |out| squashfs::write(&stack, out))
}

/// What a SIF says about itself.
pub enum Description {
    /// imgbuild made it of this image.
    Ours(Box<Image>),
    Foreign(Runtime),
}

pub fn describe(file: &mut (impl Read + Seek)) -> Result<Description> {
    let mut objects = container::read_json_objects(file)?;
    if let Some((manifest, config)) =
        objects.remove(MANIFEST_OBJECT).zip(objects.remove(CONFIG_OBJECT))
    {
        return Ok(Description::Ours(Image::parse(manifest, config)?.into()));
    }
    let json = |name| objects.get(name).map_or(&b"{}"[..], Vec::as_slice);
    let mut runtime: Runtime = serde_json::from_slice(json(RUNTIME_OBJECT))?;
    let mut metadata: serde_json::Value = serde_json::from_slice(json(INSPECT_OBJECT))?;
    if let Some(labels) = metadata.pointer_mut("/data/attributes/labels") {
        runtime.labels.extend(serde_json::from_value::<BTreeMap<_, _>>(labels.take())?);
    }
    Ok(Description::Foreign(runtime))
}
