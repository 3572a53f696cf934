//! The parts that the requests of several commands have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;

use crate::base::target::Target;
pub use crate::image::outputs::DEFAULT_OUT;
use crate::image::overrides::{Overrides, split_off_thin};
use crate::recipe::spec::{Site, Thin};
use crate::system::config::Config;
use crate::system::project::Project;

/// How much of the machine and the network a command may use.
#[derive(Clone, Copy, Default)]
pub struct RuntimeLimits {
    /// The number of steps, threads and compile jobs. The default is one for each core.
    pub jobs: Option<NonZero<usize>>,
    pub offline: bool,
}

/// Which images of a spec to build, and from what.
#[derive(Clone, Default)]
pub struct BuildRequest {
    /// A spec's name, a path to a spec, or a path to a bundle.
    pub spec: String,
    /// What to call the images, if not after the spec and the overrides.
    pub name: Option<String>,
    /// If this is empty, every target of the spec is built.
    pub targets: Vec<Target>,
    /// Values that replace those of the spec's variables.
    pub variables: BTreeMap<String, String>,
    /// The layers to leave out.
    pub without: BTreeSet<String>,
    /// This replaces the spec's `thin`.
    pub thin: Option<Thin>,
    /// Whether a missing or stale lock is an error.
    pub locked: bool,
    /// The folder for the images.
    pub out: PathBuf,
    /// Folders and registries that hold other people's finished steps.
    pub caches: Vec<String>,
    pub limits: RuntimeLimits,
}

impl BuildRequest {
    /// Whether it asks for another image than the spec describes.
    pub fn changes_the_spec(&self) -> bool {
        !self.overrides().is_empty() || self.name.is_some()
    }

    pub(super) fn overrides(&self) -> Overrides {
        Overrides {
            variables: self.variables.clone(),
            without: self.without.clone(),
            thin: self.thin,
        }
    }

    /// Reads the label `imgbuild.recipe`: a spec's path, and then pairs of a flag and its value.
    /// An image may be anyone's, so no other flag is accepted than those that imgbuild writes there.
    pub(super) fn from_recipe_label(label: &str) -> Option<Self> {
        let arguments: Vec<String> = serde_json::from_str(label).ok()?;
        let (spec, flags) = arguments.split_first()?;
        let (thin, flags) = split_off_thin(flags);
        let mut request = Self { spec: spec.clone(), thin, ..Self::default() };
        for pair in flags.chunks(2) {
            let [flag, value] = pair else { return None };
            match flag.as_str() {
                "--name" => request.name = Some(value.clone()),
                "--gpu" => request.targets.push(value.parse().ok()?),
                "--set" => {
                    let (name, value) = value.split_once('=')?;
                    request.variables.insert(name.into(), value.into());
                }
                "--without" => {
                    request.without.insert(value.clone());
                }
                _ => return None,
            }
        }
        Some(request)
    }
}

/// Where an image is to run, as `--gpu` and `--site` say.
pub struct TargetRequest {
    pub gpu: Option<Target>,
    /// A site's name, or a path to its profile.
    pub site: Option<String>,
}

impl TargetRequest {
    /// The site, and the GPU that was named or else the site's GPU.
    pub(super) fn resolve(&self) -> Result<(Option<Site>, Option<Target>)> {
        let site = find_site(self.site.as_deref())?;
        let target = self.gpu.clone().or_else(|| site.as_ref()?.target.clone());
        Ok((site, target))
    }
}

/// The site that is named, or else the one in the user's settings.
pub(super) fn find_site(named: Option<&str>) -> Result<Option<Site>> {
    let name = match named {
        Some(name) => Some(name.to_owned()),
        None => Config::site()?,
    };
    name.map(|name| Project::current().site(&name)).transpose()
}

/// Accepts a name that can be the start of a file's name.
pub fn file_name(text: &str) -> Result<String, &'static str> {
    if matches!(text, "" | "." | "..") || text.contains(['/', ':']) {
        return Err("expected a file name with no `/` or `:`; `-o` sets the folder");
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_label_gives_back_the_overrides_that_were_written_into_it() {
        let request = BuildRequest {
            variables: [("flags".into(), "--a=b,c".into())].into(),
            without: ["apex".into()].into(),
            thin: Some(Thin::All),
            ..BuildRequest::default()
        };
        let mut arguments =
            ["./specs/a.toml", "--name", "-b", "--gpu", "sm_80"].map(String::from).to_vec();
        arguments.extend(request.overrides().arguments());

        let label = serde_json::to_string(&arguments).unwrap();
        let read = BuildRequest::from_recipe_label(&label).unwrap();
        assert_eq!(read.spec, "./specs/a.toml");
        assert_eq!(read.name.as_deref(), Some("-b"));
        assert_eq!(read.targets, ["sm_80".parse().unwrap()]);
        assert_eq!(read.variables, request.variables);
        assert_eq!(read.without, request.without);
        assert_eq!(read.thin, request.thin);
    }

    #[test]
    fn a_recipe_label_with_anything_else_is_refused() {
        for label in ["", "[]", r#"["./a.toml","--name"]"#, r#"["./a.toml","--jobs","999"]"#] {
            assert!(BuildRequest::from_recipe_label(label).is_none(), "{label}");
        }
    }
}
