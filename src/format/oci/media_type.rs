//! The media types of Docker and Apptainer, which the OCI specification does not name.

use oci_spec::image::MediaType;

pub const SIF_CONFIG: &str = "application/vnd.sylabs.sif.config.v1+json";
pub const SIF: &str = "application/vnd.sylabs.sif.layer.v1.sif";
/// Old versions of Singularity pushed this, with the misspelling.
const OLD_SIF: &str = "appliciation/vnd.sylabs.sif.layer.tar";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";

pub fn is_sif(media_type: &MediaType) -> bool {
    [SIF, OLD_SIF].contains(&media_type.as_ref())
}

pub fn is_index(media_type: &MediaType) -> bool {
    *media_type == MediaType::ImageIndex || media_type.as_ref() == DOCKER_INDEX
}

/// The value of `Accept` for a request that may get a manifest or an index.
pub fn accepted_manifests() -> String {
    let manifest = MediaType::ImageManifest;
    let index = MediaType::ImageIndex;
    format!("{manifest}, {DOCKER_MANIFEST}, {index}, {DOCKER_INDEX}")
}

/// Docker has its own names for the same kinds of blob.
pub(super) fn docker_to_oci(media_type: &MediaType) -> MediaType {
    match media_type.as_ref() {
        "application/vnd.docker.image.rootfs.diff.tar.gzip" => MediaType::ImageLayerGzip,
        "application/vnd.docker.image.rootfs.diff.tar" => MediaType::ImageLayer,
        _ => media_type.clone(),
    }
}
