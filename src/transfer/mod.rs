//! Moving images: out of the store, between machines, and through registries.

pub mod bundle;
mod direct;
mod export;
mod layout;
mod pull;
mod push;
mod tee;

pub use export::{Form, write_file};
pub use layout::write_layout;
pub use pull::{Destination, Pulled, pull};
pub use push::{Cargo, Pushed, push};
