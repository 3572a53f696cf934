use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::image::parse_targets;
use crate::base::diagnostic::quoted_list;
use crate::base::event::{Event, Observer};
use crate::ops::init::{self, Choice, NewSpec, Start};

#[derive(Args)]
pub struct Init {
    /// What to call the spec [default: the folder's name]
    name: Option<String>,
    /// Start from this spec of the catalogue or the project
    #[arg(long, value_name = "SPEC")]
    extends: Option<String>,
    /// Start from this layer or prebuilt image
    #[arg(long, conflicts_with = "extends")]
    base: Option<String>,
    /// Build for this GPU target; may be repeated
    #[arg(long = "gpu", value_name = "TARGET", value_delimiter = ',')]
    gpus: Vec<String>,
    /// Take this file of pip's requirements, and look for no other; may be repeated
    #[arg(short, long, value_name = "FILE")]
    requirements: Vec<String>,
    /// Take this conda environment file, and look for no other
    #[arg(long, value_name = "FILE")]
    environment: Option<String>,
    /// Install this extra of the project; may be repeated
    #[arg(long = "extra", value_name = "NAME", value_delimiter = ',')]
    extras: Vec<String>,
    /// Install this dependency group of the project; may be repeated
    #[arg(long = "group", value_name = "NAME", value_delimiter = ',')]
    groups: Vec<String>,
    /// Write no spec, and copy this layer of the catalogue into the project, to be changed there
    #[arg(long, conflicts_with_all = ["name", "extends", "base", "gpus", "requirements", "environment", "extras", "groups"])]
    layer: Option<String>,
    /// Likewise for a site's profile
    #[arg(long, conflicts_with_all = ["name", "extends", "base", "gpus", "requirements", "environment", "extras", "groups", "layer"])]
    site: Option<String>,
}

#[derive(Serialize)]
struct Written {
    files: Vec<PathBuf>,
}

impl Init {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        if let Some(layer) = &self.layer {
            return terminal.output.print(&Written { files: init::copy_layer(layer)? });
        }
        if let Some(site) = &self.site {
            return terminal.output.print(&Written { files: init::copy_site(site)? });
        }
        let start = match (&self.extends, &self.base) {
            (Some(spec), _) => Start::Spec(spec),
            (_, base) => Start::Base(base.as_deref()),
        };
        let choice = Choice {
            requirements: &self.requirements,
            environment: self.environment.as_deref(),
            extras: &self.extras,
            groups: &self.groups,
        };
        let NewSpec { name, files, found } =
            init::write_spec(self.name.as_deref(), &start, &parse_targets(&self.gpus)?, &choice)?;
        terminal.output.print(&Written { files })?;
        let note = |text: &str| terminal.progress.notify(Event::Note(text));
        if !found.took.is_empty() {
            note(&format!("Took {}", quoted_list(&found.took)));
        }
        if found.is_blank {
            let warning = "found no `pyproject.toml`, `setup.py`, requirements or environment file that lists anything, so the spec has no packages";
            terminal.progress.notify(Event::Warning(warning));
        }
        if found.is_project {
            note("This folder goes into the image, less what git ignores");
        }
        if !found.left.is_empty() {
            note(&format!(
                "Left out, each with the flag of `init` that takes it:\n  {}",
                found.left.join("\n  ")
            ));
        }
        note(&format!("Next, run `imgbuild make {name}`"));
        Ok(())
    }
}

impl Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.iter().try_for_each(|path| writeln!(f, "{}", path.display()))
    }
}
