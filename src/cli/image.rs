//! What an `IMAGE` argument means, and which variant of it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;

use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::quote_if_needed;
use crate::base::target::Target;
use crate::format::oci::{Form, Index, Reference, layout};
use crate::format::sif;
use crate::image::Opened;
use crate::ops::Context;
use crate::ops::resolve::file_stem;
use crate::recipe::spec::Site;
use crate::system::config::Config;
use crate::system::project::{FoundSpec, Project};

#[derive(Args)]
pub struct TargetArguments {
    /// The GPU that it is to run on
    #[arg(long, value_name = "TARGET")]
    gpu: Option<String>,
    /// The site that it is to run at: a name, or a path to a profile [default: the `site` setting]
    #[arg(long)]
    site: Option<String>,
}

impl TargetArguments {
    pub fn site_and_target(&self) -> Result<(Option<Site>, Option<Target>)> {
        let site = site_or_setting(self.site.as_deref())?;
        let named = self.gpu.as_deref().map(str::parse).transpose()?;
        let target = named.or_else(|| site.as_ref()?.target.clone());
        Ok((site, target))
    }

    pub fn names_gpu(&self) -> bool {
        self.gpu.is_some()
    }
}

pub fn site_or_setting(named: Option<&str>) -> Result<Option<Site>> {
    let name = named.map_or_else(Config::site, |name| Ok(Some(name.into())))?;
    name.map(|name| Project::current().site(&name)).transpose()
}

pub enum ImageArgument {
    Sif(PathBuf),
    Reference(Reference),
    /// A spec's name.
    Name(String),
}

impl ImageArgument {
    pub fn parse(text: &str) -> Result<Self> {
        let path = Path::new(text);
        if path.is_file() || path.join(layout::MARKER.0).is_file() {
            Ok(Self::at(path))
        } else if text.contains(':') {
            Ok(Self::Reference(text.parse()?))
        } else if text.contains('/')
            || path.extension().is_some_and(|it| it == "sif" || it == "oci")
        {
            bail!(Diagnostic::bad_input(format!("there is no image at `{text}`"))
                .hint("name a .sif file, an OCI layout, a spec, or a reference such as `docker://REGISTRY/NAME`"))
        } else {
            Ok(Self::Name(text.into()))
        }
    }

    fn at(path: &Path) -> Self {
        if path.is_dir() {
            Self::Reference(Reference::Local { form: Form::Layout, path: path.into(), tag: None })
        } else {
            Self::Sif(path.into())
        }
    }

    /// The one image that it means. A name is looked up in `out`.
    pub fn only(self, target: Option<&Target>, out: &Path, endings: &[&str]) -> Result<Self> {
        let Self::Name(name) = self else { return Ok(self) };
        let for_any = || latest(endings.iter().map(|it| out.join(format!("{name}.{it}"))));
        let made = Self::made(&name, &Vec::from_iter(target.cloned()), out, endings)
            .or_else(|error| target.and(for_any()).map(|it| vec![Self::at(&it)]).ok_or(error))?;
        let several = || {
            Diagnostic::bad_input("the spec has several variants").hint("choose one with `--gpu`")
        };
        let [only] = made.try_into().map_err(|_| several())?;
        Ok(only)
    }

    /// It must not be a name.
    pub fn open(&self, context: &Context<'_>, target: Option<&Target>) -> Result<Opened> {
        match self {
            Self::Sif(path) => Opened::of_file(path),
            Self::Reference(reference) => Opened::fetch(context, reference, target),
            Self::Name(_) => unreachable!("a name has been looked up"),
        }
    }

    /// Every variant of `name` that lies in `out` with this ending. There is at least one.
    pub fn variants(
        name: &str,
        out: &Path,
        ending: &str,
    ) -> Result<Vec<(Option<Target>, PathBuf)>> {
        let listed = FoundSpec::find(name).map(|found| found.spec.targets);
        let usual = Target::processors().filter_map(|it| it.parse().ok());
        let targets: BTreeSet<_> =
            listed.iter().flatten().cloned().chain(usual).map(Some).chain([None]).collect();
        let placed = |target: Option<Target>| {
            let path = out.join(format!("{}.{ending}", file_stem(name, target.as_ref())));
            path.exists().then_some((target, path))
        };
        let made = Vec::from_iter(targets.into_iter().filter_map(placed));
        if made.is_empty() {
            listed?;
            bail!(
                Diagnostic::bad_input(format!(
                    "`{}` has no `.{ending}` of `{name}`",
                    out.display()
                ))
                .hint(format!(
                    "run `imgbuild make {} --format {ending}` first",
                    quote_if_needed(name)
                ))
            );
        }
        Ok(made)
    }

    /// What `make` wrote into `out` for each of `targets`, or else for each that the spec lists.
    /// Of each it takes the first of `endings` that holds the image made last.
    pub fn made(name: &str, targets: &[Target], out: &Path, endings: &[&str]) -> Result<Vec<Self>> {
        let find = |target: Option<&Target>| {
            let stem = file_stem(name, target);
            let paths = endings.iter().map(|ending| out.join(format!("{stem}.{ending}")));
            let gpu = target.map(|it| format!(" --gpu {it}")).unwrap_or_default();
            latest(paths).map(|path| Self::at(&path)).ok_or_else(|| {
                Diagnostic::bad_input(format!("`{}` has no `{stem}.{}`", out.display(), endings[0]))
                    .hint(format!("run `imgbuild make {}{gpu}` first", quote_if_needed(name)))
            })
        };
        // An image that was made under `--name` has no spec of that name.
        let targets = match (targets, FoundSpec::find(name)) {
            ([], Ok(found)) => found.spec.targets,
            ([], Err(unknown)) => {
                let targets = Target::processors().filter_map(|it| it.parse::<Target>().ok());
                let variants = targets.filter_map(|target| find(Some(&target)).ok());
                let found: Vec<_> = find(None).into_iter().chain(variants).collect();
                return if found.is_empty() { Err(unknown) } else { Ok(found) };
            }
            (targets, _) => targets.to_vec(),
        };
        if targets.is_empty() {
            return Ok(vec![find(None)?]);
        }
        Ok(targets.iter().map(|target| find(Some(target))).collect::<Result<_, _>>()?)
    }
}

/// The first of `paths` that holds the image which was made last. `--format` can leave older ones.
fn latest(paths: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    let described = |path: PathBuf| {
        let file = if path.is_dir() { path.join(layout::INDEX) } else { path.clone() };
        let digest = || {
            if path.is_dir() {
                return Some(
                    Index::entries_of(Some(&std::fs::read(&file).ok()?)).ok()?.first()?.digest,
                );
            }
            Some(sif::describe(&mut std::fs::File::open(&file).ok()?).ok()?.image?.digest())
        };
        Some((file.metadata().ok()?.modified().ok()?, digest(), path))
    };
    let found: Vec<_> = paths.filter_map(described).collect();
    let newest = found.iter().max_by_key(|(time, digest, _)| (digest.is_some(), *time))?.1;
    found.into_iter().find(|(_, digest, _)| *digest == newest).map(|(.., path)| path)
}

pub fn parse_targets(gpus: &[String]) -> Result<Vec<Target>, Diagnostic> {
    gpus.iter().map(|gpu| gpu.parse()).collect()
}
