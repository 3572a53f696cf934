//! What created each blob of an image, as the image's history records it.

use crate::format::oci::{History, Image};

/// Other builders record whole commands, which can be very long.
const MAX_LENGTH: usize = 100;

/// For each blob: our step's label, or the start of another builder's command, or else the blob's digest.
pub fn from_history(image: &Image) -> Vec<String> {
    let blobs = image.config.history_of_blobs().into_iter().zip(&image.manifest.layers);
    blobs
        .map(|(history, blob)| match history.created_by.trim_start_matches(History::STEP_PREFIX) {
            "" => blob.digest.short(),
            command => command.replace('\n', " ").chars().take(MAX_LENGTH).collect(),
        })
        .collect()
}
