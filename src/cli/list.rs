use std::fmt::{self, Display};

use anyhow::{Context, Result};
use serde::Serialize;

use super::output::{Output, table};
use crate::project::{LAYERS, Project, SPECS};
use crate::spec::{Location, Recipe};

#[derive(Serialize)]
struct Listing {
    specs: Vec<Item>,
    layers: Vec<Item>,
}

#[derive(Default, Serialize)]
struct Item {
    name: String,
    /// `project` or `catalogue`.
    from: &'static str,
    description: String,
    gpus: Vec<String>,
    /// Why its file cannot be read. One broken file must not hide the others.
    error: Option<String>,
}

pub fn run(output: &Output) -> Result<()> {
    let project = Project::current();
    let items = |folder| {
        anyhow::Ok(
            project.names(folder)?.into_iter().map(|it| item(&project, folder, it)).collect(),
        )
    };
    output.print(&Listing { specs: items(SPECS)?, layers: items(LAYERS)? })
}

fn item(project: &Project, folder: &str, name: String) -> Item {
    let is_embedded = matches!(project.locate(folder, &name), Some(Location::Catalogue(_)));
    let recipe = || {
        anyhow::Ok(Recipe::parse_spec(&project.file(folder, &name)?.context("it is not a file")?)?)
    };
    let item = match recipe() {
        Ok(recipe) => Item {
            description: recipe.description.map(|text| text.value).unwrap_or_default(),
            gpus: recipe.gpus.into_iter().map(|gpu| gpu.value).collect(),
            ..Item::default()
        },
        Err(error) => Item { error: Some(format!("{error:#}")), ..Item::default() },
    };
    Item { name, from: if is_embedded { "catalogue" } else { "project" }, ..item }
}

impl Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let about = |it: &Item| {
            it.error.as_ref().map_or(it.description.clone(), |error| format!("error: {error}"))
        };
        let specs = self
            .specs
            .iter()
            .map(|it| [it.name.clone(), it.from.into(), it.gpus.join(" "), about(it)]);
        let layers = self.layers.iter().map(|it| [it.name.clone(), it.from.into(), about(it)]);
        let specs = table(
            [["SPEC", "FROM", "TARGETS", "DESCRIPTION"].map(String::from)].into_iter().chain(specs),
        );
        write!(
            f,
            "{specs}\n{}",
            table([["LAYER", "FROM", "DESCRIPTION"].map(String::from)].into_iter().chain(layers))
        )
    }
}
