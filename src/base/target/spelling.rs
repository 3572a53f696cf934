//! Turns any spelling of a target, or a GPU's product name, into the canonical one.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::{AMD, AMD_FEATURES, Target};
use crate::base::diagnostic::Diagnostic;

/// People know their card by its product name.
const PRODUCTS: &[(&str, &str)] = &[
    ("mi100", "gfx908"),
    ("mi210", "gfx90a"),
    ("mi250", "gfx90a"),
    ("mi250x", "gfx90a"),
    ("mi300a", "gfx942"),
    ("mi300x", "gfx942"),
    ("v100", "sm_70"),
    ("t4", "sm_75"),
    ("a100", "sm_80"),
    ("a40", "sm_86"),
    ("l40", "sm_89"),
    ("h100", "sm_90"),
    ("h200", "sm_90"),
    ("b200", "sm_100"),
];

impl FromStr for Target {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let lower = text.trim().to_lowercase();
        let mut parts = lower.split(':');
        let processor = canonical_processor(parts.next().unwrap_or_default())
            .ok_or_else(|| Diagnostic::unknown("GPU target", text, Self::processors()))?;

        let mut features = BTreeMap::new();
        for feature in parts {
            if !AMD.contains(&processor) {
                return Err(Diagnostic::bad_input(format!("`{processor}` has no `:{feature}`"))
                    .hint("only AMD targets take features"));
            }
            if !AMD_FEATURES.contains(&feature) {
                return Err(Diagnostic::unknown("target feature", feature, AMD_FEATURES));
            }
            let name = feature.trim_end_matches(['+', '-']);
            if features.insert(name, feature).is_some() {
                return Err(Diagnostic::bad_input(format!("`{text}` sets `{name}` twice"))
                    .hint("leave a feature out to serve both of its settings"));
            }
        }
        let parts: Vec<_> = [processor].into_iter().chain(features.into_values()).collect();
        Ok(Self(parts.join(":")))
    }
}

fn canonical_processor(spelling: &str) -> Option<&'static str> {
    if let Some((_, processor)) = PRODUCTS.iter().find(|(product, _)| *product == spelling) {
        return Some(processor);
    }
    let capability = spelling.trim_start_matches("sm").trim_start_matches(['_', '-']);
    let nvidia = format!("sm_{}", capability.replace('.', ""));
    Target::processors().find(|&known| known == spelling || known == nvidia)
}
