//! A project in a temporary folder, with a store and a scratch space of its own.

pub mod missing_feature;
pub mod peers;
pub mod registry;
pub mod server;
pub mod slurm;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;
use sha2::{Digest, Sha256};

/// No account has this id, so it has no subordinate ids either.
const UNPRIVILEGED_USER: u32 = 54_321;
const SETTINGS: &str = "debian_snapshot = false\naccept_expired = true\n";

/// A folder for all tests of one run, so that Debian's packages are fetched and installed once.
pub static SHARED_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shared");
    remove(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
});

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn remove(path: &Path) {
    Command::new("chmod").args(["-Rf", "u+rwx"]).arg(path).status().unwrap();
    Command::new("rm").arg("-rf").arg(path).succeeds();
}

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let status = output.status.code().unwrap_or(-1);
        Self { status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

pub trait Run {
    fn outcome(&mut self) -> Outcome;

    /// Asserts that the command succeeds, and returns its standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let outcome = self.outcome();
        assert_eq!(outcome.status, 0, "{}{}", outcome.stdout, outcome.stderr);
        outcome.stdout
    }

    /// Asserts that the command exits with `status` and prints `message` to standard error, which it returns.
    #[track_caller]
    fn fails(&mut self, status: i32, message: &str) -> String {
        let outcome = self.outcome();
        assert!(
            outcome.status == status && outcome.stderr.contains(message),
            "{}: {}",
            outcome.status,
            outcome.stderr
        );
        outcome.stderr
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }
}

impl Run for Command {
    fn outcome(&mut self) -> Outcome {
        self.output().unwrap_or_else(|error| panic!("{self:?}: {error}; run tests/run")).into()
    }
}

pub struct Project {
    pub root: PathBuf,
    /// The folder that holds the store and the scratch space.
    pub state: PathBuf,
    is_unprivileged: bool,
}

impl Project {
    pub fn empty() -> Self {
        let root = tempfile::Builder::new()
            .prefix("imgbuild-test-")
            .tempdir_in("/var/tmp")
            .unwrap()
            .keep();
        let project = Self { state: root.clone(), root, is_unprivileged: false };
        project.configure("");
        project
    }

    /// A project with `base/`, an image of busybox that umoci made.
    pub fn new() -> Self {
        let project = Self::empty();
        Command::new("cp").arg("-r").arg(&*peers::BUSYBOX).arg(project.path("base")).succeeds();
        project
    }

    /// If the tests run as root, imgbuild will run as a user with no privileges.
    pub fn with_unprivileged_user(mut self) -> Self {
        self.is_unprivileged = is_root();
        Command::new("cp").arg(env!("CARGO_BIN_EXE_imgbuild")).arg(&self.root).succeeds();
        self
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> &Self {
        std::fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        std::fs::write(self.path(path), content).unwrap();
        self
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        std::fs::set_permissions(self.path(path), PermissionsExt::from_mode(mode)).unwrap();
    }

    /// Puts a shell script on the project's `PATH`.
    pub fn program(&self, name: &str, script: &str) -> &Self {
        let path = format!("bin/{name}");
        self.write(&path, format!("#!/bin/bash\n{script}\n")).chmod(&path, 0o755);
        self
    }

    pub fn configure(&self, settings: &str) {
        self.write("config.toml", format!("{SETTINGS}{settings}"));
    }

    /// Writes the spec `app`, on busybox.
    pub fn spec(&self, toml: &str) -> &Self {
        self.write("specs/app.toml", format!("base = 'oci:../base'\n{toml}"))
    }

    /// Writes and makes the spec `app`, with a variant for gfx90a and one for `sm_80`.
    pub fn with_two_variants(self) -> Self {
        self.layer("data", "build.run = 'seq 200000 > /data'");
        self.spec("layers = ['data']\ngpus = ['gfx90a', 'sm_80']\nbuild = { per_gpu = true, run = 'echo $GPU_TARGET > /target' }");
        self.make();
        self
    }

    pub fn digest_of(&self, path: &str) -> String {
        sha256(std::fs::read(self.path(path)).unwrap())
    }

    pub fn layer(&self, name: &str, toml: &str) -> &Self {
        self.write(&format!("layers/{name}.toml"), toml)
    }

    /// A shell script in the project's folder, with its `bin/`, `imgbuild` and the peers on `PATH`.
    pub fn sh(&self, script: &str) -> Command {
        self.shell(script, self.is_unprivileged)
    }

    /// Like [`Self::sh`], as the user who runs the tests.
    pub fn sh_as_current_user(&self, script: &str) -> Command {
        self.shell(script, false)
    }

    fn shell(&self, script: &str, is_unprivileged: bool) -> Command {
        let mut binary = Path::new(env!("CARGO_BIN_EXE_imgbuild")).parent().unwrap();
        let mut command = Command::new("bash");
        if is_unprivileged {
            Command::new("chown")
                .args(["-R", &format!("{UNPRIVILEGED_USER}:{UNPRIVILEGED_USER}")])
                .arg(&self.root)
                .succeeds();
            command.uid(UNPRIVILEGED_USER).gid(UNPRIVILEGED_USER).env("HOME", &self.root);
            binary = &self.root;
        }
        command.args(["-ec", script]).current_dir(&self.root);
        let peers = ["containers", "python"]
            .map(|name| peers::installed(name).display().to_string())
            .join(":");
        let project_bin = self.path("bin");
        command.env(
            "PATH",
            format!(
                "{}:{}:/usr/bin:/bin:/usr/sbin:{peers}",
                project_bin.display(),
                binary.display()
            ),
        );
        command.env("IMGBUILD_CONFIG", self.path("config.toml"));
        command.env("IMGBUILD_STORE", self.state.join("store"));
        command.env("IMGBUILD_SCRATCH", self.state.join("scratch"));
        command
    }

    /// Runs a script file as root, if need be in a user namespace.
    pub fn as_root(&self, file: &str) -> Command {
        self.sh(&format!("{}sh -e {file}", if is_root() { "" } else { "unshare -Urm " }))
    }

    /// `arguments` are split and unquoted as a shell would.
    pub fn imgbuild(&self, arguments: &str) -> Command {
        self.sh(&format!("exec imgbuild {arguments}"))
    }

    /// Makes `app`, and returns the labels of the steps that ran.
    #[track_caller]
    pub fn make(&self) -> Vec<String> {
        serde_json::from_value(self.imgbuild("make app --json").json()["ran"].take()).unwrap()
    }

    /// The versions of the package `name` in the lock of `app`.
    pub fn locked_versions(&self, name: &str) -> Vec<String> {
        let start = format!("{{ name = \"{name}\", version = \"");
        let lock = self.read("specs/app.lock");
        let packages = lock.lines().filter(|line| line.contains(" repo = "));
        let mut versions: Vec<_> = packages
            .filter_map(|line| Some(line.split_once(&start)?.1.split('"').next()?.to_owned()))
            .collect();
        versions.sort();
        versions.dedup();
        versions
    }

    /// A file of `out/app.sif`, as unsquashfs reads it.
    #[track_caller]
    pub fn cat(&self, path: &str) -> String {
        peers::unsquashfs(&self.path("out/app.sif"), &["-cat"]).arg(path).succeeds()
    }

    /// Every path in `out/app.sif`.
    pub fn paths(&self) -> Vec<String> {
        let listing = peers::unsquashfs(&self.path("out/app.sif"), &["-l", "-d", ""]).succeeds();
        listing.lines().map(String::from).collect()
    }

    pub fn has(&self, path: &str) -> bool {
        self.paths().iter().any(|listed| listed == path)
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        remove(&self.root);
    }
}
