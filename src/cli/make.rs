use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::arguments::SpecArguments;
use super::output::{Output, count, size, table};
use crate::build::{write_layout, write_sif};
use crate::digest::Digest;
use crate::event::{Event, Observer};
use crate::target::Target;

#[derive(Args)]
pub struct Make {
    #[command(flatten)]
    spec: SpecArguments,
    /// What to write
    #[arg(
        long = "format",
        value_name = "FORMAT",
        value_delimiter = ',',
        default_value = "oci,sif"
    )]
    formats: Vec<Format>,
    /// Do not run the image's tests
    #[arg(long)]
    no_test: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// An OCI layout, NAME-TARGET.oci/
    Oci,
    /// An Apptainer image, NAME-TARGET.sif
    Sif,
}

#[derive(Serialize)]
struct Made {
    images: Vec<MadeImage>,
    /// The labels of the steps that ran.
    ran: Vec<String>,
    cached: usize,
}

#[derive(Serialize)]
struct MadeImage {
    name: String,
    target: Option<Target>,
    digest: Digest,
    oci: Option<String>,
    sif: Option<Sif>,
}

#[derive(Serialize)]
struct Sif {
    path: String,
    digest: Digest,
    size: u64,
}

impl Make {
    pub fn run(&self, output: &Output, observer: &dyn Observer) -> Result<()> {
        let made = self.spec.open(observer, |session, resolved| {
            let store = session.engine.store;
            resolved.save(session.engine)?;
            let build = session.build(&resolved.variants, !self.no_test)?;
            // A folder that cannot be made should be found out before the build, not after it.
            fs_err::create_dir_all(&self.spec.out)?;
            let progress = build.run_all()?;

            let mut images = Vec::new();
            for (number, locked) in resolved.variants.iter().enumerate() {
                let image = build.image(number, session.name, &progress)?;
                let path = |format, ending| -> Option<PathBuf> {
                    let name = format!("{}.{ending}", locked.file_stem(session.name));
                    self.formats.contains(&format).then(|| self.spec.out.join(name))
                };
                let oci = path(Format::Oci, "oci").map(|path| {
                    write_layout(store, &image, &path).map(|()| path.display().to_string())
                });
                let sif = path(Format::Sif, "sif").map(|path| {
                    let digest = write_sif(store, observer, &image, &path)?;
                    anyhow::Ok(Sif {
                        size: fs_err::metadata(&path)?.len(),
                        path: path.display().to_string(),
                        digest,
                    })
                });
                images.push(MadeImage {
                    name: session.name.into(),
                    target: locked.variant.target.clone(),
                    digest: image.digest(),
                    oci: oci.transpose()?,
                    sif: sif.transpose()?,
                });
            }
            let steps = 0..build.plan.steps.len();
            let ran = steps.clone().filter(|&id| progress.get(id).is_some_and(|done| done.ran));
            let ran: Vec<_> = ran.map(|id| build.plan.label(id)).collect();
            Ok(Made { images, cached: steps.len() - ran.len(), ran })
        })?;
        observer.notify(Event::Note(&format!(
            "Ran {}, {} cached",
            count(made.ran.len(), "step"),
            made.cached
        )));
        output.print(&made)
    }
}

impl Display for Made {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for image in &self.images {
            rows.extend(
                image.oci.clone().map(|path| [path, image.digest.to_string(), String::new()]),
            );
            rows.extend(
                image
                    .sif
                    .as_ref()
                    .map(|sif| [sif.path.clone(), sif.digest.to_string(), size(sif.size)]),
            );
        }
        f.write_str(&table(rows))
    }
}
