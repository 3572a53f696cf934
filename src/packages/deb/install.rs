//! Installs `.deb` files. It runs inside the sandbox.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use deb822_fast::Deb822;
use rayon::prelude::*;

use super::STATUS_PATH;
use super::archive::with_member;
use crate::packages::run;
use crate::recipe::lock::Package;
use crate::system::host;

/// It makes `/bin` and `/lib` links into `/usr`, which every other package relies on.
const FIRST_PACKAGE: &str = "base-files";
/// Comes first on the `PATH` of packages' scripts. AMD's rank their alternatives by the time of day.
const CLOCK_FOLDER: &str = "/tmp/.clock";
const STOPPED_DATE: &str = r#"#!/bin/sh
/bin/date -d "@$SOURCE_DATE_EPOCH" "$@" 2>/dev/null || exec /bin/date "$@"
"#;

struct Deb {
    file: PathBuf,
    /// Its name, and then those that it provides.
    names: Vec<String>,
    pre_depends: BTreeSet<String>,
    depends: BTreeSet<String>,
}

/// `supplied` are the packages that layers stand in for.
pub fn install(files: &[PathBuf], supplied: &[Package]) -> Result<()> {
    let date = Path::new(CLOCK_FOLDER).join("date");
    fs_err::create_dir_all(CLOCK_FOLDER)?;
    fs_err::write(&date, STOPPED_DATE)?;
    fs_err::set_permissions(date, PermissionsExt::from_mode(0o755))?;
    if !files.is_empty() {
        install_files(files)?;
    }
    for Package { name, version, .. } in supplied {
        let folder = Path::new("/tmp").join(name);
        fs_err::create_dir_all(folder.join("DEBIAN"))?;
        fs_err::write(folder.join("DEBIAN/control"), super::control(name, version))?;
        run(Command::new("dpkg-deb")
            .args(["--build", "-Zgzip"])
            .arg(&folder)
            .arg("/tmp/empty.deb"))?;
        install_files(&["/tmp/empty.deb".into()])?;
    }
    Ok(())
}

fn install_files(files: &[PathBuf]) -> Result<()> {
    let read = |file: &PathBuf| {
        Deb::read(file).with_context(|| format!("cannot read `{}`", file.display()))
    };
    let debs: Vec<_> = files.iter().map(read).collect::<Result<_>>()?;
    let debs: Vec<_> = debs.iter().collect();
    if Path::new("/").join(STATUS_PATH).exists() {
        install_in_order(&debs)
    } else {
        bootstrap(&debs)
    }
}

/// Makes a first root. There is no dpkg yet, so the files come first and dpkg goes over them again.
fn bootstrap(debs: &[&Deb]) -> Result<()> {
    if !debs.iter().any(|deb| deb.names[0] == "dpkg") {
        bail!(
            "the base has no dpkg, and these packages bring none: add `?essential` to the base's `deb`"
        );
    }
    let (first, rest): (Vec<&Deb>, Vec<_>) =
        debs.iter().partition(|deb| deb.names[0] == FIRST_PACKAGE);
    first.iter().try_for_each(|deb| deb.extract())?;
    rest.par_iter().try_for_each(|deb| deb.extract())?;
    fs_err::create_dir_all("/var/lib/dpkg")?;
    fs_err::write(Path::new("/").join(STATUS_PATH), "")?;
    // base-passwd makes the users that other packages' scripts name.
    let (users, rest): (Vec<&Deb>, Vec<_>) =
        debs.iter().partition(|deb| deb.names[0] == "base-passwd");
    unpack_and_configure(&[users, rest].concat())
}

/// Configures what others pre-depend on before those others are unpacked, as apt would.
fn install_in_order(debs: &[&Deb]) -> Result<()> {
    let mut wanted: BTreeSet<_> = debs.iter().flat_map(|deb| &deb.pre_depends).collect();
    loop {
        let (early, late): (Vec<&Deb>, Vec<_>) =
            debs.iter().partition(|deb| deb.names.iter().any(|name| wanted.contains(name)));
        let count = wanted.len();
        wanted.extend(early.iter().flat_map(|deb| &deb.depends));
        if wanted.len() > count {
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
        command.env(
            "PATH",
            format!("{CLOCK_FOLDER}:{}", host::text_variable("PATH").unwrap_or_default()),
        );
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

impl Deb {
    fn read(file: &Path) -> Result<Self> {
        let mut control = String::new();
        with_member(file, "control.tar", |mut archive| {
            for entry in archive.entries()? {
                let mut entry = entry?;
                if entry.path()?.file_name().is_some_and(|name| name == "control") {
                    entry.read_to_string(&mut control)?;
                }
            }
            Ok(())
        })?;
        let control = Deb822::from_reader(control.as_bytes())?;
        let control = control.iter().next().context("it has no control file")?;
        let names = |field| {
            let relations = control.get(field).unwrap_or_default().split([',', '|']);
            let names = relations.filter_map(|it| it.trim().split([' ', '(', ':']).next());
            names.filter(|name| !name.is_empty()).map(String::from)
        };
        Ok(Self {
            file: file.into(),
            names: names("Package").chain(names("Provides")).collect(),
            pre_depends: names("Pre-Depends").collect(),
            depends: names("Depends").collect(),
        })
    }

    fn extract(&self) -> Result<()> {
        with_member(&self.file, "data.tar", |mut archive| {
            archive.set_preserve_permissions(true);
            for entry in archive.entries()? {
                let mut entry = entry?;
                // A mount point, or a link to a folder, stays as it is.
                if !Path::new("/").join(entry.path()?).is_dir() {
                    entry.unpack_in("/")?;
                }
            }
            Ok(())
        })
        .with_context(|| format!("cannot extract `{}`", self.names[0]))
    }
}
