//! Builds on machines as clusters have them: short of features, of room and of memory.

use crate::harness::missing_feature::MissingFeature;
use crate::harness::server::Server;
use crate::harness::{Project, Run, is_root, remove};

/// A project whose scripts make every kind of change that an overlay has to record.
fn with_every_kind_of_change() -> Project {
    let project = Project::new().with_unprivileged_user();
    project.layer("low", "build.run = '''
        mkdir -p /d/closed /d/again /d/moved/deep /d/flat; cd /d; seq 99999 > big; ln -s big link; mkfifo fifo
        for file in closed/f again/old moved/deep/f flat/f same mode grown gone; do echo 1 > $file; done
        chown 42:42 same; chmod 4751 big; chmod 0 closed/f closed; rm /bin/vi'''");
    project.layer("high", "needs = ['low']\nsources.code.path = 'code'\nbuild.run = '''
        find /d /bin /etc /opt | sort | xargs stat -c '%n %A %u %Y' > /build/seen; cp /build/seen /seen; cd /d
        echo 2 > same; touch -d @$SOURCE_DATE_EPOCH same; chmod 600 mode; echo 2 >> grown; echo 2 > closed/f
        rm -r again gone flat link; mkdir again link; touch again/new flat; mv moved away; chmod 700 /opt; touch big'''
        [[test]]\nrun = 'test ! -e /d/gone; if touch /f; then exit 1; fi'");
    project.write("layers/code/file", "").spec("layers = ['high']");
    project
}

fn make_afresh(project: &Project, script: &str) -> String {
    for folder in ["store", "scratch", "out"] {
        remove(&project.path(folder));
    }
    project.sh(script).succeeds()
}

#[test]
fn a_file_system_that_lacks_a_feature_gives_the_same_bytes() {
    let project = with_every_kind_of_change();
    let usual = make_afresh(&project, "imgbuild make app");
    for feature in
        [MissingFeature::ExtendedAttributes, MissingFeature::HardLinks, MissingFeature::Locks]
    {
        assert_eq!(
            feature.simulate(|| make_afresh(&project, "imgbuild make app")),
            usual,
            "{feature:?}"
        );
    }
    // ramfs really has no extended attributes.
    let on_ramfs = "mkdir scratch; unshare -Urm sh -ec '
        mount -t ramfs none scratch; imgbuild doctor | grep -q \"copies its files\"; imgbuild make app'";
    assert_eq!(make_afresh(&project, on_ramfs), usual);
}

#[test]
fn a_failed_step_can_be_entered_with_no_overlay() {
    let project = Project::new();
    project.layer("a", "build.run = 'echo left > /f; false'").spec("layers = ['a']");
    MissingFeature::ExtendedAttributes.simulate(|| {
        project.imgbuild("make app").fails(1, "`a: script` failed");
        assert_eq!(project.imgbuild("shell app a -- cat /f").succeeds(), "left\n");
    });
}

#[test]
fn with_no_user_namespaces_make_says_what_to_do_and_the_rest_works() {
    let project = Project::new();
    project.spec("").make();
    MissingFeature::Namespaces.simulate(|| {
        let output = project.spec("build.run = 'true'").imgbuild("make app").fails(1, "cannot make a user namespace");
        assert!(output.contains("user.max_user_namespaces") && output.contains("`pull`"), "{output}");
        project.sh("rm -r store; imgbuild pull oci:out/app.oci -o pulled.sif; cmp pulled.sif out/app.sif
            imgbuild check pulled.sif; imgbuild inspect pulled.sif; imgbuild diff --exit-code pulled.sif out/app.sif").succeeds();
    });
}

#[test]
fn a_disk_that_fills_up_is_named_and_a_rerun_succeeds() {
    let project = Project::new();
    project.spec("build.run = 'seq 900000 > /numbers'");
    let usual = project.imgbuild("make app").succeeds();
    for folder in ["store", "scratch", "out"] {
        let script = format!(
            "mkdir {folder}; unshare -Urm bash -ec '
            mount -t tmpfs -o size=2m none {folder}
            if imgbuild make app 2> said; then exit 1; fi
            test ! -e out/app.sif; test -z \"$(find . -name \".imgbuild-draft-*\")\"
            mount -o remount,size=100m {folder}; imgbuild make app'"
        );
        assert_eq!(make_afresh(&project, &script), usual, "{folder}");
        let output = project.read("said");
        let (error, hint) = output.split_once("error:").unwrap().1.split_once("hint:").unwrap();
        assert!(
            [format!("/{folder}"), format!("`{folder}")]
                .iter()
                .any(|mention| error.contains(mention))
                && hint.contains("IMGBUILD_SCRATCH"),
            "{output}"
        );
    }
}

#[test]
fn one_core_and_little_memory_give_the_same_bytes() {
    let project = Project::new();
    project.spec("build.run = 'seq 9000000 > /numbers'");
    let many = project.imgbuild("make app --jobs 32").succeeds();
    let few =
        "ulimit -d 500000; taskset -c \"$(taskset -cp $$ | grep -oE '[0-9]+$')\" imgbuild make app";
    assert_eq!(make_afresh(&project, few), many);
}

#[test]
fn another_active_group_gives_the_same_bytes_also_in_a_setgid_folder() {
    assert!(is_root(), "this test needs root, to change its group");
    let project = Project::new().with_unprivileged_user();
    project.spec("build.run = 'touch /f; chown 42:42 /f; ls -ln /f | cut -c-24 > /seen'");
    project.sh("true").succeeds();
    let script = "mkdir scratch; chown :777 scratch; chmod 2777 scratch
        setpriv --reuid 54321 --regid 888 --groups 777 ./imgbuild make app";
    let made = project.sh_as_current_user(script).succeeds();
    assert_eq!(
        project.sh_as_current_user("rm -r store scratch out; imgbuild make app").succeeds(),
        made
    );
}

#[test]
fn only_the_layer_that_failed_runs_again() {
    let project = Project::new();
    project
        .layer("a", "build.run = 'touch /a'")
        .layer("b", "needs = ['a']\nbuild.run = 'touch /b'");
    project.spec("layers = ['c']").layer("c", "needs = ['b']\nbuild.run = 'false'");
    project.imgbuild("make app").fails(1, "`c: script` failed");
    assert_eq!(
        project.layer("c", "needs = ['b']\nbuild.run = 'touch /c'").make(),
        ["c: script", "finish"]
    );
}

#[test]
fn a_base_with_musl_or_an_old_glibc_runs_on_its_own_library() {
    let project = Project::new();
    project.write("m.c", "#include <stdio.h>\nint main() { char line[999]; FILE *maps = fopen(\"/proc/self/maps\", \"r\");
        while (fgets(line, sizeof line, maps)) fputs(line, stdout); }");
    let old = crate::harness::peers::installed("old-glibc")
        .with_file_name("x86_64-conda-linux-gnu/sysroot");
    let musl = "musl-gcc m.c -o root/maps; cp /lib/ld-musl-x86_64.so.1 root/usr/lib/";
    let glibc = format!("old='{}'; mkdir root/lib64; cp $old/lib64/libc.so.6 $old/lib64/ld-linux-x86-64.so.2 root/lib64/
        gcc -nostdlib $old/usr/lib64/crt{{1,i}}.o m.c $old/lib64/libc.so.6 $old/usr/lib64/libc_nonshared.a \\
            $old/lib64/ld-linux-x86-64.so.2 $old/usr/lib64/crtn.o -no-pie -o root/maps", old.display());
    for (fill, library) in [(musl, "/usr/lib/ld-musl-x86_64.so.1"), (&glibc, "/lib64/libc.so.6")] {
        project.sh(&format!("rm -rf root; mkdir -p root/usr/lib; {fill}; umoci insert --rootless --image base:latest root /")).succeeds();
        project.spec("build.run = '/maps > /loaded'").imgbuild("make app --no-check").succeeds();
        let loaded = project.cat("loaded");
        assert!(loaded.contains(library) && !loaded.contains("x86_64-linux-gnu"), "{loaded}");
    }
}

#[test]
fn a_file_that_has_left_its_server_comes_from_the_store_a_bundle_or_a_cache() {
    let project = Project::new();
    let server = Server::from_folder(project.write("www/file", "text").path("www"));
    project.spec(&format!("sources.s.url = '{}/file'\nbuild.run = 'cp s/file /'", server.url));
    let made = project.imgbuild("make app --cache team --cache-write").succeeds();
    project.sh("imgbuild bundle app; rm www/file").succeeds();
    assert_eq!(project.sh("rm -f store/v1/results/*; imgbuild make app").succeeds(), made);
    assert_eq!(make_afresh(&project, "imgbuild make app.bundle"), made);
    assert_eq!(make_afresh(&project, "imgbuild make app --cache team"), made);
    project.sh("rm -rf store; imgbuild make app").fails(1, "cannot fetch `s`");
}
