//! One module for each thing that a user does, and the machinery that several of them share.

pub mod build;
pub mod bundle;
pub mod check;
pub mod compare;
pub mod context;
pub mod doctor;
pub mod export;
pub mod init;
pub mod launch;
pub mod pull;
pub mod push;
pub mod resolve;
pub mod verify;

pub use context::Context;
