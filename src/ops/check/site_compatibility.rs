//! Whether an image can take a site's MPI and fabric, and so use its network.

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use super::loader::{Loader, Process};
use crate::base::diagnostic::quoted_list;
use crate::base::image_path::split;
use crate::base::target::Vendor;
use crate::image::Files;
use crate::recipe::spec::{Check, Site};

pub const COLLECTIVES: [&str; 2] = ["libnccl.so", "librccl.so"];
const MPIS: [&str; 2] = ["libmpi.so.", "libmpich.so."];
/// Of what Apptainer's `--rocm` binds up to version 1.3, the parts of ROCm itself.
const BOUND_BY_ROCM_FLAG: [&str; 9] = [
    "libMIOpen.so",
    "libamd_comgr.so",
    "libhipblas.so",
    "libhiprand.so",
    "libhsa-runtime64.so",
    "librccl.so",
    "librocblas.so",
    "librocfft.so",
    "librocrand.so",
];

pub struct Judge<'a> {
    pub subject: &'a Files,
    pub loader: &'a Loader<'a>,
    pub site: &'a Site,
}

impl Judge<'_> {
    pub fn whole_image(&self) -> impl Iterator<Item = Finding> + use<> {
        [self.glibc(), self.mpi(), self.plugin(), self.rocm_flag()].into_iter().flatten()
    }

    /// The objects from position `first` on whose RPATH leads past a library of the host's.
    pub fn bypasses(&self, process: &Process, first: usize, level: Level) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (position, (object, _)) in process.objects.iter().enumerate().skip(first) {
            let linkage = object.linkage();
            // The image's MPI goes away, with all that it would have loaded.
            if linkage.soname.as_ref().is_some_and(|name| self.is_hosts(name)) {
                continue;
            }
            for name in linkage.needed.iter().filter(|name| self.is_hosts(name)) {
                let Some(own) = self.loader.by_rpath(process, position, name) else { continue };
                let finding =
                    self.subject.finding(level, Check::HostLibrary, object.path.as_bstr());
                findings.push(finding.says(
                    format!(
                        "finds `/{}` through an RPATH, so {}'s `{name}` cannot stand in for it",
                        own.path, self.site.name
                    ),
                    "move that library to a folder of `ld.so.conf`, or link with `-Wl,--enable-new-dtags`",
                ));
            }
        }
        findings
    }

    fn is_hosts(&self, name: &BString) -> bool {
        self.site.host_libraries().any(|it| it == name)
    }

    fn error(&self, check: Check, path: &BStr) -> Finding {
        self.subject.finding(Level::Error, check, path)
    }

    fn glibc(&self) -> Option<Finding> {
        let (own, hosts) = self.loader.glibc().zip(self.site.glibc()).filter(|(a, b)| a < b)?;
        let replaced = Vec::from_iter(self.site.host_libraries().map(String::as_str));
        if self.site.libraries.is_empty() {
            self.subject.find_named(&replaced)?;
        }
        Some(self.error(Check::HostGlibc, self.loader.find(b"libc.so.6")?.path.as_bstr()).says(
            format!("is glibc 2.{own}, and {}'s libraries are built on 2.{hosts}", self.site.name),
            "use a newer base",
        ))
    }

    fn mpi(&self) -> Option<Finding> {
        let wanted = self.site.mpi.libraries.first()?;
        let other = self.subject.find_named(&MPIS)?;
        self.subject.find_named(&[wanted]).is_none().then(|| {
            self.error(Check::HostMpi, other.as_bstr()).says(
                format!("is not `{wanted}`, so {}'s MPI cannot stand in for it", self.site.name),
                "build against an MPI of that name, such as the `mpich` layer's",
            )
        })
    }

    fn plugin(&self) -> Option<Finding> {
        let name = self.site.fabric.plugin.as_deref().filter(|it| !self.is_hosts(&(*it).into()))?;
        let user = self.subject.find_named(&COLLECTIVES)?;
        let Some(plugin) = self.loader.find(name.as_bytes()) else {
            let remedy = match self.subject.find_named(&[name]) {
                Some(path) => format!("it lies in `/{}`: add that to `ld.so.conf`", split(&path).0),
                None => "add a layer that builds it, such as `aws-ofi-nccl`".into(),
            };
            let message = format!("will not find `{name}`, and would fall back to sockets");
            return Some(self.error(Check::NetworkPlugin, user.as_bstr()).says(message, remedy));
        };
        // It is opened by a process that has the GPU's runtime already.
        let mut process = Process::default();
        self.loader
            .open(&user)
            .into_iter()
            .for_each(|it| self.loader.load(&mut process, it, |_| None));
        let known = process.missing.len();
        self.loader.load(&mut process, plugin.clone(), |_| None);
        let missing = process.missing[known..].iter().map(|(_, name)| name);
        let missing = quoted_list(missing.filter(|name| !self.is_hosts(name)));
        (!missing.is_empty()).then(|| {
            self.error(Check::NetworkPlugin, plugin.path.as_bstr()).says(
                format!("cannot load without {missing}, so sockets would be used"),
                "install the packages that have them",
            )
        })
    }

    fn rocm_flag(&self) -> Option<Finding> {
        self.site.target.as_ref().filter(|it| it.vendor() == Vendor::Rocm)?;
        let sonames =
            self.subject.binaries.values().filter_map(|it| it.linkage.as_ref()?.soname.as_ref());
        let is_bound =
            |name: &&BString| BOUND_BY_ROCM_FLAG.iter().any(|it| name.starts_with(it.as_bytes()));
        let shadowed: std::collections::BTreeSet<_> = sonames.filter(is_bound).collect();
        let first = shadowed.iter().find_map(|name| self.loader.find(name))?;
        Some(self.subject.finding(Level::Note, Check::RocmFlag, first.path.as_bstr()).says(
            format!(
                "would lose to the host's under `--rocm`, up to Apptainer 1.3; at stake are {}",
                quoted_list(&shadowed)
            ),
            "leave `--rocm` out, as `imgbuild run` does",
        ))
    }
}
