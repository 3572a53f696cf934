//! The package ecosystems. imgbuild has no solver of its own: each ecosystem's solver is used.
//!
//! In each ecosystem's folder, `solve` chooses packages, `archive` reads a package's file, and
//! `install` runs inside the sandbox. `pypi` builds on `conda`, which supplies uv and most Pythons.

pub mod conda;
pub mod deb;
pub mod pypi;
pub mod solver;
