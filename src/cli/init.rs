use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::image::parse_targets;
use crate::event::{Event, Observer};
use crate::starter::{self, Start};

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
    /// Write no spec, and copy this layer of the catalogue into the project, to be changed there
    #[arg(long, conflicts_with_all = ["name", "extends", "base", "gpus"])]
    layer: Option<String>,
    /// Likewise for a site's profile
    #[arg(long, conflicts_with_all = ["name", "extends", "base", "gpus", "layer"])]
    site: Option<String>,
}

#[derive(Serialize)]
struct Written {
    files: Vec<PathBuf>,
}

impl Init {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        if let Some(layer) = &self.layer {
            return terminal.output.print(&Written { files: starter::copy_layer(layer)? });
        }
        if let Some(site) = &self.site {
            return terminal.output.print(&Written { files: starter::copy_site(site)? });
        }
        let start = match (&self.extends, &self.base) {
            (Some(spec), _) => Start::Spec(spec),
            (_, base) => Start::Base(base.as_deref()),
        };
        let (name, files) =
            starter::write_spec(self.name.as_deref(), &start, &parse_targets(&self.gpus)?)?;
        terminal.output.print(&Written { files })?;
        terminal.progress.notify(Event::Note(&format!("Edit it, and run `imgbuild make {name}`")));
        Ok(())
    }
}

impl Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.iter().try_for_each(|path| writeln!(f, "{}", path.display()))
    }
}
