use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::image::{ImageArgument, parse_targets};
use super::output::{changes, count, size, table};
use crate::image::Opened;
use crate::ops::compare::{self, FileChange};
use crate::recipe::lock::{Change, Versions};

const MOST_FILES: usize = 40;

#[derive(Args)]
pub struct Diff {
    /// A .sif file, an OCI layout, an image reference, or the name of a spec that was made
    from: String,
    /// Likewise
    to: String,
    /// Which variant, where there are several
    #[arg(long, value_name = "TARGET")]
    gpu: Option<String>,
    /// Where `make` put a spec's images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// List every file, and not only those whose size changed most
    #[arg(long)]
    all: bool,
    /// Exit with 1 if they differ
    #[arg(long)]
    exit_code: bool,
}

#[derive(Serialize)]
struct Compared {
    from: Sizes,
    to: Sizes,
    packages: Vec<Change>,
    settings: Vec<Change>,
    files: Vec<FileChange>,
    #[serde(skip)]
    most_files: usize,
}

#[derive(Serialize)]
struct Sizes {
    size: u64,
    unpacked: u64,
}

impl Diff {
    pub fn run(&self, terminal: &Terminal) -> Result<ExitCode> {
        let target = parse_targets(self.gpu.as_slice())?.pop();
        let compared = terminal.with_engine(None, false, |context| {
            let open = |text: &str| {
                let image = ImageArgument::parse(text)?.only(
                    target.as_ref(),
                    &self.out,
                    &["oci", "sif"],
                )?;
                image
                    .open(context, target.as_ref())
                    .with_context(|| format!("cannot read `{text}`"))
            };
            let from = open(&self.from)?;
            let to = open(&self.to)?;
            Ok(Compared {
                packages: compare::packages(&from.files, &to.files),
                settings: settings(&to).changes_since(&settings(&from)),
                files: compare::files(&from.files, &to.files)?,
                from: Sizes::of(&from),
                to: Sizes::of(&to),
                most_files: if self.all { usize::MAX } else { MOST_FILES },
            })
        })?;
        terminal.output.print(&compared)?;
        let differ = !compared.files.is_empty() || !compared.settings.is_empty();
        Ok(if differ && self.exit_code { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn settings(original: &Opened) -> Versions {
    let mut settings = Versions::default();
    let mut add = |kind, name: &str, value: String| settings.add(kind, name, value, String::new());
    for (name, value) in &original.files.env {
        add("env", name, format!("{value:?}"));
    }
    if let Some(runtime) = original.image.as_ref().map(|it| &it.config.runtime) {
        runtime.labels.iter().for_each(|(name, value)| add("label", name, value.clone()));
        add("start", "entrypoint", format!("{:?}", runtime.entrypoint));
        add("start", "cmd", format!("{:?}", runtime.cmd));
        add("start", "workdir", format!("{:?}", runtime.working_dir));
        runtime.other.iter().for_each(|(name, value)| add("start", name, value.to_string()));
    }
    settings
}

impl Sizes {
    fn of(original: &Opened) -> Self {
        let unpacked = original.files.tree.nodes().map(|node| node.kind.size()).sum();
        Self { size: original.size, unpacked }
    }
}

impl Display for Compared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut files = Vec::from_iter(&self.files);
        files.sort_by_key(|it| Reverse(it.from_size.abs_diff(it.to_size)));
        files.truncate(self.most_files);
        files.sort_by_key(|it| &it.path);
        let rows = files.iter().map(|it| {
            [it.change.to_string(), format!("/{}", it.path), growth(it.from_size, it.to_size)]
        });
        let sections = [changes(&self.packages), changes(&self.settings), table(rows)];
        sections.iter().filter(|it| !it.is_empty()).try_for_each(|it| writeln!(f, "{it}"))?;

        let packages = count(self.packages.len(), "package");
        let paths = count(self.files.len(), "path");
        let hidden = if files.len() < self.files.len() { "; `--all` lists them" } else { "" };
        let settings = count(self.settings.len(), "setting");
        writeln!(f, "{packages}, {settings} and {paths} differ{hidden}")?;
        let sizes = [
            ("size", self.from.size, self.to.size),
            ("unpacked", self.from.unpacked, self.to.unpacked),
        ];
        f.write_str(&table(sizes.map(|(name, from, to)| {
            [name.into(), format!("{} -> {}", size(from), size(to)), growth(from, to)]
        })))
    }
}

fn growth(from: u64, to: u64) -> String {
    let sign = if to > from { '+' } else { '-' };
    if from == to { String::new() } else { format!("{sign}{}", size(from.abs_diff(to))) }
}
