//! Wheels and sdists. uv chooses and installs wheels, and the one downloader fetches them.

pub mod index;
mod install;
pub mod present;
mod solve;
pub mod uv;

pub use install::install;
pub use solve::{Interpreter, Pypi};
