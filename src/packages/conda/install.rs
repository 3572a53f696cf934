//! Links conda packages into the prefix. It runs inside the sandbox.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rattler::install::{InstallOptions, PythonInfo, link_package_sync};
use rattler_conda_types::package::{IndexJson, PackageFile};
use rattler_conda_types::prefix::Prefix;
use rattler_conda_types::prefix_record::PathsEntry;
use rattler_conda_types::{PackageRecord, Subdir};
use rayon::prelude::*;
use serde_json::json;

use super::META_FOLDER;
use crate::packages::run;
use crate::recipe::lock::Package;
use crate::recipe::spec::{CONDA_PREFIX, DEFAULT_PATH};
use crate::system::host;

/// On the same mount as the prefix, so that files get there by a link and not by a second write.
const STAGE: &str = "/.imgbuild-conda";
/// Some packages are compressed with a window of 128 MiB. One that needs no more than this is light.
const LIGHT_MEMORY: u64 = 16 << 20;
const LIGHT_LANES: usize = 4;
/// A window is filled no further than the content, which is about this many times the file.
const TYPICAL_RATIO: u64 = 4;

#[derive(Clone)]
struct Extracted<'a> {
    package: &'a Package,
    record: PackageRecord,
    folder: PathBuf,
}

impl AsRef<PackageRecord> for Extracted<'_> {
    fn as_ref(&self) -> &PackageRecord {
        &self.record
    }
}

/// Each package comes with the path of its file.
pub fn link(packages: &[(Package, PathBuf)]) -> Result<()> {
    let mut extracted = extract_all(packages)?;
    extracted.sort_by_key(|it| it.package);
    // Where two packages hold one path, the one that depends on the other wins.
    let extracted = PackageRecord::sort_topologically(extracted);

    let prefix = Prefix::create(CONDA_PREFIX)?;
    // The tag tells backup programs, and tar, to leave the folder out.
    std::fs::remove_file(prefix.join(crate::system::cachedir_tag::NAME)).ok();
    let options = InstallOptions {
        platform: Some(Subdir::Linux64),
        python_info: python(&extracted)?,
        allow_symbolic_links: Some(true),
        allow_hard_links: Some(true),
        allow_ref_links: Some(false),
        ..InstallOptions::default()
    };
    let link = |package: &Extracted<'_>| {
        #[expect(clippy::default_trait_access, reason = "rattler does not export the type")]
        let linked =
            link_package_sync(&package.folder, &prefix, Default::default(), options.clone());
        let (paths, _) =
            linked.with_context(|| format!("cannot link `{}`", package.package.name))?;
        write_record(package, &paths)
    };
    // Linking takes one core, so another clears away behind it. What that leaves goes with the stage.
    rayon::in_place_scope(|scope| {
        extracted.iter().try_for_each(|package| {
            link(package).map(|()| scope.spawn(|_| drop(std::fs::remove_dir_all(&package.folder))))
        })
    })?;
    fs_err::remove_dir_all(STAGE)?;
    extracted.iter().try_for_each(|package| post_link(&package.record))
}

/// Packages that need much memory go one at a time, with a few of the others beside them.
fn extract_all(packages: &[(Package, PathBuf)]) -> Result<Vec<Extracted<'_>>> {
    let mut largest_first: Vec<_> = packages.iter().collect();
    largest_first.sort_by_key(|(package, _)| std::cmp::Reverse(package.size));
    let (heavy, light): (Vec<_>, Vec<_>) =
        largest_first.into_iter().partition(|(package, file)| {
            package.size > LIGHT_MEMORY / TYPICAL_RATIO && zstd_window(file) > Some(LIGHT_MEMORY)
        });
    let light_lanes = (0..LIGHT_LANES)
        .map(|lane| light.iter().copied().skip(lane).step_by(LIGHT_LANES).collect());
    let lanes: Vec<Vec<_>> = [heavy].into_iter().chain(light_lanes).collect();
    let extracted = lanes.into_par_iter().flatten_iter().map(|(package, file)| {
        extract(package, file).with_context(|| format!("cannot extract `{}`", package.file_name()))
    });
    extracted.collect()
}

