//! One unit of work, with no template or condition left in it.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::recipe::lock::{LockedSource, Package};
use crate::recipe::spec::{Resources, Source};

/// A position in [`super::Plan::steps`].
pub type StepId = usize;

#[derive(Clone, Debug)]
pub struct Step {
    /// For people, such as `pytorch: conda`.
    pub name: String,
    pub layer: String,
    pub action: Action,
    /// What it gets on top of the sandbox's fixed environment.
    pub env: BTreeMap<String, String>,
    /// The steps whose outputs form its root, lowest first.
    pub sees: Vec<StepId>,
    /// The target whose files alone it sees of outputs that are split. `None` sees all.
    pub view: Option<Target>,
    /// Patterns of the files by which its own output is split.
    pub kernel_files: Vec<String>,
    /// The variants that use it, by position.
    pub variants: BTreeMap<usize, Use>,
}

#[derive(Clone, Debug)]
pub struct Use {
    pub target: Option<Target>,
    /// Variants can reach one step through different layers. An image must not depend on which
    /// other variants were built with it, so each has its own name for the step.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Takes in the base image with this digest.
    Image(Digest),
    Deb(Vec<Package>),
    Conda(Vec<Package>),
    Pypi(Vec<Package>),
    Script {
        run: String,
        is_per_gpu: bool,
        demand: Resources,
        sources: BTreeMap<String, Input>,
        /// The name under which it lists its native sources, for `run --dev`.
        listed_as: Option<String>,
    },
    /// Adds what belongs to the whole image: the loader's cache, and the record of its making.
    Finish {
        record: Digest,
        /// Whether it also records what conda's `activate.d` sets.
        activates: bool,
    },
    /// Has no output. Its result records that it passed.
    Test {
        run: String,
    },
}

/// A source, and the content that the lock expects of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    pub source: Source,
    pub digest: Digest,
    /// The name under which a download reaches the sandbox. A path's digest covers its names.
    pub file_name: Option<String>,
}

impl Step {
    pub fn new(name: &str, layer: &str, action: Action, sees: &[StepId]) -> Self {
        // Two layers can have one step in common, and it is stacked once.
        let mut seen = BTreeSet::new();
        let sees = sees.iter().copied().filter(|id| seen.insert(*id)).collect();
        let (env, view, kernel_files, variants) = Default::default();
        Self {
            name: name.into(),
            layer: layer.into(),
            action,
            env,
            sees,
            view,
            kernel_files,
            variants,
        }
    }

    pub(super) fn does_the_same_as(&self, other: &Self) -> bool {
        (&self.action, &self.env, &self.sees) == (&other.action, &other.env, &other.sees)
            && (&self.view, &self.kernel_files) == (&other.view, &other.kernel_files)
    }
}

impl Action {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Image(_) => "image",
            Self::Deb(_) => "deb",
            Self::Conda(_) => "conda",
            Self::Pypi(_) => "pypi",
            Self::Script { .. } => "script",
            Self::Finish { .. } => "finish",
            Self::Test { .. } => "test",
        }
    }
}

impl Input {
    pub(super) fn new(source: &Source, locked: &LockedSource) -> Self {
        let origin = &locked.origin;
        let of_url = origin.url.as_ref().and_then(|url| {
            let path = url::Url::parse(url).ok()?.path().to_owned();
            Some(
                percent_encoding::percent_decode_str(path.rsplit('/').next()?)
                    .decode_utf8_lossy()
                    .into(),
            )
        });
        let of_file = || Some(origin.file.as_ref()?.rsplit('/').next()?.to_owned());
        let is_name =
            |name: &String| !matches!(&**name, "" | "." | "..") && !name.contains(['/', '\0']);
        let name = of_url.or_else(of_file).filter(is_name).unwrap_or("download".into());
        Self {
            source: source.clone(),
            digest: locked.digest,
            file_name: origin.remote().map(|_| name),
        }
    }
}
