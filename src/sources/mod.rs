//! The sources of a layer's script: paths, archives, git repositories and patches.

pub mod archive;
pub mod file_set;
pub mod git;
pub mod missing_content;
pub mod patch;
pub mod path;
