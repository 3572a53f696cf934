//! Moving images: out of the store, between machines, and through registries.

pub mod bundle;
mod export;
mod pull;
mod push;

pub use export::{Form, write_file, write_layout};
pub use pull::{Destination, Pulled, pull};
pub use push::{Cargo, Pushed, push};
