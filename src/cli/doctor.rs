use std::fmt::{self, Display};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::file_name;
use super::image::site_or_setting;
use super::output::table;
use crate::ops::doctor::{self, Symptom};
use crate::ops::init;
use crate::system::config::Config;
use crate::system::project::SITES;

#[derive(Args)]
pub struct Doctor {
    /// Also look for this site's runtime and libraries [default: the `site` setting]
    #[arg(long)]
    site: Option<String>,
    /// Write a profile of this machine, as `specs/sites/NAME.toml`
    #[arg(long, value_name = "NAME", value_parser = file_name, conflicts_with = "site")]
    write_site: Option<String>,
}

#[derive(Serialize)]
struct Examined {
    symptoms: Vec<Symptom>,
    written: Option<String>,
}

impl Doctor {
    pub fn run(&self, terminal: &Terminal) -> Result<ExitCode> {
        let written = self.write_site.as_ref().map(|name| format!("{SITES}/{name}.toml"));
        if let Some(path) = &written {
            init::write_all([(path.into(), doctor::profile()?.into())].into())?;
        }
        let site =
            site_or_setting(self.site.as_deref().or(written.as_deref()))?.unwrap_or_default();
        let symptoms = doctor::examine(&Config::load()?, &site);
        let can_build = symptoms.iter().all(|it| !it.is_essential || it.remedy.is_none());
        terminal.output.print(&Examined { symptoms, written })?;
        Ok(if can_build { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Display for Examined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.symptoms.iter().flat_map(|Symptom { name, found, remedy, .. }| {
            let verdict = if remedy.is_some() { "lacks" } else { "ok" };
            let remedy =
                remedy.iter().map(|it| [String::new(), String::new(), format!("remedy: {it}")]);
            [[verdict.into(), name.clone(), found.clone()]].into_iter().chain(remedy)
        });
        f.write_str(&table(rows))?;
        self.written.iter().try_for_each(|path| writeln!(f, "Wrote {path}"))
    }
}
