//! The catalogue's specs, built for real.
//!
//! They are locked afresh, because mirrors drop old files and tests keep off the snapshot service.

use bstr::ByteSlice;

use crate::harness::peers::{APPTAINERS, apptainer, assert_same_tree, unsquashfs};
use crate::harness::{Project, Run};

/// Makes `name` twice from stores without results, as differently as can be, and returns one project.
fn make_twice(name: &str) -> Project {
    let (first, second) = (Project::sharing(), Project::empty().of_an_ordinary_user());
    first.imgbuild(&format!("lock {name} --update")).ok();
    let lock = format!("specs/{name}.lock");
    let made = first.imgbuild(&format!("make {name} --locked --jobs 2")).ok();

    // The second gets the downloads, to spare the mirrors, and nothing that was built.
    second.write(&lock, first.read(&lock));
    let copy = format!(
        "mkdir -p store/v1/blobs; grep -oP 'sha256:\\K\\w+' {lock} | sort -u |
        while read -r blob; do [ ! -e \"$FROM/$blob\" ] || cp \"$FROM/$blob\" store/v1/blobs; done"
    );
    let mut as_owner = std::process::Command::new("bash");
    as_owner
        .args(["-ec", &copy])
        .current_dir(&second.root)
        .env("FROM", first.state.join("store/v1/blobs"))
        .ok();
    assert_eq!(
        second
            .sh(&format!(
                "umask 077; TZ=Asia/Tokyo imgbuild make {name} --locked --offline --jobs 5"
            ))
            .ok(),
        made
    );
    first
}

#[test]
fn every_shipped_lock_is_current() {
    let project = Project::empty();
    let listing = project.imgbuild("list --json").json();
    for spec in listing["specs"].as_array().unwrap() {
        project.imgbuild(&format!("plan {} --locked --offline", spec["name"])).ok();
    }
    assert!(listing["layers"].as_array().unwrap().iter().all(|layer| layer["error"].is_null()));
}

#[test]
fn gpu_hello() {
    let project = make_twice("gpu-hello");
    let marks =
        [("gfx90a", "amdhsa--gfx90a"), ("gfx1100", "amdhsa--gfx1100"), ("sm_80", "-arch sm_80")];
    for (target, _) in marks {
        let sif = project.path(&format!("out/gpu-hello-{target}.sif"));
        let program =
            unsquashfs(&sif, &["-cat"]).arg("usr/local/bin/gpu-hello").output().unwrap().stdout;
        for (other, mark) in marks {
            assert_eq!(program.contains_str(mark), other == target, "{other} in {target}");
        }
        let paths = unsquashfs(&sif, &["-l"]).ok();
        assert!(
            ["/hipcc", "/nvcc", "/bin/clang", "/bin/gcc", "/opt/env"]
                .iter()
                .all(|it| !paths.contains(it))
        );
        for version in APPTAINERS {
            assert_eq!(
                apptainer(version, &["exec"], &sif).args(["gpu-hello", "--target"]).ok().trim(),
                target
            );
            apptainer(version, &["run", "--contain"], &sif).fails(2, "no GPU found");
            assert!(apptainer(version, &["test"], &sif).ok().contains("ok: gpu-hello: test 2"));
            assert!(
                apptainer(version, &["inspect"], &sif)
                    .ok()
                    .contains(&format!("imgbuild.target: {target}"))
            );
        }
        assert_same_tree(&sif.with_extension("oci"), &sif);
    }

    let layers = |target| {
        project.imgbuild(&format!("inspect gpu-hello --gpu {target} --json")).json()["layers"]
            .take()
    };
    let (first, second) = (layers("gfx90a"), layers("gfx1100"));
    let pairs = first.as_array().unwrap().iter().zip(second.as_array().unwrap());
    let differing: Vec<_> =
        pairs.filter(|(a, b)| a != b).map(|(layer, _)| &layer["made_by"]).collect();
    assert_eq!(differing, ["imgbuild: gpu-hello: script"]);
    assert_eq!(
        project.imgbuild("make gpu-hello --offline --json").json()["ran"],
        serde_json::json!([])
    );
}

#[test]
fn pytorch_cpu() {
    let project = make_twice("pytorch-cpu");
    let assert_bytecode_is_used = |sif: &str, version, code: &str| {
        let ran = apptainer(version, &["exec"], &project.path(sif))
            .args(["python", "-v", "-c", code])
            .ran();
        let loads: Vec<_> =
            ran.stderr.lines().filter(|line| line.starts_with("# code object from")).collect();
        let compiled: Vec<_> = loads.iter().filter(|line| !line.ends_with(".pyc'")).collect();
        assert!(ran.status == 0 && loads.len() > 100 && compiled.is_empty(), "{compiled:?}");
        ran.stdout
    };
    for version in APPTAINERS {
        assert_bytecode_is_used("out/pytorch-cpu.sif", version, "import torch");
    }
    assert_same_tree(&project.path("out/pytorch-cpu.oci"), &project.path("out/pytorch-cpu.sif"));

    // An edit that keeps a module's size and time must still reach its bytecode.
    project.write("specs/edited.lock", project.read("specs/pytorch-cpu.lock"));
    project.write("specs/edited.toml", "base = 'debian-13'\nlayers = ['pytorch-cpu']\nbuild.run = '''
        cd /opt/env/lib/python3.11; sed -i s/0123456789/9876543210/ string.py; touch -d @$SOURCE_DATE_EPOCH string.py
        echo 'X = 1' > site-packages/added.py'''");
    project.imgbuild("make edited --no-test --format sif --locked").ok();
    let code = "import added, string, numpy; print(string.digits)";
    assert_eq!(assert_bytecode_is_used("out/edited.sif", APPTAINERS[0], code), "9876543210\n");
}
