//! `--resume`, with the real make and g++.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::harness::{Project, Run};

const MAKEFILE: &str = "app: a.o b.o c.o\n\tg++ $^ -o $@\n%.o: %.cpp\n\t@sh -c 'test $< != $$(cat pause) || { touch paused; sleep 600; }'\n\tg++ -c $<\n";

fn project(pause: &str) -> Project {
    let project = Project::with_shared_store();
    project.write("code/Makefile", MAKEFILE).write("code/pause", pause);
    project.write("code/a.cpp", "int b(), c(); int main() { return b() + c(); }");
    project
        .write("code/b.cpp", "int b() { return 1; }")
        .write("code/c.cpp", "int c() { return 2; }");
    // The name keeps this test's results apart in the shared store.
    let run = format!(
        "make -C code | tee /tmp/log; cp code/app /opt; grep -o -- \"-c .*\" /tmp/log > /compiled || true # {}",
        project.root.display()
    );
    project.layer("tool", &format!("deb = ['libstdc++6']\nsources.code.path = '../code'\n[build]\ndeb = ['g++', 'make']\nrun = '{run}'"));
    project.write(
        "specs/app.toml",
        format!("base = 'debian-13'\nlayers = ['tool']\nbuild.run = '/opt/app || echo $? > /result # {}'", project.root.display()),
    );
    project
}

fn resume(project: &Project) -> serde_json::Value {
    project.imgbuild("make app --resume --format sif --json").json()
}

#[test]
fn a_killed_build_compiles_only_what_was_left_and_is_never_taken_for_clean() {
    let project = project("c.cpp");
    let mut child = project.imgbuild("make app").stderr(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(output.any(|line| line.unwrap() == "start  tool: script"));
    let paused = format!(
        "until ls {}/scratch/*/*/*/*/*/builds/*/build/code/paused; do sleep 0.1; done",
        project.state.display()
    );
    project.sh(&format!("timeout 300 sh -c '{paused}'")).succeeds();
    child.kill().and_then(|()| child.wait()).unwrap();

    project.write("code/pause", "none");
    assert_eq!(resume(&project)["images"][0]["resumed"], true);
    assert_eq!([project.cat("compiled"), project.cat("result")], ["-c c.cpp\n", "3\n"]);
    assert_eq!(project.imgbuild("inspect app --json").json()["labels"]["imgbuild.resumed"], "true");
    assert_eq!(
        project.imgbuild("make app --resume --cache cache --cache-write --json").json()["ran"],
        serde_json::json!([])
    );

    // Neither this store nor the cache offers it, or what was built on it, as clean.
    let clean = project.imgbuild("make app --cache cache --format sif --json").json();
    assert_eq!(clean["ran"].as_array().unwrap()[..3], ["tool: script", "spec: script", "finish"]);
    assert_eq!(project.cat("compiled").lines().count(), 3);
    assert_eq!(resume(&project)["images"], clean["images"]);
}

#[test]
fn an_edit_costs_one_compile_after_a_success_and_after_a_failure() {
    let project = project("none");
    project.imgbuild("make app --format sif").succeeds();
    project.write("code/b.cpp", "int b() { return 5; }");
    resume(&project);
    assert_eq!([project.cat("compiled"), project.cat("result")], ["-c b.cpp\n", "7\n"]);

    project
        .write("code/c.cpp", "int c() { typo }")
        .imgbuild("make app --resume")
        .fails(1, "imgbuild shell app --resume tool");
    project.write("code/c.cpp", "int c() { return 3; }");
    resume(&project);
    assert_eq!([project.cat("compiled"), project.cat("result")], ["-c c.cpp\n", "8\n"]);

    // make cannot see that a header or a flag has changed.
    project.write("layers/tool.toml", project.read("layers/tool.toml") + "\nenv.CXXFLAGS = '-O2'");
    assert_eq!(resume(&project)["images"][0]["resumed"], false);
    assert_eq!(project.cat("compiled").lines().count(), 3);
}
