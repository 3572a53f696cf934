//! Refuses packages that work only with the GPUs of a vendor other than the target's.

use anyhow::{Result, bail};

use crate::base::diagnostic::Diagnostic;
use crate::ops::resolve::requirements;
use crate::recipe::lock::{Lock, Package};
use crate::recipe::spec::{Ecosystem, Variant};

pub fn check_packages(variant: &Variant, lock: &Lock) -> Result<()> {
    let Some(target) = &variant.target else { return Ok(()) };
    for ecosystem in [Ecosystem::Conda, Ecosystem::Pypi] {
        let refused: Vec<_> = lock
            .resolutions(ecosystem)
            .iter()
            .flat_map(|resolution| resolution.installs.values().flatten())
            .filter(|package| variant.gpu_rules.refuses(ecosystem, &package.name))
            .collect();
        let requirement_for = |package: &Package| {
            requirements(variant, ecosystem)
                .map(|(_, requirement)| requirement)
                .find(|requirement| ecosystem.package_name(requirement) == package.name)
        };
        // A package that a layer names is reported first, since the error can point at its line.
        let named = refused.iter().find(|package| requirement_for(package).is_some());
        let Some(package) = named.or(refused.first()) else { continue };
        let name = &package.name;
        let error = Diagnostic::bad_input(format!(
            "`{name}` works only with another vendor's GPUs, and not on {target}"
        ));
        let remedy = |name: &str| {
            format!(
                "add `when.{}.without = [\"{}:{name}\"]` to the spec",
                target.vendor().name(),
                ecosystem.name()
            )
        };
        let error = match requirement_for(package) {
            Some(requirement) => {
                error.at(&requirement.place()).hint(format!("to leave it out, {}", remedy(name)))
            }
            None => error.hint(format!(
                "another package requires it; to leave that one out, {}",
                remedy("NAME")
            )),
        };
        bail!(error);
    }
    Ok(())
}
