//! Wheels and sdists. uv chooses and installs wheels, and the one downloader fetches them.

mod choice;
pub mod index;
pub mod inspect;
mod install;
mod interpreter;
pub mod metadata;
pub mod present;
mod question;
mod solve;
mod stand_in;
pub mod uv;

pub use install::install;
pub use interpreter::Interpreter;
pub use solve::{NeedsMetadata, Pypi, Setting};
pub use stand_in::{Hold, Present};
