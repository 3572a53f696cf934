//! Everything that uses the network: downloads, and OCI registries.

mod busy;
mod error_body;
pub mod fetch;
pub mod registry;
mod retry;
pub mod stall;
