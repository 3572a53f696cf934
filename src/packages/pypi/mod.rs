//! Wheels and sdists. uv chooses and installs wheels, and imgbuild's own fetcher downloads them.

mod archive;
pub mod from_conda;
pub mod index;
mod install;
pub mod installed;
mod interpreter;
pub mod metadata;
mod provided_packages;
mod solve;
pub mod source_files;
pub mod unused_indexes;
pub mod uv;

pub use install::install;
pub use interpreter::Interpreter;
pub use provided_packages::{PresentKind, PresentPackage};
pub use solve::{Environment, NeedsMetadata, PypiSolver};
