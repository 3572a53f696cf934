//! How long an upload may take, and what to say about a blob that is too large.

use std::time::Duration;

use crate::base::diagnostic::Diagnostic;

/// A registry may move a blob to its final place before it answers.
const RESPONSE_TIMEOUT: Duration = Duration::from_mins(1);
/// A slower request times out.
const MIN_BYTES_PER_SECOND: u64 = 50_000;

/// Returns how long a request that sends `length` bytes at `offset` may take. The offset counts
/// because the last request waits while the registry hashes the whole blob.
pub fn upload_timeout(offset: u64, length: u64) -> Duration {
    RESPONSE_TIMEOUT + Duration::from_secs((length + offset / 200) / MIN_BYTES_PER_SECOND)
}

pub fn too_large_error(message: String) -> Diagnostic {
    Diagnostic::failure(message).hint(
        "raise the registry's limit; a SIF can also go as an OCI image, whose blobs hold about 2 GiB",
    )
}
