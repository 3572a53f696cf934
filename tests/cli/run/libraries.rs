//! The host's libraries, made here with gcc, in an image with this machine's glibc.
//! Their versions are ones that no real library of this machine has.

use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run};

const IMAGE: &str = r#"lib usr/lib/libfabric.so.91 'fabric(){ puts("own fabric"); }'
    lib usr/lib/libnl.so.3 'nl(){ puts("own nl"); }'; lib usr/lib/libold.so.1 ''
    program usr/bin/probe 'main(){ fabric(); return 0; }' usr/lib/libfabric.so.91"#;

fn with_host(script: &str) -> Project {
    let project = Project::new()
        .with_apptainer(APPTAINERS[0])
        .with_root("", &format!("{IMAGE}\ncd ..; {script}"));
    project.write(
        "specs/sites/ours.toml",
        "modules = ['libfabric']\nlibrary_path = ['$PWD/$VERSION', '$PWD/system']
        fabric.libraries = ['libfabric.so.91']\njob.scheduler = 'slurm'",
    );
    project
}

#[test]
fn the_whole_chain_is_bound_and_follows_a_new_version() {
    let project = with_host(
        r#"lib system/libnl.so.3 'nl(){ puts("host nl"); }'; lib system/libold.so.1 'new(){ puts("newer"); }'
        for v in 3 5; do
            lib system/libjson-c.so.9$v "json(){ puts(\"json $v\"); }"
            lib $v/libcxi.so.1 'cxi(){ json(); nl(); new(); }' system/libjson-c.so.9$v system/libnl.so.3 system/libold.so.1
            lib $v/libfabric.so.91 'fabric(){ cxi(); }' $v/libcxi.so.1
        done"#,
    );
    let run =
        |version| project.sh(&format!("VERSION={version} imgbuild run app --site ours -- probe"));
    assert_eq!(run(3).succeeds(), "json 3\nown nl\nnewer\n");
    assert_eq!(run(5).succeeds(), "json 5\nown nl\nnewer\n");
    assert_eq!(project.imgbuild("run app -- probe").succeeds(), "own fabric\n");

    assert!(run(4).fails(1, "has no `libfabric.so.91`").contains("module load libfabric"));
    project.sh("rm system/libjson-c.so.95").succeeds();
    run(5).fails(1, "libcxi.so.1` cannot be loaded: this machine has no `libjson-c.so.95`");
}

#[test]
fn a_library_that_needs_a_newer_glibc_is_refused_before_the_job_starts() {
    let project = with_host(
        "echo 'GLIBC_2.98 { global: future; };' > versions
        lib later/libc.so.6 'future(){}' -nostdlib -Wl,--version-script=versions
        lib system/libfabric.so.91 'fabric(){ future(); }' -nostdlib later/libc.so.6",
    );
    let glibc = project.sh("getconf GNU_LIBC_VERSION").succeeds();
    let both =
        format!("system/libfabric.so.91` needs GLIBC_2.98, and the image has {}", glibc.trim());
    project.imgbuild("job app --site ours -- probe").fails(1, &both);
    project.imgbuild("run app --site ours -- probe").fails(1, &both);
}
