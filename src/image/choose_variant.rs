//! Chooses the variant of an image that fits a GPU.
//!
//! Variants are given by their targets, and `None` stands for an image that needs no GPU.

use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::target::Target;

/// How to choose among the variants in a registry, a layout or an archive.
pub enum Selector<'a> {
    /// The user or the spec named the target. An image for another GPU is refused.
    Target(&'a Target),
    /// If there are several variants, this function finds the GPUs to choose by.
    Detected(&'a dyn Fn() -> Vec<Target>),
    /// There must be just one variant.
    Only,
}

impl<'a> Selector<'a> {
    /// Selects `target`, or else the only image there is.
    pub fn exactly(target: Option<&'a Target>) -> Self {
        target.map_or(Self::Only, Self::Target)
    }

    /// Returns the position of the chosen variant.
    pub(super) fn choose(&self, variants: &[Option<Target>]) -> Result<usize, Diagnostic> {
        let devices = match self {
            Self::Target(target) => vec![(*target).clone()],
            Self::Detected(detect) if variants.len() > 1 => detect(),
            Self::Detected(_) | Self::Only => Vec::new(),
        };
        if devices.is_empty() && variants.len() == 1 {
            return Ok(0);
        }
        let must_be_native = matches!(self, Self::Target(_));
        devices
            .iter()
            .find_map(|device| best_fit(variants, device, must_be_native))
            .or_else(|| variants.iter().position(Option::is_none))
            .ok_or_else(|| self.no_match(variants, &devices))
    }

    fn no_match(&self, variants: &[Option<Target>], devices: &[Target]) -> Diagnostic {
        let problem = match (self, devices) {
            (Self::Only, _) => "it has several variants".into(),
            (_, []) => "it has several variants, and this machine has no GPU to choose by".into(),
            (Self::Target(_), _) => format!("it has no variant for {}", quoted_list(devices)),
            _ => format!("it has no variant for this machine's {}", quoted_list(devices)),
        };
        let flags = if matches!(self, Self::Only) { "`--gpu`" } else { "`--gpu` or `--site`" };
        let choices = quoted_list(variants.iter().flatten());
        Diagnostic::bad_input(problem).hint(format!("choose with {flags}: {choices}"))
    }
}

/// The position of the variant to start on `devices`. If none fits, a variant for the same vendor is
/// chosen, so that its check can say why it would not run.
pub fn choose_to_run(variants: &[Option<Target>], devices: &[Target]) -> Option<usize> {
    if variants.len() == 1 {
        return Some(0);
    }
    devices.iter().find_map(|device| {
        let has_same_vendor = |variant: &Option<Target>| {
            variant.as_ref().is_some_and(|target| target.vendor() == device.vendor())
        };
        best_fit(variants, device, false).or_else(|| variants.iter().rposition(has_same_vendor))
    })
}

fn best_fit(variants: &[Option<Target>], device: &Target, must_be_native: bool) -> Option<usize> {
    let ranked = variants.iter().enumerate().filter_map(|(position, variant)| {
        let rank @ (is_native, _) = variant.as_ref()?.rank_on(device)?;
        (is_native || !must_be_native).then_some((rank, position))
    });
    ranked.max().map(|(_, position)| position)
}
