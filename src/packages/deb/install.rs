//! Installs `.deb` files. It runs inside the sandbox.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::archive::Deb;
use super::{STATUS_PATH, generated_files};
use crate::recipe::lock::Package;
use crate::system::command::run;
use crate::system::host;

/// This package makes `/bin` and `/lib` links into `/usr`, which every other package relies on.
const FIRST_PACKAGE: &str = "base-files";
/// This folder has a `date` that always prints the same time, and comes first on the `PATH` of
/// maintainer scripts. AMD's scripts rank their alternatives by the time of day.
const FIXED_DATE_FOLDER: &str = "/tmp/.clock";
const FIXED_DATE_SCRIPT: &str = r#"#!/bin/sh
/bin/date -d "@$SOURCE_DATE_EPOCH" "$@" 2>/dev/null || exec /bin/date "$@"
"#;

/// Installs `files`, and an empty package for each of `supplied`, which layers build from source.
pub fn install(files: &[PathBuf], supplied: &[Package]) -> Result<()> {
    let date = Path::new(FIXED_DATE_FOLDER).join("date");
    fs_err::create_dir_all(FIXED_DATE_FOLDER)?;
    fs_err::write(&date, FIXED_DATE_SCRIPT)?;
    fs_err::set_permissions(date, PermissionsExt::from_mode(0o755))?;
    if !files.is_empty() {
        generated_files::normalize_after(|| install_files(files))?;
    }
    for Package { name, version, .. } in supplied {
        let folder = Path::new("/tmp").join(name);
        fs_err::create_dir_all(folder.join("DEBIAN"))?;
        fs_err::write(folder.join("DEBIAN/control"), super::placeholder_control(name, version))?;
        run(Command::new("dpkg-deb")
            .args(["--build", "-Zgzip"])
            .arg(&folder)
            .arg("/tmp/empty.deb"))?;
        install_files(&["/tmp/empty.deb".into()])?;
    }
    Ok(())
}

fn install_files(files: &[PathBuf]) -> Result<()> {
    let debs: Vec<_> = files.iter().map(|file| Deb::read(file)).collect::<Result<_>>()?;
    let debs: Vec<_> = debs.iter().collect();
    if Path::new("/").join(STATUS_PATH).exists() {
        install_in_order(&debs)
    } else {
        bootstrap(&debs)
    }
}

/// Installs into an empty root. There is no dpkg yet, so the packages are first extracted, and then
/// installed again by the dpkg among them.
fn bootstrap(debs: &[&Deb]) -> Result<()> {
    if !debs.iter().any(|deb| deb.name() == "dpkg") {
        bail!(
            "the base has no dpkg, and these packages bring none: add `?essential` to the base's `deb`"
        );
    }
    let (first, rest): (Vec<&Deb>, Vec<_>) =
        debs.iter().partition(|deb| deb.name() == FIRST_PACKAGE);
    first.iter().try_for_each(|deb| deb.extract())?;
    rest.par_iter().try_for_each(|deb| deb.extract())?;
    fs_err::create_dir_all("/var/lib/dpkg")?;
    fs_err::write(Path::new("/").join(STATUS_PATH), "")?;
    // base-passwd makes the users that other packages' scripts name.
    let (users, rest): (Vec<&Deb>, Vec<_>) =
        debs.iter().partition(|deb| deb.name() == "base-passwd");
    unpack_and_configure(&[users, rest].concat())
}

/// Configures a package's `Pre-Depends` before the package is unpacked, as apt would.
fn install_in_order(debs: &[&Deb]) -> Result<()> {
    let mut needed_early: BTreeSet<_> = debs.iter().flat_map(|deb| &deb.pre_depends).collect();
    loop {
        let (early, late): (Vec<&Deb>, Vec<_>) =
            debs.iter().partition(|deb| deb.names.iter().any(|name| needed_early.contains(name)));
        let count = needed_early.len();
        needed_early.extend(early.iter().flat_map(|deb| &deb.depends));
        if needed_early.len() > count {
            continue;
        }
        if early.is_empty() || late.is_empty() {
            return unpack_and_configure(debs);
        }
        install_in_order(&early)?;
        return unpack_and_configure(&late);
    }
}

fn unpack_and_configure(debs: &[&Deb]) -> Result<()> {
    let dpkg = || {
        let mut command = Command::new("dpkg");
        let path = host::text_variable("PATH").unwrap_or_default();
        command.env("PATH", format!("{FIXED_DATE_FOLDER}:{path}"));
        // apt has checked the dependencies of the whole set.
        command.args([
            "--force-depends",
            "--force-unsafe-io",
            "--force-confold",
            "--auto-deconfigure",
        ]);
        command
    };
    run(dpkg().arg("--unpack").args(debs.iter().map(|deb| &deb.file)))?;
    run(dpkg().args(["--configure", "--pending"]))
}
