//! conda's packages, chosen and linked by rattler. Its crates pin each other, so they are used
//! in this folder alone.

mod archive;
mod install;
mod remove;
mod solve;

pub use archive::{distributions_in, extract_together};
pub use install::link;
pub use remove::remove_python_packages;
pub use solve::{Conda, channel_in, check_ask};

/// The folder of a prefix that lists its packages.
const META_FOLDER: &str = "conda-meta";
