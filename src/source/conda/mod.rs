//! conda-forge's packages, chosen and linked by rattler. Its crates pin each other, so they are used
//! in this folder alone.

mod archive;
mod link;
mod solve;

pub use archive::{extract_together, paths_in};
pub use link::link;
pub use solve::{Conda, check_ask};

/// The folder of a prefix that lists its packages.
const META_FOLDER: &str = "conda-meta";
