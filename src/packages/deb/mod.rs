//! Debian packages: apt chooses them, and dpkg installs them inside the sandbox.

mod apt_state;
mod archive;
mod install;
mod pinned_apt;
mod solve;

use deb822_fast::Deb822;

pub use apt_state::AptRepo;
pub use install::install;
pub use solve::{Apt, upstream_tarball};

/// dpkg's list of what is installed.
pub const STATUS_PATH: &str = "var/lib/dpkg/status";

/// The record of an empty package that stands for what a layer supplies.
fn control(name: &str, version: &str) -> String {
    format!(
        "Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: imgbuild\n\
         Description: built from source by a layer of this image\n"
    )
}

/// The names and versions in dpkg's list.
pub fn installed(status: &Deb822) -> impl Iterator<Item = (String, String)> {
    let installed =
        status.iter().filter(|it| it.get("Status").is_some_and(|it| it.ends_with(" installed")));
    installed.filter_map(|it| Some((it.get("Package")?.into(), it.get("Version")?.into())))
}
