//! Finds an image's one Python, and all that is installed for it without a wheel.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::Locker;
use super::explain::asks;
use crate::fetch::Download;
use crate::layer::Stack;
use crate::lock::{Lock, Package, Resolution};
use crate::source::conda;
use crate::source::image::BaseImage;
use crate::source::pypi::Interpreter;
use crate::source::pypi::present::{self, BasePython};
use crate::spec::{DEFAULT_PATH, Ecosystem, Variant};

pub fn of_base(base: Option<(&BaseImage, &Stack)>) -> Result<Option<BasePython>> {
    let Some((image, files)) = base else { return Ok(None) };
    let env = image.image.config.runtime.variables();
    BasePython::find(files, env.get("PATH").map_or(DEFAULT_PATH, String::as_str))
}

/// The conda packages that are in the image, by layer.
fn shipped<'a>(variant: &Variant, conda: &'a Resolution) -> Vec<(&'a String, &'a Vec<Package>)> {
    let layers = variant.shipped();
    conda.installs.iter().filter(|(name, _)| layers.iter().any(|it| it.name == **name)).collect()
}

fn python_in(packages: &[Package]) -> Option<&Package> {
    packages.iter().find(|package| package.name == "python")
}

/// conda's Python would come first on `PATH`, and hide the base's with all its packages.
pub fn refuse_a_second(
    variant: &Variant,
    base: Option<&BasePython>,
    conda: &Resolution,
) -> Result<()> {
    let bringer = shipped(variant, conda).into_iter().find(|(_, it)| python_in(it).is_some());
    let Some((base, (layer, _))) = base.filter(|it| !it.is_for_the_system).zip(bringer) else {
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
        let installs: Vec<_> =
            lock.conda.iter().flat_map(|conda| shipped(variant, conda)).collect();
        let of_conda = installs.iter().find_map(|(_, packages)| python_in(packages));
        // Failing all else, a Python for builds alone serves their wheels.
        let other = named(Ecosystem::Deb, "python3").or(named(Ecosystem::Conda, "python"));
        let version = match (of_conda, base, other) {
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
        for (layer, packages) in installs {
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
