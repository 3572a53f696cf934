//! `check`, on what gcc makes, and compared with the real loader.

mod alternatives;
mod image_forms;
mod kernel_files;
mod loader;
mod not_checked;
mod sites;
mod torch;

use serde_json::Value;

use crate::harness::{Project, Run};

impl Project {
    /// The report on one image. The exit status must agree with its verdict.
    #[track_caller]
    pub fn check(&self, arguments: &str) -> Value {
        let outcome = self.imgbuild(&format!("check {arguments} --json")).outcome();
        let mut json: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
        assert_eq!(outcome.status, i32::from(json["images"][0]["verdict"] == "failed"));
        json["images"][0].take()
    }

    /// Each finding as `LEVEL CHECK PATH`, with paths in the project made relative.
    #[track_caller]
    pub fn findings(&self, arguments: &str) -> Vec<String> {
        let root = format!("{}/", self.root.display());
        let line = |finding: &Value| {
            let field = |name: &str| finding[name].as_str().unwrap();
            let level = if finding["waived"].is_null() { field("level") } else { "waived" };
            format!("{level} {} {}", field("check"), field("path").replace(&root, ""))
        };
        self.check(arguments)["findings"].as_array().unwrap().iter().map(line).collect()
    }

    /// Runs `script` in `root/`, and makes `app` of busybox, that folder and this machine's glibc.
    ///
    /// In the script, `lib FILE CODE [FLAG]…` and `program FILE CODE [FLAG]…` compile C.
    #[track_caller]
    pub fn with_root(self, keys: &str, script: &str) -> Self {
        let prelude = r#"mkdir -p root/lib64 root/usr/bin root/usr/lib; cd root
            cp /lib64/ld-linux-x86-64.so.2 lib64; cp /lib/x86_64-linux-gnu/libc.so.6 lib64/ld-* usr/lib
            program() { mkdir -p "$(dirname "$1")"
                echo "$2" | gcc -w -o "$1" -xc - -xnone -Wl,--no-as-needed,--allow-shlib-undefined "${@:3}"; }
            lib() { program "$1" "$2" -shared -fPIC "-Wl,-soname,${1##*/}" "${@:3}"; }"#;
        self.sh(&format!("{prelude}\n{script}")).succeeds();
        self.layer("files", "sources.root.path = '../root'\nbuild.run = 'cp -a root/. /'");
        self.spec(&format!("layers = ['files']\n{keys}"))
            .imgbuild("make app --no-check")
            .succeeds();
        self
    }
}
