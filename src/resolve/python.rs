//! Finds an image's one Python, and all that is installed for it without a wheel.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::Locker;
use super::explain::asks;
use crate::fetch::Download;
use crate::layer::Stack;
use crate::lock::{Lock, Package};
use crate::source::conda;
use crate::source::image::BaseImage;
use crate::source::pypi::Interpreter;
use crate::source::pypi::present::{self, BasePython};
use crate::spec::{DEFAULT_PATH, Ecosystem, Variant};

/// A distribution's own Python is there for its tools, and makes way for conda's.
const SYSTEM_FOLDERS: [&[u8]; 2] = [b"usr/bin/", b"bin/"];

pub fn of_base(base: Option<(&BaseImage, &Stack)>) -> Result<Option<BasePython>> {
    let Some((image, files)) = base else { return Ok(None) };
    let env = image.image.config.runtime.variables();
    BasePython::find(files, env.get("PATH").map_or(DEFAULT_PATH, String::as_str))
}

/// conda's Python would come first on `PATH`, and hide the base's with all its packages.
pub fn refuse_a_second<'a>(
    variant: &Variant,
    base: Option<&BasePython>,
    mut conda: impl Iterator<Item = (&'a String, &'a Vec<Package>)>,
) -> Result<()> {
    let Some(base) =
        base.filter(|it| !SYSTEM_FOLDERS.iter().any(|folder| it.path.starts_with(folder)))
    else {
        return Ok(());
    };
    let Some((layer, _)) =
        conda.find(|(_, packages)| packages.iter().any(|it| it.name == "python"))
    else {
        return Ok(());
    };
    let (_, ask) = asks(variant, Ecosystem::Conda)
        .find(|(asker, _)| asker == layer)
        .context("no layer asks")?;
    bail!(ask
        .error(format!("the base image has its Python at `/{}`, and `{layer}` would bring a second", base.path))
        .hint(format!("take Python packages from `pypi`, and let the base stand in for a layer with `without = [\"{layer}\"]`")))
}

impl Locker<'_> {
    pub(super) fn interpreter(
        &self,
        variant: &Variant,
        lock: &Lock,
        base: Option<BasePython>,
        glibc: Option<u32>,
    ) -> Result<Interpreter> {
        let (_, ask) = asks(variant, Ecosystem::Pypi).next().context("no layer asks")?;
        let named = |ecosystem, name: &str| lock.packages(ecosystem).find(|it| it.name == name);
        let release = |it: &Package| {
            it.version
                .split(|c: char| !c.is_ascii_digit() && c != '.')
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        let mut present = BTreeMap::new();
        let version =
            match (named(Ecosystem::Conda, "python"), base, named(Ecosystem::Deb, "python3")) {
                (None, Some(base), _) => {
                    present.extend(
                        base.distributions
                            .into_iter()
                            .map(|(name, it)| (name, (it, "the base image".into()))),
                    );
                    base.version
                }
                (Some(python), ..) | (_, _, Some(python)) => release(python),
                _ => bail!(
                    ask.error("wheels need a Python, and the image has none")
                        .hint("add `needs = [\"python\"]`")
                ),
            };
        let glibc = glibc.with_context(|| {
            ask.error("wheels need a base with glibc").hint("use `base = \"debian-13\"`")
        })?;

        // Only a conda package's files tell what pip would call it.
        let shipped = variant.shipped();
        let installs = lock.conda.iter().flat_map(|resolution| &resolution.installs);
        for (layer, packages) in
            installs.filter(|(layer, _)| shipped.iter().any(|it| it.name == **layer))
        {
            self.engine.fetcher.fetch_all(&Vec::from_iter(
                packages.iter().map(|it| Download::of(it, None, None)),
            ))?;
            for package in packages {
                let paths = conda::paths_in(package, &self.engine.store.blob_path(package.digest))?;
                let bringer = format!("conda's `{}` in the layer `{layer}`", package.name);
                present.extend(
                    present::among(&paths)
                        .into_iter()
                        .map(|(name, it)| (name, (it, bringer.clone()))),
                );
            }
        }
        for (layer, supply) in variant.supplies(Ecosystem::Pypi) {
            let bringer = format!("the layer `{}`", layer.name);
            present.insert(supply.value.name.clone(), (supply.value.version.clone(), bringer));
        }
        Ok(Interpreter { version, glibc, present })
    }
}
