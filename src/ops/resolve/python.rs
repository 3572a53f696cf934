//! Finds an image's one Python, and all that is installed for it without a wheel.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};

use super::Locker;
use super::solver_errors::asks;
use crate::format::blob::Stack;
use crate::image::base_image::BaseImage;
use crate::net::fetch::Download;
use crate::packages::conda;
use crate::packages::pypi::installed::{BasePython, Distribution, Distributions};
use crate::packages::pypi::metadata::Metadata;
use crate::packages::pypi::{Hold, Interpreter, Present, Setting};
use crate::recipe::lock::{Lock, Package, Resolution};
use crate::recipe::spec::python::marker_environment;
use crate::recipe::spec::{
    DEFAULT_PATH, Ecosystem, PROJECT_LAYER, Python, PythonFrom, Variant, Written,
};

/// An image's Python, with the packages that conda and the base image give it.
pub struct Installed {
    pub python: Python,
    is_free_threaded: bool,
    pub present: BTreeMap<String, Present>,
}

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
    /// `asker` is blamed if there is no Python.
    pub(super) fn installed_python(
        &self,
        variant: &Variant,
        lock: &Lock,
        base: Option<BasePython>,
        asker: &Written<()>,
    ) -> Result<Installed> {
        let named =
            |ecosystem, name: &str| lock.packages(ecosystem).find(|package| package.name == name);
        let of_package = |package: &Package, from| {
            let release = package.version.split(|c: char| !c.is_ascii_digit() && c != '.').next();
            let is_free_threaded =
                package.path.rsplit("_cp").next().is_some_and(|abi| abi.contains("t."));
            (
                Python { version: release.unwrap_or_default().into(), from },
                is_free_threaded && from == PythonFrom::Conda,
            )
        };
        let installs: Vec<_> =
            lock.conda.iter().flat_map(|conda| shipped(variant, conda)).collect();
        let of_conda = installs.iter().find_map(|(_, packages)| python_in(packages));
        let mut found: Vec<(Distribution, String, Option<String>)> = Vec::new();
        let (python, is_free_threaded) = match (of_conda, base) {
            (Some(python), _) => of_package(python, PythonFrom::Conda),
            (None, Some(base)) => {
                found.extend(
                    base.distributions
                        .into_values()
                        .map(|distribution| (distribution, "the base image".into(), None)),
                );
                (Python { version: base.version, from: PythonFrom::Base }, base.is_free_threaded)
            }
            _ if let Some(python) = named(Ecosystem::Deb, "python3") => {
                of_package(python, PythonFrom::Deb)
            }
            // Failing all else, a Python for builds alone serves their wheels.
            _ if let Some(python) = named(Ecosystem::Conda, "python") => {
                of_package(python, PythonFrom::Conda)
            }
            _ => bail!(
                asker
                    .error("wheels need a Python, and the image has none")
                    .hint("add `needs = [\"python\"]`")
            ),
        };

        // A package that is tied to an index comes from there, also if conda has a build of it.
        let indexes = variant.layers.iter().flat_map(|layer| layer.indexes.values());
        let tied: BTreeSet<_> = indexes.flat_map(|index| &index.value.packages).collect();
        for (layer, packages) in installs {
            for (package, distributions) in
                packages.iter().zip(self.distributions_in(packages, lock)?)
            {
                let bringer = format!("conda's `{}` in the layer `{layer}`", package.name);
                let kept = distributions
                    .into_values()
                    .filter(|distribution| !tied.contains(&distribution.name));
                found.extend(
                    kept.map(|distribution| (distribution, bringer.clone(), Some(layer.clone()))),
                );
            }
        }

        let markers = marker_environment(&python.version.parse()?);
        let frameworks = &variant.gpu_rules.frameworks;
        let of_spec = asks(variant, Ecosystem::Pypi).filter(|(_, ask)| self.found.spec.holds(ask));
        let of_spec: BTreeSet<_> =
            of_spec.map(|(_, ask)| Ecosystem::Pypi.package_in(ask)).collect();
        let present = found.into_iter().map(|(distribution, bringer, layer)| {
            let Distribution { name, version, requires, is_compiled, .. } = distribution;
            let needs_framework = || {
                let needed = crate::packages::pypi::metadata::in_force(&requires, &markers);
                needed.iter().any(|requirement| frameworks.contains(&requirement.name.to_string()))
            };
            let stays = (frameworks.contains(&name) || is_compiled && needs_framework())
                && !of_spec.contains(&name);
            let hold = if stays { Hold::Fixed } else { Hold::Preferred };
            (name, Present { version, requires, bringer, layer, hold })
        });
        Ok(Installed { python, is_free_threaded, present: present.collect() })
    }

    /// For each of these conda packages, the Python packages in it.
    fn distributions_in(&self, packages: &[Package], lock: &Lock) -> Result<Vec<Distributions>> {
        let store = self.context.store;
        let subject = |package: &Package| ("distributions", package.digest);
        let unread = packages
            .iter()
            .filter(|package| store.note::<Distributions>(&subject(package)).is_none());
        let channel = |package: &Package| lock.conda.first()?.request.repos.get(&package.repo);
        self.context.fetcher.fetch_all(
            &unread
                .map(|package| Download::of(package, channel(package), None))
                .collect::<Vec<_>>(),
        )?;
        let read = |package: &Package| {
            if let Some(known) = store.note(&subject(package)) {
                return Ok(known);
            }
            let found = conda::distributions_in(package, &store.blob_path(package.digest))?;
            store.set_note(&subject(package), &found).map(|()| found)
        };
        packages.iter().map(read).collect()
    }

    /// What wheels are chosen for.
    pub(super) fn setting(
        &self,
        variant: &Variant,
        lock: &Lock,
        (base, glibc): (Option<BasePython>, Option<u32>),
        sdists: &[Metadata],
    ) -> Result<Setting> {
        let (_, ask) = asks(variant, Ecosystem::Pypi).next().context("no layer asks")?;
        let Installed { python, is_free_threaded, mut present } =
            self.installed_python(variant, lock, base, &ask.with(()))?;
        let glibc = glibc.with_context(|| {
            ask.error("wheels need a base with glibc").hint("use `base = \"debian-13\"`")
        })?;
        for (layer, supply) in variant.supplies(Ecosystem::Pypi) {
            let mut builds = variant.expansion.builds.iter().filter(|build| !build.is_direct());
            let requires =
                builds.find(|build| build.layer == layer.name).map(|build| build.requires.clone());
            let package = Present {
                version: supply.value.version.clone(),
                requires: requires.unwrap_or_default(),
                bringer: format!("the layer `{}`", layer.name),
                layer: Some(layer.name.clone()),
                hold: Hold::Supplied,
            };
            present.insert(supply.value.name.clone(), package);
        }
        let direct =
            variant.expansion.builds.iter().filter(|build| build.is_direct() && !build.has_recipe);
        for build in direct.filter(|build| build.is_described()) {
            // Its own requirements are among the asks. Another package may ask for more of its extras.
            let of_extras = build.requires.iter().filter(|line| line.contains("extra =="));
            let package = Present {
                version: build.version.clone(),
                requires: of_extras.cloned().collect(),
                bringer: format!("`{}`", build.source),
                layer: build.editable.then(|| PROJECT_LAYER.into()),
                hold: if build.editable { Hold::Supplied } else { Hold::Built },
            };
            present.insert(build.name.clone(), package);
        }
        let scripted = variant.layers.iter().filter(|layer| layer.script.is_some());
        let scripts = scripted.map(|layer| {
            (layer.name.clone(), layer.sees.iter().chain([&layer.name]).cloned().collect())
        });
        Ok(Setting {
            python: Interpreter { version: python.version.parse()?, is_free_threaded, glibc },
            present,
            scripts: scripts.collect(),
            frameworks: variant.gpu_rules.frameworks.clone(),
            order: asks(variant, Ecosystem::Pypi).map(|(_, ask)| ask.value.clone()).collect(),
            sdists: sdists.into(),
        })
    }
}
