//! `[when.…]` tables, whose keys apply only to some GPU targets.

use std::collections::BTreeMap;

use super::Recipe;
use super::merge::Merge;
use crate::base::diagnostic::Diagnostic;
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
        let mut recipe = Self { when: BTreeMap::new(), ..self.clone() };
        for (_, keys) in matching {
            recipe.merge_from(keys.clone());
        }
        Ok(recipe)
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
