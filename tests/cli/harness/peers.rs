//! The other programs that read and write images.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Project, Run, SHARED_FOLDER};

pub const APPTAINERS: [&str; 2] = ["1.3.6", "1.4.5"];

/// An OCI layout of a static busybox. It has no C library, no bash and no package manager.
pub static BUSYBOX: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = r#"
        mkdir -p busybox-root/bin busybox-root/etc busybox-root/usr/lib busybox-root/opt
        cp /bin/busybox busybox-root/bin/
        for name in $(/bin/busybox --list); do [ "$name" = busybox ] || ln -s busybox "busybox-root/bin/$name"; done
        ln -s usr/lib busybox-root/lib
        echo root:x:0:0::/root:/bin/sh > busybox-root/etc/passwd
        echo root:x:0: > busybox-root/etc/group
        umoci init --layout busybox
        umoci new --image busybox:latest
        umoci insert --rootless --image busybox:latest busybox-root /
        umoci gc --layout busybox"#;
    Command::new("sh").args(["-ec", script]).current_dir(&*SHARED_FOLDER).succeeds();
    SHARED_FOLDER.join("busybox")
});

/// The `bin` folder of a peer that `tests/install` has installed.
pub fn installed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/peers").join(name).join("bin")
}

/// `apptainer ACTION IMAGE`, to which arguments can be added.
pub fn apptainer(version: &str, action: &[&str], image: &Path) -> Command {
    let bin = installed(&format!("apptainer-{version}"));
    let mut command = Command::new(bin.join("apptainer"));
    command
        .env("PATH", format!("{}:/usr/bin:/bin:/usr/sbin", bin.display()))
        .arg("--silent")
        .args(action);
    if ["exec", "run", "test"].contains(&action[0]) {
        command.arg("--userns");
        if is_fuse_missing() {
            command.arg("--unsquash");
        }
    }
    command.arg(image).current_dir("/");
    command
}

fn is_fuse_missing() -> bool {
    std::fs::File::options().write(true).open("/dev/fuse").is_err()
}

impl Project {
    /// Puts this version of Apptainer on the project's `PATH`, also as `singularity`.
    pub fn with_apptainer(self, version: &str) -> Self {
        let bin = installed(&format!("apptainer-{version}"));
        let settings = format!(
            "APPTAINER_USERNS=1 APPTAINER_SILENT=1 APPTAINER_UNSQUASH={}",
            is_fuse_missing()
        );
        let script = format!("PATH='{}':$PATH {settings} exec apptainer \"$@\"", bin.display());
        self.program("apptainer", &script).program("singularity", &script);
        self
    }
}

/// The offset of the squashfs in a SIF.
pub fn partition_offset(sif: &Path) -> usize {
    let mut start = Vec::new();
    std::fs::File::open(sif).unwrap().take(1 << 20).read_to_end(&mut start).unwrap();
    start.chunks(4096).position(|page| page.starts_with(b"hsqs")).unwrap() * 4096
}

pub fn unsquashfs(sif: &Path, options: &[&str]) -> Command {
    let mut command = Command::new("unsquashfs");
    command.args(["-o", &partition_offset(sif).to_string()]).args(options).arg(sif);
    command
}

/// Every path under `root` with its type, mode, time, link target, link count and content.
pub fn describe_tree(root: &Path) -> Vec<String> {
    let script = r"
        find . -mindepth 1 \( -type d -printf '%p %y %m\n' -o -printf '%p %y %m %T@ %n %l\n' \)
        find . -type f -exec sha256sum {} + | sed -E 's/^(\S+)  (.*)/\2 \1/'";
    // In a user namespace the owner can read a file of any mode.
    let listing =
        Command::new("unshare").args(["-Ur", "sh", "-ec", script]).current_dir(root).succeeds();
    let mut lines: Vec<_> = listing.lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Copies `layout` with skopeo, unpacks the copy with umoci, and compares that with what unsquashfs
/// makes of `sif`. The SIF may add Apptainer's own files.
#[track_caller]
pub fn assert_same_tree(layout: &Path, sif: &Path) {
    let work = tempfile::tempdir_in("/var/tmp").unwrap();
    let in_work = |command: &mut Command| command.current_dir(work.path()).succeeds();
    let source = format!("oci:{}", layout.display());
    in_work(Command::new("skopeo").args(["--insecure-policy", "copy", &source, "oci:copy:latest"]));
    in_work(Command::new("umoci").args([
        "raw",
        "unpack",
        "--rootless",
        "--image",
        "copy:latest",
        "oci",
    ]));
    let unsquash = unsquashfs(sif, &["-q", "-n", "-d", "sif"]);
    // Only root is given the set-id bits and spared the umask.
    in_work(Command::new("unshare").args(["-Ur", "unsquashfs"]).args(unsquash.get_args()));

    let oci = describe_tree(&work.path().join("oci"));
    let sif = describe_tree(&work.path().join("sif"));
    super::remove(work.path());
    let added = [
        "dev",
        "etc",
        "etc/hosts",
        "etc/resolv.conf",
        "home",
        "proc",
        "root",
        "sys",
        "tmp",
        "var",
        "var/tmp",
    ];
    let is_added_for_apptainer = |line: &str| {
        line.starts_with("./.singularity.d")
            || added.iter().any(|path| line.starts_with(&format!("./{path} ")))
    };
    let missing: Vec<_> = oci.iter().filter(|line| sif.binary_search(line).is_err()).collect();
    let extra: Vec<_> = sif
        .iter()
        .filter(|line| oci.binary_search(line).is_err() && !is_added_for_apptainer(line))
        .collect();
    assert!(
        !oci.is_empty() && missing.is_empty() && extra.is_empty(),
        "OCI: {missing:#?}\nSIF: {extra:#?}"
    );
}
