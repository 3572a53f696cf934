//! Installs wheels. It runs inside the sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::metadata::{normal_version, public_version};
use crate::packages::{conda, run};
use crate::recipe::lock::Package;
use crate::recipe::spec::{BUILT_FOLDER, Ecosystem, PROJECT_FOLDER};
use crate::storage::scratch::remove_tree;
use crate::system::host;

/// On the same mount as Python, so that files get there by a link and not by a second write.
const STAGE: &str = "/.imgbuild-uv";

/// `installer` is the files of uv's packages. The wheels of `built` are in the layers beneath.
pub fn install(installer: &[PathBuf], fetched: &[PathBuf], built: &[Package]) -> Result<()> {
    let python = host::on_path("python3")
        .context("this layer has `pypi` packages and sees no Python; add `needs = [\"python\"]`")?;
    let tools = Path::new("/tmp/uv");
    conda::extract_together(installer.iter().cloned(), tools)?;
    let mut wheels = fetched.to_vec();
    wheels.extend(built_wheels(built)?);
    wheels.sort_by_key(|wheel| name_of(wheel));
    if python.starts_with(crate::recipe::spec::CONDA_PREFIX) {
        conda::remove_python_packages(&wheels.iter().map(|wheel| name_of(wheel)).collect())?;
    }

    let lock = python.with_file_name("../.lock");
    let had_lock = lock.exists();
    for round in rounds(wheels)? {
        let mut command = Command::new(tools.join("bin/uv"));
        command.args(["pip", "install", "--no-config", "--offline", "--no-index", "--no-deps"]);
        command.args(["--break-system-packages", "--link-mode=hardlink", "--cache-dir", STAGE]);
        // Otherwise each package records where its wheel lay, and when.
        command.env("UV_NO_INSTALLER_METADATA", "1").env("UV_CONCURRENT_INSTALLS", "1");
        run(command.arg("--python").arg(&python).args(round))?;
    }
    if !had_lock {
        std::fs::remove_file(lock).ok();
    }
    Ok(fs_err::remove_dir_all(STAGE)?)
}

fn part_of_name(wheel: &Path, number: usize) -> String {
    wheel
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .split('-')
        .nth(number)
        .unwrap_or_default()
        .into()
}

fn name_of(wheel: &Path) -> String {
    Ecosystem::Pypi.package_in(&part_of_name(wheel, 0))
}

/// Also puts in place what the builds of editable packages wrote beside their sources.
fn built_wheels(packages: &[Package]) -> Result<Vec<PathBuf>> {
    let mut wheels = BTreeMap::new();
    for folder in
        host::list(Path::new(BUILT_FOLDER))?.iter().map(|name| Path::new(BUILT_FOLDER).join(name))
    {
        let files = host::list(&folder)?.into_iter().map(|name| folder.join(name));
        let files = files.filter(|file| file.extension().is_some_and(|ending| ending == "whl"));
        wheels.extend(files.map(|wheel| (name_of(&wheel), wheel)));
    }
    let wheel_of = |Package { name, version, .. }: &Package| {
        let wheel = wheels
            .get(name)
            .with_context(|| format!("the build of `{name}` made no wheel of that name"))?;
        let made = normal_version(&part_of_name(wheel, 1));
        ensure!(
            public_version(&made) == public_version(version),
            "the build of `{name}` made version {made}, and the lock has {version}"
        );
        Ok(wheel.clone())
    };
    let wheels: Vec<_> = packages.iter().map(wheel_of).collect::<Result<_>>()?;
    let trees =
        wheels.iter().map(|wheel| wheel.with_file_name("root")).filter(|tree| tree.exists());
    let trees: Vec<_> = trees.collect();
    // A base image may hold an earlier state of the project.
    if trees.iter().any(|tree| tree.join(&PROJECT_FOLDER[1..]).exists()) {
        remove_tree(Path::new(PROJECT_FOLDER))?;
    }
    for tree in trees {
        run(Command::new("cp").arg("-a").arg(tree.join("opt")).arg("/"))?;
    }
    Ok(wheels)
}

/// uv installs in no fixed order. So a wheel that shares a path with one before it waits for a later
/// round, and the last by name always wins.
fn rounds(wheels: Vec<PathBuf>) -> Result<Vec<Vec<PathBuf>>> {
    let mut rounds: Vec<Vec<PathBuf>> = Vec::new();
    let mut written = BTreeMap::new();
    for wheel in wheels {
        let archive = zip::ZipArchive::new(fs_err::File::open(&wheel)?);
        let mut archive = archive.with_context(|| format!("cannot read `{}`", wheel.display()))?;
        let mut files = BTreeSet::new();
        for number in 0..archive.len() {
            let member = archive.by_index_raw(number)?;
            files.extend(member.is_file().then(|| member.name_raw().to_vec()));
        }
        let round =
            files.iter().filter_map(|path| written.get(path)).max().map_or(0, |last| last + 1);
        written.extend(files.into_iter().map(|path| (path, round)));
        rounds.resize(rounds.len().max(round + 1), Vec::new());
        rounds[round].push(wheel);
    }
    Ok(rounds)
}
