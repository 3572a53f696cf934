//! What a step's layer holds, and how layers combine.

use crate::harness::{Project, Run, peers};

/// The entries of the highest layer below the finish, as GNU tar lists them.
fn top_layer(project: &Project) -> String {
    let image = project.imgbuild("inspect out/app.oci --json").json();
    let layers = image["layers"].as_array().unwrap();
    let blob = layers[layers.len() - 2]["digest"].as_str().unwrap().replace(':', "/");
    project.sh(&format!("TZ=UTC tar --numeric-owner -tvzf out/app.oci/blobs/{blob}")).succeeds()
}

#[test]
fn a_layer_is_the_difference_between_two_trees() {
    let project = Project::new();
    project.layer(
        "low",
        "build.run = 'mkdir /d; echo 1 > /d/kept; echo 1 > /d/gone; echo 1 > /d/mode'",
    );
    project.spec(
        "layers = ['low']\nbuild.run = '''
        rm -r /d; mkdir /d; echo 1 > /d/kept; echo 1 > /d/mode; chmod 600 /d/mode
        touch /etc/passwd; echo 1 > /lib/through-link
        seq 99999 > /opt/big; cp /opt/big /opt/twin
        mkdir -p /var/log; date > /var/log/build.log; date > /tmp/t; date > /build/b; date > ~/h
        mkdir /opt/gone; rmdir /opt/gone'''",
    );
    project.make();
    insta::assert_snapshot!(top_layer(&project));
    peers::assert_same_tree(&project.path("out/app.oci"), &project.path("out/app.sif"));
}

#[test]
fn remaking_a_folder_does_not_hide_the_files_of_a_sibling_layer() {
    let project = Project::new();
    project
        .layer("a", "build.run = 'touch /opt/a'")
        .layer("b", "build.run = 'rm -r /opt; mkdir /opt; touch /opt/b'");
    project.spec("layers = ['a', 'b']\n[[test]]\nrun = 'ls /opt/a /opt/b'").make();
    assert!(project.has("/opt/a") && project.has("/opt/b"));
}

#[test]
fn a_step_sees_only_what_it_needs_and_tools_stay_out() {
    let project = Project::new();
    project
        .layer("tool", "env.TOOL = 'yes'\nbuild.run = 'touch /tool'")
        .layer("apart", "build.run = 'touch /apart'");
    project.layer(
        "user",
        "build_needs = ['tool']\nbuild.run = 'test -e /tool -a ! -e /apart; echo $TOOL > /user'",
    );
    project.spec("layers = ['apart', 'user']\n[[test]]\nrun = 'test -z \"$TOOL\"'").make();
    assert_eq!(project.cat("user"), "yes\n");
    assert!(!project.has("/tool"));
}

#[test]
fn unrelated_layers_that_disagree_are_both_named() {
    let project = Project::new();
    project.spec("layers = ['a', 'b']");
    for (a, b, complaint) in [
        ("echo 1 > /f", "echo 2 > /f", "`/f`: its content differs"),
        ("touch /f", "touch /f; chmod 600 /f", "`/f`: its mode differs"),
        ("touch /f", "mkdir /f", "`/f`: its type differs"),
        ("touch /opt/f", "rm -r /opt", "`/opt`: one deletes it"),
    ] {
        project.layer("a", &format!("build.run = '{a}'")).layer("b", &format!("build.run = '{b}'"));
        project
            .imgbuild("make app")
            .fails(1, &format!("the layers `a` and `b` disagree on {complaint}"));
    }
    project.layer("b", "needs = ['a']\nbuild.run = 'rm -r /opt'").make();
    // Every step is cached now, and the layers still disagree.
    project.layer("b", "build.run = 'rm -r /opt'").imgbuild("make app").fails(1, "disagree");
}

#[test]
fn layers_with_equal_outputs_stack_once() {
    let project = Project::new();
    project.layer("a", "build.run = 'echo 1 > /f'").layer("b", "build.run = 'echo 1 >/f'");
    project.spec("layers = ['a', 'b']\nbuild.run = 'cp /f /g'").make();
    assert_eq!(project.cat("g"), "1\n");
    assert_eq!(
        project.imgbuild("inspect app --json").json()["layers"].as_array().unwrap().len(),
        4
    );
}

#[test]
fn what_no_layer_may_hold_is_refused() {
    let project = Project::new();
    for (script, complaint) in [
        ("rm /lib; mkdir /lib", "in place of the link `/lib`"),
        ("touch /opt/.wh.x", "marks a deletion"),
        ("mkdir -p /var/lib/dpkg; touch /var/lib/dpkg/status", "changed dpkg's state"),
    ] {
        project.spec(&format!("build.run = '{script}'")).imgbuild("make app").fails(1, complaint);
    }
}

#[test]
fn more_layers_than_runtimes_allow_are_refused_before_the_build() {
    let project = Project::new();
    let names: Vec<_> = (0..126).map(|number| format!("l{number}")).collect();
    for name in &names {
        project.layer(name, &format!("build.run = 'touch /{name}'"));
    }
    project.spec(&format!("layers = {names:?}")).imgbuild("make app").fails(1, "128 layers");
    assert_eq!(project.sh("ls store/v1/logs").succeeds(), "", "a step has run");
    let layers = format!("layers = {:?}", &names[1..]);
    project.spec(&format!("description = 'first'\n{layers}")).make();
    project.spec(&layers).sh("ulimit -n 64; imgbuild make app").succeeds();
    assert!(project.has("/l125"));
}

#[test]
fn values_reach_a_script_as_text() {
    let project = Project::new();
    let value = r#"$(touch /pwned); `x` "q" 'q' \n {{v}} *"#;
    project.spec(
        "vars.v = ''\nbuild.env.COPY = '{{v}}'\nbuild.run = 'printf %s \"$v|$COPY|{{w}}\" > /v'",
    );
    project.imgbuild("make app --name app --set \"v=$VALUE\"").env("VALUE", value).succeeds();
    assert_eq!(project.cat("v"), format!("{value}|{value}|{{{{w}}}}"));
    project
        .spec("vars.v = ''\nbuild.run = 'echo {{v}}'")
        .imgbuild("make app")
        .fails(2, "write `\"$v\"`");
}

#[test]
fn every_user_umask_and_thread_count_gives_the_same_bytes() {
    let build = |project: Project, script: &str| {
        project.write("code/tool", "#!/bin/sh").write("code/data/file", "text");
        project.chmod("code/tool", if script.contains("077") { 0o700 } else { 0o775 });
        project.spec("sources.code.path = '../code'\nbuild.run = '''
            cp -a code /opt; ls -lR --full-time code | grep -v -e ^d -e ^total > /opt/seen; seq 500000 > /opt/numbers
            mkdir /opt/closed; touch /opt/closed/f; chown 42:42 /opt/closed/f; chmod 0 /opt/closed/f /opt/closed'''");
        project.sh(script).succeeds()
    };
    let ordinary = Project::new().with_unprivileged_user();
    assert_eq!(
        build(Project::new(), "imgbuild make app --jobs 1"),
        build(
            ordinary,
            "umask 077; TZ=Asia/Tokyo IMGBUILD_SCRATCH='a b,c:d' imgbuild make app --jobs 9"
        )
    );
}

#[test]
fn bytecode_of_an_edited_source_goes_even_where_its_python_is_not() {
    let project = Project::new();
    project.write("old.pyc", [&b"any.\0\0\0\0"[..], &315_619_200u32.to_le_bytes()].concat());
    project.layer("source", "build.run = 'echo 1 > /opt/m.py'");
    project.layer("compiled", "needs = ['source']\nsources.s.path = '../old.pyc'\nbuild.run = 'mkdir /opt/__pycache__; cp s/* /opt/__pycache__/m.cpython-39.pyc'");
    project.spec("layers = ['compiled']").make();
    assert!(project.has("/opt/__pycache__/m.cpython-39.pyc"));
    project.spec("layers = ['compiled']\nbuild.run = 'echo 2 > /opt/m.py'").make();
    assert!(!project.has("/opt/__pycache__/m.cpython-39.pyc"));

    let copy = "mkdir /a; cp -r /opt/* /a; cp -r /a /b; cp -r /a /c; echo 2 > /b/m.py; echo >> /c/__pycache__/m.cpython-39.pyc";
    project.spec(&format!("layers = ['compiled']\nbuild.run = '{copy}'")).make();
    let has_bytecode = |folder| project.has(&format!("/{folder}/__pycache__/m.cpython-39.pyc"));
    assert_eq!(["a", "b", "c"].map(has_bytecode), [true, false, false]);
}

#[test]
fn the_sbom_is_written_through_a_linked_folder() {
    let project = Project::new();
    project.spec("build.run = 'mkdir /opt/share; ln -s /opt/share /usr/share'").make();
    assert!(
        project.has("/opt/share/imgbuild/sbom.spdx.json") && !project.has("/usr/share/imgbuild")
    );
}
