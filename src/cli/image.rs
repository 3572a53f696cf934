//! What an `IMAGE` argument means, for `inspect`, `push` and `pull`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::diagnostic::Diagnostic;
use crate::oci::{Form, Reference, layout};
use crate::project::FoundSpec;
use crate::resolve::file_stem;
use crate::shell::quote_if_needed;
use crate::target::Target;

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

    /// What `make` wrote into `out` for each of `targets`, or else for each that the spec lists.
    /// Of each it takes the first of `endings` that is there.
    pub fn made(name: &str, targets: &[Target], out: &Path, endings: &[&str]) -> Result<Vec<Self>> {
        let find = |target: Option<&Target>| {
            let mut paths = endings
                .iter()
                .map(|ending| out.join(format!("{}.{ending}", file_stem(name, target))));
            paths.find(|path| path.exists()).map(|path| Self::at(&path)).ok_or_else(|| {
                Diagnostic::bad_input(format!(
                    "`{}` has no `{}.{}`",
                    out.display(),
                    file_stem(name, target),
                    endings[0]
                ))
                .hint(format!("run `imgbuild make {}` first", quote_if_needed(name)))
            })
        };
        // An image that was made under `--name` has no spec of that name.
        let targets = match (targets, FoundSpec::find(name)) {
            ([], Ok(found)) => found.spec.targets,
            ([], Err(unknown)) => return find(None).map(|image| vec![image]).or(Err(unknown)),
            (targets, _) => targets.to_vec(),
        };
        if targets.is_empty() {
            return Ok(vec![find(None)?]);
        }
        Ok(targets.iter().map(|target| find(Some(target))).collect::<Result<_, _>>()?)
    }
}

pub fn parse_targets(gpus: &[String]) -> Result<Vec<Target>, Diagnostic> {
    gpus.iter().map(|gpu| gpu.parse()).collect()
}
