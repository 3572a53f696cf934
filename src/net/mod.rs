//! Everything that uses the network: downloads, and OCI registries.

pub mod fetch;
pub mod registry;
mod retry;
pub mod stall;
