//! Reproducible OCI and Apptainer images for GPU clusters, with no root and no daemon.
//!
//! ```text
//! layers + specs --lock--> every input by hash --plan--> steps --build--> blobs in the store
//!                                                      SIF <--copy-- OCI image <--+
//! ```
//!
//! The command line is the interface, and [`main`] is all that this library offers. Each folder
//! below imports only from those before it. `docs/design/architecture.md` follows one `make` through them.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("imgbuild runs on x86-64 Linux");

mod base;

mod recipe;

mod format;

mod system;

mod storage;

mod net;

mod packages;

mod sources;

mod image;

mod ops;

mod cli;

/// The entry points of the fuzz targets in `fuzz/`.
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::format::fuzzing::{binary, blob, reference, sif, squashfs, thin};
}

/// Runs imgbuild with this process's arguments.
///
/// Call it first in `main`: the sandbox runs the program again, and must start with one thread.
#[must_use]
pub fn main() -> std::process::ExitCode {
    if storage::sandbox::is_helper() {
        storage::sandbox::helper_main(ops::build::run_task)
    } else {
        cli::main()
    }
}
