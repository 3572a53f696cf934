//! Runs the real binary, on real packages, and checks its images with the real peers.
//! `tests/run` installs those. A test whose tool is missing fails.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]
#![expect(clippy::disallowed_methods, reason = "tests look at the machine as it is")]

mod harness;

// Each builds on a tiny base in well under a second.
mod base_image;
mod caching;
mod cluster;
mod conda;
mod diff;
mod doctor;
mod downloads;
mod errors;
mod failures;
mod generated;
mod git;
mod init;
mod jobs;
mod locking;
mod outputs;
mod patches;
mod resume;
mod sandbox;
mod sif;
mod slurm_builds;
mod sources;
mod spelling;
mod store;
mod verify;

// These move images, through a real registry where there is one.
mod bundles;
mod credentials;
mod foreign;
mod kills;
mod registry;
mod registry_faults;
mod shared_cache;
mod signatures;

// These fetch from Debian, conda-forge and PyPI.
mod catalogue;
mod check;
mod debian;
mod manual;
mod prebuilt;
mod python;
mod rehearsal;
mod run;
mod wheels;
