//! Debian packages: apt chooses them, and dpkg installs them inside the sandbox.

mod install;
mod solve;
mod state;

pub use install::install;
pub use solve::Apt;
pub use state::AptRepo;

/// dpkg's list of what is installed.
pub const STATUS_PATH: &str = "var/lib/dpkg/status";
