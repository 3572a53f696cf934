//! Refuses a job now that would fail after hours in the queue.

use anyhow::{Result, ensure};

use super::BatchJob;
use crate::base::diagnostic::Diagnostic;
use crate::ops::check::{self, Destination};
use crate::ops::launch::LaunchRequest;
use crate::ops::launch::host_libraries::HostLibraries;
use crate::recipe::spec::{Check, Runtime};

impl BatchJob<'_> {
    /// Refuses now what would fail after hours in the queue.
    pub fn check(&self) -> Result<()> {
        let LaunchRequest { site, gpu, runtime, .. } = self.request;
        if !matches!(runtime, Runtime::PodmanHpc | Runtime::Pyxis) {
            HostLibraries::check_present(self.image, site)?;
        }
        let built_for = self.image.files.target.as_ref();
        let device = gpu.as_ref().or(site.target.as_ref());
        // With `HSA_OVERRIDE_GFX_VERSION`, the device runs the code of the image's own target.
        let target = match (built_for, device) {
            (Some(target), Some(device)) if target.gfx_override_for(device).is_some() => built_for,
            _ => device,
        };
        let report = self.image.check(Destination { target, site: Some(site) })?;
        let uses_network = self.nodes.get() > 1;
        let errors = check::describe(
            report.errors().filter(|error| uses_network || error.check != Check::NetworkPlugin),
        );
        ensure!(
            errors.is_empty(),
            Diagnostic::failure(format!(
                "`{}` would not run at `{}`",
                self.image.name(),
                site.name
            ))
            .quote(&errors)
            .hint("`--no-check` writes the script all the same")
        );
        Ok(())
    }
}
