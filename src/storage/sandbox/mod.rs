//! The rootless sandbox in which every step runs.
//!
//! A user namespace cannot be entered by a process with threads, so imgbuild runs itself again as a
//! helper. The helper forks an init, which builds the root and forks the task. Root takes the same
//! path as everyone else.

mod confine;
mod copied_root;
mod folder_rename;
mod helper;
mod mounts;
mod native_options;
mod supervisor;
mod system_call;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub use helper::{TaskError, helper_main, is_helper};

use crate::base::diagnostic::Diagnostic;
use crate::format::tree::Meta;
use crate::storage::scratch::{make_folder, remove_tree, set_meta};
use crate::system::host;

/// The folder in which a step starts. It is not part of the output.
pub const BUILD_FOLDER: &str = "/build";
/// Where the inputs are, read-only. `/dev` is the one folder that no layer can affect.
pub const INPUTS_FOLDER: &str = "/dev/imgbuild";
/// The folders that are mounted over, with the modes that they have in an image.
pub const MOUNT_POINTS: [(&str, u32); 5] =
    [("build", 0o755), ("dev", 0o755), ("proc", 0o755), ("sys", 0o755), ("tmp", 0o1777)];

/// How much higher process ids are when [`Sandbox::unusual_cores`] is set.
pub const PROCESS_ID_SHIFT: u64 = 1000;

/// The helper exits with this status, and writes to [`ERROR_FILE`], if it cannot make a user namespace.
const NO_NAMESPACE_STATUS: u8 = 125;
const HELPER_NAME: &str = "imgbuild-sandbox";
const HOST_NAME: &str = "imgbuild";
const REQUEST_FILE: &str = "request.json";
/// This file is empty unless the sandbox itself failed. A task's own errors go to its output.
const ERROR_FILE: &str = "setup-error";
/// The supervisor adds a line to this file for each compiler option that it finds tied to this CPU.
const REPORT_FILE: &str = "supervisor-report";
/// The report has this line instead if the supervisor could not attach.
const UNSUPERVISED: &str = "unsupervised";

/// The helper's instructions. Paths are relative to the sandbox's folder, where it starts.
#[derive(Serialize, Deserialize)]
struct Request<T> {
    parent: i32,
    /// How many lower folders `l/` holds. The highest number is on top.
    lowers: usize,
    /// The links in `inputs/`.
    inputs: Vec<String>,
    env: BTreeMap<String, String>,
    is_read_only: bool,
    is_supervised: bool,
    unusual_cores: Option<usize>,
    on_terminal: bool,
    task: T,
}

/// A root made of lower folders, with the folder that keeps what is written to it.
pub struct Sandbox {
    folder: PathBuf,
    lowers: usize,
    inputs: Vec<String>,
    /// Whether only `/build` and `/tmp` can be written to.
    pub is_read_only: bool,
    /// Whether a task can rename the folders of lower layers, and has `-march=native` replaced. That
    /// slows each rename and each start of a program, and keeps debuggers from working.
    pub is_supervised: bool,
    /// If this is set, the task gets this many cores and higher process ids. That exposes a build
    /// whose output depends on either.
    pub unusual_cores: Option<usize>,
}

