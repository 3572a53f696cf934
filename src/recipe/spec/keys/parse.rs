//! Parses a spec or a layer, and refuses the keys that do not belong in that kind of file.

use super::Recipe;
use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::spanned::{File, Text};

impl Recipe {
    pub fn parse_spec(file: &File) -> Result<Self, Diagnostic> {
        let recipe: Self = file.parse()?;
        recipe.check_conditions()?;
        let overrides = recipe.self_and_conditional().flat_map(|keys| keys.overrides.values());
        for keys in overrides {
            keys.check_layer()?;
        }
        Ok(recipe)
    }

    pub fn parse_layer(file: &File) -> Result<Self, Diagnostic> {
        let recipe: Self = file.parse()?;
        recipe.check_layer()?;
        Ok(recipe)
    }

    /// The keys that no layer may have, each with its first value.
    pub(in crate::recipe::spec) fn spec_only_keys(&self) -> [(&'static str, Option<&Text>); 8] {
        [
            ("base", self.base.as_ref()),
            ("extends", self.extends.as_ref()),
            ("gpus", self.gpus.first()),
            ("layers", self.layers.first()),
            ("override", self.overrides.keys().next()),
            ("project", self.project.as_ref()),
            ("site", self.site.as_ref()),
            ("without", self.without.first()),
        ]
    }

    fn check_layer(&self) -> Result<(), Diagnostic> {
        for keys in self.self_and_conditional() {
            if let Some((key, misplaced)) =
                keys.spec_only_keys().into_iter().find_map(|(key, value)| Some((key, value?)))
            {
                return Err(misplaced
                    .error(format!("`{key}` belongs in a spec, and this is a layer"))
                    .hint("a layer lists the layers beneath it in `needs`"));
            }
        }
        self.check_conditions()
    }
}
