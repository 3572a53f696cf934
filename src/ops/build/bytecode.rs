//! Each step ships valid `.pyc` files for the Python sources that it adds. An image is read-only, so
//! a stale one would be compiled again on every import.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::copied_bytecode;
use crate::base::digest::Digest;
use crate::base::image_path::split;
use crate::format::tree::{EPOCH, Kind, Tree};
use crate::packages::run;
use crate::storage::scratch::{Scan, at};

/// Bytecode depends on what its process compiled before, so the batches must not follow the cores.
const BATCH_SIZE: usize = 200;
const CONDA_PYTHON: &str = "/opt/env/bin/python3";
const SYSTEM_PYTHON: &str = "/usr/bin/python3";

#[derive(Serialize, Deserialize)]
pub struct Work {
    sources: Vec<BString>,
    /// Bytecode that is known to belong to one of them.
    copied: BTreeSet<BString>,
    /// Whether they came in packages, with bytecode that their makers compiled.
    packaged: bool,
}

impl Work {
    /// The sources in `upper` that `before` lacks or has otherwise, if there are any.
    pub fn find(upper: &Path, before: &Tree, packaged: bool) -> Result<Option<Self>> {
        let scan = Scan::of(upper)?;
        let mut sources = Vec::new();
        let mut caches = Vec::new();
        for entry in scan.entries.iter().filter(|entry| matches!(entry.kind, Kind::File { .. })) {
            if entry.path.ends_with(b".pyc") && !packaged {
                caches.push(&entry.path);
            }
            if !entry.path.ends_with(b".py") {
                continue;
            }
            if let Some(old) =
                before.get(&entry.path).filter(|old| old.meta.mode == entry.meta.mode)
            {
                let (digest, size) =
                    Digest::of_reader(fs_err::File::open(at(upper, &entry.path))?)?;
                if old.kind == (Kind::File { size, digest }) {
                    continue;
                }
            }
            sources.push(&entry.path);
        }
        let absolute = |path: &BString| BString::from([b"/", path.as_slice()].concat());
        let copied = copied_bytecode::find(upper, before, &caches, &sources)?;
        let copied = copied.into_iter().map(absolute).collect();
        let sources = Vec::from_iter(sources.into_iter().map(absolute));
        Ok((!sources.is_empty()).then_some(Self { sources, copied, packaged }))
    }

    /// Runs inside the sandbox.
    pub fn run(&self) -> Result<()> {
        self.remove_outdated()?;
        let default = crate::system::host::on_path("python3");
        let mut by_python: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for source in &self.sources {
            let python = if matches!(split(split(source).0).1.as_bytes(), b"bin" | b"sbin") {
                None
            } else if source.starts_with(b"/opt/env/") {
                Some(Path::new(CONDA_PYTHON))
            } else if source.contains_str("/dist-packages/")
                || source.starts_with(b"/usr/") && !source.starts_with(b"/usr/local/")
            {
                Some(Path::new(SYSTEM_PYTHON))
            } else {
                default.as_deref()
            };
            by_python.entry(python).or_default().push(OsStr::from_bytes(source));
        }
        let batches = by_python
            .iter()
            .filter_map(|(python, sources)| Some((python.filter(|it| it.exists())?, sources)));
        let batches = batches
            .flat_map(|(python, sources)| sources.chunks(BATCH_SIZE).map(move |it| (python, it)));
        batches.par_bridge().try_for_each(|(python, sources)| {
            let mut command = Command::new(python);
            command.env_remove("PYTHONPATH").env_remove("PYTHONPYCACHEPREFIX").current_dir("/");
            command.args([
                "-BS",
                "-Wignore",
                "-c",
                include_str!("bytecode.py"),
                &EPOCH.to_string(),
            ]);
            run(command.arg(if self.packaged { "packaged" } else { "scripted" }).args(sources))
        })
    }

    /// Removes the bytecode that lower layers have for these sources, whichever Python made it. With the
    /// same time, and perhaps the same size, it would pass for valid.
    fn remove_outdated(&self) -> Result<()> {
        let mut modules: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (folder, name) in self.sources.iter().map(|source| split(source)) {
            modules.entry(folder).or_default().insert(name[..name.len() - ".py".len()].as_bytes());
        }
        for (folder, modules) in modules {
            let cache = at(Path::new("/"), folder).join("__pycache__");
            for name in crate::system::host::list(&cache).unwrap_or_default() {
                let file = cache.join(&name);
                let name = name.as_bytes();
                // Both a module's name and a tag may hold dots.
                let is_theirs = name.find_iter(".").any(|dot| modules.contains(&name[..dot]));
                let is_copied = self.copied.contains(file.as_os_str().as_bytes().as_bstr());
                let is_ours = || {
                    std::fs::read(&file).is_ok_and(|it| it.get(8..12) == Some(&EPOCH.to_le_bytes()))
                };
                if is_theirs && !is_copied && is_ours() {
                    fs_err::remove_file(file)?;
                }
            }
        }
        Ok(())
    }
}
