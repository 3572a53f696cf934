use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::image::{ImageArgument, parse_targets};
use super::output::{size, table};
use crate::base::digest::Digest;
use crate::base::shell_quoting::quote_if_needed;
use crate::base::target::Target;
use crate::format::oci::{Image, Runtime, label};
use crate::image::Source;
use crate::image::source::Selector;
use crate::recipe::spec::Test;

#[derive(Args)]
pub struct Inspect {
    /// A .sif file, an OCI layout, an image reference, or the name of a spec that was made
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
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let targets = parse_targets(self.gpu.as_slice())?;
        let image =
            ImageArgument::parse(&self.image)?.only(targets.first(), &self.out, &["sif", "oci"])?;
        terminal.output.print(&Self::inspect(terminal, &image, &targets)?)
    }

    fn inspect(
        terminal: &Terminal,
        image: &ImageArgument,
        targets: &[Target],
    ) -> Result<Inspected> {
        match image {
            ImageArgument::Sif(path) => {
                let description = crate::image::source::describe_sif(path)?;
                description.image.map_or_else(
                    || Inspected::of_runtime(&description.runtime),
                    |it| Inspected::of(&it),
                )
            }
            ImageArgument::Reference(reference) => terminal.with_engine(None, false, |context| {
                let medium = Source::open(&context.fetcher, reference, None)?;
                Inspected::of(&medium.choose(&Selector::exactly(targets.first()))?.1.into_image()?)
            }),
            ImageArgument::Name(_) => unreachable!("a name has been looked up"),
        }
    }
}

impl Inspected {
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
