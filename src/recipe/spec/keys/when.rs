//! `[when.…]` tables, whose keys apply only to some GPU targets.

use std::collections::BTreeMap;

use super::Recipe;
use super::merge::Merge;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::target::{Target, Vendor};
use crate::recipe::spec::spanned::Text;

impl Recipe {
    pub(super) fn check_conditions(&self) -> Result<(), Diagnostic> {
        for (condition, keys) in &self.when {
            Condition::parse(condition)?;
            if let Some(misplaced) =
                keys.gpus.iter().chain(&keys.extends).chain(keys.when.keys()).next()
            {
                return Err(
                    misplaced.error("`gpus`, `extends` and `when` cannot stand under `when`")
                );
            }
        }
        Ok(())
    }

    /// These keys, and those under each `when`.
    pub fn self_and_conditional(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.when.values())
    }

    /// Merges the `when` tables that apply to `target`: the vendor's, then the processor's, then
    /// those with features.
    pub fn for_target(&self, target: Option<&Target>) -> Result<Self, Diagnostic> {
        let mut recipe = Self { when: BTreeMap::new(), ..self.clone() };
        for keys in self.tables_for(target)? {
            recipe.merge_from(keys.clone());
        }
        Ok(recipe)
    }

    /// Names the `layer` if it has a script for other targets, and says nothing about `target`.
    pub fn missing_script_warning(
        &self,
        layer: &str,
        target: Option<&Target>,
    ) -> Result<Option<String>, Diagnostic> {
        let with_script = self.when.iter().filter(|(_, keys)| keys.build.run.is_some());
        let conditions = quoted_list(with_script.map(|(condition, _)| condition));
        if conditions.is_empty() || !self.tables_for(target)?.is_empty() {
            return Ok(None);
        }
        let (target, remedy) = match target {
            Some(target) => (
                target.to_string(),
                format!("add `[when.{}]` to it, which may be empty", target.vendor().name()),
            ),
            None => ("an image with no GPU".into(), "list a target under `gpus`".into()),
        };
        Ok(Some(format!(
            "the layer `{layer}` has a script only for {conditions}, and so builds nothing for \
             {target}; {remedy}, or leave the layer out"
        )))
    }

    fn tables_for(&self, target: Option<&Target>) -> Result<Vec<&Self>, Diagnostic> {
        let mut matching = Vec::new();
        for (condition, keys) in &self.when {
            match (Condition::parse(condition)?, target) {
                (Condition::Vendor(vendor), Some(target)) if vendor == target.vendor() => {
                    matching.push((None, keys));
                }
                (Condition::Target(wanted), Some(target)) if wanted.covers(target) => {
                    matching.push((Some(wanted), keys));
                }
                _ => {}
            }
        }
        matching.sort_by(|(first, _), (second, _)| first.cmp(second));
        Ok(matching.into_iter().map(|(_, keys)| keys).collect())
    }
}

enum Condition {
    Vendor(Vendor),
    Target(Target),
}

impl Condition {
    pub(super) fn parse(text: &Text) -> Result<Self, Diagnostic> {
        if let Some(vendor) =
            Vendor::ALL.into_iter().find(|vendor| text.eq_ignore_ascii_case(vendor.name()))
        {
            return Ok(Self::Vendor(vendor));
        }
        text.parse().map(Self::Target).map_err(|_| {
            let known = Vendor::ALL.map(Vendor::name).into_iter().chain(Target::processors());
            Diagnostic::unknown("vendor or target", text, known).at(&text.place())
        })
    }
}
