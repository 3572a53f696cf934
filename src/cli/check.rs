use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::image::{ImageArgument, TargetArguments};
use super::output::count;
use crate::base::event::activity;
use crate::base::target::Target;
use crate::format::oci::{Form, Reference, layout};
use crate::image::Source;
use crate::image::source::{Artifact, Selector};
use crate::ops::Context;
use crate::ops::check::{self, Destination, Level, Report, Verdict};

#[derive(Args)]
pub struct Check {
    /// A spec that was made, a SIF, an image reference, a folder, or one file
    image: String,
    #[command(flatten)]
    target: TargetArguments,
    /// Where `make` put a spec's images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
}

#[derive(Serialize)]
struct Checked {
    /// One for each variant.
    images: Vec<CheckedImage>,
}

#[derive(Serialize)]
struct CheckedImage {
    image: String,
    #[serde(flatten)]
    report: Report,
}

impl Check {
    pub fn run(&self, terminal: &Terminal) -> Result<ExitCode> {
        let (site, target) = self.target.site_and_target()?;
        let path = Path::new(&self.image);
        let target = target.as_ref();
        let on = Destination { target, site: site.as_ref() };
        let is_spec = || ImageArgument::made(&self.image, &[], &self.out, &["oci", "sif"]).is_ok();
        let is_folder = path.is_dir()
            && !path.join(layout::MARKER.0).exists()
            && (self.image.contains('/') || !is_spec());
        let images = match (!is_folder).then(|| ImageArgument::parse(&self.image)).transpose()? {
            Some(ImageArgument::Name(name)) => {
                let made = |targets: &[Target]| {
                    ImageArgument::made(&name, targets, &self.out, &["oci", "sif", "sqsh"])
                };
                // A spec with one image is judged for any target.
                let only = || made(&[]).ok().filter(|images| images.len() == 1);
                made(&Vec::from_iter(target.cloned())).or_else(|error| only().ok_or(error))?
            }
            Some(reference @ ImageArgument::Reference(_)) => vec![reference],
            // It needs no store, and so works for someone who has none.
            _ => return Self::report(terminal, vec![on_disk(terminal, path, on)?]),
        };
        let checked = terminal.with_engine(None, false, |context| {
            let check = |image| match image {
                ImageArgument::Reference(it) => self.in_medium(context, &it, on),
                ImageArgument::Sif(path) => Ok(vec![on_disk(terminal, &path, on)?]),
                ImageArgument::Name(_) => unreachable!("a name has been looked up"),
            };
            images.into_iter().map(check).collect::<Result<Vec<_>>>()
        })?;
        Self::report(terminal, checked.into_iter().flatten().collect())
    }

    fn report(terminal: &Terminal, images: Vec<CheckedImage>) -> Result<ExitCode> {
        let has_failed = images.iter().any(|it| it.report.verdict == Verdict::Failed);
        terminal.output.print(&Checked { images })?;
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    /// The variant for `target`, or else every variant. A lone image is judged for any target.
    fn in_medium(
        &self,
        context: &Context<'_>,
        reference: &Reference,
        on: Destination<'_>,
    ) -> Result<Vec<CheckedImage>> {
        let name = match reference {
            Reference::Local { form: Form::Layout, path, tag: None } => path.display().to_string(),
            _ => self.image.clone(),
        };
        let medium = Source::open(&context.fetcher, reference, None)?;
        let digests = match (&medium.candidates()?[..], on.target) {
            ([_, _, ..], Some(target)) => vec![medium.choose(&Selector::Target(target))?.0],
            (all, _) => all.iter().map(|candidate| candidate.digest).collect(),
        };
        let check = |digest| {
            let report = match medium.artifact(digest)? {
                Artifact::Image(image) => {
                    medium.import(&image.blobs())?;
                    check::image(context, &image, on)
                }
                Artifact::Sif { layer, .. } => check::path(&medium.path_of(&layer)?, on),
            };
            Ok(CheckedImage { image: name.clone(), report: report? })
        };
        digests
            .into_iter()
            .map(check)
            .collect::<Result<_>>()
            .with_context(|| format!("cannot check `{name}`"))
    }
}

fn on_disk(terminal: &Terminal, path: &Path, on: Destination<'_>) -> Result<CheckedImage> {
    let image = path.display().to_string();
    let report = activity(&terminal.progress, "check", || check::path(path, on));
    Ok(CheckedImage { report: report.with_context(|| format!("cannot check `{image}`"))?, image })
}

impl Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for CheckedImage { image, report } in &self.images {
            f.write_str(&check::describe(&report.findings))?;
            if let [(path, codes)] = Vec::from_iter(&report.gpu_code)[..] {
                writeln!(
                    f,
                    "{path} has code for {}",
                    Vec::from_iter(codes.iter().cloned()).join(", ")
                )?;
            }
            let served = Target::processors().filter_map(|target| {
                match report.serves.get(target)?.as_str() {
                    "native" => Some(target.to_owned()),
                    way => Some(format!("{target} ({way})")),
                }
            });
            match served.reduce(|list, target| format!("{list}, {target}")) {
                Some(list) => writeln!(f, "{image} serves {list}")?,
                None if report.verdict == Verdict::NotChecked => {}
                None if report.gpu_code.is_empty() => writeln!(f, "{image} has no GPU code")?,
                None => writeln!(f, "{image} serves no GPU with all of its code")?,
            }
            let verdict = match report.verdict {
                Verdict::Passed => "passed",
                Verdict::NotChecked => "was not checked in full",
                Verdict::Failed => "failed",
            };
            let target = report.target.as_ref().map(|it| format!(" for {it}")).unwrap_or_default();
            let [errors, warnings] = [(Level::Error, "error"), (Level::Warning, "warning")]
                .map(|(level, noun)| count(report.count(level), noun));
            writeln!(f, "{image} {verdict}{target}: {errors}, {warnings}")?;
        }
        Ok(())
    }
}
