//! A step is one unit of work, with no template or condition left in it.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::recipe::lock::{LockedSource, Package, SourceOrigin};
use crate::recipe::spec::{Resources, Source};

/// A position in [`super::Plan::steps`].
pub type StepId = usize;

/// The digests of pinned tools' packages, by package name.
pub type ToolPins = BTreeMap<String, Digest>;

#[derive(Clone, Debug)]
pub struct Step {
    /// The name that users see, such as `pytorch: conda`.
    pub name: String,
    pub layer: String,
    pub action: Action,
    /// The variables that the step gets on top of the sandbox's fixed environment.
    pub env: BTreeMap<String, String>,
    /// The steps whose outputs form its root, lowest first.
    pub lower_steps: Vec<StepId>,
    /// Of outputs that are split by GPU, the step sees only this target's files. With `None` it sees all.
    pub visible_target: Option<Target>,
    /// Patterns of the files by which the step's own output is split by GPU.
    pub kernel_files: Vec<String>,
    /// The tools that imgbuild itself brings to the step. No lock names them.
    pub tools: ToolPins,
    /// The variants that use the step, by position.
    pub variants: BTreeMap<usize, StepUsage>,
}

/// How one variant uses a step.
///
/// Variants can reach one step through different layers. An image must not depend on which other
/// variants were built with it, so each variant has its own name and layer for the step.
#[derive(Clone, Debug)]
pub struct StepUsage {
    pub target: Option<Target>,
    pub name: String,
    pub layer: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Imports the base image with this digest.
    Image(Digest),
    Deb(Vec<Package>),
    Conda(Vec<Package>),
    Pypi(Vec<Package>),
    Script {
        run: String,
        is_per_gpu: bool,
        resources: Resources,
        sources: BTreeMap<String, SourceInput>,
        /// The name under which the step lists its native sources, for `run --dev`.
        listed_as: Option<String>,
        /// The Python packages that the script may replace, because its layer supplies them.
        supplies: BTreeSet<String>,
    },
    /// Adds what belongs to the whole image: the loader's cache, and the provenance record.
    Finish {
        record: Digest,
        /// Whether the step also records what conda's `activate.d` sets.
        activates: bool,
    },
    /// A test has no output. Its result records that it passed.
    Test {
        run: String,
    },
}

/// A source, and the content that the lock expects of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceInput {
    pub source: Source,
    pub digest: Digest,
    /// The name under which a download reaches the sandbox. A path's digest covers its names.
    pub file_name: Option<String>,
}

impl Step {
    pub fn new(name: &str, layer: &str, action: Action, lower_steps: &[StepId]) -> Self {
        // Two layers can have one step in common, and it is stacked once.
        let mut seen = BTreeSet::new();
        let lower_steps = lower_steps.iter().copied().filter(|id| seen.insert(*id)).collect();
        Self {
            name: name.into(),
            layer: layer.into(),
            action,
            env: BTreeMap::new(),
            lower_steps,
            visible_target: None,
            kernel_files: Vec::new(),
            tools: ToolPins::new(),
            variants: BTreeMap::new(),
        }
    }

    /// Whether the two steps do the same work, whatever they are called.
    pub(super) fn is_equivalent_to(&self, other: &Self) -> bool {
        self.action == other.action
            && self.env == other.env
            && self.lower_steps == other.lower_steps
            && self.visible_target == other.visible_target
            && self.kernel_files == other.kernel_files
            && self.tools == other.tools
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

impl SourceInput {
    pub(super) fn new(source: &Source, locked: &LockedSource) -> Self {
        let origin = &locked.origin;
        Self {
            source: source.clone(),
            digest: locked.digest,
            file_name: origin.remote().map(|_| download_name(origin)),
        }
    }
}

/// The last part of the source's URL or file path, if that is safe to use as a file name.
fn download_name(origin: &SourceOrigin) -> String {
    let from_url = origin.url.as_deref().and_then(last_url_segment);
    let from_file = || Some(origin.file.as_ref()?.rsplit('/').next()?.to_owned());
    let is_safe = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']);
    match from_url.or_else(from_file) {
        Some(name) if is_safe(&name) => name,
        _ => "download".into(),
    }
}

fn last_url_segment(url: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    let segment = url.path().rsplit('/').next()?;
    Some(percent_decode_str(segment).decode_utf8_lossy().into())
}
