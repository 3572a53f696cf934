//! `completions`, `man` and `schema`, which are generated from the definitions of the commands and keys.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use clap_complete::Shell;

use super::output::Output;
use crate::recipe::spec::json_schema;

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

#[derive(Args)]
pub struct Man {
    /// Where to write them, such as `~/.local/share/man/man1`
    folder: PathBuf,
}

#[derive(Args)]
pub struct Schema {
    file: Kind,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Spec,
    Layer,
    Site,
}

impl Completions {
    pub fn run(&self, mut commands: clap::Command, output: &Output) -> Result<()> {
        let name = commands.get_name().to_owned();
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut commands, name, &mut script);
        output.print_verbatim(&String::from_utf8(script)?)
    }
}

impl Man {
    pub fn run(&self, commands: clap::Command) -> Result<()> {
        fs_err::create_dir_all(&self.folder)?;
        clap_mangen::generate_to(commands, &self.folder)
            .with_context(|| format!("cannot write in `{}`", self.folder.display()))
    }
}

impl Schema {
    pub fn run(&self) -> Result<()> {
        let schema = match self.file {
            Kind::Spec => json_schema::spec_schema(),
            Kind::Layer => json_schema::layer_schema(),
            Kind::Site => json_schema::site_schema(),
        };
        Output { json: true }.print(&schema.to_value())
    }
}
