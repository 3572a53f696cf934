//! Checks that an image can use a site's MPI and fabric, and so its fast network.

use std::collections::BTreeSet;

use bstr::{BStr, ByteSlice};

use super::finding::{Finding, Level};
use super::library_search::{Loader, Process};
use crate::base::diagnostic::quoted_list;
use crate::base::image_path::split;
use crate::base::target::Vendor;
use crate::image::Files;
use crate::recipe::spec::{Check, Site};

pub const COLLECTIVE_LIBRARIES: [&str; 2] = ["libnccl.so", "librccl.so"];
const MPI_LIBRARIES: [&str; 2] = ["libmpi.so.", "libmpich.so."];
/// The libraries of ROCm itself that Apptainer's `--rocm` binds from the host, up to version 1.3.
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

pub struct SiteChecker<'a> {
    pub files: &'a Files,
    pub loader: &'a Loader<'a>,
    pub site: &'a Site,
}

impl SiteChecker<'_> {
    /// Runs the checks that concern the image as a whole.
    pub fn check_image(&self) -> Vec<Finding> {
        let findings = [
            self.check_glibc(),
            self.check_mpi(),
            self.check_network_plugin(),
            self.check_rocm_flag(),
        ];
        findings.into_iter().flatten().collect()
    }

    /// Finds the objects from index `first` on whose RPATH bypasses a library of the host.
    pub fn check_rpaths(&self, process: &Process, first: usize, level: Level) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (index, object) in process.objects().enumerate().skip(first) {
            let linkage = object.linkage();
            // The host's MPI replaces the image's, so what the image's would load does not matter.
            if linkage.soname.as_ref().is_some_and(|name| self.is_host_library(name)) {
                continue;
            }
            for name in linkage.needed.iter().filter(|name| self.is_host_library(name)) {
                let Some(own) = self.loader.find_by_rpath(process, index, name) else { continue };
                findings.push(Finding::new(
                    self.files,
                    level,
                    Check::HostLibrary,
                    object.path.as_bstr(),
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

    fn is_host_library(&self, name: &[u8]) -> bool {
        self.site.host_libraries().any(|library| library.as_bytes() == name)
    }

    fn error(&self, check: Check, path: &BStr, message: String, remedy: &str) -> Finding {
        Finding::new(self.files, Level::Error, check, path, message, remedy)
    }

    fn check_glibc(&self) -> Option<Finding> {
        let in_image = self.loader.glibc_minor()?;
        let on_host = self.site.glibc()?;
        if in_image >= on_host {
            return None;
        }
        // An older glibc does no harm if no library of the host would be bound.
        let replaced: Vec<_> = self.site.host_libraries().map(String::as_str).collect();
        if self.site.libraries.is_empty() && self.files.find_by_name_prefix(&replaced).is_none() {
            return None;
        }
        let libc = self.loader.find(b"libc.so.6")?;
        Some(self.error(
            Check::HostGlibc,
            libc.path.as_bstr(),
            format!(
                "is glibc 2.{in_image}, and {}'s libraries are built on 2.{on_host}",
                self.site.name
            ),
            "use a newer base",
        ))
    }

    fn check_mpi(&self) -> Option<Finding> {
        let wanted = self.site.mpi.libraries.first()?;
        let installed = self.files.find_by_name_prefix(&MPI_LIBRARIES)?;
        if self.files.find_by_name_prefix(&[wanted]).is_some() {
            return None;
        }
        Some(self.error(
            Check::HostMpi,
            installed.as_bstr(),
            format!("is not `{wanted}`, so {}'s MPI cannot stand in for it", self.site.name),
            "build against an MPI of that name, such as the `mpich` layer's",
        ))
    }

    fn check_network_plugin(&self) -> Option<Finding> {
        let name = self.site.fabric.plugin.as_deref()?;
        if self.is_host_library(name.as_bytes()) {
            return None;
        }
        let collectives = self.files.find_by_name_prefix(&COLLECTIVE_LIBRARIES)?;
        let Some(plugin) = self.loader.find(name.as_bytes()) else {
            let remedy = match self.files.find_by_name_prefix(&[name]) {
                Some(path) => format!("it lies in `/{}`: add that to `ld.so.conf`", split(&path).0),
                None => "add a layer that builds it, such as `aws-ofi-nccl`".into(),
            };
            let message = format!("will not find `{name}`, and would fall back to sockets");
            return Some(self.error(Check::NetworkPlugin, collectives.as_bstr(), message, &remedy));
        };
        // The plugin is opened by a process that has loaded the GPU's runtime already.
        let mut process = Process::default();
        if let Some(object) = self.loader.open(&collectives) {
            self.loader.load(&mut process, object, |_| None);
        }
        let missing_before = process.missing.len();
        self.loader.load(&mut process, plugin.clone(), |_| None);
        let missing: Vec<_> = process.missing[missing_before..]
            .iter()
            .map(|library| &library.name)
            .filter(|name| !self.is_host_library(name))
            .collect();
        if missing.is_empty() {
            return None;
        }
        Some(self.error(
            Check::NetworkPlugin,
            plugin.path.as_bstr(),
            format!("cannot load without {}, so sockets would be used", quoted_list(missing)),
            "install the packages that have them",
        ))
    }

    fn check_rocm_flag(&self) -> Option<Finding> {
        if self.site.target.as_ref()?.vendor() != Vendor::Rocm {
            return None;
        }
        let shadowed: BTreeSet<_> = self
            .files
            .binaries
            .values()
            .filter_map(|binary_info| binary_info.linkage.as_ref()?.soname.as_ref())
            .filter(|name| {
                BOUND_BY_ROCM_FLAG.iter().any(|bound| name.starts_with(bound.as_bytes()))
            })
            .collect();
        let first = shadowed.iter().find_map(|name| self.loader.find(name))?;
        Some(Finding::new(
            self.files,
            Level::Note,
            Check::RocmFlag,
            first.path.as_bstr(),
            format!(
                "would lose to the host's under `--rocm`, up to Apptainer 1.3; at stake are {}",
                quoted_list(&shadowed)
            ),
            "leave `--rocm` out, as `imgbuild run` does",
        ))
    }
}
