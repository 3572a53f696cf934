//! Reproducible OCI and Apptainer images for GPU clusters, with no root and no daemon.
//!
//! ```text
//! layers + specs --lock--> every input by hash --plan--> steps --build--> blobs in the store
//!                                                      SIF <--copy-- OCI image <--+
//! ```
//!
//! The command line is the interface, and [`main`] is all that this library exports. The modules
//! stand in groups below, and each group uses only those above it.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("imgbuild runs on x86-64 Linux");

// Pure: values and the rules between them.
mod diagnostic;
mod digest;
mod event;
mod lock;
mod plan;
mod shell;
mod spec;
mod target;
mod tree;

// Formats: bytes in, bytes out.
mod binary;
mod compression;
mod layer;
mod oci;
mod region;
mod sbom;
mod sif;
mod signature;
mod squashfs;

// Effects: the disk, the network, other programs.
mod atomic;
mod cache_tag;
mod config;
mod fetch;
mod glibc;
mod gpus;
mod host;
mod limits;
mod medium;
mod project;
mod registry;
mod sandbox;
mod scratch;
mod slots;
mod slurm;
mod source;
mod store;

// Work: whole operations, which report through events.
mod build;
mod check;
mod compare;
mod doctor;
mod engine;
mod launch;
mod original;
mod resolve;
mod starter;
mod transfer;

// The only code that prints.
mod cli;

/// Runs imgbuild with this process's arguments.
///
/// Call it first in `main`: the sandbox runs the program again, and must start with one thread.
#[must_use]
pub fn main() -> std::process::ExitCode {
    if sandbox::is_helper() { sandbox::serve(build::run_task) } else { cli::main() }
}
