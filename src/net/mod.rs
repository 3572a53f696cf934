//! Downloads and registries.

pub mod fetch;
pub mod registry;
