use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::Terminal;
use super::arguments::BuildArguments;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::ops::build::Options;
use crate::ops::resolve::LockedVariant;

#[derive(Args)]
pub struct Shell {
    #[command(flatten)]
    spec: BuildArguments,
    /// The layer, or `spec` for the spec's own; leave it out for the finished image
    layer: Option<String>,
    /// Use the results of `make --resume`
    #[arg(long)]
    resume: bool,
    /// Run this instead of an interactive shell
    #[arg(last = true)]
    command: Vec<String>,
}

impl Shell {
    pub fn run(&self, terminal: &Terminal) -> Result<ExitCode> {
        let status = self.spec.open(terminal, |invocation, mut resolved| {
            resolved.save(invocation.context)?;
            let variant = self.choose(resolved.variants.as_mut_slice())?;
            self.spec
                .build(
                    invocation,
                    std::slice::from_ref(variant),
                    Options { resumes: self.resume, skips_check: true, ..Options::default() },
                )?
                .shell(self.layer.as_deref(), &self.command)
        })?;
        Ok(ExitCode::from(u8::try_from(status)?))
    }

    /// The one variant that is meant. Its layer gets an empty script if it has none, so that there is
    /// a step which sees the layer's packages.
    fn choose<'a>(&self, variants: &'a mut [LockedVariant]) -> Result<&'a LockedVariant> {
        let targets = quoted_list(variants.iter().filter_map(|it| it.variant.target.as_ref()));
        ensure!(
            variants.len() == 1,
            Diagnostic::bad_input("the spec has several variants")
                .hint(format!("choose with `--gpu`: {targets}"))
        );
        let locked = &mut variants[0];
        if let Some(name) = &self.layer {
            let layers = &mut locked.variant.layers;
            let Some(layer) = layers.iter_mut().find(|layer| layer.name == *name) else {
                bail!(Diagnostic::unknown(
                    "layer of this spec",
                    name,
                    layers.iter().map(|it| &it.name)
                ));
            };
            layer.script.get_or_insert_default();
        }
        Ok(locked)
    }
}
