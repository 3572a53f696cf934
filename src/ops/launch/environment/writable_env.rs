//! `--writable-env`: a folder of the host into which `pip install` puts packages.

use std::path::Path;

use anyhow::{Context, Result};
use bstr::ByteSlice;

use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::split;
use crate::ops::launch::bind::path_as_str;
use crate::ops::launch::{Bind, Container, RunnableImage};
use crate::system::host;

impl Container {
    /// Makes `folder` Python's user base, so that pip counts the image's packages as installed.
    pub fn add_writable_env(&mut self, image: &RunnableImage, folder: &Path) -> Result<()> {
        let python = image.files.find_program("python3").with_context(|| {
            Diagnostic::bad_input("the image has no `python3` on its `PATH`")
                .hint("leave `--writable-env` out")
        })?;
        let folder = std::path::absolute(folder)?;
        let (_, python_name) = split(&python);
        // A notebook's kernel looks only in the folders that were there when it started.
        fs_err::create_dir_all(
            folder.join("lib").join(python_name.to_path()?).join("site-packages"),
        )?;
        let user_base = path_as_str(&folder, &[':'])?;
        self.env.overrides.insert("PYTHONUSERBASE".into(), user_base.into());
        if host::variable("PYTHONNOUSERSITE").is_some() {
            self.env.hidden.insert("PYTHONNOUSERSITE".into());
        }
        self.env.set_defaults([("PIP_USER", "1"), ("PIP_BREAK_SYSTEM_PACKAGES", "1")]);
        self.env.prepend("PATH", &format!("{user_base}/bin"));
        self.binds.push(Bind::in_place(folder));
        Ok(())
    }
}
