//! A container's variables, and the folders that they point at.
//!
//! The host's variables reach it, since the scheduler and MPI speak through them. Those that would lead
//! a program to the host's own software do not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::ByteSlice;

use super::bind::text_of;
use super::{Bind, Container, Request, Runnable, ranks};
use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::split;
use crate::recipe::spec::Site;
use crate::storage::scratch;
use crate::system::host;

/// A `*` stands for any rest.
const OF_THE_HOST: &str = "
    PYTHONHOME PYTHONPATH PYTHONSTARTUP PYTHONUSERBASE VIRTUAL_ENV CONDA_* JUPYTER_PATH
    AR AS CC CPP CXX F77 F90 FC LD CUDACXX CUDAHOSTCXX HIPCXX MPICC MPICH_CC MPICH_CXX NVCC_*
    CFLAGS CPPFLAGS CXXFLAGS FFLAGS LDFLAGS GCC_EXEC_PREFIX COMPILER_PATH
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_PRELOAD LD_RUN_PATH CMAKE_PREFIX_PATH PKG_CONFIG_PATH
    CUDA_HOME CUDA_PATH HIP_PATH HIP_LIB_PATH ROCM_HOME ROCM_PATH CCL_ROOT
    BASH_ENV ENV BASH_FUNC_*";

/// Where compilers that work at run time keep their results, each with the name of its folder.
pub const CACHES: [(&str, &str); 9] = [
    ("AMD_COMGR_CACHE_DIR", "comgr"),
    ("CUDA_CACHE_PATH", "cuda"),
    ("MIOPEN_CUSTOM_CACHE_DIR", "miopen"),
    ("MIOPEN_USER_DB_PATH", "miopen"),
    ("PYTORCH_KERNEL_CACHE_PATH", "torch-kernels"),
    ("SYCL_CACHE_DIR", "sycl"),
    ("TORCHINDUCTOR_CACHE_DIR", "inductor"),
    ("TORCH_EXTENSIONS_DIR", "torch-extensions"),
    ("TRITON_CACHE_DIR", "triton"),
];
/// What Apptainer and Singularity take for `--env`.
const INJECTED: [&str; 2] = ["SINGULARITYENV_", "APPTAINERENV_"];

pub struct Environment {
    of_image: BTreeMap<String, String>,
    /// These beat the image's and the host's.
    pub set: BTreeMap<String, String>,
    /// Variables of the host's that are kept out.
    pub hidden: BTreeSet<String>,
}

pub fn host_variables() -> impl Iterator<Item = (String, String)> {
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    host::variables().map(move |(name, value)| (text(name), text(value)))
}

pub fn is_among(name: &str, patterns: &str) -> bool {
    let matches =
        |it: &str| it.strip_suffix('*').map_or(name == it, |start| name.starts_with(start));
    patterns.split_whitespace().any(matches)
}

/// The patterns of what a container must not inherit.
pub fn of_the_host() -> impl Iterator<Item = &'static str> {
    OF_THE_HOST.split_whitespace()
}

impl Environment {
    pub fn new(image: &Runnable, request: &Request) -> Result<Self> {
        let mut set = BTreeMap::new();
        let mut hidden = BTreeSet::new();
        for prefix in INJECTED {
            for (name, value) in host_variables() {
                if let Some(inner) = name.strip_prefix(prefix) {
                    set.insert(inner.into(), value);
                    hidden.insert(name);
                }
            }
        }
        for (name, value) in &request.env {
            let value = value.clone().or_else(|| host::text_variable(name)).with_context(|| {
                Diagnostic::bad_input(format!("`--env {name}` sets no variable"))
                    .hint("export it, or write `NAME=VALUE`")
            })?;
            set.insert(name.clone(), value);
        }
        hidden.extend(host_variables().map(|it| it.0).filter(|name| is_among(name, OF_THE_HOST)));
        Ok(Self { of_image: image.files.env.clone(), set, hidden })
    }

    /// Sets a variable, unless the user has, with `--env` or in the shell. An empty one switches it off.
    pub fn suggest(&mut self, name: &str, value: &str) {
        let exported = host_variables().find(|it| it.0 == name).map(|it| it.1);
        if exported.as_deref() == Some("") {
            self.hidden.insert(name.into());
        } else {
            self.set.entry(name.into()).or_insert(exported.unwrap_or(value.into()));
        }
    }

    pub fn suggest_all(&mut self, all: impl IntoIterator<Item = (impl ToString, impl AsRef<str>)>) {
        for (name, value) in all {
            self.suggest(&name.to_string(), value.as_ref());
        }
    }

    pub fn prepend(&mut self, name: &str, first: &str) {
        let rest = self.set.get(name).or(self.of_image.get(name)).filter(|it| !it.is_empty());
        self.set.insert(name.into(), rest.map_or(first.into(), |rest| format!("{first}:{rest}")));
    }
}

impl Container {
    /// Ranks that share a home folder corrupt each other's caches there. Returns the folder of them all.
    pub fn add_caches(&mut self, image: &Runnable, site: &Site) -> Result<PathBuf> {
        let of_site = site.scratch.as_ref().and_then(|it| host::expand(it)).map(PathBuf::from);
        // Not `TMPDIR`, which clusters often point at a shared disk.
        let disk = of_site.filter(|it| it.is_dir()).unwrap_or("/tmp".into());
        let job = ranks::job_id().map_or("no-job".into(), |id| format!("job-{id}"));
        let folder =
            scratch::private_folder(&disk)?.join("caches").join(job).join(image.identity.short());
        for (name, own) in CACHES {
            fs_err::create_dir_all(folder.join(own))?;
            self.env.suggest(name, text_of(&folder.join(own), &[])?);
        }
        self.binds.push(Bind::in_place(&folder));
        Ok(folder)
    }

    /// It is Python's folder for a user's packages, so pip counts the image's as installed.
    pub fn add_writable_env(&mut self, image: &Runnable, folder: &Path) -> Result<()> {
        let python = image.files.find_program("python3").with_context(|| {
            Diagnostic::bad_input("the image has no `python3` on its `PATH`")
                .hint("leave `--writable-env` out")
        })?;
        let folder = std::path::absolute(folder)?;
        // A notebook's kernel looks only in the folders that were there when it started.
        fs_err::create_dir_all(
            folder.join("lib").join(split(&python).1.to_path()?).join("site-packages"),
        )?;
        let text = text_of(&folder, &[':'])?;
        self.env.set.insert("PYTHONUSERBASE".into(), text.into());
        self.env
            .hidden
            .extend(host::variable("PYTHONNOUSERSITE").map(|_| "PYTHONNOUSERSITE".into()));
        self.env.suggest_all([("PIP_USER", "1"), ("PIP_BREAK_SYSTEM_PACKAGES", "1")]);
        self.env.prepend("PATH", &format!("{text}/bin"));
        self.binds.push(Bind::in_place(folder));
        Ok(())
    }
}
