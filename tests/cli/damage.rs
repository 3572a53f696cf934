//! Whatever happens to a stored file, no command hands out wrong bytes.

mod random_faults;
mod scratch;
mod stalls;
mod store;
mod unreadable;

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::harness::server::Server;
use crate::harness::{Project, Run};

/// The format in which `stat` prints what the store records of a blob.
const STAMP: &str = "%i %s %.9Y %.9Z";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    FlipBit,
    /// Flips a bit as a failing disk does, which leaves no trace in the file's times.
    Rot,
    CutShort,
    Delete,
}

impl Fault {
    /// Damages `path` at the offset `at`. The file keeps its mode and its mtime.
    fn apply_at(self, path: &Path, at: u64, bit: u8) {
        let before = path.metadata().unwrap();
        std::fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        match self {
            Self::FlipBit | Self::Rot => {
                let mut byte = [0];
                file.read_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ (1 << bit)], at).unwrap();
            }
            Self::CutShort => file.set_len(at).unwrap(),
            Self::Delete => std::fs::remove_file(path).unwrap(),
        }
        file.set_permissions(before.permissions()).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        if self == Self::Rot {
            hide_new_ctime(path);
        }
    }

    fn apply(self, path: &Path) {
        self.apply_at(path, path.metadata().unwrap().len() / 2, 0);
    }
}

/// No program can restore a ctime, so this changes what imgbuild compares it with.
fn hide_new_ctime(path: &Path) {
    let folder = path.parent().unwrap();
    if folder.ends_with("v1/blobs") {
        let stamp = std::process::Command::new("stat").args(["-c", STAMP]).arg(path).succeeds();
        std::fs::write(folder.with_file_name("verified").join(name(path)), stamp).unwrap();
    } else if let Some(tree) =
        path.ancestors().find(|tree| tree.parent().is_some_and(|trees| trees.ends_with("trees")))
    {
        std::fs::set_permissions(tree, tree.metadata().unwrap().permissions()).unwrap();
    }
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// A command that fails unless each blob of `layout` matches its name.
fn check_layout(layout: &str) -> String {
    format!(
        "for file in {layout}/blobs/sha256/*; do echo ${{file##*/}} $file; done | sha256sum -c >&2"
    )
}

/// A project that has made `app` from a download, and has kept its SIF as `right.sif`.
struct Made {
    project: Project,
    server: Server,
    printed: String,
}

impl Made {
    fn new() -> Self {
        let project = Project::new();
        project.sh("mkdir www; seq 60000 > www/file").succeeds();
        let server = Server::from_folder(project.path("www"));
        let source = format!("sources.s.url = '{}/file'", server.url);
        project.spec(&format!("{source}\nbuild.run = 'tac s/file > /data'"));
        let printed = project.sh("imgbuild make app; cp out/app.sif right.sif").succeeds();
        Self { project, server, printed }
    }

    fn blob(&self, hex: &str) -> PathBuf {
        self.project.path("store/v1/blobs").join(hex.trim_start_matches("sha256:"))
    }

    fn download(&self) -> PathBuf {
        self.blob(&self.project.digest_of("www/file"))
    }

    /// The blob of the script's output, which lies between the base's and the finish step's.
    fn layer(&self) -> PathBuf {
        let manifest = self.project.sh("skopeo inspect --raw oci:out/app.oci").json();
        let layer = manifest["layers"].as_array().unwrap().iter().nth_back(1).unwrap();
        self.blob(layer["digest"].as_str().unwrap())
    }

    /// Returns what `make` printed to standard error.
    #[track_caller]
    fn assert_makes_the_right_image(&self, arguments: &str) -> String {
        let script = format!(
            "rm -f out/app.sif; imgbuild make app {arguments}; cmp out/app.sif right.sif; {}",
            check_layout("out/app.oci")
        );
        let outcome = self.project.sh(&script).outcome();
        assert_eq!((outcome.status, &outcome.stdout), (0, &self.printed), "{}", outcome.stderr);
        outcome.stderr
    }
}
