//! Debian packages: apt chooses them, and dpkg installs them inside the sandbox.

mod install;
mod solve;
mod state;

pub use install::install;
pub use solve::{Apt, upstream_tarball};
pub use state::AptRepo;

/// dpkg's list of what is installed.
pub const STATUS_PATH: &str = "var/lib/dpkg/status";

/// The record of an empty package that stands for what a layer supplies.
fn control(name: &str, version: &str) -> String {
    format!(
        "Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: imgbuild\n\
         Description: built from source by a layer of this image\n"
    )
}
