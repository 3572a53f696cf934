use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use serde::Serialize;

use super::arguments::DEFAULT_OUT;
use super::output::{Output, size, table};
use crate::diagnostic::{Diagnostic, quoted_list};
use crate::digest::Digest;
use crate::oci::{Image, Layout, LayoutReference, Runtime, label};
use crate::project::FoundSpec;
use crate::shell::quote_if_needed;
use crate::sif::{self, Description};
use crate::spec::Test;
use crate::target::Target;

#[derive(Args)]
pub struct Inspect {
    /// A .sif file, an OCI layout (DIR or oci:DIR[:TAG]), or the name of a spec that was made
    image: String,
    /// Which variant, where there are several
    #[arg(long, value_name = "TARGET")]
    gpu: Option<String>,
    /// Where `make` put a spec's images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
}

#[derive(Serialize)]
struct Inspected {
    name: Option<String>,
    description: Option<String>,
    target: Option<String>,
    /// The OCI manifest's. Another tool's SIF has none.
    digest: Option<Digest>,
    entrypoint: Vec<String>,
    cmd: Vec<String>,
    workdir: String,
    env: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    tests: Vec<Test>,
    layers: Vec<Layer>,
}

#[derive(Serialize)]
struct Layer {
    digest: Digest,
    size: u64,
    made_by: String,
}

impl Inspect {
    pub fn run(&self, output: &Output) -> Result<()> {
        let target = self.gpu.as_deref().map(str::parse::<Target>).transpose()?;
        let path = Path::new(&self.image);
        let inspected = if path.is_file() || Layout::at(path).exists() {
            Inspected::at(path, target.as_ref())?
        } else if self.image.contains(':') {
            let LayoutReference { folder, tag } = self.image.parse()?;
            Inspected::of(&Layout::at(&folder).image(tag.as_deref(), target.as_ref())?)?
        } else if self.image.contains('/')
            || path.extension().is_some_and(|it| it == "sif" || it == "oci")
        {
            bail!(
                Diagnostic::bad_input(format!("there is no image at `{}`", self.image))
                    .hint("name a .sif file, an OCI layout, or a spec that was made")
            );
        } else {
            Inspected::at(&self.made_from_spec(target.as_ref())?, None)?
        };
        output.print(&inspected)
    }

    fn made_from_spec(&self, target: Option<&Target>) -> Result<PathBuf> {
        let spec = FoundSpec::find(&self.image)?.spec;
        let stem = match (target, &spec.targets[..]) {
            (None, []) => spec.name.clone(),
            (Some(target), _) | (None, [target]) => format!("{}-{}", spec.name, target.slug()),
            (None, targets) => bail!(
                Diagnostic::bad_input("the spec has several variants")
                    .hint(format!("choose with `--gpu`: {}", quoted_list(targets)))
            ),
        };
        let mut made =
            ["sif", "oci"].map(|ending| self.out.join(format!("{stem}.{ending}"))).into_iter();
        made.find(|path| path.exists()).with_context(|| {
            Diagnostic::bad_input(format!("`{}` has no image `{stem}`", self.out.display()))
                .hint(format!("run `imgbuild make {}` first", quote_if_needed(&self.image)))
        })
    }
}

impl Inspected {
    fn at(path: &Path, target: Option<&Target>) -> Result<Self> {
        if path.is_dir() {
            return Self::of(&Layout::at(path).image(None, target)?);
        }
        let description = sif::describe(&mut fs_err::File::open(path)?);
        match description.with_context(|| format!("cannot read `{}`", path.display()))? {
            Description::Ours(image) => Self::of(&image),
            Description::Foreign(runtime) => Self::of_runtime(&runtime),
        }
    }

    fn of(image: &Image) -> Result<Self> {
        let layers = image.manifest.layers.iter().zip(image.config.history_of_layers());
        let layers = layers.map(|(it, history)| Layer {
            digest: it.digest,
            size: it.size,
            made_by: history.created_by,
        });
        Ok(Self {
            digest: Some(image.digest()),
            layers: layers.collect(),
            ..Self::of_runtime(&image.config.runtime)?
        })
    }

    fn of_runtime(runtime: &Runtime) -> Result<Self> {
        let mut labels = runtime.labels.clone();
        labels.remove(label::TESTS);
        Ok(Self {
            name: labels.remove(label::TITLE),
            description: labels.remove(label::DESCRIPTION),
            target: labels.remove(label::TARGET),
            digest: None,
            entrypoint: runtime.entrypoint.clone(),
            cmd: runtime.cmd.clone(),
            workdir: runtime.working_dir.clone(),
            env: runtime.variables(),
            labels,
            tests: runtime.tests()?,
            layers: Vec::new(),
        })
    }
}

impl Display for Inspected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |words: &[String]| {
            words.iter().map(|it| quote_if_needed(it)).collect::<Vec<_>>().join(" ")
        };
        let pairs = |map: &BTreeMap<_, _>| {
            map.iter().map(|(name, value)| format!("{name}={value}")).collect()
        };
        let layers =
            self.layers.iter().map(|it| [it.digest.short(), size(it.size), it.made_by.clone()]);
        let fields: [(&str, Vec<String>); 11] = [
            ("name", Vec::from_iter(self.name.clone())),
            ("description", Vec::from_iter(self.description.clone())),
            ("target", Vec::from_iter(self.target.clone())),
            ("digest", self.digest.iter().map(ToString::to_string).collect()),
            ("entrypoint", vec![words(&self.entrypoint)]),
            ("cmd", vec![words(&self.cmd)]),
            ("workdir", vec![self.workdir.clone()]),
            ("env", pairs(&self.env)),
            ("labels", pairs(&self.labels)),
            ("tests", self.tests.iter().map(|test| test.name.clone()).collect()),
            ("layers", table(layers).lines().map(String::from).collect()),
        ];
        let rows = fields.into_iter().flat_map(|(name, values)| {
            let names = [name].into_iter().chain(std::iter::repeat(""));
            names
                .zip(values)
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| [name.into(), value])
        });
        f.write_str(&table(rows))
    }
}
