use std::fmt::{self, Display};

use anyhow::{Context, Result};
use serde::Serialize;

use super::output::{Output, table};
use crate::project::{LAYERS, Project, SITES, SPECS};
use crate::spec::{Location, Recipe};

#[derive(Serialize)]
struct Listing {
    specs: Vec<Item>,
    layers: Vec<Item>,
    sites: Vec<Item>,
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
    output.print(&Listing { specs: items(SPECS)?, layers: items(LAYERS)?, sites: items(SITES)? })
}

fn item(project: &Project, folder: &str, name: String) -> Item {
    let is_embedded = matches!(project.locate(folder, &name), Some(Location::Catalogue(_)));
    let read = || {
        if folder == SITES {
            let site = project.site(&name)?;
            return anyhow::Ok((site.description, vec![site.target.to_string()]));
        }
        let recipe =
            Recipe::parse_spec(&project.recipe(folder, &name)?.context("it is not a file")?)?;
        let description = recipe.description.map(|text| text.value).unwrap_or_default();
        Ok((description, recipe.gpus.into_iter().map(|gpu| gpu.value).collect()))
    };
    let item = match read() {
        Ok((description, gpus)) => Item { description, gpus, ..Item::default() },
        Err(error) => Item { error: Some(format!("{error:#}")), ..Item::default() },
    };
    Item { name, from: if is_embedded { "catalogue" } else { "project" }, ..item }
}

impl Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for (kind, items) in [("SPEC", &self.specs), ("LAYER", &self.layers), ("SITE", &self.sites)]
        {
            rows.push([kind, "FROM", "TARGETS", "DESCRIPTION"].map(String::from));
            rows.extend(items.iter().map(|item| {
                let about = item
                    .error
                    .as_ref()
                    .map_or(item.description.clone(), |error| format!("error: {error}"));
                [item.name.clone(), item.from.into(), item.gpus.join(" "), about]
            }));
            rows.push(Default::default());
        }
        rows.pop();
        f.write_str(&table(rows))
    }
}