impl Sandbox {
    /// Sets a sandbox up in `folder`, keeping what an earlier one wrote there. `lowers` come lowest first.
    pub fn new(folder: &Path, lowers: &[PathBuf]) -> Result<Self> {
        for name in ["l", "inputs"] {
            remove_tree(&folder.join(name))?;
            make_folder(&folder.join(name), 0o755)?;
        }
        let kept = [("upper", 0o755), ("root", 0o755), ("build", 0o755), ("tmp", 0o1777)];
        for (name, mode) in kept.into_iter().filter(|(name, _)| !folder.join(name).exists()) {
            make_folder(&folder.join(name), mode)?;
        }

        // Mount options end at 4,096 bytes, so the lower folders get short names.
        let lower = |number: usize| folder.join(format!("l/{number}"));
        make_folder(&lower(0).join("etc"), 0o755)?;
        let hosts = lower(0).join("etc/hosts");
        fs_err::write(&hosts, format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n"))?;
        set_meta(&hosts, Meta::new(0o644))?;
        for (number, path) in (1..).zip(lowers) {
            fs_err::os::unix::fs::symlink(path, lower(number))?;
        }
        // The mount points lie on top, so that no layer can turn a mount point into a link.
        for (name, mode) in MOUNT_POINTS {
            make_folder(&lower(lowers.len() + 1).join(name), mode)?;
        }
        Ok(Self {
            folder: folder.into(),
            lowers: lowers.len() + 2,
            inputs: Vec::new(),
            is_read_only: false,
            is_supervised: false,
            unusual_cores: None,
        })
    }

    /// The folder with all that was written outside `/build` and `/tmp`.
    pub fn upper(&self) -> PathBuf {
        self.folder.join("upper")
    }

    /// Whether a task has run on a copy, since no overlay could be mounted.
    pub fn uses_copied_root(&self) -> bool {
        self.folder.join(copied_root::STAMPS).exists()
    }

    /// The folder in which what a task wrote still has its extended attributes.
    pub fn written_files(&self) -> PathBuf {
        if self.uses_copied_root() { self.folder.join("root") } else { self.upper() }
    }

    /// The options such as `-march=native` that the tasks gave to a compiler. Returns `None` if this
    /// machine does not let the supervisor see them.
    pub fn native_options(&self) -> Result<Option<BTreeSet<String>>> {
        let report = host::read_if_present(&self.folder.join(REPORT_FILE))?;
        let lines: BTreeSet<_> =
            String::from_utf8(report.unwrap_or_default())?.lines().map(String::from).collect();
        Ok((!lines.contains(UNSUPERVISED)).then_some(lines))
    }

    /// The folder that the sandbox sees as `/build`.
    pub fn build_folder(&self) -> PathBuf {
        self.folder.join("build")
    }

    /// Mounts a file read-only in the sandbox, and returns its path there.
    pub fn add_input(&mut self, name: &str, file: &Path) -> Result<PathBuf> {
        fs_err::os::unix::fs::symlink(file, self.folder.join("inputs").join(name))?;
        self.inputs.push(name.into());
        Ok(Path::new(INPUTS_FOLDER).join(name))
    }

    /// Runs `task` with no input, and copies all that it prints to `log`. Returns its exit status.
    pub fn run(
        &self,
        task: &impl Serialize,
        env: &BTreeMap<String, String>,
        log: &mut impl Write,
    ) -> Result<i32> {
        let (mut output, writer) = io::pipe()?;
        let mut command = self.command(task, env, false)?;
        let helper =
            command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
        let mut helper = helper.context("cannot start the sandbox")?;
        drop(command);
        if let Err(error) = io::copy(&mut output, log) {
            helper.kill()?;
            helper.wait()?;
            return Err(error).context("cannot write the step's log");
        }
        self.exit_status(helper.wait()?)
    }

    /// Runs `task` with the user's own input and output.
    pub fn run_on_terminal(
        &self,
        task: &impl Serialize,
        env: &BTreeMap<String, String>,
    ) -> Result<i32> {
        self.exit_status(
            self.command(task, env, true)?.status().context("cannot start the sandbox")?,
        )
    }

    fn command(
        &self,
        task: &impl Serialize,
        env: &BTreeMap<String, String>,
        on_terminal: bool,
    ) -> Result<Command> {
        for (name, value) in env {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
                Diagnostic::bad_input(format!(
                    "the variable `{}` cannot be set",
                    name.escape_debug()
                ))
                .hint("remove the NUL character from it, or correct its name")
            );
        }
        // A volatile overlay refuses a work folder that has been used.
        remove_tree(&self.folder.join("work"))?;
        make_folder(&self.folder.join("work"), 0o755)?;
        let request = Request {
            parent: rustix::process::getpid().as_raw_pid(),
            lowers: self.lowers,
            inputs: self.inputs.clone(),
            env: env.clone(),
            is_read_only: self.is_read_only,
            is_supervised: self.is_supervised,
            unusual_cores: self.unusual_cores,
            on_terminal,
            task,
        };
        fs_err::write(self.folder.join(REQUEST_FILE), serde_json::to_vec(&request)?)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(HELPER_NAME).env_clear().current_dir(&self.folder);
        Ok(command)
    }

    fn exit_status(&self, status: ExitStatus) -> Result<i32> {
        let error = fs_err::read_to_string(self.folder.join(ERROR_FILE))?;
        if !error.is_empty() && status.code() == Some(NO_NAMESPACE_STATUS.into()) {
            bail!(
                Diagnostic::failure(error.trim_end())
                    .hint("building needs them: `unshare -Urm true` must work. Ask for `user.max_user_namespaces` above 0, and on Ubuntu for `kernel.apparmor_restrict_unprivileged_userns=0`")
                    .hint("or build elsewhere and `push`: `pull`, `check` and `inspect` need none")
            );
        }
        ensure!(error.is_empty(), "the sandbox failed: {}", error.trim_end());
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()))
    }
}
