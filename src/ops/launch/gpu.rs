//! Which GPU a container gets, and whether its image can run there.

use anyhow::{Result, ensure};

use super::{Container, Request, Runnable};
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::event::Event;
use crate::base::target::{Target, Vendor};
use crate::ops::check::{self, Destination};
use crate::recipe::spec::Check;
use crate::system::{gpus, host};

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
const ROCR_VISIBLE: &str = "ROCR_VISIBLE_DEVICES";
const VISIBLE: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", ROCR_VISIBLE, "ZE_AFFINITY_MASK"];

pub struct Gpus {
    /// Each that this machine has.
    found: Vec<Target>,
    /// The one that is named, or else the kinds that are found, or else the site's.
    pub kinds: Vec<Target>,
}

impl Gpus {
    pub fn find(request: &Request) -> Self {
        let found = gpus::devices();
        let mut kinds = request.gpu.clone().map_or(found.clone(), |named| vec![named]);
        if kinds.is_empty() {
            kinds.extend(request.site.target.clone());
        }
        kinds.dedup();
        Self { found, kinds }
    }
}

impl Container {
    /// Returns how many GPUs this task can see, if that is known.
    pub fn choose_gpu(
        &mut self,
        image: &Runnable,
        request: &Request,
        Gpus { found, kinds: devices }: &Gpus,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Option<usize>> {
        self.vendor = devices.first().map(Target::vendor);
        if let Some(target) = image.files.target.as_ref().filter(|_| !devices.is_empty()) {
            self.vendor = self
                .fit(image, target, devices, request, tell)?
                .map(Target::vendor)
                .or(self.vendor);
        }

        // Slurm may name the task's GPU in all three. HIP applies them one after another, and finds none.
        if self.vendor == Some(Vendor::Rocm) && host::variable(ROCR_VISIBLE).is_some() {
            let repeats = ["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"].into_iter();
            let repeats =
                repeats.filter(|name| host::variable(name) == host::variable(ROCR_VISIBLE));
            self.env.hidden.extend(repeats.map(String::from));
        }
        let value =
            |name: &&str| self.env.set.get(*name).cloned().or_else(|| host::text_variable(name));
        let listed = VISIBLE.iter().filter_map(value).map(|list| list.split(',').count()).min();
        // The kernel lists a card of Intel's once, and programs see each of its tiles.
        let counted = found
            .iter()
            .filter(|it| Some(it.vendor()) == self.vendor && it.vendor() != Vendor::Xpu);
        Ok(listed.or(Some(counted.count()).filter(|&it| it > 0)).or(request.site.gpus_per_node))
    }

    fn fit<'a>(
        &mut self,
        image: &Runnable,
        target: &Target,
        devices: &'a [Target],
        request: &Request,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Option<&'a Target>> {
        if let Some(device) = devices.iter().find(|it| target.fit_on(it).is_some()) {
            return Ok(Some(device));
        }
        if let Some((device, version)) =
            devices.iter().find_map(|it| Some((it, target.override_for(it)?)))
        {
            self.env.suggest(OVERRIDE, version);
            let version = self.env.set.get(OVERRIDE).map_or("", String::as_str);
            tell(Event::Note(&format!(
                "Running code for {target} on {device}, with {OVERRIDE}={version}"
            )));
            return Ok(Some(device));
        }
        // Its label is not all: a vendor's wheels serve many GPUs, and PTX serves later ones.
        let device =
            devices.iter().find(|it| it.vendor() == target.vendor()).unwrap_or(&devices[0]);
        if !request.skips_check {
            let report = image.check(Destination { target: Some(device), site: None })?;
            let faults = report
                .errors()
                .filter(|it| matches!(it.check, Check::GpuCode | Check::KernelFiles));
            let faults = check::describe(faults);
            ensure!(
                faults.is_empty(),
                Diagnostic::failure(format!(
                    "`{}` is for {target}, and cannot run on {}",
                    image.name(),
                    quoted_list(devices)
                ))
                .quote(&faults)
                .hint(format!(
                    "make or pull it with `--gpu {device}`; `--no-check` starts it as it is"
                ))
            );
        }
        Ok(Some(device))
    }
}