/// How much of its output the decompressor of a `.conda` file keeps in memory.
fn zstd_window(file: &Path) -> Option<u64> {
    const SINGLE_SEGMENT: u8 = 0x20;
    let mut archive = zip::ZipArchive::new(std::fs::File::open(file).ok()?).ok()?;
    (0..archive.len()).find_map(|number| {
        let mut member = archive.by_index(number).ok()?;
        let mut frame = [0; 6];
        member.read_exact(&mut frame).ok().filter(|()| member.name_raw().starts_with(b"pkg-"))?;
        let [.., flags, window] = frame;
        Some(if flags & SINGLE_SEGMENT == 0 { 1024 << (window >> 3) } else { u64::MAX })
    })
}

fn extract<'a>(package: &'a Package, file: &Path) -> Result<Extracted<'a>> {
    let folder = Path::new(STAGE).join(package.digest.short());
    rattler_package_streaming::fs::extract(file, &folder)?;
    let index = IndexJson::from_package_directory(&folder)?;
    let hash = (*package.digest.bytes()).into();
    let record = PackageRecord::from_index_json(index, Some(package.size), Some(hash), None)?;
    Ok(Extracted { package, record, folder })
}

/// The Python that `noarch` packages are linked for: one of these packages, or the prefix's.
fn python(extracted: &[Extracted<'_>]) -> Result<Option<PythonInfo>> {
    let is_python = |record: &PackageRecord| record.name.as_normalized() == "python";
    let mut python = extracted.iter().map(|it| &it.record).find(|it| is_python(it)).cloned();
    let meta = Path::new(CONDA_PREFIX).join(META_FOLDER);
    for name in host::list(&meta)? {
        if python.is_none() && name.as_encoded_bytes().starts_with(b"python-") {
            python =
                Some(serde_json::from_slice(&fs_err::read(meta.join(name))?)?).filter(is_python);
        }
    }
    Ok(python.map(|record| PythonInfo::from_python_record(&record, Subdir::Linux64)).transpose()?)
}

/// What conda itself records, less the address, the cache path and the link type, which vary.
fn write_record(
    Extracted { package, record, .. }: &Extracted<'_>,
    paths: &[PathsEntry],
) -> Result<()> {
    let mut json = serde_json::to_value(record)?;
    json["fn"] = json!(package.file_name());
    json["channel"] = json!(package.repo);
    json["files"] = json!(paths.iter().map(|entry| &entry.relative_path).collect::<Vec<_>>());
    json["paths_data"] = json!({ "paths_version": 1, "paths": paths });
    json.sort_all_objects();
    let name = format!("{}-{}-{}.json", record.name.as_normalized(), record.version, record.build);
    Ok(fs_err::write(
        Path::new(CONDA_PREFIX).join(META_FOLDER).join(name),
        serde_json::to_vec(&json)?,
    )?)
}

fn post_link(record: &PackageRecord) -> Result<()> {
    let name = record.name.as_normalized();
    let script = PathBuf::from(format!("{CONDA_PREFIX}/bin/.{name}-post-link.sh"));
    if !script.exists() {
        return Ok(());
    }
    let mut command =
        Command::new(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" });
    command.arg(script).envs([
        ("PATH", format!("{CONDA_PREFIX}/bin:{DEFAULT_PATH}")),
        ("PREFIX", CONDA_PREFIX.into()),
        ("CONDA_PREFIX", CONDA_PREFIX.into()),
        ("PKG_NAME", name.into()),
        ("PKG_VERSION", record.version.to_string()),
        ("PKG_BUILDNUM", record.build_number.to_string()),
    ]);
    run(&mut command).with_context(|| format!("the post-link script of `{name}` failed"))?;
    // Scripts leave notes for the user here. They belong in the log.
    let messages = Path::new(CONDA_PREFIX).join(".messages.txt");
    if let Ok(mut file) = std::fs::File::open(&messages) {
        std::io::copy(&mut file, &mut std::io::stderr())?;
        fs_err::remove_file(messages)?;
    }
    Ok(())
}
