//! A stub of Python for uv on the host. It describes the image's Python, and refuses to run code.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pep440_rs::Version;
use serde_json::json;

use crate::base::shell_quoting::quote;
use crate::recipe::spec::python::marker_environment;

/// What the stub prints when uv tries to run a package's code.
pub const REFUSAL_MESSAGE: &str = "imgbuild runs no package's code on the host";

/// The Python and the platform that wheels must be compatible with.
#[derive(Clone)]
pub struct Interpreter {
    pub version: Version,
    pub is_free_threaded: bool,
    /// The minor version of the image's glibc.
    pub glibc: u32,
}

impl Interpreter {
    /// Returns the newest platform tag that uv knows and that the image supports.
    pub fn platform(&self) -> String {
        let minor = match self.glibc {
            ..28 => 17,
            28..31 => 28,
            minor => minor.min(40),
        };
        format!("manylinux_2_{minor}")
    }

    /// Returns the wheel tags that have the highest priority for this Python.
    pub fn best_tags(&self) -> String {
        let python = format!("cp3{}", self.version.release().get(1).unwrap_or(&0));
        let threading = if self.is_free_threaded { "t" } else { "" };
        format!("{python}-{python}{threading}-{}_x86_64", self.platform())
    }

    /// Writes the stub into `folder`, and returns its path.
    pub fn write_stub(&self, folder: &Path) -> Result<PathBuf> {
        let prefix = folder.join("python");
        let program = prefix.join("bin/python3");
        let scheme = |root: &Path| {
            let packages = root.join("lib");
            json!({ "purelib": packages, "platlib": packages, "include": root.join("include"), "scripts": root.join("bin"), "data": root })
        };
        let info = json!({
            "result": "success",
            "markers": marker_environment(&self.version),
            "sys_base_prefix": prefix,
            "sys_base_exec_prefix": prefix,
            "sys_prefix": prefix,
            "sys_base_executable": program,
            "sys_executable": program,
            "sys_path": [],
            "site_packages": [],
            "stdlib": prefix.join("lib"),
            "extension_suffixes": [],
            "standalone": false,
            "scheme": scheme(&prefix),
            "virtualenv": scheme(Path::new("")),
            "platform": { "os": { "name": "manylinux", "major": 2, "minor": self.glibc }, "arch": "x86_64" },
            "manylinux_compatible": true,
            "gil_disabled": self.is_free_threaded,
            "debug_enabled": false,
            "pointer_size": "64",
        });
        let script = format!(
            "#!/bin/sh\ncase $* in *get_interpreter_info*) printf %s {}; exit;; esac\necho {} >&2\nexit 1\n",
            quote(&info.to_string()),
            quote(REFUSAL_MESSAGE)
        );
        fs_err::create_dir_all(prefix.join("bin"))?;
        fs_err::write(&program, script)?;
        fs_err::set_permissions(&program, PermissionsExt::from_mode(0o755))?;
        Ok(program)
    }
}
