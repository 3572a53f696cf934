//! Installs wheels. It runs inside the sandbox.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::host;
use crate::source::{conda, run};

/// On the same mount as Python, so that files get there by a link and not by a second write.
const STAGE: &str = "/.imgbuild-uv";

/// `installer` is the files of uv's packages.
pub fn install(installer: &[PathBuf], wheels: &[PathBuf]) -> Result<()> {
    let python = host::on_path("python3")
        .context("this layer has `pypi` packages and sees no Python; add `needs = [\"python\"]`")?;
    let tools = Path::new("/tmp/uv");
    conda::extract_together(installer.iter().cloned(), tools)?;

    let lock = python.with_file_name("../.lock");
    let had_lock = lock.exists();
    let mut command = Command::new(tools.join("bin/uv"));
    command.args(["pip", "install", "--no-config", "--offline", "--no-index", "--no-deps"]);
    command.args(["--break-system-packages", "--link-mode=hardlink", "--cache-dir", STAGE]);
    // Otherwise each package records where its wheel lay, and when.
    command.env("UV_NO_INSTALLER_METADATA", "1").env("UV_CONCURRENT_INSTALLS", "1");
    run(command.arg("--python").arg(&python).args(wheels))?;
    if !had_lock {
        std::fs::remove_file(lock).ok();
    }
    Ok(fs_err::remove_dir_all(STAGE)?)
}
