//! Wheels and sdists. uv chooses and installs wheels, and the one downloader fetches them.

pub mod index;
mod install;
pub mod installed;
mod interpreter;
mod locked_file;
pub mod metadata;
mod pip_compile;
mod placeholder_wheel;
mod solve;
pub mod source_files;
pub mod uv;

pub use install::install;
pub use interpreter::Interpreter;
pub use placeholder_wheel::{Hold, Present};
pub use solve::{NeedsMetadata, Pypi, Setting};
