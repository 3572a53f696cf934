use std::fmt::{self, Display};

use anyhow::{Context, Result};
use serde::Serialize;

use super::output::{Output, table};
use crate::recipe::spec::{Location, Recipe};
use crate::system::project::{LAYERS, Project, SITES, SPECS};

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
    /// How far it has been built and tested, in its author's words.
    status: Option<String>,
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
            return anyhow::Ok(Item {
                description: site.description,
                gpus: site.target.iter().map(ToString::to_string).collect(),
                status: site.date.map(|date| format!("as of {date}")),
                ..Item::default()
            });
        }
        let recipe =
            Recipe::parse_spec(&project.recipe(folder, &name)?.context("it is not a file")?)?;
        Ok(Item {
            description: recipe.description.map(|text| text.value).unwrap_or_default(),
            gpus: recipe.gpus.into_iter().map(|gpu| gpu.value).collect(),
            status: recipe.status.map(|text| text.value),
            ..Item::default()
        })
    };
    let item = read()
        .unwrap_or_else(|error| Item { error: Some(format!("{error:#}")), ..Item::default() });
    Item { name, from: if is_embedded { "catalogue" } else { "project" }, ..item }
}

impl Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for (kind, items) in [("SPEC", &self.specs), ("LAYER", &self.layers), ("SITE", &self.sites)]
        {
            rows.push([kind, "FROM", "TARGETS", "DESCRIPTION"].map(String::from));
            for item in items {
                let about = item
                    .error
                    .as_ref()
                    .map_or(item.description.clone(), |error| format!("error: {error}"));
                rows.push([item.name.clone(), item.from.into(), item.gpus.join(" "), about]);
                rows.extend(
                    item.status.iter().map(|it| ["", "", "", &format!("({it})")].map(String::from)),
                );
            }
            rows.push(Default::default());
        }
        rows.pop();
        f.write_str(&table(rows))
    }
}
