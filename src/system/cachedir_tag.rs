//! The file that tells backup programs, and `path` sources, to leave a folder out.

use std::path::Path;

pub const NAME: &str = "CACHEDIR.TAG";

pub fn create_in(folder: &Path) -> anyhow::Result<()> {
    let tag = folder.join(NAME);
    if tag.exists() {
        return Ok(());
    }
    crate::system::atomic_file::write(&tag, b"Signature: 8a477f597d28d172789f06886806bc55\n")
}
