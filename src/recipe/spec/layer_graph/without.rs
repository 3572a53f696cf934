//! `without`: which layers may be left out of a spec.

use anyhow::{Result, bail};

use super::Graph;
use crate::recipe::spec::keys::Recipe;
use crate::recipe::spec::layer::Layer;
use crate::recipe::spec::spanned::Text;

impl Graph<'_> {
    /// `without` may name a layer that solving would have added, and that no other layer needs.
    pub(super) fn record_excluded_automatic_layers(&mut self) -> Result<()> {
        if self.layers.values().any(Layer::installs_python_packages) {
            for name in self.without.iter().filter(|name| !name.contains([':', '/'])) {
                if self.finder.layer(name)?.is_some() {
                    self.usage.record_layer(name, &Recipe::default());
                }
            }
        }
        Ok(())
    }

    /// A layer that another layer needs can be left out only if a base image may provide its
    /// content.
    pub(super) fn check_can_leave_out(&self, name: &str, reference: &Text) -> Result<()> {
        match self.visiting.last() {
            Some(dependent) if !self.has_base_image => bail!(
                reference
                    .error(format!("`{name}` cannot be left out, because `{dependent}` needs it"))
                    .hint(format!("leave `{dependent}` out too, or add a layer that says `provides = [\"{name}\"]`"))
            ),
            _ => Ok(()),
        }
    }
}
